"""What pyproject.toml cannot say: the C++ extensions, the presets' place in the wheel, and the requirement lists."""

from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import find_packages, setup

LISTS = Path("requirements")
NOT_EXTRAS = {"base", "benchmarks", "constraints"}


def requirements(name: str) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in (LISTS / f"{name}.txt").read_text().splitlines())
    return [line for line in lines if line]


def extension(name: str, *flags: str) -> Pybind11Extension:
    """Where it cannot be built, the install still succeeds, and a twin in Python stands in."""
    sources = [f"{name.replace('.', '/')}.cpp"]
    return Pybind11Extension(
        name, sources, cxx_std=17, optional=True, extra_compile_args=[*flags], extra_link_args=[*flags]
    )


setup(
    packages=[*find_packages(include=["megatron", "megatron.*"]), "megatron.presets"],
    package_dir={"megatron.presets": "configs"},
    package_data={"megatron.presets": ["**/*"], "megatron.datamap": ["*.js", "*.css"]},
    include_package_data=False,
    ext_modules=[
        extension("megatron.data.helpers"),
        extension("megatron.kernels.x86_tiles", "-O3", "-ffp-contract=fast", "-fopenmp"),
    ],
    install_requires=requirements("base"),
    extras_require={path.stem: requirements(path.stem) for path in LISTS.glob("*.txt") if path.stem not in NOT_EXTRAS},
)

"""What pyproject.toml cannot say: the C++ extension, the presets' place in the wheel, and the requirement lists."""

from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import find_packages, setup

LISTS = Path("requirements")
NOT_EXTRAS = {"base", "benchmarks", "constraints"}


def requirements(name: str) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in (LISTS / f"{name}.txt").read_text().splitlines())
    return [line for line in lines if line]


setup(
    packages=[*find_packages(include=["megatron", "megatron.*"]), "megatron.presets"],
    package_dir={"megatron.presets": "configs"},
    package_data={"megatron.presets": ["**/*"], "megatron.datamap": ["*.js", "*.css"]},
    include_package_data=False,
    # Optional: where it cannot be built, the install still succeeds, and the NumPy version runs.
    ext_modules=[Pybind11Extension("megatron.data.helpers", ["megatron/data/helpers.cpp"], cxx_std=17, optional=True)],
    install_requires=requirements("base"),
    extras_require={path.stem: requirements(path.stem) for path in LISTS.glob("*.txt") if path.stem not in NOT_EXTRAS},
)

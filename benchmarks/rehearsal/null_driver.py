"""Builds and loads null_driver.c, which stands in for the CUDA driver, cuBLAS, cuDNN's back end and NCCL."""

import ctypes
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import ROOT
from megatron.messages import UserError


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    processors: int
    threads_per_processor: int
    shared_bytes: int
    memory_gib: float


GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", 90, 132, 2048, 232448, 79.1),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 80, 108, 2048, 166912, 79.1),
    "t4": Gpu("Tesla T4", 75, 40, 1024, 65536, 14.7),
}
SOURCE = Path(__file__).with_suffix(".c")
LIBRARY = "libcuda.so.1"
TORCH_LIBRARIES = ("libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so")
STUBBED = re.compile(r"_*cuda[A-Z]|cu[A-Z]|cublas|cudnn|nccl")
LEFT_REAL = re.compile(r"Version|GetProperty|GetError(String|Name)|cuFile")
COLLECTIVE = re.compile(r"nccl(All|Reduce|Send|Recv|Bcast|Broadcast|Gather|Scatter)")


class NullDriver:
    """Make it before torch is imported. Loaded first and globally, its functions win over NVIDIA's."""

    def __init__(self, gpu: Gpu, devices: int) -> None:
        if "torch" in sys.modules:
            raise RuntimeError("the null driver must be loaded before torch")
        library = built_library()
        os.environ["TRITON_LIBCUDA_PATH"] = str(library.parent)
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a worker process would not have this driver
        self._library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        self._library.null_setup.restype = ctypes.c_bool
        limits = gpu.capability, gpu.processors, gpu.threads_per_processor, gpu.shared_bytes
        memory = ctypes.c_size_t(int(gpu.memory_gib * 2**30))
        if not self._library.null_setup(gpu.name.encode(), *limits, memory, devices):
            raise MemoryError("the null driver cannot reserve its addresses. Lift `ulimit -v`.")

    @contextmanager
    def recording(self) -> Iterator[dict[str, Counter[str]]]:
        """Afterwards it holds the calls by name, under "triton", "torch", "sync" and "collective"."""
        calls: dict[str, Counter[str]] = defaultdict(Counter)
        with tempfile.NamedTemporaryFile("r") as log:
            self._library.null_log_to(log.name.encode())
            try:
                yield calls
            finally:
                self._library.null_log_to(None)
            for line in log:
                kind, name = line.rstrip("\n").split("\t")
                calls[kind][name] += 1


def cuda_packages() -> Path:
    """The folder that holds torch, with its Triton and NVIDIA's libraries."""
    spec = importlib.util.find_spec("torch")
    folder = Path(spec.origin).resolve().parents[1] if spec and spec.origin else None
    if folder is None or not all((folder / part).exists() for part in ("torch/lib/libtorch_cuda.so", "nvidia/cu13")):
        raise UserError(
            "a rehearsal needs torch's build for CUDA 13. Use `make rehearse`, which installs one under build/, "
            "or put that folder first on PYTHONPATH."
        )
    return folder


def built_library() -> Path:
    if missing := [tool for tool in ("gcc", "nm") if not shutil.which(tool)]:
        raise UserError(f"a rehearsal needs {' and '.join(missing)} on PATH. Install gcc and binutils.")
    packages = cuda_packages()
    users = [packages / "torch/lib" / name for name in TORCH_LIBRARIES]
    versions = [(path, path.stat().st_mtime_ns) for path in (SOURCE, Path(__file__), *users)]
    library = ROOT / "build/null-driver" / hashlib.sha256(repr(versions).encode()).hexdigest()[:16] / LIBRARY
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    headers = [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]
    flags = ["-shared", "-fPIC", "-Wall", f"-Wl,-soname,{LIBRARY}", *(f"-I{folder}" for folder in headers)]
    # Built aside, so that another process never loads half a library.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        stubs, built = Path(scratch, "stubs.c"), Path(scratch, LIBRARY)
        stubs.write_text(_stubs(users, headers[0] / "cuda.h"))
        subprocess.run(["gcc", *flags, SOURCE, stubs, "-o", built], check=True)
        built.replace(library)
    return library


def _stubs(users: list[Path], driver_header: Path) -> str:
    """C source in which every function succeeds. The symbols are weak, so those of null_driver.c replace them."""
    imported = re.findall(r" U (\w+)", subprocess.check_output(["nm", "-D", "-u", *users], text=True))
    names = {name for name in imported if STUBBED.match(name) and not LEFT_REAL.search(name)}
    # The driver's own functions are looked up by name at run time, so nm does not list them.
    for name in re.findall(r"CUDAAPI (cu\w+)", driver_header.read_text()):
        names |= {name, f"{name}_v2"}
    lines = ["int null_collective(const char *);"]
    for name in sorted(names):
        result = f'null_collective("{name.removeprefix("nccl")}")' if COLLECTIVE.match(name) else "0"
        lines.append(f"__attribute__((weak)) int {name}(void) {{ return {result}; }}")
    return "\n".join(lines)

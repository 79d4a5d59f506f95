"""What a device can do, and in which precision it is fastest."""

import importlib.util
import math
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from megatron.config.schema.compute import Precision

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}
"""The dtype for each name of a precision. `precision` spells it bfloat16, and other keys and flags bf16."""

# oneDNN also accepts bfloat16 on any CPU with AVX-512, but there it converts every value, and is slower than fp32.
_CPU_BFLOAT16 = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")

# The makers' dense peaks in TFLOP/s: (16-bit matmuls with fp32 accumulation, fp32 without TF32).
# The first entry whose words are all in the device's name applies.
_PEAK_TFLOPS = {
    "GB200": (2500, 80),
    "B200": (2250, 75),
    "GH200": (989, 67),
    "H200 NVL": (835, 60),
    "H200": (989, 67),
    "H100 NVL": (835, 60),
    "H100 PCIE": (756, 51),
    "H100": (989, 67),
    "H800 PCIE": (756, 51),
    "H800": (989, 67),
    "A100": (312, 19.5),
    "A800": (312, 19.5),
    "A40": (149.7, 37.4),
    "A10": (125, 31.2),
    "L40S": (362, 91.6),
    "L40": (181, 90.5),
    "L4": (121, 30.3),
    "V100 PCIE": (112, 14),
    "V100": (125, 15.7),
    "T4": (65, 8.1),
    "GEFORCE RTX 4090": (165.2, 82.6),
    "GEFORCE RTX 3090": (71, 35.6),
    "MI300X": (1307, 163.4),
}
_MEASURING_SECONDS = 0.2

Matmul = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class FasterPrecision:
    name: Precision
    reason: str


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(capabilities.get(name) for name in _CPU_BFLOAT16)


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and has_bfloat16(device)  # both came with Ampere


def can_build_gpu_kernels() -> bool:
    return bool(importlib.util.find_spec("triton") and c_compiler())


def c_compiler() -> str | None:
    """Return the C compiler that Triton would use."""
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def faster_precision(precision: Precision, device: torch.device) -> FasterPrecision | None:
    """Return a precision in which this device is faster, with the reason, or None if there is none."""
    if device.type == "cuda":
        if precision != "fp32" or torch.cuda.get_device_capability(device) < (7, 0):
            return None
        half: Precision = "bfloat16" if has_bfloat16(device) else "fp16"
        return FasterPrecision(half, f"this GPU is several times faster in {half} than in fp32.")
    if precision == "fp32" and has_bfloat16(device):
        return FasterPrecision("bfloat16", "this CPU has instructions for bfloat16, which are faster than fp32's.")
    if precision == "bfloat16" and not has_bfloat16(device):
        return FasterPrecision("fp32", "this CPU has no instructions for bfloat16, and is much faster in fp32.")
    return None


def peak_flops(
    device: torch.device, precision: str, configured_tflops: float | None, matmul: Matmul = torch.matmul
) -> float | None:
    """Return one rank's peak FLOP/s, the denominator of MFU, or None for an unknown GPU.

    On a CPU, `matmul` is timed with this rank's threads.
    """
    if configured_tflops:
        return configured_tflops * 1e12
    if device.type == "cpu":
        return _measure_cpu_flops(precision, matmul)
    if device.type == "cuda":
        return gpu_peak_flops(torch.cuda.get_device_name(device), precision)
    return None


def gpu_peak_flops(name: str, precision: str) -> float | None:
    """Look up the peak FLOP/s of the GPU with this name. `precision` may also be "tf32"."""
    words = set(name.upper().replace("-", " ").split())
    if words & {"MIG", "LAPTOP", "TI", "D"}:  # a slice or a variant, with another peak
        return None
    for known, (half, single) in _PEAK_TFLOPS.items():
        if words >= set(known.split()):
            return {"fp32": single, "tf32": half / 2}.get(precision, half) * 1e12
    return None


def _measure_cpu_flops(precision: str, matmul: Matmul) -> float:
    """Return the best FLOP/s of square matmuls. They grow only while they are quick: 16-bit ones can be very slow."""
    dtype = DTYPES.get(precision, torch.float32)
    size = 128
    best = 0.0
    deadline = time.perf_counter() + _MEASURING_SECONDS
    while not best or time.perf_counter() < deadline:
        matrix = torch.full((size, size), 1 / size, dtype=dtype)  # not random: the run's generator stays untouched
        seconds = math.inf
        for _ in range(3):
            start = time.perf_counter()
            matmul(matrix, matrix.T)
            seconds = min(seconds, time.perf_counter() - start)
        best = max(best, 2 * size**3 / seconds)
        if seconds < _MEASURING_SECONDS / 100:
            size *= 2
    return best

"""A device's peak FLOP/s, the denominator of model FLOPs utilisation (MFU)."""

import math
import time
from collections.abc import Callable

import torch

# The makers' dense peaks in TFLOP/s: (16-bit matmuls with fp32 accumulation, fp32 without TF32).
# The first entry whose words are all in the device's name counts.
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


def peak_flops(
    device: torch.device, precision: str, configured_tflops: float | None, matmul: Matmul = torch.matmul
) -> float | None:
    """One rank's peak in FLOP/s, or None for an unknown GPU. On a CPU, `matmul` is timed with this rank's threads."""
    if configured_tflops:
        return configured_tflops * 1e12
    if device.type == "cpu":
        return _measure_cpu(precision, matmul)
    return gpu_peak_flops(torch.cuda.get_device_name(device), precision) if device.type == "cuda" else None


def gpu_peak_flops(name: str, precision: str) -> float | None:
    words = set(name.upper().replace("-", " ").split())
    if words & {"MIG", "LAPTOP", "TI", "D"}:  # a slice or a variant, with another peak
        return None
    for known, (half, single) in _PEAK_TFLOPS.items():
        if words >= set(known.split()):
            return {"fp32": single, "tf32": half / 2}.get(precision, half) * 1e12
    return None


def _measure_cpu(precision: str, matmul: Matmul) -> float:
    """The best FLOP/s of square matmuls. They grow only while they are quick: 16-bit ones can be very slow."""
    dtype = {"bfloat16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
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

"""What a device can do, and in which precision it is fastest."""

import importlib.util
import os
import shutil
from dataclasses import dataclass

import torch

from megatron.config.schema.compute import Precision

# oneDNN also accepts bfloat16 on any CPU with AVX-512, but there it converts every value, and is slower than fp32.
_CPU_BFLOAT16 = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")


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
    """The one that Triton would use."""
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def faster_precision(precision: Precision, device: torch.device) -> FasterPrecision | None:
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

"""`F.linear`, through the faster of torch's two CPU libraries."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this, preparing oneDNN's kernel for the shape costs more than it saves.
FEWEST_ROWS = 64


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled() and _suits_onednn(inputs):  # its operation has no gradient
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    # Looked up at each call, because ZeRO-3 replaces F.linear with one that lets go of gathered weights.
    return F.linear(inputs, weight, bias)


def _suits_onednn(inputs: Tensor) -> bool:
    if not inputs.is_cpu or inputs.dtype != torch.float32 or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    return inputs.shape[:-1].numel() >= FEWEST_ROWS and onednn_is_faster()


@cache
def onednn_is_faster() -> bool:
    """torch gives fp32 products to Intel's MKL, which leaves about a third of an AMD processor's speed unused."""
    cpuinfo = Path("/proc/cpuinfo")
    return torch.backends.mkldnn.is_available() and cpuinfo.exists() and "AuthenticAMD" in cpuinfo.read_text()

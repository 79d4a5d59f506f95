"""Turns a chunk of logits into its own gradient, in place."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from megatron.messages import notice

CrossEntropyKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float], Tensor]
_CACHED_LOGITS = 2**21


def torch_cross_entropy(
    logits: Tensor, columns: Tensor, weights: Tensor | None, log_partition: Tensor | None, z_loss: float
) -> Tensor:
    """Return each row's log-partition, computing it unless it is given.

    With `weights`, also overwrite `logits` with the gradient of weights * (cross-entropy + z_loss * log-partition^2).
    `columns` are the labels' columns, and lie outside the chunk where another rank holds the label.
    """
    if weights is None:
        return logits.float().logsumexp(1)
    values = logits.float()
    if log_partition is None:
        peak = values.amax(1)
        total = values.sub_(peak.unsqueeze(1)).exp_().sum(1)
        log_partition, scale = peak + total.log(), weights / total
    else:
        values.sub_(log_partition.unsqueeze(1)).exp_()
        scale = weights
    values.mul_((scale * (1 + 2 * z_loss * log_partition)).unsqueeze(1))
    held = (columns >= 0) & (columns < logits.shape[1])
    values.scatter_add_(1, (columns * held).unsqueeze(1), (-weights * held).unsqueeze(1))
    if values is not logits:
        logits.copy_(values)
    return log_partition


def _in_cached_pieces(
    logits: Tensor, columns: Tensor, weights: Tensor | None, log_partition: Tensor | None, z_loss: float
) -> Tensor:
    """`torch_cross_entropy` goes over its rows five times, so a CPU gives it only as many as stay in its cache."""
    count, results = max(_CACHED_LOGITS // logits.shape[1], 1), []
    for rows in (slice(start, start + count) for start in range(0, len(logits), count)):
        own_weights, given = (None if part is None else part[rows] for part in (weights, log_partition))
        results.append(torch_cross_entropy(logits[rows], columns[rows], own_weights, given, z_loss))
    return torch.cat(results)


def kernel_for(device: torch.device, fused_kernels: bool | None) -> CrossEntropyKernel:
    """Training settles `fused_kernels` in its start-up check. Where nobody has, a GPU tries the kernel out here."""
    if fused_kernels or (fused_kernels is None and device.type == "cuda" and _triton_works(device)):
        from megatron.kernels.triton_cross_entropy import triton_cross_entropy

        return triton_cross_entropy
    return _in_cached_pieces if device.type == "cpu" else torch_cross_entropy


@cache
def _triton_works(device: torch.device) -> bool:
    logits = torch.randn(4, 9001, generator=torch.Generator().manual_seed(0)).to(device)
    columns = torch.tensor([0, 9000, 17, -1], device=device)
    weights = torch.tensor([1.0, 1.0, 0.0, 1.0], device=device)
    try:
        for mode in (None, weights):
            ours, twin = logits.clone(), logits.clone()
            partition = kernel_for(device, True)(ours, columns, mode, None, 1e-3)
            torch.testing.assert_close((partition, ours), (torch_cross_entropy(twin, columns, mode, None, 1e-3), twin))
    except Exception as error:
        notice(f"the Triton loss kernel does not work here, so torch's operations stand in: {error}")
        return False
    return True

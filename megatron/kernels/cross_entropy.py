"""Turns a chunk of logits into its own gradient, in place."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from megatron.messages import notice

CrossEntropyKernel = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float], Tensor]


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


@cache
def kernel_for(device: torch.device) -> CrossEntropyKernel:
    """The Triton kernel on a GPU where it builds and agrees with its twin, and otherwise the twin."""
    if device.type != "cuda":
        return torch_cross_entropy
    try:
        from megatron.kernels.triton_cross_entropy import triton_cross_entropy

        _check_against_twin(triton_cross_entropy, device)
    except Exception as error:
        notice(f"the Triton loss kernel does not work here, so torch's operations stand in: {error}")
        return torch_cross_entropy
    return triton_cross_entropy


def _check_against_twin(kernel: CrossEntropyKernel, device: torch.device) -> None:
    logits = torch.randn(4, 9001, generator=torch.Generator().manual_seed(0)).to(device)
    columns = torch.tensor([0, 9000, 17, -1], device=device)
    weights = torch.tensor([1.0, 1.0, 0.0, 1.0], device=device)
    expected = logits.clone()
    torch.testing.assert_close(
        kernel(logits, columns, weights, None, 1e-3), torch_cross_entropy(expected, columns, weights, None, 1e-3)
    )
    torch.testing.assert_close(logits, expected)

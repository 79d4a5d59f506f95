"""Cross-entropy kernels that overwrite a chunk of logits with its own gradient, and the choice among them."""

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
    """Return the log-partition (logsumexp) of each row of [tokens, vocab shard], computing it unless it is given.

    With `weights`, also overwrite `logits` with the gradient of weights * (cross-entropy + z_loss * log-partition^2).
    `columns` are the labels' columns, and lie outside the chunk where another rank holds the label.
    """
    if weights is None:
        return logits.float().logsumexp(1)
    # The gradient is weights * (softmax * (1 + 2 * z_loss * log_partition) - one_hot).
    values = logits.float()  # no copy if the logits are fp32
    if log_partition is None:
        row_max = values.amax(1)
        sum_exp = values.sub_(row_max.unsqueeze(1)).exp_().sum(1)
        log_partition = row_max + sum_exp.log()
        scale = weights / sum_exp
    else:
        values.sub_(log_partition.unsqueeze(1)).exp_()
        scale = weights
    values.mul_((scale * (1 + 2 * z_loss * log_partition)).unsqueeze(1))
    # A label on another rank adds 0 to column 0.
    in_shard = (columns >= 0) & (columns < logits.shape[1])
    values.scatter_add_(1, (columns * in_shard).unsqueeze(1), (-weights * in_shard).unsqueeze(1))
    if values is not logits:
        logits.copy_(values)
    return log_partition


def _in_cached_pieces(
    logits: Tensor, columns: Tensor, weights: Tensor | None, log_partition: Tensor | None, z_loss: float
) -> Tensor:
    """`torch_cross_entropy` goes over its rows five times, so a CPU gives it only as many as stay in its cache."""
    piece_rows = max(_CACHED_LOGITS // logits.shape[1], 1)
    results = []
    for start in range(0, len(logits), piece_rows):
        rows = slice(start, start + piece_rows)
        piece_weights = None if weights is None else weights[rows]
        piece_partition = None if log_partition is None else log_partition[rows]
        results.append(torch_cross_entropy(logits[rows], columns[rows], piece_weights, piece_partition, z_loss))
    return torch.cat(results)


def kernel_for(device: torch.device, fused_kernels: bool | None) -> CrossEntropyKernel:
    """Training settles `fused_kernels` in its start-up check. Where nobody has, a GPU tries the kernel out here."""
    if fused_kernels or (fused_kernels is None and device.type == "cuda" and _triton_works(device)):
        from megatron.kernels.triton_cross_entropy import triton_cross_entropy

        return triton_cross_entropy
    if device.type == "cpu":
        return _in_cached_pieces
    return torch_cross_entropy


@cache
def _triton_works(device: torch.device) -> bool:
    """Whether the Triton kernel builds here and matches the reference implementation, with and without gradients."""
    logits = torch.randn(4, 9001, generator=torch.Generator().manual_seed(0)).to(device)
    columns = torch.tensor([0, 9000, 17, -1], device=device)
    weights = torch.tensor([1.0, 1.0, 0.0, 1.0], device=device)
    try:
        for mode in (None, weights):
            ours, reference = logits.clone(), logits.clone()
            partition = kernel_for(device, True)(ours, columns, mode, None, 1e-3)
            torch.testing.assert_close(
                (partition, ours), (torch_cross_entropy(reference, columns, mode, None, 1e-3), reference)
            )
    except Exception as error:
        notice(f"the Triton loss kernel does not work here, so torch's operations stand in: {error}")
        return False
    return True

# mypy: allow-untyped-defs
"""`torch_cross_entropy` as one Triton kernel. Triton reads annotations, so its arguments carry only Triton's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST_BLOCK = 8192


@triton.jit
def row_kernel(
    logits,
    columns,
    weights,
    log_partitions,
    width,
    z_loss,
    COMPUTE_PARTITION: tl.constexpr,
    WRITE_GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    if COMPUTE_PARTITION:
        peak = tl.full((), float("-inf"), tl.float32)
        total = tl.full((), 0.0, tl.float32)
        for start in range(0, width, BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            values = tl.load(logits + offsets, offsets < width, other=float("-inf")).to(tl.float32)
            new_peak = tl.maximum(peak, tl.max(values))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak))
            peak = new_peak
        log_partition = peak + tl.log(total)
        tl.store(log_partitions + row, log_partition)
    else:
        log_partition = tl.load(log_partitions + row)
    if WRITE_GRADIENT:
        column = tl.load(columns + row)
        weight = tl.load(weights + row)
        scale = weight * (1 + 2 * z_loss * log_partition)
        for start in range(0, width, BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            values = tl.load(logits + offsets, offsets < width, other=0.0).to(tl.float32)
            gradient = tl.exp(values - log_partition) * scale - tl.where(offsets == column, weight, 0.0)
            tl.store(logits + offsets, gradient.to(logits.dtype.element_ty), offsets < width)


def triton_cross_entropy(
    logits: Tensor, columns: Tensor, weights: Tensor | None, log_partition: Tensor | None, z_loss: float
) -> Tensor:
    if not logits.is_contiguous():
        raise ValueError("the kernel overwrites its input, which must be contiguous")
    rows, width = logits.shape
    result = logits.new_empty(rows, dtype=torch.float32) if log_partition is None else log_partition.contiguous()
    row_kernel[(rows,)](
        logits,
        columns.contiguous(),
        result if weights is None else weights.contiguous(),
        result,
        width,
        float(z_loss),
        COMPUTE_PARTITION=log_partition is None,
        WRITE_GRADIENT=weights is not None,
        BLOCK=min(LARGEST_BLOCK, triton.next_power_of_2(width)),
        num_warps=16,
    )
    return result

# mypy: allow-untyped-defs
"""`torch_cross_entropy` in Triton, with one program per token.

Triton reads annotations, so the kernels' arguments carry only Triton's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST_BLOCK = 8192
# The most of a row that fits in registers. In 16 bits it covers GPT-2's and Pythia's vocabulary.
RESIDENT_BYTES = 102_400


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
    """For any vocabulary size: an online softmax over the row's blocks, then a second pass to write the gradient."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    if COMPUTE_PARTITION:
        row_max = tl.full((), float("-inf"), tl.float32)
        sum_exp = tl.full((), 0.0, tl.float32)
        for start in range(0, width, BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            values = tl.load(logits + offsets, offsets < width, other=float("-inf")).to(tl.float32)
            new_max = tl.maximum(row_max, tl.max(values))
            sum_exp = sum_exp * tl.exp(row_max - new_max) + tl.sum(tl.exp(values - new_max))
            row_max = new_max
        log_partition = row_max + tl.log(sum_exp)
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


@triton.jit
def resident_row_kernel(
    logits,
    columns,
    weights,
    log_partitions,
    z_loss,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
):
    """Reads a row once and keeps it in registers, in three pieces because a block's size must be a power of two."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    column = tl.load(columns + row)
    in_shard = (column >= 0) & (column < WIDTH)
    label_logit = tl.load(logits + column, in_shard, 0.0).to(tl.float32)
    first, second = _piece(logits, 0, FIRST, WIDTH), _piece(logits, FIRST, SECOND, WIDTH)
    third = _piece(logits, FIRST + SECOND, THIRD, WIDTH)
    row_max = tl.maximum(tl.maximum(tl.max(first), tl.max(second)), tl.max(third))
    first, second, third = tl.exp(first - row_max), tl.exp(second - row_max), tl.exp(third - row_max)
    sum_exp = tl.sum(first) + tl.sum(second) + tl.sum(third)
    log_partition = row_max + tl.log(sum_exp)
    tl.store(log_partitions + row, log_partition)
    weight = tl.load(weights + row)
    scale = weight * (1 + 2 * z_loss * log_partition) / sum_exp
    _store_piece(logits, first * scale, 0, FIRST, WIDTH)
    _store_piece(logits, second * scale, FIRST, SECOND, WIDTH)
    _store_piece(logits, third * scale, FIRST + SECOND, THIRD, WIDTH)
    # The label's own gradient goes over what another thread has just stored there.
    tl.debug_barrier()
    tl.store(logits + column, (tl.exp(label_logit - row_max) * scale - weight).to(logits.dtype.element_ty), in_shard)


@triton.jit
def _piece(logits, START: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    offsets = START + tl.arange(0, SIZE)
    if START + SIZE <= WIDTH:
        values = tl.load(logits + offsets)
    else:
        values = tl.load(logits + offsets, offsets < WIDTH, other=float("-inf"))
    return values.to(tl.float32)


@triton.jit
def _store_piece(logits, gradient, START: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    offsets = START + tl.arange(0, SIZE)
    tl.store(logits + offsets, gradient.to(logits.dtype.element_ty), offsets < WIDTH)


def pieces_of(width: int) -> tuple[int, int, int]:
    """Three powers of two that cover `width` with little to spare."""
    first = 1 << (width.bit_length() - 1)
    second = 1 << (max(width - first, 1).bit_length() - 1)
    return first, second, triton.next_power_of_2(max(width - first - second, 1))


def triton_cross_entropy(
    logits: Tensor, columns: Tensor, weights: Tensor | None, log_partition: Tensor | None, z_loss: float
) -> Tensor:
    if not logits.is_contiguous():
        raise ValueError("the kernel overwrites its input, which must be contiguous")
    rows, width = logits.shape
    result = logits.new_empty(rows, dtype=torch.float32) if log_partition is None else log_partition.contiguous()
    pieces = pieces_of(width)
    # Only rows that start at a multiple of 16 elements are read in wide loads, without which the kernel spills.
    fits = sum(pieces) * logits.element_size() <= RESIDENT_BYTES and width % 16 == 0
    if fits and weights is not None and log_partition is None:
        per_row = columns.contiguous(), weights.contiguous(), result
        resident_row_kernel[(rows,)](logits, *per_row, float(z_loss), width, *pieces, num_warps=16)
        return result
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

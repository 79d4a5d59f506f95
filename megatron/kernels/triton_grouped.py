# mypy: allow-untyped-defs
"""A grouped matmul like `torch._grouped_mm`, for the dtypes, sizes and GPUs where torch's synchronises with the host.

Rows are sorted by expert, and `ends` gives where each expert's rows end. Only the kernels read it.
Triton reads annotations, so the kernels have only Triton's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def rows_kernel(
    left,
    stack,
    ends,
    result,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    WIDTH_STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """[rows, DEPTH] x [EXPERTS, DEPTH, WIDTH] -> [rows, WIDTH], with one program per output tile.

    No tile holds rows of two experts. The grid has enough tiles for any routing, and the spare ones do nothing.
    """
    column_tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    tile, experts = tl.program_id(0) // column_tiles, tl.arange(0, PADDED_EXPERTS)
    stops = tl.load(ends + experts, experts < EXPERTS, 0)
    starts = tl.load(ends + experts - 1, (experts > 0) & (experts < EXPERTS), 0)
    # Find the expert that owns this tile from the running count of tiles. `own` is one-hot, or all false if spare.
    tiles = (stops - starts + TILE - 1) // TILE
    before = tl.cumsum(tiles, 0) - tiles
    own = (before <= tile) & (tile < before + tiles)
    stop = tl.sum(tl.where(own, stops, 0))
    if stop > 0:
        row = (tl.sum(tl.where(own, starts + (tile - before) * TILE, 0)) + tl.arange(0, TILE)[:, None]).to(tl.int64)
        column = tl.program_id(0) % column_tiles * TILE + tl.arange(0, TILE)[None, :]
        matrix = stack + tl.sum(tl.where(own, experts, 0)).to(tl.int64) * DEPTH * WIDTH
        accumulator = tl.zeros((TILE, TILE), tl.float32)
        for first in range(0, DEPTH, STEP):
            depth = first + tl.arange(0, STEP)
            left_tile = tl.load(left + row * DEPTH + depth[None, :], (row < stop) & (depth[None, :] < DEPTH), 0.0)
            inside = (depth[:, None] < DEPTH) & (column < WIDTH)
            right_tile = tl.load(matrix + depth[:, None] * DEPTH_STRIDE + column * WIDTH_STRIDE, inside, 0.0)
            accumulator = tl.dot(left_tile, right_tile, accumulator, input_precision=PRECISION)
        tl.store(
            result + row * WIDTH + column, accumulator.to(result.dtype.element_ty), (row < stop) & (column < WIDTH)
        )


@triton.jit
def stack_kernel(
    left,
    right,
    ends,
    result,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The weights' gradient: for each expert's rows, [rows, HEIGHT]^T x [rows, WIDTH] -> [HEIGHT, WIDTH]."""
    column_tiles: tl.constexpr = (WIDTH + TILE - 1) // TILE
    expert = tl.program_id(1).to(tl.int64)
    line = tl.program_id(0) // column_tiles * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(0) % column_tiles * TILE + tl.arange(0, TILE)[None, :]
    first, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    accumulator = tl.zeros((TILE, TILE), tl.float32)
    while first < stop:
        row = (first + tl.arange(0, STEP)).to(tl.int64)
        left_tile = tl.load(left + row[None, :] * HEIGHT + line, (row[None, :] < stop) & (line < HEIGHT), 0.0)
        right_tile = tl.load(right + row[:, None] * WIDTH + column, (row[:, None] < stop) & (column < WIDTH), 0.0)
        accumulator = tl.dot(left_tile, right_tile, accumulator, input_precision=PRECISION)
        first += STEP
    place = (expert * HEIGHT + line) * WIDTH + column
    tl.store(result + place, accumulator.to(result.dtype.element_ty), (line < HEIGHT) & (column < WIDTH))


def _has_tensor_cores(device: torch.device) -> bool:
    """Triton uses them from Ampere on. Without them, a large tile would not fit the registers."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8


def grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """[rows, depth] times a stack, or transposed rows times rows. All are contiguous, or transposes of that."""
    tile, step = (128, 32) if left.dtype != torch.float32 and _has_tensor_cores(left.device) else (64, 16)
    settings = tile, step, "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
    experts, height, width = len(ends), len(left), right.shape[-1]
    if right.dim() == 3:
        result = left.new_empty(height, width)
        rows_kernel[((height // tile + experts) * triton.cdiv(width, tile),)](
            *(left, right, ends, result, experts, triton.next_power_of_2(experts)),
            *(*right.shape[1:], *right.stride()[1:], *settings),
            num_warps=8,
        )
    else:
        result = left.new_empty(experts, height, width)
        stack_kernel[triton.cdiv(height, tile) * triton.cdiv(width, tile), experts](
            left, right, ends, result, height, width, *settings, num_warps=8
        )
    return result

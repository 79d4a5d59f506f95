"""Matmuls, through the faster of the libraries that the device has."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this, preparing oneDNN's kernel for the shape costs more than it saves.
ONEDNN_MIN_ROWS = 64
# A matmul that cannot accumulate in place is done in pieces of this many elements, which stay in a CPU's cache.
_PIECE_ELEMENTS = 2**20
# Up to this width, a weight's gradient is faster to compute transposed.
_NARROW_WIDTH = 256
# In fp32 elements. Rows that lie a whole number of pages apart map to the same few sets of a CPU's cache.
_PAGE_ELEMENTS = 1024
_ROW_PADDING = 32
# oneDNN generates a kernel for each shape, and keeps it. An expert's number of rows differs at each step, so they are
# taken in tiles and rounded up to a multiple, which leaves a few shapes. With every shape, generating kernels makes
# oneDNN slower than MKL, and they pin freed memory in the heap.
_RAGGED_TILE_ROWS = 256
_ROW_MULTIPLE = 32


def plain_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Reference implementation of `left @ right + bias`."""
    if out is None:
        if bias is None:
            return left @ right
        return torch.addmm(bias, left, right)
    if bias is None:
        return torch.mm(left, right, out=out)
    return torch.addmm(bias, left, right, out=out)


def plain_add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.add_(left @ right)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """As `plain_matmul`, but not differentiable."""
    if _use_onednn(left):
        result = _onednn_matmul(left, right, bias)
        if out is None:
            return result
        return out.copy_(result)
    return plain_matmul(left, right, bias, out)


def padded_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `matmul`, with the result's rows padded where that speeds up the matmuls that write and read it."""
    width = right.shape[1]
    if width % _PAGE_ELEMENTS or not left.is_cpu or left.dtype != torch.float32 or onednn_is_faster():
        return matmul(left, right, bias)
    return plain_matmul(left, right, bias, left.new_empty(len(left), width + _ROW_PADDING)[:, :width])


@torch.library.custom_op("deepy::add_matmul", mutates_args=["total"])
def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, fused into the matmul where the library can. `total` may be fp32 for 16-bit inputs."""
    if _use_onednn(left) and right.shape[1] >= ONEDNN_MIN_ROWS:
        height, width = total.shape
        if width <= _NARROW_WIDTH and width < height and left.T.is_contiguous():
            # oneDNN copies a transposed left operand. Computing the transposed result copies the narrow one instead.
            total.add_(_onednn_matmul(right.T, left.T).T)
        else:
            _add_in_pieces(total, left, right, _onednn_matmul)
    elif total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        _add_in_pieces(total, left, right, plain_matmul)


def ragged_tiles(rows: Tensor, start: int, stop: int) -> list[slice]:
    """Divide `rows[start:stop]` into the tiles in which to give it to `ragged_matmul` and `add_ragged_matmul`."""
    if not _use_onednn(rows[start:stop]):
        return [slice(start, stop)]
    return [slice(first, min(first + _RAGGED_TILE_ROWS, stop)) for first in range(start, stop, _RAGGED_TILE_ROWS)]


def ragged_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, where the number of rows differs from call to call."""
    if _use_onednn(left):
        return _onednn_matmul(_pad_rows(left), right)[: len(left)]
    return left @ right


def add_ragged_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left.T @ right`, where the number of rows of both differs from call to call."""
    if _use_onednn(left):
        total.add_(_onednn_matmul(_pad_rows(left).T, _pad_rows(right)))  # rows of zeros add nothing
    elif total.dtype == left.dtype:
        total.addmm_(left.T, right)
    else:
        total.add_(left.T @ right)


def describe_matmul_library(device: torch.device, dtype: torch.dtype) -> str:
    """The matmul library in use, for the log. Empty where it is torch's default."""
    if device.type != "cpu" or dtype != torch.float32 or not onednn_is_faster():
        return ""
    return "oneDNN matmuls"


@cache
def onednn_is_faster() -> bool:
    """Return whether this is an AMD processor with AVX-512, which MKL, torch's library for fp32, leaves unused.

    Only AMD's processors have SSE4a. The choice is not made by timing, because the two libraries round differently,
    and a timing could choose otherwise on each node, or for a resumed run.
    """
    features = torch.cpu.get_capabilities()
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return libraries and bool(features.get("sse4a") and features.get("avx512_f"))


def _use_onednn(left: Tensor) -> bool:
    if not left.is_cpu or left.dtype != torch.float32 or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    return len(left) >= ONEDNN_MIN_ROWS and onednn_is_faster()


def _onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # For a weight with gaps between its rows, oneDNN falls back to a kernel that is hundreds of times slower.
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _pad_rows(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, 0, 0, -len(matrix) % _ROW_MULTIPLE))


def _add_in_pieces(total: Tensor, left: Tensor, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    rows = max(_PIECE_ELEMENTS // total.shape[1], 4 * ONEDNN_MIN_ROWS)
    for piece, factor in zip(total.split(rows), left.split(rows), strict=True):
        piece.add_(multiply(factor, right))

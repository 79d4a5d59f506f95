"""Matrix products, through the faster of the libraries that the device has."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from megatron.kernels import x86_products

# Below this, preparing oneDNN's kernel for the shape costs more than it saves.
FEWEST_ROWS = 64
# A product that cannot be summed in place is made in pieces of this many elements, which stay in a CPU's cache.
_PIECE = 2**20
# In fp32 numbers. Rows that lie a whole number of pages apart compete for the same few lines of a CPU's cache.
_PAGE, _GAP = 1024, 32


def plain_product(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if out is None:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def plain_add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.add_(left @ right)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """As `plain_product`, but not differentiable."""
    if _suits_onednn(left):
        result = _onednn_product(left, right, bias)
        return result if out is None else out.copy_(result)
    return plain_product(left, right, bias, out)


def spaced_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `product`, with gaps between the result's rows where that speeds up the products that write and read it."""
    width = right.shape[1]
    if width % _PAGE or not left.is_cpu or left.dtype != torch.float32 or onednn_is_faster():
        return product(left, right, bias)
    return plain_product(left, right, bias, left.new_empty(len(left), width + _GAP)[:, :width])


@torch.library.custom_op("deepy::add_product", mutates_args=["total"])
def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, inside the product where the library can. `total` may be fp32 for 16-bit factors."""
    if _suits_onednn(left) and right.shape[1] >= FEWEST_ROWS:
        # oneDNN would first copy a transposed factor, which costs it its lead.
        if left.T.is_contiguous() and total.is_contiguous() and x86_products.is_available():
            x86_products.add_product(total, left, right)
        else:
            _add_in_pieces(total, left, right, _onednn_product)
    elif total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        _add_in_pieces(total, left, right, plain_product)


def describe_products(device: torch.device, dtype: torch.dtype) -> str:
    """Empty where they run as torch would run them."""
    if device.type != "cpu" or dtype != torch.float32 or not onednn_is_faster():
        return ""
    return "oneDNN products" + " with the x86 kernel" * x86_products.is_available()


@cache
def onednn_is_faster() -> bool:
    """torch gives fp32 products to Intel's MKL, which uses no AVX-512 on AMD's processors. Only those have SSE4a.

    The two round differently. A timing could choose otherwise for each node, or for a resumed run.
    """
    has = torch.cpu.get_capabilities()
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return libraries and bool(has.get("sse4a") and has.get("avx512_f"))


def _suits_onednn(left: Tensor) -> bool:
    if not left.is_cpu or left.dtype != torch.float32 or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    return len(left) >= FEWEST_ROWS and onednn_is_faster()


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _add_in_pieces(total: Tensor, left: Tensor, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    rows = max(_PIECE // total.shape[1], 4 * FEWEST_ROWS)
    for piece, factor in zip(total.split(rows), left.split(rows), strict=True):
        piece.add_(multiply(factor, right))

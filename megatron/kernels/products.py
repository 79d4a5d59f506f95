"""Matrix products, through the faster of the libraries that the device has."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from megatron.config.paths import cache_dir

# Below this, preparing oneDNN's kernel for the shape costs more than it saves.
FEWEST_ROWS = 64
# A product that cannot be summed in place is made in pieces of this many elements, which stay in a CPU's cache.
_PIECE = 2**20
# Far above the noise of a timing, so that where the two libraries tie, every machine makes the same choice.
_CLEAR_LEAD = 1.35


def plain_product(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    if out is None:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    return torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)


def plain_add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.add_(left @ right)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """As `plain_product`, but not differentiable."""
    if _suits_onednn(left) and onednn_is_faster("product"):
        result = _onednn_product(left, right, bias)
        return result if out is None else out.copy_(result)
    return plain_product(left, right, bias, out)


@torch.library.custom_op("deepy::add_product", mutates_args=["total"])
def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, inside the product where the library can. `total` may be fp32 for 16-bit factors."""
    if _suits_onednn(left) and onednn_is_faster("sum"):
        _add_in_pieces(total, left, right, _onednn_product)
    elif total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        _add_in_pieces(total, left, right, plain_product)


def describe_products(device: torch.device, dtype: torch.dtype) -> str:
    """Empty where they run as torch would run them."""
    return "oneDNN products" if device.type == "cpu" and dtype == torch.float32 and onednn_is_faster("product") else ""


@cache
def onednn_is_faster(form: str) -> bool:
    """Whether oneDNN clearly beats torch's usual library at an fp32 "product" or "sum". On some CPUs it doubles it.

    The two round differently, so the first answer for a kind of CPU is kept: a resumed run must not get the other.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    machine = repr((sorted(torch.cpu.get_capabilities().items()), torch.__version__))
    # A link is made whole or not at all, and the first of several ranks wins.
    link = cache_dir() / "cpu-products" / f"{hashlib.sha256(machine.encode()).hexdigest()[:16]}-{form}"
    if not link.is_symlink():
        faster = onednn_lead(form) > _CLEAR_LEAD
        with suppress(OSError):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to("onednn" if faster else "torch")
        if not link.is_symlink():
            return faster
    return os.readlink(link) == "onednn"


def onednn_lead(form: str) -> float:
    """oneDNN's speed over that of torch's usual library, on one thread."""
    inputs, weight, outputs = torch.ones(512, 512), torch.ones(1024, 512), torch.ones(512, 1024)
    usual, onednn = {
        "product": (lambda: inputs @ weight.T, lambda: _onednn_product(inputs, weight.T)),
        "sum": (
            lambda: weight.addmm_(outputs.T, inputs),
            lambda: _add_in_pieces(weight, outputs.T, inputs, _onednn_product),
        ),
    }[form]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        rounds = [(_seconds(usual), _seconds(onednn)) for _ in range(9)]
    finally:
        torch.set_num_threads(threads)
    usual_seconds, onednn_seconds = map(min, zip(*rounds, strict=True))
    return usual_seconds / onednn_seconds


def _seconds(work: Callable[[], object]) -> float:
    """This thread's own time, which other work on the machine hardly changes."""
    start = time.thread_time()
    work()
    return max(time.thread_time() - start, 1e-6)


def _suits_onednn(left: Tensor) -> bool:
    if not left.is_cpu or left.dtype != torch.float32 or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return False
    return len(left) >= FEWEST_ROWS


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def _add_in_pieces(total: Tensor, left: Tensor, right: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    rows = max(_PIECE // total.shape[1], 4 * FEWEST_ROWS)
    for piece, factor in zip(total.split(rows), left.split(rows), strict=True):
        piece.add_(multiply(factor, right))

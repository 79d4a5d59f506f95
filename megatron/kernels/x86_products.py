"""Products through x86_tiles.cpp, where a library would lose time between small ones or in transposing a factor.

A library takes one expert at a time: its tokens must be copied together, and the threads meet after every product.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

Spans = Iterable[tuple[int, slice]]
"""Each expert that has rows, with those rows."""
Operand = tuple[np.ndarray, np.ndarray | None]
"""An array, and which of its rows make up the matrix, unless all do."""
Product = tuple[Operand, Operand, Operand]
"""The result, the left factor and the right one."""
_LANES = {"AVX2": 8, "AVX512": 16}
# A transposed factor is copied in pieces of this many columns, which stay in the cache.
_PIECE = 384


def suits(values: Tensor) -> bool:
    return values.is_cpu and values.dtype == torch.float32 and is_available()


def is_available() -> bool:
    return _extension() is not None and torch.backends.cpu.get_cpu_capability() in _LANES


def to_rows(result: Tensor, tokens: Tensor, stack: Tensor, sources: Tensor, spans: Spans) -> None:
    """`result[span] = tokens[sources[span]] @ stack[expert]`"""
    rows, left, right, picks = _arrays(result, tokens.contiguous(), stack, sources)
    _multiply([((rows[span], None), (left, picks[span]), (right[expert], None)) for expert, span in spans], adds=False)


def add_to_tokens(total: Tensor, rows: Tensor, stack: Tensor, sources: Tensor, spans: Spans) -> None:
    """`total[sources[span]] += rows[span] @ stack[expert]`"""
    sums, left, right, picks = _arrays(total, rows.contiguous(), stack, sources)
    _multiply([((sums, picks[span]), (left[span], None), (right[expert], None)) for expert, span in spans])


def add_to_stack(total: Tensor, rows: Tensor, tokens: Tensor, sources: Tensor, spans: Spans, down: bool) -> None:
    """`total[expert] += rows[span].T @ tokens[sources[span]]`, or with `down` the transpose of that."""
    sums, own, shared, picks = _arrays(total, rows, tokens, sources)
    products: list[Product] = []
    for expert, span in spans:
        of_rows, of_tokens = (own[span], None), (shared, picks[span])
        left, right = (of_tokens, of_rows) if down else (of_rows, of_tokens)
        products.append(((sums[expert], None), left, right))
    _multiply(products, transposes_left=True)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, at its fastest where `left` is a transposed view, as in a weight's gradient."""
    sums, turned, factor = _arrays(total, left.T, right)
    pieces = [slice(start, start + _PIECE) for start in range(0, len(sums), _PIECE)]
    _multiply([((sums[at], None), (turned[:, at], None), (factor, None)) for at in pieces], transposes_left=True)


def _multiply(products: list[Product], adds: bool = True, transposes_left: bool = False) -> None:
    extension, lanes = _extension(), _LANES[torch.backends.cpu.get_cpu_capability()]
    assert extension is not None
    extension.multiply(products, adds, transposes_left, lanes, torch.get_num_threads())


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    # `Tensor.numpy` would forbid resizing the tensor's storage from then on.
    return [np.from_dlpack(tensor.detach()) for tensor in tensors]


@cache
def _extension() -> ModuleType | None:
    """Built by GCC and imported after torch, it shares torch's threads. An install without OpenMP lacks it."""
    with suppress(ImportError):
        return import_module("megatron.kernels.x86_tiles")
    return None

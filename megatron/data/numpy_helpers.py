"""The NumPy reference implementation of helpers.cpp: the loops that build sample and blend indices.

Tests compare the two, and this one is the fallback where no compiler has built the extension.
"""

import importlib
import sys
from functools import cache
from types import ModuleType

import numpy as np

from megatron.messages import notice


@cache
def index_helpers() -> ModuleType:
    """Return the compiled extension, or else this module."""
    try:
        return importlib.import_module("megatron.data.helpers")
    except ImportError:
        notice(
            "the C++ index helpers are not built, so numpy stands in: the same samples, indexed more slowly. "
            "To build them, install Deepy again with a C++ compiler on PATH."
        )
        return sys.modules[__name__]


def stream_offsets(sizes: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Return int64 [len(documents) + 1]: where each document starts when they are concatenated, and then the total."""
    offsets = np.zeros(len(documents) + 1, np.int64)
    offsets[1:] = _document_sizes(sizes, documents)
    return np.cumsum(offsets, out=offsets)


def pack_rows(sizes: np.ndarray, documents: np.ndarray, capacity: int, filled: int) -> tuple[np.ndarray, int]:
    """Pack whole documents, in order, into rows of `capacity` tokens. A document that does not fit opens a new row.

    `filled` is the number of tokens in a row that is already open. Returns the positions in `documents` at which a row
    opens, and the number of tokens in the last row.
    """
    starts = []
    for position, size in enumerate(_document_sizes(sizes, documents).tolist()):
        if filled == 0 or filled + size > capacity:
            starts.append(position)
            filled = 0
        filled += size
    return np.array(starts, np.int64), filled


def blend_draws(weights: np.ndarray, used: np.ndarray, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Make draws `start` to `start + count - 1` of a blend. `Blend` explains the rule.

    `used` [sources] counts each source's samples in the earlier draws. Returns two arrays of [count]: each draw's
    source, and its sample index within that source.
    """
    used = used.copy()
    sources = np.empty(count, np.int32)
    indexes = np.empty(count, np.int64)
    for draw in range(count):
        source = (weights * float(max(start + draw, 1)) - used).argmax()
        sources[draw] = source
        indexes[draw] = used[source]
        used[source] += 1
    return sources, indexes


def _document_sizes(sizes: np.ndarray, documents: np.ndarray) -> np.ndarray:
    if len(documents) and not 0 <= documents.min() <= documents.max() < len(sizes):
        raise ValueError("a document number is out of range")
    selected = sizes[documents]
    if selected.min(initial=0) < 0:
        raise ValueError("a document has a negative size")
    return selected

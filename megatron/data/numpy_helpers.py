"""The twin of helpers.cpp: its oracle in tests, and its stand-in where no compiler built it."""

import importlib
import sys
from functools import cache
from types import ModuleType

import numpy as np

from megatron.messages import notice


@cache
def index_helpers() -> ModuleType:
    """The compiled extension, or else this module."""
    try:
        return importlib.import_module("megatron.data.helpers")
    except ImportError:
        notice(
            "the C++ index helpers are not built, so numpy stands in: the same samples, indexed more slowly. "
            "To build them, install Deepy again with a C++ compiler on PATH."
        )
        return sys.modules[__name__]


def stream_offsets(sizes: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Where each of `documents` starts when they are laid end to end, and last where the stream ends."""
    offsets = np.zeros(len(documents) + 1, np.int64)
    offsets[1:] = _sizes_of(sizes, documents)
    return np.cumsum(offsets, out=offsets)


def pack_rows(sizes: np.ndarray, documents: np.ndarray, capacity: int, filled: int) -> tuple[np.ndarray, int]:
    """The positions in `documents` that open a row of `capacity` tokens, and the tokens in the last row.

    `filled` is the number of tokens in a row that is already open.
    """
    starts = []
    for position, size in enumerate(_sizes_of(sizes, documents).tolist()):
        if filled == 0 or filled + size > capacity:
            starts.append(position)
            filled = 0
        filled += size
    return np.array(starts, np.int64), filled


def blend_draws(weights: np.ndarray, used: np.ndarray, start: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The member and its sample number for `count` draws, given the samples `used` in `start` earlier ones."""
    used = used.copy()
    sources, indexes = np.empty(count, np.int32), np.empty(count, np.int64)
    for draw in range(count):
        source = (weights * float(max(start + draw, 1)) - used).argmax()
        sources[draw], indexes[draw] = source, used[source]
        used[source] += 1
    return sources, indexes


def _sizes_of(sizes: np.ndarray, documents: np.ndarray) -> np.ndarray:
    if len(documents) and not 0 <= documents.min() <= documents.max() < len(sizes):
        raise ValueError("a document number is out of range")
    chosen = sizes[documents]
    if chosen.min(initial=0) < 0:
        raise ValueError("a document has a negative size")
    return chosen

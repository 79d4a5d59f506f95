"""Reads a dataset, or a spread of it, to learn its identity and the range of its values."""

import hashlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from megatron.data.index_cache import Arrays, IndexCache
from megatron.data.indexed import IndexedDataset

# Checkpoints store fingerprints, so these three numbers are part of their format.
HASHED_WHOLE_TOKENS = 1 << 24
WINDOWS = 128
WINDOW_TOKENS = 1 << 12

CACHED_TOKENS = 1 << 22
BLOCK_TOKENS = 1 << 20


class Survey(NamedTuple):
    fingerprint: str
    """Of every document's length, and of the tokens: all in a small dataset, evenly spread windows in a large one."""
    smallest: int
    largest: int


def survey(dataset: IndexedDataset, cache: IndexCache, *, scan_all: bool) -> Survey:
    """`scan_all` takes the range of values from every token, also in a large dataset."""
    small = dataset.token_count <= HASHED_WHOLE_TOKENS

    def build() -> Arrays:
        content = hashlib.sha256(np.ascontiguousarray(dataset.sizes, "<i4").data)
        extremes = []
        for block in blocks(dataset) if small else windows(dataset):
            content.update(block.astype("<i4").data)
            extremes += [block.min(), block.max()]
        if scan_all and not small:
            extremes += [value for block in blocks(dataset) for value in (block.min(), block.max())]
        return np.frombuffer(content.digest(), np.uint8), np.array([min(extremes or [0]), max(extremes or [0])])

    inputs = ("survey", file_versions(dataset), scan_all or small)
    content, (smallest, largest) = cache.get(inputs, build, worth_keeping=dataset.token_count >= CACHED_TOKENS)
    return Survey(content.tobytes().hex()[:32], int(smallest), int(largest))


def file_versions(dataset: IndexedDataset) -> list[tuple[object, ...]]:
    """Changes whenever either file is written to or replaced."""
    paths = [os.path.realpath(f"{dataset.prefix}.{ending}") for ending in ("bin", "idx")]
    stats = zip(paths, map(os.stat, paths), strict=True)
    return [(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def blocks(dataset: IndexedDataset) -> Iterator[np.ndarray]:
    """All tokens, a block at a time."""
    return _read(dataset, range(0, dataset.token_count, BLOCK_TOKENS), BLOCK_TOKENS)


def windows(dataset: IndexedDataset) -> Iterator[np.ndarray]:
    """Short runs of tokens, evenly spread from the first token to the last."""
    last = dataset.token_count - WINDOW_TOKENS
    if last < WINDOWS * WINDOW_TOKENS:
        return blocks(dataset)
    return _read(dataset, [last * number // (WINDOWS - 1) for number in range(WINDOWS)], WINDOW_TOKENS)


def last_tokens(dataset: IndexedDataset, documents: int) -> np.ndarray:
    """The token that ends each of the first so many documents, empty ones aside."""
    sizes = dataset.sizes[:documents]
    ends = np.cumsum(sizes[sizes > 0], dtype=np.int64)
    return np.array(list(_read(dataset, (ends - 1).tolist(), 1))).ravel()


def _read(dataset: IndexedDataset, starts: range | list[int], length: int) -> Iterator[np.ndarray]:
    # Read, not mapped: pages of a mapping would stay in the process's resident memory.
    width = dataset.dtype.itemsize
    with open(f"{dataset.prefix}.bin", "rb") as file:
        for start in starts:
            file.seek(start * width)
            yield np.frombuffer(file.read(min(length, dataset.token_count - start) * width), dataset.dtype)

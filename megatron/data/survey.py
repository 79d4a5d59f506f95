"""Reads a dataset, or a spread of it, to learn its identity and the range of its values."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from megatron.data.digests import Digests, dataset_files, file_stamp, joint_digest
from megatron.data.index_cache import Arrays, IndexCache
from megatron.data.indexed import IndexedDataset
from megatron.data.watched_file import WatchedFile

# These three numbers are part of version 1 of the data position.
HASHED_WHOLE_TOKENS = 1 << 24
WINDOWS = 128
WINDOW_TOKENS = 1 << 12

CACHED_TOKENS = 1 << 22
BLOCK_TOKENS = 1 << 20


class Survey(NamedTuple):
    digest: str
    """Of every byte of the dataset."""
    smallest: int
    largest: int


def survey_all(datasets: Sequence[IndexedDataset], digests: Digests, *, scan_all: bool) -> dict[str, Survey]:
    """By prefix. From here on, `check_unchanged` notices a write to a dataset.

    `scan_all` takes the range of values from every token, and has a file that is touched read again in full. In a
    large corpus, that would hold up training for hours.
    """
    watched = {path: WatchedFile(path) for dataset in datasets for path in dataset_files(dataset.prefix)}
    by_file = digests.of_files(list(watched))
    if scan_all:
        in_loaders = Digests(digests.cache)  # a forked process cannot use its parent's store
        for path, file in watched.items():
            file.compare_whole(in_loaders, by_file[path])
    surveys = {}
    for dataset in datasets:
        dataset.watched = [watched[path] for path in dataset_files(dataset.prefix)]
        surveys[dataset.prefix] = _survey(dataset, joint_digest(dataset.prefix, by_file), digests.cache, scan_all)
    return surveys


def _survey(dataset: IndexedDataset, content: str, cache: IndexCache, scan_all: bool) -> Survey:
    scan_all = scan_all or dataset.token_count <= HASHED_WHOLE_TOKENS

    def build() -> Arrays:
        parts = blocks(dataset) if scan_all else windows(dataset)
        extremes = [value for part in parts for value in (part.min(), part.max())] or [0]
        return (np.array([min(extremes), max(extremes)]),)

    inputs = ("range", content, scan_all)
    ((smallest, largest),) = cache.get(inputs, build, worth_keeping=dataset.token_count >= CACHED_TOKENS)
    return Survey(content, int(smallest), int(largest))


def fingerprint_v1(dataset: IndexedDataset, cache: IndexCache) -> str:
    """How a data position of version 1 knows a dataset: by its lengths, and all tokens or evenly spread windows."""

    def build() -> Arrays:
        content = hashlib.sha256(np.ascontiguousarray(dataset.sizes, "<i4").data)
        for block in blocks(dataset) if dataset.token_count <= HASHED_WHOLE_TOKENS else windows(dataset):
            content.update(block.astype("<i4").data)
        return (np.frombuffer(content.digest(), np.uint8),)

    inputs = ("fingerprint", [file_stamp(path) for path in dataset_files(dataset.prefix)])
    (content,) = cache.get(inputs, build, worth_keeping=dataset.token_count >= CACHED_TOKENS)
    return content.tobytes().hex()[:32]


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

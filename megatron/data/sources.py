"""Reads a dataset, or a spread of it, to learn its identity and the range of its values.

The opened documents that a split draws from.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron.data.digests import Digests, WatchedFile, dataset_files, file_stamp, joint_digest
from megatron.data.index_cache import Arrays, IndexCache, digest
from megatron.data.indexed import IndexedDataset
from megatron.data.position import FORMAT_VERSION

# These three numbers are part of version 1 of the data position.
HASHED_WHOLE_TOKENS = 1 << 24
WINDOWS = 128
WINDOW_TOKENS = 1 << 12

CACHED_TOKENS = 1 << 22
BLOCK_TOKENS = 1 << 20


class DatasetScan(NamedTuple):
    digest: str
    """Of every byte of the dataset."""
    smallest: int
    largest: int


def scan_datasets(datasets: Sequence[IndexedDataset], digests: Digests, *, scan_all: bool) -> dict[str, DatasetScan]:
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


def _survey(dataset: IndexedDataset, content: str, cache: IndexCache, scan_all: bool) -> DatasetScan:
    scan_all = scan_all or dataset.token_count <= HASHED_WHOLE_TOKENS

    def build() -> Arrays:
        parts = iter_blocks(dataset) if scan_all else iter_windows(dataset)
        extremes = [value for part in parts for value in (part.min(), part.max())] or [0]
        return (np.array([min(extremes), max(extremes)]),)

    inputs = ("range", content, scan_all)
    ((smallest, largest),) = cache.get(inputs, build, worth_keeping=dataset.token_count >= CACHED_TOKENS)
    return DatasetScan(content, int(smallest), int(largest))


def fingerprint_v1(dataset: IndexedDataset, cache: IndexCache) -> str:
    """How a data position of version 1 knows a dataset: by its lengths, and all tokens or evenly spread windows."""

    def build() -> Arrays:
        content = hashlib.sha256(np.ascontiguousarray(dataset.sizes, "<i4").data)
        for block in iter_blocks(dataset) if dataset.token_count <= HASHED_WHOLE_TOKENS else iter_windows(dataset):
            content.update(block.astype("<i4").data)
        return (np.frombuffer(content.digest(), np.uint8),)

    inputs = ("fingerprint", [file_stamp(path) for path in dataset_files(dataset.prefix)])
    (content,) = cache.get(inputs, build, worth_keeping=dataset.token_count >= CACHED_TOKENS)
    return content.tobytes().hex()[:32]


def iter_blocks(dataset: IndexedDataset) -> Iterator[np.ndarray]:
    """All tokens, a block at a time."""
    return _read(dataset, range(0, dataset.token_count, BLOCK_TOKENS), BLOCK_TOKENS)


def iter_windows(dataset: IndexedDataset) -> Iterator[np.ndarray]:
    """Short runs of tokens, evenly spread from the first token to the last."""
    last = dataset.token_count - WINDOW_TOKENS
    if last < WINDOWS * WINDOW_TOKENS:
        return iter_blocks(dataset)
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


IGNORED_LABEL = -100
ANY_LENGTH = 2**31 - 1


@dataclass(frozen=True)
class Source:
    """Some documents of one dataset."""

    name: str
    """The path as the config gives it."""
    tokens: IndexedDataset
    labels: IndexedDataset | None
    documents: range
    token_survey: DatasetScan
    label_survey: DatasetScan | None
    rejected: "Source | None" = None
    """The other side of each pair."""
    rewards: IndexedDataset | None = None
    reference: IndexedDataset | None = None
    """Precomputed log-probabilities."""
    examples: bool = False
    """Whether each document is an example that Deepy wrote. One that is too long loses its prompt's middle."""
    as_gpt_neox: bool = False
    """Whether the dataset may be GPT-NeoX's, and so must give GPT-NeoX's samples."""
    version: int = FORMAT_VERSION
    """That of the data position with which the run began to read it. Version 1 takes no document for an example, reads
    all datasets as GPT-NeoX's, and has its own rules for raw text."""
    token_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_count", int(self.sizes.sum(dtype=np.int64)))

    @property
    def sizes(self) -> np.ndarray:
        return self.tokens.sizes[self.documents.start : self.documents.stop]

    @cached_property
    def fingerprint(self) -> str:
        """Stands for all of its content."""
        labels = self.label_survey and self.label_survey.digest
        rejected = None if self.rejected is None else self.rejected.fingerprint
        return self._fingerprint(self.token_survey.digest, labels, rejected)

    def fingerprint_v1(self, cache: IndexCache) -> str:
        labels = None if self.labels is None else fingerprint_v1(self.labels, cache)
        rejected = None if self.rejected is None else self.rejected.fingerprint_v1(cache)
        return self._fingerprint(fingerprint_v1(self.tokens, cache), labels, rejected)

    def _fingerprint(self, tokens: str, labels: str | None, rejected: str | None) -> str:
        more = [] if rejected is None else [rejected]
        more += [] if self.rewards is None else [hashlib.sha256(np.packbits(self.rewards.tokens > 0).data).hexdigest()]
        return digest(tokens, labels, self.documents.start, self.documents.stop, *more)

    def fitting(self, capacity: int, allow_chopped: bool) -> np.ndarray:
        """For each document, whether a sample of whole documents can hold it."""
        fits = (self.sizes > 0) & (allow_chopped | (self.sizes <= capacity))
        return fits if self.rejected is None else fits & self.rejected.fitting(capacity, allow_chopped)

    def labelled(self, capacity: int, cache: IndexCache) -> np.ndarray:
        """As `has_label`, but of a pair, both sides must have one. An example's response is never cut off."""
        capacity = ANY_LENGTH if self.examples else capacity
        found = self.has_label(capacity, cache)
        return found if self.rejected is None else found & self.rejected.has_label(capacity, cache)

    def has_label(self, capacity: int, cache: IndexCache) -> np.ndarray:
        """For each document, whether any of its first `capacity` tokens has a label."""
        labels = self.labels
        if labels is None or self.label_survey is None:
            return np.ones(len(self.documents), bool)
        inputs = ("first label", self.label_survey.digest)
        (first,) = cache.get(inputs, lambda: (_first_labels(labels),), worth_keeping=labels.token_count >= 1 << 22)
        return first[self.documents.start : self.documents.stop] < np.minimum(self.sizes, capacity)


@dataclass(frozen=True)
class SplitSources:
    """The sources of one split."""

    sources: list[Source]
    weights: list[float]
    """They add up to 1."""
    weights_chosen: bool
    """Whether the config says anything about them."""
    copies: tuple[int, ...] = ()
    """For each source, how many entries of the config's list it stands for. See `with_repeats_joined`."""

    @property
    def drawn(self) -> list[Source]:
        return [source for source, weight in zip(self.sources, self.weights, strict=True) if weight]

    def with_repeats_joined(self) -> "SplitSources":
        """A dataset that is listed twice would give each sample twice in a row. Its first entry takes both weights."""
        weights = [0.0] * len(self.sources)
        copies = [0] * len(self.sources)
        firsts: dict[str, int] = {}
        for number, source in enumerate(self.sources):
            first = number
            if not source.as_gpt_neox:
                first = firsts.setdefault(source.fingerprint, number)
            if self.weights[number]:
                weights[first] += self.weights[number]
                copies[first] += 1
        return replace(self, weights=weights, copies=tuple(copies))


def _first_labels(labels: IndexedDataset) -> np.ndarray:
    """For each document, the distance from its start to the next token with a label."""
    starts = np.cumsum(labels.sizes, dtype=np.int64) - labels.sizes
    distances = np.full(len(labels), np.iinfo(np.int64).max)
    done = offset = 0
    for block in iter_blocks(labels):
        labelled = offset + np.flatnonzero(block != IGNORED_LABEL)
        if len(labelled):
            stop = int(starts.searchsorted(labelled[-1], "right"))
            distances[done:stop] = labelled[labelled.searchsorted(starts[done:stop])] - starts[done:stop]
            done = stop
        offset += len(block)
    return distances

"""Sources: the opened datasets that a split draws its samples from.

A `Source` is a range of one dataset's documents, together with their labels and any preference data. Each dataset is
scanned when it is opened, for its digest and its range of token ids. A source is identified by a fingerprint of its
content and never by its path, so data can be moved between runs.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron.data.digests import Digests, WatchedFile, combine_file_digests, dataset_files, file_stamp
from megatron.data.index_cache import Arrays, IndexCache, digest
from megatron.data.indexed import IGNORED_LABEL, IndexedDataset
from megatron.data.position import FORMAT_VERSION, DataPosition, SourceRecord

ANY_LENGTH = 2**31 - 1  # a capacity that no document exceeds

# A dataset of more tokens than this is sampled in evenly spread windows. These three numbers decide `fingerprint_v1`,
# so they are part of version 1 of the data position.
HASHED_WHOLE_TOKENS = 1 << 24
WINDOWS = 128
WINDOW_TOKENS = 1 << 12

CACHED_TOKENS = 1 << 22  # what a scan of a smaller dataset finds is not cached
BLOCK_TOKENS = 1 << 20


class DatasetScan(NamedTuple):
    digest: str
    """A hash of every byte of the dataset."""
    smallest: int
    largest: int
    """The range of its values. For a large corpus, it is that of a sample."""


@dataclass(frozen=True)
class Source:
    """A range of documents in one dataset."""

    name: str
    """The path as the config gives it."""
    tokens: IndexedDataset
    labels: IndexedDataset | None
    documents: range
    token_scan: DatasetScan
    label_scan: DatasetScan | None
    rejected: "Source | None" = None
    """The rejected side of each preference pair. This source is then the chosen side."""
    rewards: IndexedDataset | None = None
    reference: IndexedDataset | None = None
    """The reference model's precomputed log-probabilities."""
    examples: bool = False
    """Whether each document is a fine-tuning example that Deepy wrote. A long one loses the middle of its prompt."""
    as_gpt_neox: bool = False
    """Whether the dataset may be GPT-NeoX's, and so must give GPT-NeoX's samples."""
    version: int = FORMAT_VERSION
    """The version of the data position under which the run began to read this source. Version 1 treats no document as
    an example, reads all datasets as GPT-NeoX's, and has its own rules for raw text."""
    token_count: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "token_count", int(self.sizes.sum(dtype=np.int64)))

    @property
    def sizes(self) -> np.ndarray:
        """int32 [docs]: the lengths of this source's documents."""
        return self.tokens.sizes[self.documents.start : self.documents.stop]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the source's tokens, labels, preference data and range of documents."""
        labels = None if self.label_scan is None else self.label_scan.digest
        rejected = None if self.rejected is None else self.rejected.fingerprint
        return self._combine_digests(self.token_scan.digest, labels, rejected)

    def fingerprint_v1(self, cache: IndexCache) -> str:
        """Return the fingerprint by which a data position of version 1 knows this source."""
        labels = None if self.labels is None else _dataset_digest_v1(self.labels, cache)
        rejected = None if self.rejected is None else self.rejected.fingerprint_v1(cache)
        return self._combine_digests(_dataset_digest_v1(self.tokens, cache), labels, rejected)

    def fits(self, capacity: int, allow_chopped: bool) -> np.ndarray:
        """Return bool [docs]: whether a row of whole documents can take each one. Both sides of a pair must fit."""
        fits = self.sizes > 0
        if not allow_chopped:
            fits &= self.sizes <= capacity
        if self.rejected is not None:
            fits &= self.rejected.fits(capacity, allow_chopped)
        return fits

    def keeps_a_label(self, capacity: int, cache: IndexCache) -> np.ndarray:
        """Return bool [docs]: whether each document, or both sides of each pair, has a label left after truncation."""
        if self.examples:
            capacity = ANY_LENGTH  # truncation never removes an example's whole response
        keeps = self.has_label(capacity, cache)
        if self.rejected is not None:
            keeps &= self.rejected.has_label(capacity, cache)
        return keeps

    def has_label(self, capacity: int, cache: IndexCache) -> np.ndarray:
        """Return bool [docs]: whether any of each document's first `capacity` tokens has a label."""
        labels = self.labels
        if labels is None or self.label_scan is None:
            return np.ones(len(self.documents), bool)
        key = ("first label", self.label_scan.digest)
        is_large = labels.token_count >= CACHED_TOKENS
        (distances,) = cache.get(key, lambda: (_distances_to_first_label(labels),), worth_keeping=is_large)
        return distances[self.documents.start : self.documents.stop] < np.minimum(self.sizes, capacity)

    def _combine_digests(self, tokens: str, labels: str | None, rejected: str | None) -> str:
        parts = [tokens, labels, self.documents.start, self.documents.stop]
        if rejected is not None:
            parts.append(rejected)
        if self.rewards is not None:
            is_desirable = self.rewards.tokens > 0
            parts.append(hashlib.sha256(np.packbits(is_desirable).data).hexdigest())
        return digest(*parts)


@dataclass(frozen=True)
class SplitSources:
    """The sources of one split, and their weights in its blend."""

    sources: list[Source]
    weights: list[float]
    """They add up to 1."""
    weights_given: bool
    """Whether the config sets the weights, or asks for them to be computed."""
    copies: tuple[int, ...] = ()
    """How many entries of the config's list each source stands for. See `with_duplicates_merged`."""

    @property
    def active(self) -> list[Source]:
        """The sources whose weight is not 0."""
        return [source for source, weight in zip(self.sources, self.weights, strict=True) if weight]

    def with_duplicates_merged(self) -> "SplitSources":
        """Move the weight of a repeated source to its first entry. Two entries would give each sample twice in a row.

        GPT-NeoX's datasets stay as they are listed, since they must give its samples.
        """
        weights = [0.0] * len(self.sources)
        copies = [0] * len(self.sources)
        first_ids: dict[str, int] = {}
        for source_id, source in enumerate(self.sources):
            first_id = source_id
            if not source.as_gpt_neox:
                first_id = first_ids.setdefault(source.fingerprint, source_id)
            if self.weights[source_id]:
                weights[first_id] += self.weights[source_id]
                copies[first_id] += 1
        return replace(self, weights=weights, copies=tuple(copies))


def normalise(weights: Sequence[float]) -> list[float]:
    """Scale weights to add up to 1."""
    # Summed from the left: Python's `sum` rounds differently from 3.12 on, and the last bit decides a blend's ties.
    total = float(np.cumsum(weights, dtype=np.float64)[-1])
    return [weight / total for weight in weights]


def find_source_record(source: Source, position: DataPosition, cache: IndexCache) -> SourceRecord | None:
    """Return a stored position's record of the source with this content, or None if the run has never read it."""
    for record in position.sources:
        if record.content == source.fingerprint:
            return record
    if all(record.content for record in position.sources):
        return None
    # A record of version 1 has only its key, so compute the key that this source would have had.
    settings = [position.settings.get(key) for key in ("seq_length", "seed", "pack_impl", "allow_chopped")]
    if position.settings.get("pack_impl") == "auto":
        settings[2:] = ["packed", True]  # version 1 treats no document as an example, so `auto` packs everything
    key = digest(source.fingerprint_v1(cache), 0, *settings)
    return next((record for record in position.sources if record.key == key), None)


def scan_datasets(datasets: Sequence[IndexedDataset], digests: Digests, *, scan_all: bool) -> dict[str, DatasetScan]:
    """Hash the datasets and find their ranges of values, by prefix. From then on, `check_unchanged` detects writes.

    With `scan_all`, the range covers every token, and a file that is touched later is hashed again in full. For a large
    corpus, that would hold up training for hours.
    """
    watched = {}
    for dataset in datasets:
        for path in dataset_files(dataset.prefix):
            watched[path] = WatchedFile(path)
    by_file = digests.of_files(list(watched))
    if scan_all:
        without_store = Digests(digests.cache)  # the loader's forked workers cannot use their parent's store
        for path, file in watched.items():
            file.compare_in_full(without_store, by_file[path])
    scans = {}
    for dataset in datasets:
        dataset.change_checks = [watched[path].check for path in dataset_files(dataset.prefix)]
        content = combine_file_digests(dataset.prefix, by_file)
        scans[dataset.prefix] = _scan_values(dataset, content, digests.cache, scan_all)
    return scans


def iter_blocks(dataset: IndexedDataset) -> Iterator[np.ndarray]:
    """Yield all tokens, a block at a time."""
    return _read_runs(dataset, range(0, dataset.token_count, BLOCK_TOKENS), BLOCK_TOKENS)


def iter_windows(dataset: IndexedDataset) -> Iterator[np.ndarray]:
    """Yield short runs of tokens, evenly spread from the first token to the last. A small dataset is read whole."""
    last = dataset.token_count - WINDOW_TOKENS
    if last < WINDOWS * WINDOW_TOKENS:
        return iter_blocks(dataset)
    starts = [last * number // (WINDOWS - 1) for number in range(WINDOWS)]
    return _read_runs(dataset, starts, WINDOW_TOKENS)


def last_tokens(dataset: IndexedDataset, num_documents: int) -> np.ndarray:
    """Return the last token of each of the first `num_documents` documents, skipping empty ones."""
    sizes = dataset.sizes[:num_documents]
    ends = np.cumsum(sizes[sizes > 0], dtype=np.int64)
    return np.array(list(_read_runs(dataset, (ends - 1).tolist(), 1))).ravel()


def _read_runs(dataset: IndexedDataset, starts: Sequence[int], length: int) -> Iterator[np.ndarray]:
    # This reads the file and not its mapping, whose pages would stay in the process's resident memory.
    itemsize = dataset.dtype.itemsize
    with open(f"{dataset.prefix}.bin", "rb") as file:
        for start in starts:
            file.seek(start * itemsize)
            yield np.frombuffer(file.read(min(length, dataset.token_count - start) * itemsize), dataset.dtype)


def _scan_values(dataset: IndexedDataset, content: str, cache: IndexCache, scan_all: bool) -> DatasetScan:
    scan_all = scan_all or dataset.token_count <= HASHED_WHOLE_TOKENS

    def build() -> Arrays:
        read = iter_blocks if scan_all else iter_windows
        extremes = []
        for part in read(dataset):
            extremes += [part.min(), part.max()]
        return (np.array([min(extremes, default=0), max(extremes, default=0)]),)

    key = ("range", content, scan_all)
    ((smallest, largest),) = cache.get(key, build, worth_keeping=dataset.token_count >= CACHED_TOKENS)
    return DatasetScan(content, int(smallest), int(largest))


def _dataset_digest_v1(dataset: IndexedDataset, cache: IndexCache) -> str:
    """Hash a dataset as version 1 of the data position did: its lengths, and all of its tokens or a sample."""

    def build() -> Arrays:
        read = iter_blocks if dataset.token_count <= HASHED_WHOLE_TOKENS else iter_windows
        hasher = hashlib.sha256(np.ascontiguousarray(dataset.sizes, "<i4").data)
        for block in read(dataset):
            hasher.update(block.astype("<i4").data)
        return (np.frombuffer(hasher.digest(), np.uint8),)

    key = ("fingerprint", [file_stamp(path) for path in dataset_files(dataset.prefix)])
    (content,) = cache.get(key, build, worth_keeping=dataset.token_count >= CACHED_TOKENS)
    return content.tobytes().hex()[:32]


def _distances_to_first_label(labels: IndexedDataset) -> np.ndarray:
    """Return int64 [docs]: the distance from each document's start to the next label, which may be in a later one."""
    starts = np.cumsum(labels.sizes, dtype=np.int64) - labels.sizes
    distances = np.full(len(labels), np.iinfo(np.int64).max)
    num_done = 0
    offset = 0
    for block in iter_blocks(labels):
        labelled = offset + np.flatnonzero(block != IGNORED_LABEL)
        if len(labelled):
            # Every remaining document that starts at or before the block's last label has its next label in the block.
            stop = int(starts.searchsorted(labelled[-1], "right"))
            pending = starts[num_done:stop]
            distances[num_done:stop] = labelled[labelled.searchsorted(pending)] - pending
            num_done = stop
        offset += len(block)
    return distances

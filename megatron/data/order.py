"""A shuffle that needs no memory, so that any sample of any epoch can be looked up at once.

Which tokens make up each sample of one source.

A source is an endless stream: first GPT-NeoX's order for a given number of samples, then fresh epochs.
The first order is fixed when a run begins, so that a longer run extends the stream and never reorders it.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron.config.schema.data import DataConfig
from megatron.data.index_cache import Arrays, IndexCache
from megatron.data.numpy_helpers import index_helpers
from megatron.data.sources import Source
from megatron.data.truncation import Span, truncate_example

ROUNDS = 8
_WORD = (1 << 64) - 1


def splitmix64(*numbers: int) -> int:
    """Hash integers to 64 bits with SplitMix64's output function. Stored data positions rely on these values."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _WORD
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _WORD
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _WORD
        state ^= state >> 31
    return state


def permute(index: int, length: int, key: int) -> int:
    """Where `index` goes in the permutation of range(length) that `key` picks."""
    # A Feistel network permutes a power of four. Applying it until the result is in range permutes the range.
    half_bits = ((length - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_number in range(ROUNDS):
            left, right = right, left ^ (splitmix64(key + right * ROUNDS + round_number) & mask)
        index = left << half_bits | right
        if index < length:
            return index


# A smaller index is built in about the time that writing it takes.
CACHED_ENTRIES = 1 << 20
# What one pass over a tiny source costs in `pack_until_overflow`, in index entries.
PASS_ENTRIES = 256


class Excerpt(NamedTuple):
    document: int
    offset: int
    length: int


class Row(NamedTuple):
    excerpts: list[Excerpt]
    following: int | None = None
    """A document whose first token GPT-NeoX puts after the whole documents. It is part of the padding here."""
    cut: int = 0
    """Tokens of an overlong document that did not fit."""
    is_one_example: bool = False
    """Whether the excerpts are what stays of one overlong example."""

    @classmethod
    def of_spans(cls, document: int, spans: list[Span], size: int) -> "Row":
        kept = sum(span.length for span in spans)
        return cls([Excerpt(document, *span) for span in spans], cut=size - kept, is_one_example=True)


@dataclass(frozen=True)
class OrderRules:
    seq_length: int
    seed: int
    pack_impl: str
    allow_chopped: bool

    @classmethod
    def of(cls, source: Source, config: DataConfig, seed: int) -> "OrderRules":
        """Those of one source, with what `pack_impl: auto` means for it."""
        assert config.seq_length is not None
        if config.pack_impl != "auto":
            pack_impl = config.pack_impl
        elif not source.examples:
            pack_impl = "packed"
        else:
            pack_impl = "pack_until_overflow" if config.document_masking else "unpacked"
        return cls(config.seq_length, seed, pack_impl, config.allow_chopped)


class IndexCost(NamedTuple):
    epochs: int
    entries: int


class PackedOrder:
    """Documents laid end to end and cut every `seq_length` tokens."""

    def __init__(self, source: Source, rules: OrderRules, requested: int, cache: IndexCache) -> None:
        self._source, self._rules, self._cache = source, rules, cache
        tokens, width = source.token_count, rules.seq_length
        self._epochs = -(-(requested * width + 1) // tokens) if requested else 0
        self.first_length = max(self._epochs * tokens - 1, 0) // width
        self.epoch_length = -(-tokens // width)

    def cost(self) -> IndexCost:
        return IndexCost(self._epochs, self._epochs * len(self._source.documents) + self.first_length)

    def epochs_in(self, samples: float) -> float:
        return samples * self._rules.seq_length / self._source.token_count

    def prepare(self, samples: int) -> None:
        """Build the indexes that the first `samples` samples need, so that loader processes share them."""
        if self.first_length:
            _ = self._first
        if samples > self.first_length:
            _ = self._ring

    def row(self, index: int) -> Row:
        width = self._rules.seq_length
        if index < self.first_length:
            documents, offsets, shuffle = self._first
            return _stretch(documents, offsets, int(shuffle[index]) * width, width + 1)
        epoch, place = divmod(index - self.first_length, self.epoch_length)
        key = splitmix64(self._rules.seed, epoch)
        # Each epoch cuts the ring of documents at other places.
        start = splitmix64(key) + permute(place, self.epoch_length, key) * width
        documents, offsets = self._ring
        return _stretch(documents, offsets, start % self._source.token_count, width + 1)

    @cached_property
    def _first(self) -> Arrays:
        def build() -> Arrays:
            random = np.random.RandomState(self._rules.seed)
            documents = np.tile(_numbers(self._source.documents), self._epochs)
            random.shuffle(documents)
            offsets = index_helpers().stream_offsets(self._source.tokens.sizes, documents)
            return documents, offsets, _shuffled(self.first_length, random)

        inputs = ("packed", self._source.fingerprint, self._rules, self._epochs)
        return self._cache.get(inputs, build, worth_keeping=self.cost().entries >= CACHED_ENTRIES)

    @cached_property
    def _ring(self) -> Arrays:
        def build() -> Arrays:
            documents = _numbers(self._source.documents)
            _fresh_random(self._rules).shuffle(documents)
            return documents, index_helpers().stream_offsets(self._source.tokens.sizes, documents)

        inputs = ("ring", self._source.fingerprint, self._rules.seed)
        return self._cache.get(inputs, build, worth_keeping=len(self._source.documents) >= CACHED_ENTRIES)


class SinglePassOrder:
    """Documents end to end in the file's order, cut every `seq_length` tokens. The last sample may be short."""

    def __init__(self, source: Source, rules: OrderRules) -> None:
        self._tokens, self._rules = source.token_count, rules
        self._documents = _numbers(source.documents)
        self._offsets = index_helpers().stream_offsets(source.tokens.sizes, self._documents)
        self.epoch_length = -(-(self._tokens - 1) // rules.seq_length)

    def row(self, index: int) -> Row:
        """Shuffled, so that the first few are spread over the whole source."""
        width = self._rules.seq_length
        start = permute(index, self.epoch_length, splitmix64(self._rules.seed)) * width
        return _stretch(self._documents, self._offsets, start, min(width + 1, self._tokens - start))


class WholeDocumentOrder:
    """Whole documents: as many as fit in a sample (`pack_until_overflow`), or one (`unpacked`)."""

    def __init__(self, source: Source, rules: OrderRules, requested: int, cache: IndexCache) -> None:
        self._source, self._rules, self._requested, self._cache = source, rules, requested, cache
        self._packs = rules.pack_impl == "pack_until_overflow"
        self._capacity = rules.seq_length + 1
        self._usable = usable_documents(source, rules, cache)

    @property
    def first_length(self) -> int:
        """GPT-NeoX's samples, and then the rest of the pass that they end in, so that no document is passed over."""
        if not self._requested:
            return 0
        if self._packs:
            return len(self._first[1])
        return math.ceil(self._requested / len(self._in_file_order)) * len(self._in_file_order)

    @property
    def epoch_length(self) -> int:
        return len(self._packing[1]) - 1 if self._packs else len(self._in_file_order)

    def cost(self) -> IndexCost:
        if not self._packs:
            return IndexCost(math.ceil(self._requested / len(self._in_file_order)), self._requested)
        tokens = np.minimum(self._source.sizes, self._capacity).sum(dtype=np.int64, where=self._usable)
        passes = math.ceil(self._requested * self._capacity / int(tokens))
        return IndexCost(passes, self._requested + passes * max(len(self._usable), PASS_ENTRIES))

    def epochs_in(self, samples: float) -> float:
        if self._packs and self._requested:
            return samples / self.first_length * len(self._first[0]) / len(self._in_file_order)
        return samples / self.epoch_length

    def prepare(self, samples: int) -> None:
        """Build the indexes that the first `samples` samples need, so that loader processes share them."""
        if self._requested:
            _ = self._first
        if samples > self.first_length:
            _ = self.epoch_length

    def row(self, index: int) -> Row:
        if index < self.first_length:
            return self._first_packed_row(index) if self._packs else self._first_single_row(index)
        epoch, place = divmod(index - self.first_length, self.epoch_length)
        row = permute(place, self.epoch_length, splitmix64(self._rules.seed, epoch))
        if not self._packs:
            return self._row(self._in_file_order, row, row + 1)
        documents, starts = self._packing
        return self._row(documents, int(starts[row]), int(starts[row + 1]))

    def _first_packed_row(self, index: int) -> Row:
        documents, starts, shuffle = self._first
        last = self._requested - 1
        row = int(shuffle[index]) if index <= last else index - 1
        if index <= last and row == last:
            # GPT-NeoX cannot read its last row and serves item 0 instead. The row itself follows the order's end.
            row = int(shuffle[0])
        return self._row(documents, int(starts[row]), int(starts[row + 1]))

    def _first_single_row(self, index: int) -> Row:
        if index < self._requested:
            row = int(self._first[0][index])
        else:
            rest = self.first_length - self._requested
            row = self._requested + permute(index - self._requested, rest, splitmix64(self._rules.seed))
        row %= len(self._in_file_order)
        return self._row(self._in_file_order, row, row + 1)

    def _row(self, documents: np.ndarray, start: int, stop: int) -> Row:
        sizes = self._source.tokens.sizes
        whole = [(document, int(sizes[document])) for document in documents[start:stop].tolist()]
        document, size = whole[0]  # one that is too long fills a row alone
        labels = self._source.labels
        if size > self._capacity and self._source.examples and labels is not None:
            return Row.of_spans(document, truncate_example(labels[document], self._capacity), size)
        excerpts = [Excerpt(document, 0, min(size, self._capacity)) for document, size in whole]
        cut = sum(max(size - self._capacity, 0) for _, size in whole)
        return Row(excerpts, int(documents[stop % len(documents)]), cut)

    @cached_property
    def _in_file_order(self) -> np.ndarray:
        return _numbers(self._source.documents)[self._usable]

    @cached_property
    def _first(self) -> Arrays:
        def build() -> Arrays:
            random = np.random.RandomState(self._rules.seed)
            shuffle = _shuffled(self._requested, random)
            return (*self._pack(random, self._requested), shuffle) if self._packs else (shuffle,)

        inputs = ("whole", self._source.fingerprint, self._source.examples, self._rules, self._requested)
        return self._cache.get(inputs, build, worth_keeping=self.cost().entries >= CACHED_ENTRIES)

    @cached_property
    def _packing(self) -> Arrays:
        inputs = ("packing", self._source.fingerprint, self._source.examples, self._rules)
        large = len(self._usable) >= CACHED_ENTRIES
        return self._cache.get(inputs, lambda: self._pack(_fresh_random(self._rules), 1), worth_keeping=large)

    def _pack(self, random: np.random.RandomState, least_rows: int) -> Arrays:
        """Whole shuffled passes over the documents, and where each row starts among them, with an end mark."""
        order, first = _numbers(self._source.documents), self._source.documents.start
        passes: list[np.ndarray] = []
        starts, rows, filled = [], 0, 0
        while rows < least_rows:
            random.shuffle(order)
            kept = order[self._usable[order - first]]
            opened, filled = index_helpers().pack_rows(self._source.tokens.sizes, kept, self._capacity, filled)
            starts.append(opened + len(passes) * len(kept))
            passes.append(kept)
            rows += len(opened)
        documents = np.concatenate(passes)
        return documents, np.concatenate([*starts, [len(documents)]])


Order = PackedOrder | WholeDocumentOrder


def build_order(source: Source, rules: OrderRules, requested: int, cache: IndexCache) -> Order:
    """`requested` is the sample count that GPT-NeoX's order is built for. With 0, fresh epochs start at once."""
    return (PackedOrder if rules.pack_impl == "packed" else WholeDocumentOrder)(source, rules, requested, cache)


def usable_documents(source: Source, rules: OrderRules, cache: IndexCache) -> np.ndarray:
    """For each of the source's documents, whether samples are made of it."""
    capacity = rules.seq_length + 1
    usable = source.fitting(capacity, rules.allow_chopped or rules.pack_impl == "packed")
    return usable & source.labelled(capacity, cache) if rules.pack_impl == "unpacked" else usable


def _stretch(documents: np.ndarray, offsets: np.ndarray, start: int, missing: int) -> Row:
    """`missing` tokens from `start` on, in a ring of documents that begin at `offsets`."""
    position = int(offsets.searchsorted(start, "right")) - 1
    offset = start - int(offsets[position])
    excerpts = []
    while missing:
        if length := min(int(offsets[position + 1] - offsets[position]) - offset, missing):
            excerpts.append(Excerpt(int(documents[position]), offset, length))
        position, offset, missing = (position + 1) % len(documents), 0, missing - length
    return Row(excerpts)


def _numbers(documents: range) -> np.ndarray:
    return np.arange(documents.start, documents.stop, dtype=np.int32)


def _shuffled(length: int, random: np.random.RandomState) -> np.ndarray:
    numbers = np.arange(length, dtype=np.uint32 if length < 1 << 32 else np.int64)
    random.shuffle(numbers)
    return numbers


def _fresh_random(rules: OrderRules) -> np.random.RandomState:
    # numpy promises the same numbers for ever from RandomState alone.
    return np.random.RandomState([rules.seed, 1])

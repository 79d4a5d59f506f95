"""The sample order: which tokens make up the n-th sample of one source.

A source is an endless stream in two phases. The *initial order* is GPT-NeoX's, built for the number of samples that the
run asks for when it begins. *Fresh epochs* follow it. A run that is later made longer therefore extends the stream, and
never reorders it.

The initial order of packed text
--------------------------------
As in GPT-NeoX, the documents of all epochs are shuffled together and concatenated. The result is cut into windows of
`seq_length + 1` tokens that overlap by one, and the windows are shuffled. Three arrays describe that:

    documents  [epochs * docs]      the documents in stream order (GPT-NeoX's `doc_idx`)
    offsets    [epochs * docs + 1]  where each of them starts in the stream
    shuffle    [samples]            the window that each sample reads (GPT-NeoX's `shuffle_idx`)

GPT-NeoX also stores the document and offset at which each window starts, as `sample_idx`. Here, a binary search in
`offsets` finds them. For example, with one epoch of documents of 3, 5 and 4 tokens, and a `seq_length` of 4:

    documents = [2, 0, 1]    offsets = [0, 4, 7, 12]    shuffle = [1, 0]

    stream      2 2 2 2 0 0 0 1 1 1 1 1
    window 0    - - - - -                  sample 1: document 2, and the first token of document 0
    window 1            - - - - -          sample 0: document 0, and the first two tokens of document 1

Fresh epochs
------------
These need no index that grows with the run. The documents are shuffled once, and `permute` computes each epoch's
shuffle of the samples on demand.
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

# An index with fewer entries is not cached: building it takes about as long as writing it.
CACHED_ENTRIES = 1 << 20
# The least that one pass over a source costs under `pack_until_overflow`, in index entries.
PASS_ENTRIES = 256

_FEISTEL_ROUNDS = 8
_UINT64_MASK = (1 << 64) - 1


class Excerpt(NamedTuple):
    """A run of tokens in a dataset."""

    document: int
    offset: int
    length: int


class Row(NamedTuple):
    """Where the tokens of one sample are: at most `seq_length + 1` in all."""

    excerpts: list[Excerpt]
    following: int | None = None
    """The document whose first token GPT-NeoX appends to a row of whole documents. Here it is part of the padding."""
    cut: int = 0
    """The number of tokens lost to truncation."""
    is_one_example: bool = False
    """Whether the excerpts are the parts of one truncated example, and not separate documents."""

    @classmethod
    def of_spans(cls, document: int, spans: list[Span], size: int) -> "Row":
        """Return the row of an example of `size` tokens that is truncated to `spans`."""
        kept = sum(span.length for span in spans)
        return cls([Excerpt(document, *span) for span in spans], cut=size - kept, is_one_example=True)


@dataclass(frozen=True)
class OrderRules:
    """The settings that decide one source's order.

    Cache keys and validation fingerprints hash this class's `repr`, so its name and fields must not change.
    """

    seq_length: int
    seed: int
    pack_impl: str
    allow_chopped: bool

    @classmethod
    def of(cls, source: Source, config: DataConfig, seed: int) -> "OrderRules":
        """Return a source's rules, with `pack_impl: auto` resolved for it."""
        assert config.seq_length is not None
        if config.pack_impl != "auto":
            pack_impl = config.pack_impl
        elif not source.examples:
            pack_impl = "packed"
        elif config.document_masking:
            pack_impl = "pack_until_overflow"
        else:
            pack_impl = "unpacked"
        return cls(config.seq_length, seed, pack_impl, config.allow_chopped)


class IndexCost(NamedTuple):
    """The size of an initial order, known without building it."""

    epochs: int
    entries: int


class PackedOrder:
    """`pack_impl: packed`: documents are concatenated, and cut every `seq_length` tokens."""

    def __init__(self, source: Source, rules: OrderRules, requested: int, cache: IndexCache) -> None:
        self._source = source
        self._rules = rules
        self._cache = cache
        self._initial_epochs = 0
        if requested:
            # The last sample needs one more token, as its last label.
            self._initial_epochs = _ceil_div(requested * rules.seq_length + 1, source.token_count)
        self.initial_length = max(self._initial_epochs * source.token_count - 1, 0) // rules.seq_length
        self.epoch_length = _ceil_div(source.token_count, rules.seq_length)

    def cost(self) -> IndexCost:
        entries = self._initial_epochs * len(self._source.documents) + self.initial_length
        return IndexCost(self._initial_epochs, entries)

    def epochs_in(self, num_samples: float) -> float:
        """Return how many passes over the source this many samples make."""
        return num_samples * self._rules.seq_length / self._source.token_count

    def prepare(self, num_samples: int) -> None:
        """Build the indices that the first `num_samples` samples need, so that the loader's workers share them."""
        if self.initial_length:
            _ = self._initial_index
        if num_samples > self.initial_length:
            _ = self._ring_index

    def row(self, index: int) -> Row:
        seq_length = self._rules.seq_length
        if index < self.initial_length:
            documents, offsets, shuffle = self._initial_index
            return _slice_stream(documents, offsets, int(shuffle[index]) * seq_length, seq_length + 1)
        # A fresh epoch treats the documents as a ring. Its windows begin at a random token, so each epoch cuts the
        # documents at other places.
        epoch, index_in_epoch = divmod(index - self.initial_length, self.epoch_length)
        key = splitmix64(self._rules.seed, epoch)
        start = splitmix64(key) + permute(index_in_epoch, self.epoch_length, key) * seq_length
        documents, offsets = self._ring_index
        return _slice_stream(documents, offsets, start % self._source.token_count, seq_length + 1)

    @cached_property
    def _initial_index(self) -> Arrays:
        """`documents`, `offsets` and `shuffle`. The random draws are GPT-NeoX's, in its order."""

        def build() -> Arrays:
            rng = np.random.RandomState(self._rules.seed)
            documents = np.tile(_document_ids(self._source), self._initial_epochs)
            rng.shuffle(documents)
            offsets = index_helpers().stream_offsets(self._source.tokens.sizes, documents)
            return documents, offsets, _shuffle_index(self.initial_length, rng)

        key = ("packed", self._source.fingerprint, self._rules, self._initial_epochs)
        return self._cache.get(key, build, worth_keeping=self.cost().entries >= CACHED_ENTRIES)

    @cached_property
    def _ring_index(self) -> Arrays:
        """`documents` [docs] and `offsets` [docs + 1], for all fresh epochs."""

        def build() -> Arrays:
            documents = _document_ids(self._source)
            _fresh_epoch_rng(self._rules).shuffle(documents)
            return documents, index_helpers().stream_offsets(self._source.tokens.sizes, documents)

        key = ("ring", self._source.fingerprint, self._rules.seed)
        return self._cache.get(key, build, worth_keeping=len(self._source.documents) >= CACHED_ENTRIES)


class SinglePassOrder:
    """One pass over packed text, for validation. Documents stay in file order, and the last window may be short."""

    def __init__(self, source: Source, rules: OrderRules) -> None:
        self._num_tokens = source.token_count
        self._rules = rules
        self._documents = _document_ids(source)
        self._offsets = index_helpers().stream_offsets(source.tokens.sizes, self._documents)
        self.epoch_length = _ceil_div(self._num_tokens - 1, rules.seq_length)

    def row(self, index: int) -> Row:
        seq_length = self._rules.seq_length
        # The windows are shuffled, so that the first few are spread over the whole source.
        start = permute(index, self.epoch_length, splitmix64(self._rules.seed)) * seq_length
        return _slice_stream(self._documents, self._offsets, start, min(seq_length + 1, self._num_tokens - start))


class WholeDocumentOrder:
    """Samples of whole documents: as many as fit (`pack_until_overflow`), or one each (`unpacked`).

    A packing is two arrays, `documents` and `starts` [rows + 1]. Row r holds `documents[starts[r] : starts[r + 1]]`.
    """

    def __init__(self, source: Source, rules: OrderRules, requested: int, cache: IndexCache) -> None:
        self._source = source
        self._rules = rules
        self._requested = requested
        self._cache = cache
        self._is_packing = rules.pack_impl == "pack_until_overflow"
        self._capacity = rules.seq_length + 1
        self._is_usable = usable_documents(source, rules, cache)

    @property
    def initial_length(self) -> int:
        """GPT-NeoX's samples, and then the rest of the pass that they end in, so that no document is skipped."""
        if not self._requested:
            return 0
        if self._is_packing:
            _, starts, _ = self._initial_index
            return len(starts)  # one more than the rows, because one is served twice: see `_initial_packed_row`
        return math.ceil(self._requested / len(self._usable_ids)) * len(self._usable_ids)

    @property
    def epoch_length(self) -> int:
        if self._is_packing:
            _, starts = self._epoch_packing
            return len(starts) - 1
        return len(self._usable_ids)

    def cost(self) -> IndexCost:
        if not self._is_packing:
            return IndexCost(math.ceil(self._requested / len(self._usable_ids)), self._requested)
        num_tokens = np.minimum(self._source.sizes, self._capacity).sum(dtype=np.int64, where=self._is_usable)
        passes = math.ceil(self._requested * self._capacity / int(num_tokens))
        return IndexCost(passes, self._requested + passes * max(len(self._is_usable), PASS_ENTRIES))

    def epochs_in(self, num_samples: float) -> float:
        """Return how many passes over the source this many samples make."""
        if self._is_packing and self._requested:
            documents, _, _ = self._initial_index
            return num_samples / self.initial_length * len(documents) / len(self._usable_ids)
        return num_samples / self.epoch_length

    def prepare(self, num_samples: int) -> None:
        """Build the indices that the first `num_samples` samples need, so that the loader's workers share them."""
        if self._requested:
            _ = self._initial_index
        if num_samples > self.initial_length:
            _ = self.epoch_length

    def row(self, index: int) -> Row:
        if index < self.initial_length:
            if self._is_packing:
                return self._initial_packed_row(index)
            return self._initial_unpacked_row(index)
        epoch, index_in_epoch = divmod(index - self.initial_length, self.epoch_length)
        row = permute(index_in_epoch, self.epoch_length, splitmix64(self._rules.seed, epoch))
        if not self._is_packing:
            return self._build_row(self._usable_ids, row, row + 1)
        documents, starts = self._epoch_packing
        return self._build_row(documents, int(starts[row]), int(starts[row + 1]))

    def _initial_packed_row(self, index: int) -> Row:
        documents, starts, shuffle = self._initial_index
        last = self._requested - 1
        if index > last:
            row = index - 1  # row `last`, which GPT-NeoX skips, and then the rest of the pass
        else:
            row = int(shuffle[index])
            if row == last:
                row = int(shuffle[0])  # GPT-NeoX cannot read its last row, and serves sample 0 in its place
        return self._build_row(documents, int(starts[row]), int(starts[row + 1]))

    def _initial_unpacked_row(self, index: int) -> Row:
        """GPT-NeoX takes the first `requested` documents in file order, wrapping round, and shuffles only those."""
        if index < self._requested:
            (shuffle,) = self._initial_index
            row = int(shuffle[index])
        else:
            rest = self.initial_length - self._requested
            row = self._requested + permute(index - self._requested, rest, splitmix64(self._rules.seed))
        row %= len(self._usable_ids)
        return self._build_row(self._usable_ids, row, row + 1)

    def _build_row(self, documents: np.ndarray, start: int, stop: int) -> Row:
        """Return the row that holds `documents[start:stop]`."""
        sizes = self._source.tokens.sizes
        entries = [(document, int(sizes[document])) for document in documents[start:stop].tolist()]
        document, size = entries[0]  # a document that is too long has a row to itself
        labels = self._source.labels
        if size > self._capacity and self._source.examples and labels is not None:
            return Row.of_spans(document, truncate_example(labels[document], self._capacity), size)
        excerpts = [Excerpt(document, 0, min(size, self._capacity)) for document, size in entries]
        cut = sum(max(size - self._capacity, 0) for _, size in entries)
        return Row(excerpts, int(documents[stop % len(documents)]), cut)

    @cached_property
    def _usable_ids(self) -> np.ndarray:
        """The documents that give samples, in file order."""
        return _document_ids(self._source)[self._is_usable]

    @cached_property
    def _initial_index(self) -> Arrays:
        """`shuffle` [requested], after a packing if there is one. The random draws are GPT-NeoX's, in its order."""

        def build() -> Arrays:
            rng = np.random.RandomState(self._rules.seed)
            shuffle = _shuffle_index(self._requested, rng)
            if self._is_packing:
                return (*self._pack(rng, self._requested), shuffle)
            return (shuffle,)

        key = ("whole", self._source.fingerprint, self._source.examples, self._rules, self._requested)
        return self._cache.get(key, build, worth_keeping=self.cost().entries >= CACHED_ENTRIES)

    @cached_property
    def _epoch_packing(self) -> Arrays:
        """The packing of one pass. All fresh epochs share it, and differ in the order of its rows."""
        key = ("packing", self._source.fingerprint, self._source.examples, self._rules)
        is_large = len(self._is_usable) >= CACHED_ENTRIES
        return self._cache.get(key, lambda: self._pack(_fresh_epoch_rng(self._rules), 1), worth_keeping=is_large)

    def _pack(self, rng: np.random.RandomState, min_rows: int) -> Arrays:
        """Pack whole shuffled passes over the documents until there are `min_rows` rows. A row may span two passes."""
        order = _document_ids(self._source)
        first_id = self._source.documents.start
        passes: list[np.ndarray] = []
        starts = []
        num_rows = 0
        filled = 0
        while num_rows < min_rows:
            rng.shuffle(order)
            kept = order[self._is_usable[order - first_id]]
            row_starts, filled = index_helpers().pack_rows(self._source.tokens.sizes, kept, self._capacity, filled)
            starts.append(row_starts + len(passes) * len(kept))
            passes.append(kept)
            num_rows += len(row_starts)
        documents = np.concatenate(passes)
        return documents, np.concatenate([*starts, [len(documents)]])


Order = PackedOrder | WholeDocumentOrder


def build_order(source: Source, rules: OrderRules, requested: int, cache: IndexCache) -> Order:
    """Return a source's order, with an initial order for `requested` samples. With 0, fresh epochs start at once.

    This is cheap: indices are built when they are first needed.
    """
    if rules.pack_impl == "packed":
        return PackedOrder(source, rules, requested, cache)
    return WholeDocumentOrder(source, rules, requested, cache)


def usable_documents(source: Source, rules: OrderRules, cache: IndexCache) -> np.ndarray:
    """Return bool [docs]: whether each of the source's documents goes into samples."""
    capacity = rules.seq_length + 1
    usable = source.fits(capacity, rules.allow_chopped or rules.pack_impl == "packed")
    if rules.pack_impl == "unpacked":
        return usable & source.keeps_a_label(capacity, cache)
    return usable


def permute(index: int, length: int, key: int) -> int:
    """Return element `index` of the pseudo-random permutation of `range(length)` that `key` selects, in O(1) memory.

    A Feistel network splits an index into two halves of k bits, and in each round XORs one half with a hash of the
    other. Every round can be undone, so this permutes `range(4**k)`. Cycle walking narrows that to `range(length)`: the
    network is applied again until the result is in range. For a length of 10, k is 2, and an index that is sent to 13
    goes on to wherever 13 is sent. Since 4**k < 4 * length, that takes fewer than four tries on average.
    """
    half_bits = ((length - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & mask
        for round_number in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (splitmix64(key + right * _FEISTEL_ROUNDS + round_number) & mask)
        index = left << half_bits | right
        if index < length:
            return index


def splitmix64(*numbers: int) -> int:
    """Hash integers to 64 bits with SplitMix64's output function. Stored data positions rely on these values."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _UINT64_MASK
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _UINT64_MASK
        state ^= state >> 31
    return state


def _slice_stream(documents: np.ndarray, offsets: np.ndarray, start: int, num_tokens: int) -> Row:
    """Return the row of `num_tokens` tokens from `start` in the concatenated documents. It wraps round at the end."""
    position = int(offsets.searchsorted(start, "right")) - 1
    offset = start - int(offsets[position])
    excerpts = []
    while num_tokens:
        length = min(int(offsets[position + 1] - offsets[position]) - offset, num_tokens)
        if length:  # a document may be empty
            excerpts.append(Excerpt(int(documents[position]), offset, length))
        position = (position + 1) % len(documents)
        offset = 0
        num_tokens -= length
    return Row(excerpts)


def _document_ids(source: Source) -> np.ndarray:
    return np.arange(source.documents.start, source.documents.stop, dtype=np.int32)


def _shuffle_index(length: int, rng: np.random.RandomState) -> np.ndarray:
    index = np.arange(length, dtype=np.uint32 if length < 1 << 32 else np.int64)
    rng.shuffle(index)
    return index


def _fresh_epoch_rng(rules: OrderRules) -> np.random.RandomState:
    # Of NumPy's generators, only RandomState promises the same numbers in every release.
    return np.random.RandomState([rules.seed, 1])


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)

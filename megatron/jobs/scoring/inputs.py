"""Raw files and `.bin/.idx` datasets as parts: runs of samples that do not depend on the number of ranks."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from megatron.data.description import read_description
from megatron.data.indexed import IndexedDataset
from megatron.data.truncation import Span, take_spans, truncate_long_pair
from megatron.messages import UserError
from megatron.text.examples import IGNORE_INDEX, Example, ExampleEncoder, truncate_example
from megatron.text.preferences import PairEncoder
from megatron.text.readers import Reader
from megatron.text.records import BadRecord, Record
from megatron.text.rewards import LabelFilter
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.bulk import MAX_UNCUT_BYTES, BulkEncoder, TooLongError

# These decide which samples share a file, so they are part of the score format.
_FEWEST_RECORDS, _MOST_RECORDS, _GROWTH = 128, 8192, 64
_PART_CHARACTERS, _PART_TOKENS = 1 << 24, 1 << 22
_NO_TOKENS = np.empty(0, np.int32)


@dataclass(frozen=True)
class ScoringInput:
    tokens: np.ndarray
    labels: np.ndarray | None = None
    """Unshifted: the token's id, or IGNORED. None if every token counts."""
    text: str | None = None
    """None if only the tokens are known."""
    cut: int = 0
    record: Record | None = None
    response_start: int | None = None
    """The character of `text` at which the last response begins. None for a plain document."""
    differences: frozenset[str] = frozenset()
    """How the tokens differ from the record, in words."""
    rejected: "ScoringInput | None" = None
    """Of a pair, whose chosen side this is."""

    @property
    def sides(self) -> "list[ScoringInput]":
        return [self] if self.rejected is None else [self, self.rejected]

    @property
    def is_document(self) -> bool:
        """Whether a dataset made of the same input holds it. `deepy preprocess` leaves out empty records."""
        return self.record is None or len(self.tokens) > 0

    def within(self, length: int, is_example: bool) -> "ScoringInput":
        """A document loses its end, and an example its prompt first. A pair does so only if it `is_example`."""
        if all(len(side.tokens) <= length for side in self.sides):
            return self
        if self.rejected is not None:
            spans = [[Span(0, length)], [Span(0, length)]]
            if is_example and self.labels is not None:
                spans = truncate_long_pair([self.tokens, self.rejected.tokens], self.labels, length)
            return replace(self._taken(spans[0]), rejected=self.rejected._taken(spans[1]))
        tokens, labels = self.tokens[:length], None if self.labels is None else self.labels[:length]
        if self.labels is not None and (self.labels != IGNORE_INDEX).any():
            example = truncate_example(Example(self.tokens, self.labels, "", ""), length)
            tokens, labels = example.tokens, example.labels
        return replace(self, tokens=tokens, labels=labels, cut=self.cut + len(self.tokens) - len(tokens))

    def _taken(self, spans: Sequence[Span]) -> "ScoringInput":
        tokens = take_spans(self.tokens, spans)
        labels = None if self.labels is None else take_spans(self.labels, spans)
        return replace(self, tokens=tokens, labels=labels, cut=self.cut + len(self.tokens) - len(tokens))

    def decoded(self, tokenizer: Tokenizer) -> "ScoringInput":
        """With the text of its tokens. The last response is the last run of tokens that count."""
        text, start = tokenizer.decode(self.tokens.tolist()), None
        if self.labels is not None:
            runs = np.flatnonzero(np.diff((self.labels != IGNORE_INDEX).astype(np.int8), prepend=0) > 0)
            if runs.size and runs[-1]:
                # The prompt may end within a character, so alone it need not decode to a start of the text.
                prompt = tokenizer.decode(self.tokens[: runs[-1]].tolist())
                start = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        rejected = self.rejected and self.rejected.decoded(tokenizer)
        return replace(self, text=text, response_start=start, rejected=rejected)


Part = Iterable[Sequence[ScoringInput] | BadRecord]
"""For each record its samples, of which there is at least one. Nothing is tokenised until it is iterated."""


class InputSource(Protocol):
    name: str

    @property
    def holds_examples(self) -> bool: ...

    def parts(self) -> Iterator[Part]: ...


def part_records(start: int) -> int:
    """Parts grow along the input, so that a small one is shared out evenly and a large one makes few files."""
    return min(max(start // _GROWTH, _FEWEST_RECORDS), _MOST_RECORDS)


def digest_tokens(documents: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for tokens in documents:
        digest.update(len(tokens).to_bytes(8, "little") + tokens.astype("<i4").tobytes())
    return digest.hexdigest()[:32]


class DatasetSource:
    def __init__(self, prefix: str, label_prefix: str | None, rejected: "DatasetSource | None" = None) -> None:
        self.name, self.rejected = prefix, rejected
        self.datasets: dict[str, str] = {}
        """All that belong to the input, scored or not: see `opening.with_companions`."""
        self.tokens = IndexedDataset(prefix)
        self.labels = IndexedDataset(label_prefix) if label_prefix else None
        if self.labels is not None and not np.array_equal(self.tokens.sizes, self.labels.sizes):
            raise UserError(
                f"{label_prefix} does not hold one label for each token of {prefix}.\n"
                "Give --labels the label dataset that `deepy preprocess` wrote with it."
            )
        if rejected is not None and len(rejected.tokens) != len(self.tokens):
            raise UserError(
                f"{prefix} and {rejected.name} are the sides of pairs, but differ in their numbers of documents."
            )

    @cached_property
    def holds_examples(self) -> bool:
        description = read_description(self.name)
        return description is not None and description.holds_examples

    def parts(self) -> Iterator[Part]:
        start = 0
        while start < len(self.tokens):
            ends = np.cumsum(self.tokens.sizes[start : start + part_records(start)], dtype=np.int64)
            stop = start + min(int(ends.searchsorted(_PART_TOKENS)) + 1, len(ends))
            yield map(self._samples, range(start, stop))
            start = stop

    def _samples(self, document: int) -> list[ScoringInput]:
        labels = None if self.labels is None else self.labels[document]
        return [
            ScoringInput(
                self.tokens[document], labels, rejected=self.rejected._samples(document)[0] if self.rejected else None
            )
        ]


@dataclass
class RecordEncoder:
    """Gives a record the tokens and labels that `deepy preprocess` gives it."""

    tokenizer: Tokenizer
    examples: ExampleEncoder | PairEncoder | None = None
    text_field: str = "text"
    append_eod: bool = True
    clean: Callable[[str], str] = str
    marks: LabelFilter | None = None
    mark_counts: Counter[str] = field(default_factory=Counter)
    """Over all the records so far. They tell whether the labels are classes."""

    @cached_property
    def _bulk(self) -> BulkEncoder:
        return BulkEncoder(self.tokenizer)

    def __call__(self, record: Record | BadRecord) -> list[ScoringInput] | BadRecord:
        if isinstance(record, BadRecord):
            return record
        try:
            samples = self._document(record) if self.examples is None else self._examples(self.examples, record)
            if self.marks is not None:
                self.marks.count(record, self.mark_counts)
        except BadRecord as bad:
            return bad
        return samples or [ScoringInput(_NO_TOKENS, text="", record=record)]

    def _document(self, record: Record) -> list[ScoringInput]:
        if not (text := self.clean(record.text(self.text_field))):
            return []
        try:
            tokens, _ = self._bulk.encode([text], self.append_eod)
        except TooLongError:
            raise record.error(
                f"this tokenizer cannot take more than {MAX_UNCUT_BYTES:,} bytes of UTF-8 in one piece.\n"
                "Divide the document. A text file is divided by --text-split line or --text-split blank-line."
            ) from None
        return [ScoringInput(tokens, text=text, record=record)]

    @staticmethod
    def _examples(encoder: ExampleEncoder | PairEncoder, record: Record) -> list[ScoringInput]:
        samples = [
            ScoringInput(
                e.tokens, e.labels, start + e.response, e.prompt_cut + e.response_cut, record, len(start), e.differences
            )
            for e in encoder.encode(record)
            for start in [f"{e.prompt}\n\n"]
        ]
        return [replace(samples[0], rejected=samples[1])] if isinstance(encoder, PairEncoder) else samples


@dataclass
class RawSource:
    name: str
    reader: Reader
    encode: RecordEncoder

    @property
    def holds_examples(self) -> bool:
        return self.encode.examples is not None

    def parts(self) -> Iterator[Part]:
        pending: list[Record | BadRecord] = []
        start = characters = 0
        for chunk in self.reader.chunks():
            for record in chunk:
                pending.append(record)
                characters += _characters(record.fields) if isinstance(record, Record) else 0
                if len(pending) >= part_records(start) or characters >= _PART_CHARACTERS:
                    yield map(self.encode, pending)
                    pending, start, characters = [], start + len(pending), 0
        if pending:
            yield map(self.encode, pending)


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def enumerate_parts(inputs: Sequence[InputSource]) -> Iterator[tuple[int, tuple[int, Part]]]:
    """Each part's number, with the number of its input."""
    return enumerate((number, part) for number, given in enumerate(inputs) for part in given.parts())

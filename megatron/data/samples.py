"""Turns excerpts of documents into what the model is given. This is the one place where labels are shifted."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron.data.cutting import Span, ignore_headless_response
from megatron.data.indexed import IndexedDataset
from megatron.data.members import IGNORED_LABEL, Source
from megatron.data.order import Row
from megatron.messages import UserError


@dataclass(frozen=True)
class SampleRules:
    seq_length: int
    vocab_size: int
    document_masking: bool
    masked_input_id: int | None
    """Positions with this input token do not count: the end-of-document id under `eod_mask_loss`."""
    boundary_id: int | None
    """The token after which `document_masking` begins a document. None where the index tells."""


class Sample(NamedTuple):
    """One sample of a Batch."""

    tokens: np.ndarray
    labels: np.ndarray
    loss_weights: np.ndarray
    positions: np.ndarray | None
    segment_ids: np.ndarray | None
    sample_id: int
    source_id: int
    counts: dict[str, int]
    lengths: np.ndarray | np.integer | None = None
    rewards: np.floating | None = None
    reference_log_probs: np.ndarray | np.floating | None = None


def build_sample(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> Sample:
    width = rules.seq_length
    starts = np.cumsum([0, *(excerpt.length for excerpt in row.excerpts)])
    if row.is_one_example:
        starts = starts[[0, -1]]
    tokens = _gather(source.tokens, row, width + 1)
    _check_ids(source.tokens, row, tokens, rules.vocab_size)
    labels, counted = tokens[1:], np.arange(1, width + 1) < starts[-1]
    if source.labels is not None:
        given = _gather(source.labels, row, width + 1)
        if row.is_one_example:
            ignore_headless_response(given, [Span(excerpt.offset, excerpt.length) for excerpt in row.excerpts])
        labelled = given != IGNORED_LABEL
        given = np.where(labelled, given, tokens)
        _check_ids(source.labels, row, given, rules.vocab_size)
        labels, counted = given[1:], counted & labelled[1:]
    if rules.masked_input_id is not None:
        counted &= tokens[:-1] != rules.masked_input_id
    positions = segment_ids = None
    if rules.document_masking:
        firsts = starts
        if rules.boundary_id is not None:
            firsts = np.union1d(starts[[0, -1]], np.flatnonzero(tokens[: starts[-1]] == rules.boundary_id) + 1)
        # The padding is one more segment.
        segments = np.repeat(np.arange(len(firsts), dtype=np.int32), np.diff(firsts, append=width + 1))
        if rules.boundary_id is None:
            counted &= segments[:-1] == segments[1:]
        segment_ids = segments[:-1]
        positions = np.arange(width) - firsts[segment_ids]
    real = min(int(starts[-1]), width)
    counts = {
        "tokens": width,
        "padded": width - real,
        "masked": real - int(counted.sum()),
        "cut": row.cut,
        "documents": sum(e.offset == 0 and at < width for e, at in zip(row.excerpts, starts.tolist(), strict=False)),
    }
    return Sample(tokens[:-1], labels, counted.astype(np.float32), positions, segment_ids, sample_id, source_id, counts)


def _gather(dataset: IndexedDataset, row: Row, length: int) -> np.ndarray:
    dataset.check_unchanged()
    values, filled = np.zeros(length, np.int64), 0
    for excerpt in row.excerpts:
        values[filled : filled + excerpt.length] = dataset.read(*excerpt)
        filled += excerpt.length
    if row.following is not None and filled < length:
        values[filled] = dataset.read(row.following, 0, 1)[0]
    return values


def _check_ids(dataset: IndexedDataset, row: Row, values: np.ndarray, vocab_size: int) -> None:
    if values.min() < 0 or values.max() >= vocab_size:
        place = int(((values < 0) | (values >= vocab_size)).argmax())
        number = int(np.cumsum([excerpt.length for excerpt in row.excerpts]).searchsorted(place, "right"))
        document = row.excerpts[number].document if number < len(row.excerpts) else row.following
        raise beyond_vocabulary(f"Document {document} of {dataset.prefix}", int(values[place]), vocab_size)


def beyond_vocabulary(where: str, value: int, vocab_size: int) -> UserError:
    return UserError(
        f"{where} holds token id {value}, but the vocabulary has ids 0 to {vocab_size - 1}.\n"
        "Set tokenizer_type and vocab_file to the tokenizer that made the dataset, or preprocess it again."
    )

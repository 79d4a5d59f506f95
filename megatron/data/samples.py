"""Builds a training sample from a `Row`: input tokens, labels, loss weights, and the arrays for document masking.

This is the one place where labels are shifted. A row has up to `seq_length + 1` tokens: the inputs are all but the
last, and the labels all but the first.

A sample for a preference objective has two rows. Those of a pair (DPO, reward models) are its chosen side and its
rejected side. Those of an example with a reward (KTO) are the example itself, and its prompt with another sample's
response, from which KTO estimates its KL baseline.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from megatron.data.indexed import IGNORED_LABEL, IndexedDataset
from megatron.data.order import Row
from megatron.data.sources import Source
from megatron.data.truncation import Span, mask_partial_response, truncate_pair
from megatron.messages import UserError

# The fields of a `TrainingSample` that gain a leading dimension of 2 when it has two rows.
_PER_ROW_FIELDS = ("tokens", "labels", "loss_weights", "lengths", "reference_log_probs")


@dataclass(frozen=True)
class SampleRules:
    """The settings that turn a row into a sample."""

    seq_length: int
    vocab_size: int
    document_masking: bool
    masked_input_id: int | None
    """Positions with this input token get no loss. It is the end-of-document id under `eod_mask_loss`."""
    boundary_id: int | None
    """Under `document_masking`, a new document begins after this token. With None, the dataset's index decides."""


class TrainingSample(NamedTuple):
    """One sample, with the fields of `Batch` in the same order, and `counts`. Arrays are [seq] or [2, seq]."""

    tokens: np.ndarray
    labels: np.ndarray
    loss_weights: np.ndarray
    positions: np.ndarray | None
    segment_ids: np.ndarray | None
    sample_id: int
    source_id: int
    counts: dict[str, int]
    """See `StepData.counts`."""
    lengths: np.ndarray | np.integer | None = None
    rewards: np.floating | None = None
    reference_log_probs: np.ndarray | np.floating | None = None


def build_sample(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> TrainingSample:
    """Build the sample for a row of any source. A KTO example gets its second row later, from `add_mismatched_row`."""
    if source.rejected is None and source.rewards is None:
        return build_token_sample(source, row, rules, sample_id, source_id)
    rows = preference_rows(source, row, rules.seq_length)
    first = _build_side(source, rows[0], rules, sample_id, source_id)
    if source.rejected is not None:
        return _stack_rows(first, _build_side(source.rejected, rows[1], rules, sample_id, source_id))
    assert source.rewards is not None
    if not row.excerpts:  # padding, past the end of a held-out set
        return first._replace(rewards=np.float32(0))
    return first._replace(rewards=np.float32(source.rewards[row.excerpts[0].document][0]))


def build_token_sample(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> TrainingSample:
    """Build a sample of one row, for next-token prediction."""
    seq_length = rules.seq_length
    # [documents + 1]: where each document starts in the row, and then where the padding starts.
    starts = np.cumsum([0, *(excerpt.length for excerpt in row.excerpts)])
    if row.is_one_example:
        starts = starts[[0, -1]]

    tokens = _read_row(source.tokens, row, seq_length + 1)
    _validate_ids(source.tokens, row, tokens, rules.vocab_size)
    labels = tokens[1:]
    has_loss = np.arange(1, seq_length + 1) < starts[-1]
    if source.labels is not None:
        stored = _read_row(source.labels, row, seq_length + 1)
        if row.is_one_example:
            mask_partial_response(stored, [Span(excerpt.offset, excerpt.length) for excerpt in row.excerpts])
        is_labelled = stored != IGNORED_LABEL
        stored = np.where(is_labelled, stored, tokens)  # a label is always a valid id, and its weight does the masking
        _validate_ids(source.labels, row, stored, rules.vocab_size)
        labels = stored[1:]
        has_loss &= is_labelled[1:]
    if rules.masked_input_id is not None:
        has_loss &= tokens[:-1] != rules.masked_input_id

    positions = None
    segment_ids = None
    if rules.document_masking:
        segment_starts = starts
        if rules.boundary_id is not None:
            after_boundaries = np.flatnonzero(tokens[: starts[-1]] == rules.boundary_id) + 1
            segment_starts = np.union1d(starts[[0, -1]], after_boundaries)
        # [seq + 1]: each token's segment. The padding is one more segment.
        segment_lengths = np.diff(segment_starts, append=seq_length + 1)
        segments = np.repeat(np.arange(len(segment_starts), dtype=np.int32), segment_lengths)
        if rules.boundary_id is None:
            has_loss &= segments[:-1] == segments[1:]  # no loss for predicting the next document's first token
        segment_ids = segments[:-1]
        positions = np.arange(seq_length) - segment_starts[segment_ids]

    num_real = min(int(starts[-1]), seq_length)
    placed = zip(row.excerpts, starts.tolist(), strict=False)
    counts = {
        "tokens": seq_length,
        "padded": seq_length - num_real,
        "masked": num_real - int(has_loss.sum()),
        "cut": row.cut,
        "documents": sum(excerpt.offset == 0 and start < seq_length for excerpt, start in placed),
    }
    loss_weights = has_loss.astype(np.float32)
    return TrainingSample(tokens[:-1], labels, loss_weights, positions, segment_ids, sample_id, source_id, counts)


def preference_rows(source: Source, row: Row, seq_length: int) -> list[Row]:
    """Return the rows of a pair's two sides, or the one row of a KTO example. No other document follows in them."""
    if source.rejected is None:
        return [row._replace(following=None)]
    if not row.excerpts:
        return [row, row]
    document = row.excerpts[0].document
    rows = []
    for side, spans in zip((source, source.rejected), pair_spans(source, document, seq_length), strict=True):
        rows.append(Row.of_spans(document, spans, int(side.tokens.sizes[document])))
    return rows


def pair_spans(source: Source, document: int, seq_length: int) -> list[list[Span]]:
    """Return the spans that training reads of each side of a pair."""
    assert source.rejected is not None
    sides = [source.tokens, source.rejected.tokens]
    if source.examples and source.labels is not None:
        # A row could hold one more token, but a reward model needs the last token as an input.
        return truncate_pair(sides, source.labels, document, seq_length)
    return [[Span(0, min(int(side.sizes[document]), seq_length + 1))] for side in sides]


def add_mismatched_row(sample: TrainingSample, other: TrainingSample) -> TrainingSample:
    """Give a KTO sample its second row: its own prompt, followed by the response of `other`.

    A response is everything from the first token that has a loss.
    """
    seq_length = len(sample.tokens)
    prompt_end = int(sample.loss_weights.argmax())
    response_start = int(other.loss_weights.argmax())
    # Inputs are one behind their labels, so the prompt's last token is the input for the response's first.
    tokens = np.concatenate([sample.tokens[: prompt_end + 1], other.tokens[response_start + 1 :]])
    labels = np.concatenate([sample.labels[:prompt_end], other.labels[response_start:]])
    weights = np.concatenate([sample.loss_weights[:prompt_end], other.loss_weights[response_start:]])
    if sample.loss_weights.any() and other.loss_weights.any():
        length = min(prompt_end + int(other.lengths or 0) - response_start, seq_length)
    else:  # one of the two is only padding
        weights = np.zeros_like(weights)
        length = 1
    mismatched = sample._replace(
        tokens=_pad_or_truncate(tokens, seq_length),
        labels=_pad_or_truncate(labels, seq_length),
        loss_weights=_pad_or_truncate(weights, seq_length),
        lengths=np.int64(length),
    )
    return _stack_rows(sample, mismatched)._replace(counts=sample.counts)


def out_of_vocabulary_error(where: str, token_id: int, vocab_size: int) -> UserError:
    return UserError(
        f"{where} holds token id {token_id}, but the vocabulary has ids 0 to {vocab_size - 1}.\n"
        "Set tokenizer_type and vocab_file to the tokenizer that made the dataset, or preprocess it again."
    )


def _build_side(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> TrainingSample:
    """Build one row of a preference sample, with its length and any precomputed reference log-probability."""
    num_tokens = sum(excerpt.length for excerpt in row.excerpts)
    sample = build_token_sample(source, row, rules, sample_id, source_id)
    sample = sample._replace(lengths=np.int64(max(min(num_tokens, rules.seq_length), 1)))
    if source.reference is None:
        return sample
    if row.excerpts:
        log_probs = source.reference.read(row.excerpts[0].document, 0, num_tokens - 1)
    else:
        log_probs = np.empty(0)
    return sample._replace(reference_log_probs=log_probs.astype(np.float64) @ sample.loss_weights[: len(log_probs)])


def _stack_rows(first: TrainingSample, second: TrainingSample) -> TrainingSample:
    """Join two samples of one row into one of two: [seq] -> [2, seq]."""
    stacked: dict[str, Any] = {}
    for name in _PER_ROW_FIELDS:
        value = getattr(first, name)
        if value is not None:
            stacked[name] = np.stack((value, getattr(second, name)))
    counts = {key: count + second.counts[key] for key, count in first.counts.items()}
    return first._replace(**stacked, counts=counts)


def _read_row(dataset: IndexedDataset, row: Row, length: int) -> np.ndarray:
    """Return int64 [length]: the row's values in `dataset`, padded with zeros."""
    dataset.check_unchanged()
    values = np.zeros(length, np.int64)
    filled = 0
    for excerpt in row.excerpts:
        values[filled : filled + excerpt.length] = dataset.read(*excerpt)
        filled += excerpt.length
    if row.following is not None and filled < length:
        values[filled] = dataset.read(row.following, 0, 1)[0]
    return values


def _validate_ids(dataset: IndexedDataset, row: Row, values: np.ndarray, vocab_size: int) -> None:
    """Refuse an id outside the vocabulary, and name its document. At start-up, a large corpus is only sampled."""
    if values.min() < 0 or values.max() >= vocab_size:
        position = int(((values < 0) | (values >= vocab_size)).argmax())
        ends = np.cumsum([excerpt.length for excerpt in row.excerpts])
        number = int(ends.searchsorted(position, "right"))
        document = row.following
        if number < len(row.excerpts):
            document = row.excerpts[number].document
        raise out_of_vocabulary_error(f"Document {document} of {dataset.prefix}", int(values[position]), vocab_size)


def _pad_or_truncate(values: np.ndarray, length: int) -> np.ndarray:
    values = values[:length]
    return np.pad(values, (0, length - len(values)))

"""Turns excerpts of documents into what the model is given. This is the one place where labels are shifted.

Samples for training on preferences. Each has two rows.

A pair has its chosen side and its rejected side. An example with a reward has itself, and its prompt with the
response of the sample before it, from which KTO estimates how far the model has drifted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron.data.indexed import IndexedDataset
from megatron.data.order import Row
from megatron.data.sources import IGNORED_LABEL, Source
from megatron.data.truncation import Span, mask_partial_response, truncate_pair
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


class TrainingSample(NamedTuple):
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


def build_token_sample(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> TrainingSample:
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
            mask_partial_response(given, [Span(excerpt.offset, excerpt.length) for excerpt in row.excerpts])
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
    return TrainingSample(
        tokens[:-1], labels, counted.astype(np.float32), positions, segment_ids, sample_id, source_id, counts
    )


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
        raise out_of_vocabulary_error(f"Document {document} of {dataset.prefix}", int(values[place]), vocab_size)


def out_of_vocabulary_error(where: str, value: int, vocab_size: int) -> UserError:
    return UserError(
        f"{where} holds token id {value}, but the vocabulary has ids 0 to {vocab_size - 1}.\n"
        "Set tokenizer_type and vocab_file to the tokenizer that made the dataset, or preprocess it again."
    )


def build_sample(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> TrainingSample:
    """An example with a reward gets its second row from `add_mismatched_row`."""
    if source.rejected is None and source.rewards is None:
        return build_token_sample(source, row, rules, sample_id, source_id)
    rows = preference_rows(source, row, rules.seq_length)
    first = _one_side(source, rows[0], rules, sample_id, source_id)
    if source.rejected is not None:
        return _joined(first, _one_side(source.rejected, rows[1], rules, sample_id, source_id))
    assert source.rewards is not None
    return first._replace(rewards=np.float32(source.rewards[row.excerpts[0].document][0] if row.excerpts else 0))


def preference_rows(source: Source, row: Row, seq_length: int) -> list[Row]:
    """The row of an example with a reward, or those of a pair's sides. No other document follows in them."""
    if source.rejected is None:
        return [row._replace(following=None)]
    if not row.excerpts:
        return [row, row]
    document = row.excerpts[0].document
    sizes = [int(side.tokens.sizes[document]) for side in (source, source.rejected)]
    spans = pair_spans(source, document, seq_length)
    return [Row.of_spans(document, own, size) for own, size in zip(spans, sizes, strict=True)]


def pair_spans(source: Source, document: int, seq_length: int) -> list[list[Span]]:
    """What training reads of each side of a pair."""
    assert source.rejected is not None
    sides = [source.tokens, source.rejected.tokens]
    if source.examples and source.labels is not None:
        # Not one more, as a sample could hold: a reward model needs the last token as an input.
        return truncate_pair(sides, source.labels, document, seq_length)
    return [[Span(0, min(int(side.sizes[document]), seq_length + 1))] for side in sides]


def add_mismatched_row(sample: TrainingSample, other: TrainingSample) -> TrainingSample:
    """A response is all that follows the first token that counts."""
    width, (prompt, start) = len(sample.tokens), (int(side.loss_weights.argmax()) for side in (sample, other))
    real = bool(sample.loss_weights.any() and other.loss_weights.any())
    # Inputs are one behind their labels, so the prompt's last token is the input of the response's first.
    tokens = np.concatenate([sample.tokens[: prompt + 1], other.tokens[start + 1 :]])
    labels = np.concatenate([sample.labels[:prompt], other.labels[start:]])
    weights = np.concatenate([sample.loss_weights[:prompt], other.loss_weights[start:]]) * real
    tokens, labels, weights = (
        np.pad(part[:width], (0, width - len(part[:width]))) for part in (tokens, labels, weights)
    )
    length = min(prompt + int(other.lengths or 0) - start, width) if real else 1
    mismatch = sample._replace(tokens=tokens, labels=labels, loss_weights=weights, lengths=np.int64(length))
    return _joined(sample, mismatch)._replace(counts=sample.counts)


def _one_side(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> TrainingSample:
    kept = sum(excerpt.length for excerpt in row.excerpts)
    sample = build_token_sample(source, row, rules, sample_id, source_id)
    sample = sample._replace(lengths=np.int64(max(min(kept, rules.seq_length), 1)))
    if source.reference is None:
        return sample
    stored = source.reference.read(row.excerpts[0].document, 0, kept - 1) if row.excerpts else np.empty(0)
    return sample._replace(reference_log_probs=stored.astype(np.float64) @ sample.loss_weights[: len(stored)])


def _joined(first: TrainingSample, second: TrainingSample) -> TrainingSample:
    by_row = ("tokens", "labels", "loss_weights", "lengths", "reference_log_probs")
    sides = {name: (getattr(first, name), getattr(second, name)) for name in by_row}
    rows = {name: np.stack(both) for name, both in sides.items() if both[0] is not None}
    counts = {key: count + second.counts[key] for key, count in first.counts.items()}
    return first._replace(**rows, counts=counts)  # type: ignore[arg-type]

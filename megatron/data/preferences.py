"""Samples for training on preferences. Each has two rows.

A pair has its chosen side and its rejected side. An example with a reward has itself, and its prompt with the
response of the sample before it, from which KTO estimates how far the model has drifted.
"""

import numpy as np

from megatron.data.cutting import Span, cut_pair
from megatron.data.members import Source
from megatron.data.order import Row
from megatron.data.samples import Sample, SampleRules, build_sample


def build_any_sample(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> Sample:
    """An example with a reward gets its second row from `with_mismatch`."""
    if source.rejected is None and source.rewards is None:
        return build_sample(source, row, rules, sample_id, source_id)
    rows = rows_of_sides(source, row, rules.seq_length)
    first = _one_side(source, rows[0], rules, sample_id, source_id)
    if source.rejected is not None:
        return _joined(first, _one_side(source.rejected, rows[1], rules, sample_id, source_id))
    assert source.rewards is not None
    return first._replace(rewards=np.float32(source.rewards[row.excerpts[0].document][0] if row.excerpts else 0))


def rows_of_sides(source: Source, row: Row, seq_length: int) -> list[Row]:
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
        return cut_pair(sides, source.labels, document, seq_length)
    return [[Span(0, min(int(side.sizes[document]), seq_length + 1))] for side in sides]


def with_mismatch(sample: Sample, other: Sample) -> Sample:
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


def _one_side(source: Source, row: Row, rules: SampleRules, sample_id: int, source_id: int) -> Sample:
    kept = sum(excerpt.length for excerpt in row.excerpts)
    sample = build_sample(source, row, rules, sample_id, source_id)
    sample = sample._replace(lengths=np.int64(max(min(kept, rules.seq_length), 1)))
    if source.reference is None:
        return sample
    stored = source.reference.read(row.excerpts[0].document, 0, kept - 1) if row.excerpts else np.empty(0)
    return sample._replace(reference_log_probs=stored.astype(np.float64) @ sample.loss_weights[: len(stored)])


def _joined(first: Sample, second: Sample) -> Sample:
    by_row = ("tokens", "labels", "loss_weights", "lengths", "reference_log_probs")
    sides = {name: (getattr(first, name), getattr(second, name)) for name in by_row}
    rows = {name: np.stack(both) for name, both in sides.items() if both[0] is not None}
    counts = {key: count + second.counts[key] for key, count in first.counts.items()}
    return first._replace(**rows, counts=counts)  # type: ignore[arg-type]

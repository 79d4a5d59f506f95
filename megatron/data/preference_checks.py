"""What can be said about pairs, rewards and precomputed log-probabilities before the first step."""

import numpy as np

from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IndexedDataset
from megatron.data.members import ANY_LENGTH, Source
from megatron.data.preferences import pair_spans
from megatron.messages import UserError, notice

_REMEDY = "Use the datasets that one `deepy preprocess` wrote together."


def check_preference_source(source: Source, seq_length: int, cache: IndexCache) -> None:
    sides = [source] if source.rejected is None else [source, source.rejected]
    for other in (sides[-1].tokens, source.rewards):
        if other is not None and len(other) != len(source.tokens):
            counts = f"{source.name} has {len(source.tokens):,} documents and {other.prefix} has {len(other):,}"
            raise UserError(f"{counts}, but they are read side by side.\n{_REMEDY}")
    for side in sides:
        if not (answered := side.has_label(ANY_LENGTH, cache)).all():
            first, more = side.documents[int(answered.argmin())], int((~answered).sum()) - 1
            raise UserError(
                f"Document {first:,} of {side.name}{f', like {more:,} more,' * bool(more)} has no response: none of "
                "its tokens has a label.\nTake such records out, and preprocess again."
            )
    if source.reference is not None:
        _check_references(source, sides, seq_length)
    if source.rewards is not None:
        _check_rewards(source.rewards)


def _check_references(source: Source, sides: list[Source], seq_length: int) -> None:
    """Those of a shortened pair must have been computed on it as it is shortened."""
    longest = np.maximum(sides[0].tokens.sizes, sides[1].tokens.sizes)
    shortened = np.flatnonzero(longest > seq_length) if source.examples else np.empty(0, np.int64)
    spans = [pair_spans(source, document, seq_length) for document in shortened.tolist()]
    for number, side in enumerate(sides):
        reference = side.reference
        assert reference is not None
        needed = np.minimum(side.tokens.sizes - 1, seq_length)
        needed[shortened] = [sum(span.length for span in pair[number]) - 1 for pair in spans]
        fits = len(reference) == len(needed) and reference.dtype.kind == "f"
        if not fits or (reference.sizes < needed).any() or (reference.sizes != needed)[shortened].any():
            raise UserError(
                f"{reference.prefix} does not hold a log-probability for each token of {side.tokens.prefix} that "
                f"`seq_length: {seq_length}` keeps.\n"
                "Write it again, with `deepy generate` and `text_gen_type: precompute`."
            )


def _check_rewards(rewards: IndexedDataset) -> None:
    if (rewards.sizes != 1).any() or not np.isfinite(rewards.tokens).all():
        raise UserError(f"{rewards.prefix} must hold one finite number for each document.\n{_REMEDY}")
    if (desirable := int((rewards.tokens > 0).sum())) in (0, len(rewards)):
        kind = "above 0, so all examples are desirable" if desirable else "0 or less, so no example is desirable"
        notice(f"every reward in {rewards.prefix} is {kind}. KTO works best with both kinds.")

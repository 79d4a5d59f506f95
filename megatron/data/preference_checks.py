"""What can be said about pairs, rewards and precomputed log-probabilities before the first step."""

import numpy as np

from megatron.data.index_cache import IndexCache
from megatron.data.indexed import IndexedDataset
from megatron.data.members import Source
from megatron.messages import UserError, notice

_REMEDY = "Use the datasets that one `deepy preprocess` wrote together."
_ANY_LENGTH = 2**31 - 1


def check_preference_source(source: Source, seq_length: int, cache: IndexCache) -> None:
    sides = [source] if source.rejected is None else [source, source.rejected]
    for other in (sides[-1].tokens, source.rewards):
        if other is not None and len(other) != len(source.tokens):
            counts = f"{source.name} has {len(source.tokens):,} documents and {other.prefix} has {len(other):,}"
            raise UserError(f"{counts}, but they are read side by side.\n{_REMEDY}")
    for side in sides:
        if not (answered := side.has_label(_ANY_LENGTH, cache)).all():
            first, more = side.documents[int(answered.argmin())], int((~answered).sum()) - 1
            raise UserError(
                f"Document {first:,} of {side.name}{f', like {more:,} more,' * bool(more)} has no response: none of "
                "its tokens has a label.\nTake such records out, and preprocess again."
            )
        if side.reference is not None:
            _check_reference(side.reference, side.tokens, seq_length)
    if source.rewards is not None:
        _check_rewards(source.rewards)


def _check_reference(reference: IndexedDataset, tokens: IndexedDataset, seq_length: int) -> None:
    needed = np.minimum(tokens.sizes - 1, seq_length)
    if len(reference) != len(tokens) or (reference.sizes < needed).any() or reference.dtype.kind != "f":
        raise UserError(
            f"{reference.prefix} does not hold a log-probability for each token of {tokens.prefix}.\n"
            "Write it again, with `deepy generate` and `text_gen_type: precompute`."
        )


def _check_rewards(rewards: IndexedDataset) -> None:
    if (rewards.sizes != 1).any() or not np.isfinite(rewards.tokens).all():
        raise UserError(f"{rewards.prefix} must hold one finite number for each document.\n{_REMEDY}")
    if (desirable := int((rewards.tokens > 0).sum())) in (0, len(rewards)):
        kind = "above 0, so all examples are desirable" if desirable else "0 or less, so no example is desirable"
        notice(f"warning: every reward in {rewards.prefix} is {kind}. KTO works best with both kinds.")

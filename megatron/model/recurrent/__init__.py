"""Mixers that carry a state of constant size along the sequence."""

from megatron.model.branch import Builder, FeedForward, Mixer

MIXERS: dict[str, Builder[Mixer]] = {}
FEED_FORWARDS: dict[str, Builder[FeedForward]] = {}

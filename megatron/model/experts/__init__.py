"""The mixture of experts."""

from megatron.model.branch import Builder, FeedForward

FEED_FORWARDS: dict[str, Builder[FeedForward]] = {}

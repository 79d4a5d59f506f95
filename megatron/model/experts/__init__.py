"""The mixture of experts."""

from megatron.config.experts import MOE
from megatron.model.branch import Builder, FeedForward
from megatron.model.experts.mixture import Mixture

FEED_FORWARDS: dict[str, Builder[FeedForward]] = {MOE: Mixture}

"""The mixture of experts."""

from megatron.config.experts import MOE
from megatron.model.branch import Builder, FeedForward
from megatron.model.experts.mixture import MoE

FEED_FORWARDS: dict[str, Builder[FeedForward]] = {MOE: MoE}

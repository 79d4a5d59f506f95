"""Mixture of experts (MoE): the router, the experts, expert parallelism and load balancing."""

from megatron.config.experts import MOE
from megatron.model.branch import Builder, FeedForward
from megatron.model.experts.mixture import MoE

FEED_FORWARDS: dict[str, Builder[FeedForward]] = {MOE: MoE}

"""What a mixture of experts costs."""

from megatron.config.cost.terms import CostOf

FEED_FORWARDS: dict[str, CostOf] = {}

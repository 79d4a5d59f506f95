"""What the recurrent mixers cost."""

from megatron.config.cost.terms import CostOf

MIXERS: dict[str, CostOf] = {}
FEED_FORWARDS: dict[str, CostOf] = {}

"""muP for width (arXiv 2203.03466) and CompleteP for depth (arXiv 2505.01618), with no multiplier in the model.

The papers multiply the head's input by 1 / width, and each branch's result by 1 / depth. Under Adam, a weight W behind
a multiplier a trains exactly as a W does with its start and its rate times a, and its epsilon divided by a. Deepy
stores a W. So checkpoints hold a plain model, and an export has nothing left to fold in.
"""

import math
from typing import NamedTuple

from megatron.config.model import ModelConfig
from megatron.config.mup import growth
from megatron.config.tuning import TOKEN_ROWS
from megatron.parallel.shard import ShardSpec


class Scaling(NamedTuple):
    """Factors on what the base model has."""

    start: float
    rate: float
    epsilon: float


def scaling_of(config: ModelConfig, name: str, spec: ShardSpec, muon: bool = False) -> Scaling:
    width, depth = growth(config)
    module = name.rpartition(".")[0]
    is_hidden = spec.role.endswith("projection") or name.endswith("dt_proj.weight")
    # These turn a growing width into a fixed number of results, as the head and a router do.
    reads_out = name in ("head.weight", f"head{TOKEN_ROWS}") or (
        spec.role == "other" and len(spec.shape) == 2 and not is_hidden
    )
    reads_out |= config.ties_head and module == "final_norm"  # the shared matrix must stay as it is for the input
    last = (".out", ".down") if config.norm_placement == "before" else ("_post_norm",)
    multiplier = 1 / width if reads_out else 1 / depth if module.endswith(last) else 1.0
    gradient = 1.0 if name == "head.bias" else 1 / width / (depth if name.startswith("blocks.") else 1)
    # The size of Muon's update already grows with the root of the width.
    start, rate = (math.sqrt(width), math.sqrt(width) if muon else width) if is_hidden else (1, 1)
    return Scaling(multiplier / start, multiplier / rate, gradient / multiplier)

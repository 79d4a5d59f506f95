"""muP for width (arXiv 2203.03466) and CompleteP for depth (arXiv 2505.01618), with no multiplier in the model.

The papers multiply the head's input by 1 / width, and each branch's result by 1 / depth. Under Adam, a weight W behind
a multiplier a trains exactly as a W does with its initial value and learning rate times a, and its epsilon divided
by a. Deepy stores a W. So checkpoints hold a plain model, and an export has nothing left to fold in.
"""

import math
from typing import NamedTuple

from megatron.config.architecture import mup_ratios
from megatron.config.schema.model import TOKEN_ROWS, ModelConfig
from megatron.parallel.layers import ShardSpec


class MupScaling(NamedTuple):
    """Factors on the base model's initial values, learning rate and Adam epsilon."""

    init: float
    lr: float
    epsilon: float


def mup_scaling(config: ModelConfig, name: str, spec: ShardSpec, muon: bool = False) -> MupScaling:
    """Return the factors for one parameter. All are 1 for a model that has the size of its base model."""
    width, depth = mup_ratios(config)
    module = name.rpartition(".")[0]
    is_hidden = spec.role.endswith("projection") or name.endswith("dt_proj.weight")
    # A readout turns a growing width into a fixed number of results, as the head and a router do.
    is_readout = (
        name in ("head.weight", f"head{TOKEN_ROWS}")
        or (spec.role == "other" and len(spec.shape) == 2 and not is_hidden)
        or (config.ties_head and module == "final_norm")  # the shared matrix must stay as it is for the input
    )
    if config.norm_placement == "before":
        ends_branch = module.endswith((".out", ".down"))
    else:
        ends_branch = module.endswith("_post_norm")
    if is_readout:
        multiplier = 1 / width
    elif ends_branch:
        multiplier = 1 / depth
    else:
        multiplier = 1.0

    # Adam's epsilon follows the size of the gradient.
    if name == "head.bias":
        gradient_scale = 1.0
    elif name.startswith("blocks."):
        gradient_scale = 1 / width / depth
    else:
        gradient_scale = 1 / width

    init_divisor = 1.0
    lr_divisor = 1.0
    if is_hidden:
        init_divisor = math.sqrt(width)
        # The size of Muon's update already grows with the root of the width.
        lr_divisor = math.sqrt(width) if muon else width
    return MupScaling(multiplier / init_divisor, multiplier / lr_divisor, gradient_scale / multiplier)

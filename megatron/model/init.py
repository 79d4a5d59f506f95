"""Initial weights, and muP's factors on them and on the optimizer's settings.

Each full tensor is seeded from its name, so every parallel layout starts from the same model.
"""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.config.architecture import mup_ratios
from megatron.config.schema.model import TOKEN_ROWS, ModelConfig
from megatron.parallel.layers import ShardSpec
from megatron.parallel.randomness import derive_seed

_MAX_THREADS = 8  # each holds a whole tensor in fp32


class MupScaling(NamedTuple):
    """Factors on the base model's initial values, learning rate and Adam epsilon."""

    init: float
    lr: float
    epsilon: float


def initial_tensor(config: ModelConfig, seed: int, name: str, spec: ShardSpec) -> Tensor:
    """Return this rank's slice of a parameter's initial value, in fp32."""
    factor = mup_scaling(config, name, spec).init
    if spec.role == "bias":
        return torch.full(spec.local_shape, 0.0)
    if spec.role == "gain":  # a norm weight
        return torch.full(spec.local_shape, factor)
    if spec.is_stack:  # each expert starts as a matrix of its own, and is drawn only where it is held
        experts, matrix = spec.held_matrices()
        stack = torch.empty(spec.local_shape)
        for place, expert in zip(stack, experts, strict=True):
            place.copy_(_draw_matrix(config, seed, f"{name}.{expert}", matrix, factor))
        return stack
    return _draw_matrix(config, seed, name, spec, factor)


def with_prefetch(
    draw: Callable[[str, ShardSpec], Tensor], specs: Mapping[str, ShardSpec]
) -> Callable[[str, ShardSpec], Tensor]:
    """Wrap `draw`, so that threads draw the next few of `specs` ahead. One thread takes most of a minute for 7B."""
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    pool = ThreadPoolExecutor(threads)
    matrices = ((name, spec) for name, spec in specs.items() if len(spec.shape) > 1)
    started: dict[str, Future[Tensor]] = {}

    def take(name: str, spec: ShardSpec) -> Tensor:
        for next_name, next_spec in islice(matrices, threads - len(started)):
            started[next_name] = pool.submit(draw, next_name, next_spec)
        if name in started:
            return started.pop(name).result()
        return draw(name, spec)

    return take


def mup_scaling(config: ModelConfig, name: str, spec: ShardSpec, muon: bool = False) -> MupScaling:
    """Return one parameter's factors under muP for width (arXiv 2203.03466) and CompleteP for depth (arXiv 2505.01618).

    The papers multiply the head's input by 1 / width, and each branch's result by 1 / depth. Under Adam, a weight W
    behind a multiplier m trains exactly as the product m * W does with its initial value and learning rate times m, and
    its epsilon divided by m. Deepy stores that product, so checkpoints hold a plain model, and an export has nothing
    left to fold in. All factors are 1 for a model that has the size of its base model.
    """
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


def _draw_matrix(config: ModelConfig, seed: int, name: str, spec: ShardSpec, factor: float) -> Tensor:
    """Draw the full tensor, and return this rank's slice."""
    method = config.init_method
    if spec.role == "output_projection":
        method = config.output_layer_init_method
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    full = torch.empty(spec.shape)
    std = config.init_method_std
    # Under muP the formulas take the base model's size, and `factor` scales the result.
    layers = config.base_size.num_layers or config.num_layers
    hidden = config.base_size.hidden_size or config.hidden_size
    if method == "xavier_uniform":
        nn.init.xavier_uniform_(full, generator=generator)
    elif method == "xavier_normal":
        nn.init.xavier_normal_(full, generator=generator)
    elif method in ("orthogonal", "scaled_orthogonal"):
        gain = 1.0
        if method == "scaled_orthogonal":
            gain = math.sqrt(2 / layers)
        nn.init.orthogonal_(full, generator=generator).mul_(gain)
    else:
        deviations = {
            "normal": std,
            "scaled_normal": std / math.sqrt(2 * layers),
            "single_residual_scaled_normal": std / math.sqrt(layers),
            "small_init": math.sqrt(2 / (5 * hidden)),
            "wang_init": 2 / (layers * math.sqrt(hidden)),
        }
        full.normal_(0, factor * deviations[method], generator=generator)
    return spec.slice(full)

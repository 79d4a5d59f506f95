"""The small layers that the recurrent mixers share."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron.config.compute import ComputeConfig
from megatron.kernels.recurrence.convolution import convolution, plain_convolution
from megatron.model.branch import SequenceContext
from megatron.model.recurrent.history import after_cached, depths_of
from megatron.parallel.collectives import enter_tensor_region, leave_tensor_region
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import derive_seed
from megatron.parallel.shard import ShardedModule, ShardSpec

_STEP_RANGE = (0.001, 0.1)


class Weights(ShardedModule):
    """A weight and perhaps a bias, for the mixer to use as it likes. They never run in FP8."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, weight: ShardSpec, bias: ShardSpec | None = None) -> None:
        super().__init__()
        self.declare("weight", weight)
        self.declare("bias", bias)


class Convolution(Weights):
    """Mixes each channel over the last few tokens, and applies SiLU."""

    def __init__(self, channels: int, taps: int, bias: bool, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        weight = ShardSpec.split((channels, 1, taps), "other", 0, mesh.tensor)
        super().__init__(weight, ShardSpec.split((channels,), "bias", 0, mesh.tensor) if bias else None)
        self.layer, self.taps = layer, taps
        self.kernel = convolution if compute.chunked_recurrence else plain_convolution

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        shape, bound = self.shard_specs[attribute].shape, self.taps**-0.5
        return uniform(shape, -bound, bound, seed, self.layer, "conv") if attribute == "weight" else None

    def forward(self, inputs: Tensor, context: SequenceContext) -> Tensor:
        depths, earlier = depths_of(context), self.taps - 1
        if context.cache is None:
            return self.kernel(inputs, self.weight, self.bias, depths)
        joined = after_cached(inputs, earlier, context, (self.layer, "convolution"))
        depths = None if depths is None else F.pad(depths, (0, 0, earlier, 0))
        return self.kernel(joined, self.weight, self.bias, depths)[:, earlier:]


def uniform(shape: tuple[int, ...], low: float, high: float, *seed: int | str) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=torch.Generator().manual_seed(derive_seed(*seed)))


def initial_step_bias(count: int, seed: int, layer: int) -> Tensor:
    """Its softplus is log-uniform, which gives memories of many lengths."""
    low, high = map(math.log, _STEP_RANGE)
    return uniform((count,), low, high, seed, layer, "step").exp().expm1().log()


def summed_for_all(partial_sum: Tensor, mesh: Mesh) -> Tensor:
    """The tensor ranks' sum, of which each then makes a use of its own."""
    return enter_tensor_region(leave_tensor_region(partial_sum, mesh), mesh)


def unstored(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """For elementwise work that is cheaper to do again than to store, as a compiler finds by itself."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)

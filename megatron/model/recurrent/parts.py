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
    """A short causal depthwise convolution, followed by SiLU."""

    def __init__(self, channels: int, taps: int, bias: bool, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        weight = ShardSpec.split((channels, 1, taps), "other", 0, mesh.tensor)
        bias_spec = None
        if bias:
            bias_spec = ShardSpec.split((channels,), "bias", 0, mesh.tensor)
        super().__init__(weight, bias_spec)
        self.layer = layer
        self.taps = taps
        self.kernel = convolution if compute.chunked_recurrence else plain_convolution

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        if attribute != "weight":
            return None
        bound = self.taps**-0.5
        return uniform(self.shard_specs[attribute].shape, -bound, bound, seed, self.layer, "conv")

    def forward(self, inputs: Tensor, context: SequenceContext) -> Tensor:
        """[batch, seq, channels], in and out."""
        depths = depths_of(context)
        if context.cache is None:
            return self.kernel(inputs, self.weight, self.bias, depths)
        # In generation, the last `taps - 1` inputs come from the cache, and their outputs are dropped.
        history = self.taps - 1
        joined = after_cached(inputs, history, context, (self.layer, "convolution"))
        if depths is not None:
            depths = F.pad(depths, (0, 0, history, 0))
        return self.kernel(joined, self.weight, self.bias, depths)[:, history:]


def uniform(shape: tuple[int, ...], low: float, high: float, *seed: int | str) -> Tensor:
    generator = torch.Generator().manual_seed(derive_seed(*seed))
    return torch.empty(shape).uniform_(low, high, generator=generator)


def initial_step_bias(count: int, seed: int, layer: int) -> Tensor:
    """The bias of the step size dt. Its softplus is log-uniform, which gives memories of many lengths."""
    low, high = map(math.log, _STEP_RANGE)
    # log(expm1(x)) is the inverse of softplus.
    return uniform((count,), low, high, seed, layer, "step").exp().expm1().log()


def summed_for_all(partial_sum: Tensor, mesh: Mesh) -> Tensor:
    """The tensor ranks' sum. Each then makes a use of its own of it, so the gradient is summed too."""
    return enter_tensor_region(leave_tensor_region(partial_sum, mesh), mesh)


def unstored(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Checkpoints elementwise work that is cheaper to recompute than to store, as a compiler finds by itself."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)

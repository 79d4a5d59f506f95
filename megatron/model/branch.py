"""The interfaces of a block's two branches, the mixer and the feed-forward, which add to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.kernels.attention import AttentionPlan
from megatron.kernels.fp8 import fp8_linear
from megatron.kernels.linear import linear, plain_linear
from megatron.model.kv_cache import KVCache
from megatron.parallel.layers import LinearKernel, ShardedModule
from megatron.parallel.mesh import Mesh

_Built = TypeVar("_Built")
Builder = Callable[[ModelConfig, ComputeConfig, int, Mesh], _Built]


@dataclass(frozen=True)
class SequenceContext:
    """What a block needs to know about the sequences of one forward pass."""

    plan: AttentionPlan | None = None
    """The attention kernel, with its mask and biases."""
    rotary: tuple[Tensor, Tensor] | None = None
    """RoPE's cosine and sine. None in a layer without RoPE."""
    cache: KVCache | None = None
    starts: Tensor | None = None
    """[batch, sequence]: where each token's document starts. For mixers other than attention, which has `plan`."""
    restarts: bool = True
    """False promises that `starts` is all zeros."""


class Branch(ShardedModule):
    """A mixer or a feed-forward. Deepy's own are built from (config, compute, layer, mesh).

    `forward` returns this tensor rank's partial sum. The block reduces that, and only then adds `output_bias`. If
    `onto` is given, `forward` adds its result to that tensor, which the last matmul can do in the same call.
    """

    @property
    def output_bias(self) -> Tensor | None:
        return None

    def add_bias(self, reduced: Tensor) -> Tensor:
        if self.output_bias is None:
            return reduced
        return reduced + self.output_bias

    def inner_parameters(self) -> list[nn.Parameter]:
        """Return the trainable parameters that `forward` uses."""
        return [weight for weight in self.parameters() if weight.requires_grad and weight is not self.output_bias]


class Mixer(Branch):
    """Attention, or a recurrent layer in its place: lets each token see earlier ones of its document."""

    dropout = 0.0
    """Above 0, `forward` gets a seed in training."""

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        raise NotImplementedError


class FeedForward(Branch):
    """An MLP, or a layer such as MoE in its place: works on each token's channels."""

    tiles = False
    """Whether `mlp_tile_tokens` may run it on [tokens, hidden size], with an empty context."""
    compiles = True
    """False if its shapes depend on the data. The rest of the block is then compiled without it."""

    def forward(self, hidden: Tensor, context: SequenceContext, onto: Tensor | None = None) -> Tensor:
        raise NotImplementedError


def linear_kernel(compute: ComputeConfig) -> LinearKernel:
    """Return the matmul for a branch's linear layers: FP8, the fast one, or the reference implementation."""
    if compute.fp8:
        return fp8_linear
    if compute.fast_products:
        return linear
    return plain_linear

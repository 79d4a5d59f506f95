"""One transformer block: a mixer (usually attention) and a feed-forward, each added to the residual stream.

    sequential:         x = x + attention(norm(x));  x = x + mlp(norm(x))
    parallel residual:  x = x + attention(norm(x)) + mlp(norm(x))

`norm_placement` puts a norm before each branch, after it, or both.

Under tensor parallelism a branch returns a partial sum, and the block runs the collectives around it. Leaving the
tensor region is an all-reduce. Under sequence parallelism it is a reduce-scatter, and entering is an all-gather.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config.schema import layers
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.kernels.dropout import dropout, seeded
from megatron.model.attention import Attention, MultiHeadLatentAttention
from megatron.model.branch import Branch, Builder, FeedForward, Mixer, SequenceContext
from megatron.model.custom import CustomFeedForward, CustomMixer
from megatron.model.mlp import MLP
from megatron.model.moe import MoE
from megatron.model.norms import Norm
from megatron.model.recompute import recomputes_inside_blocks, run_checkpointed, run_in_tiles
from megatron.model.recurrent import ChannelMix, GatedDeltaNet, Mamba, TimeMix
from megatron.parallel.collectives import enter_tensor_region, leave_tensor_region
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import DropoutSeeds

# What a `LayerSpec` can name. Any other name is the import path of a user's class.
MIXERS: dict[str, Builder[Mixer]] = {
    layers.ATTENTION: Attention,
    layers.MAMBA: Mamba,
    layers.DELTA_NET: GatedDeltaNet,
    layers.RWKV: TimeMix,
}
FEED_FORWARDS: dict[str, Builder[FeedForward]] = {
    layers.MLP: MLP,
    layers.MOE: MoE,
    layers.CHANNEL_MIX: ChannelMix,
}
# Start each collective early and wait for it late, so that the weight gradients are computed while it runs.
OVERLAP_OPTIONS: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}
# Recompute a LayerNorm's output for its cast to FP8, rather than write it in 16 bits first.
FP8_OPTIONS: dict[str, Any] = {"realize_reads_threshold": 8}


class Block(nn.Module):
    """`attention` holds any mixer, and `mlp` any feed-forward: these are names in every checkpoint."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec = config.layer(layer)
        self.mesh = mesh
        self.dropout = config.hidden_dropout
        self.fp8 = compute.fp8
        self.recomputes = recomputes_inside_blocks(config, compute)
        self.selective = compute.recompute_granularity == "selective"

        mlp = build_feed_forward(config, compute, layer, mesh)
        self.parallel_residual = config.gpt_j_residual and mlp is not None
        self.tile_tokens: int | None = None
        if mlp is not None and mlp.tiles:
            self.tile_tokens = compute.mlp_tile_tokens

        pre_norm = config.norm_placement != "after"
        post_norm = config.norm_placement != "before"
        one_norm = mlp is None or (self.parallel_residual and config.gpt_j_tied)
        # Two norms of one input come after a single entry to the tensor region, which saves a collective each way.
        self.enters_before_norms = self.parallel_residual and not one_norm
        # A rank has only part of a norm's gradient if the norm sees a shard of the sequence, or is inside the region.
        partial_gradient = mesh.sequence_parallel
        if self.enters_before_norms:
            partial_gradient = mesh.tensor.size > 1
        norm = partial(Norm, config, config.hidden_size, partial_gradient)
        input_norm: Callable[[], nn.Module] = norm if pre_norm else nn.Identity

        self.attention_norm = input_norm()
        self.attention = build_mixer(config, compute, layer, mesh)
        self.attention_post_norm = norm() if post_norm else None
        self.mlp_norm = None if one_norm else input_norm()
        self.mlp = mlp
        self.mlp_post_norm = norm() if post_norm and mlp is not None else None

        self.mlp_compiles = mlp is None or mlp.compiles
        self.fuses_residual = mesh.tensor.size == 1 and self.mlp_compiles and not (self.parallel_residual or post_norm)
        self._compiled: dict[str, Callable[..., Any]] = {}

    def compile_for_training(self, backend: str = "inductor") -> None:
        """Compile the training pass. Evaluation and generation stay eager, so that they never cause a recompilation."""
        if self.mlp is not None and self.parallel_residual:
            mlp_bias = self.mlp.output_bias
            if mlp_bias is not None and mlp_bias.requires_grad and self.attention.output_bias is not None:
                # The two biases have equal gradients, so Inductor may return one buffer for both, into which both
                # would accumulate.
                mlp_bias.register_hook(torch.clone)

        if self.tile_tokens:
            # A loop over tiles stays outside the compiler, which would be free to keep all tiles alive at once.
            methods = ["_before_mlp", "_mlp"]
        elif self.mlp_compiles:
            methods = ["_maybe_recompute"]
        else:
            methods = ["_before_mlp"]

        options: dict[str, Any] = {}
        if self.mesh.tensor.size > 1:
            options.update(OVERLAP_OPTIONS)
        if self.fp8:
            options.update(FP8_OPTIONS)
        for name in methods:
            self._compiled[name] = torch.compile(
                getattr(Block, name),
                backend=backend,
                fullgraph=True,
                dynamic=False,
                options=options if backend == "inductor" else None,
            )

    def forward(self, hidden: Tensor, context: SequenceContext) -> Tensor:
        """Take and return the residual stream: [batch, this rank's shard of seq, hidden]."""
        seeds = None
        if self.training and (self.dropout or self.attention.dropout):
            seeds = DropoutSeeds.draw(self.mesh)
        if seeds and self.attention.dropout:
            with seeded(seeds.attention, hidden.device):
                return self._call("_maybe_recompute", hidden, context, seeds)
        return self._call("_maybe_recompute", hidden, context, seeds)

    def _call(self, name: str, *arguments: object) -> Any:
        """Call a method: in a training pass its compiled form, if it has one."""
        if name in self._compiled and self.training and torch.is_grad_enabled():
            return self._compiled[name](self, *arguments)
        return getattr(self, name)(*arguments)

    def _maybe_recompute(self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None) -> Tensor:
        if not (self.recomputes and torch.is_grad_enabled()):
            return self._compute(hidden, context, seeds)
        return run_checkpointed(self._compute, self.selective, hidden, context, seeds)

    def _compute(self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None) -> Tensor:
        if self.fuses_residual and not (self.dropout or self.tile_tokens):
            return self._compute_fused_residual(hidden, context, seeds)
        residual, normed, attn_out = self._call("_before_mlp", hidden, context, seeds)
        if self.mlp is None:
            return residual

        if self.tile_tokens:
            mlp_out = run_in_tiles(partial(self._call, "_mlp"), self.mlp.inner_parameters(), normed, self.tile_tokens)
            if attn_out is not None:
                mlp_out = mlp_out + attn_out
        else:
            mlp_out = self.mlp(normed, context, attn_out)

        branches: list[Branch] = [self.mlp]
        if attn_out is not None:  # `mlp_out` includes it, and one reduction serves both
            residual = hidden
            branches = [self.attention, self.mlp]
        return residual + self._reduce(mlp_out, branches, self.mlp_post_norm, seeds.mlp_out if seeds else None)

    def _compute_fused_residual(self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None) -> Tensor:
        """Where nothing comes between a branch's last matmul and the residual stream, the matmul does the addition."""
        seed = seeds.attention if seeds else None
        residual = self.attention(self.attention_norm(hidden), context, seed, self.attention.add_bias(hidden))
        if self.mlp is None or self.mlp_norm is None:
            return residual
        return self.mlp(self.mlp_norm(residual), context, self.mlp.add_bias(residual))

    def _before_mlp(
        self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """Run attention, and return (residual stream, the MLP's input, attention's partial sum).

        Either attention has been added to the residual stream and the last is None, or it has not and the first is.
        """
        entered = None
        if self.enters_before_norms:
            entered = enter_tensor_region(hidden, self.mesh)
            normed = self.attention_norm(entered)
        else:
            normed = enter_tensor_region(self.attention_norm(hidden), self.mesh)
        attn_out = self.attention(normed, context, seeds.attention if seeds else None)

        residual = None
        # With a parallel residual the two branches share one reduction, unless each has a dropout mask of its own.
        if not self.parallel_residual or (seeds and self.dropout):
            seed = seeds.attn_out if seeds else None
            residual = hidden + self._reduce(attn_out, [self.attention], self.attention_post_norm, seed)

        if self.mlp_norm is not None:  # without one, the MLP shares attention's input
            if entered is None:
                normed = enter_tensor_region(self.mlp_norm(residual), self.mesh)
            else:
                normed = self.mlp_norm(entered)

        if residual is None:
            return None, normed, attn_out
        return residual, normed, None

    def _mlp(self, normed: Tensor) -> Tensor:
        """One tile: [tokens, hidden]."""
        assert self.mlp is not None
        return self.mlp(normed, SequenceContext())

    def _reduce(self, partial_sum: Tensor, branches: list[Branch], norm: Norm | None, seed: Tensor | None) -> Tensor:
        """One reduction over the tensor ranks, then the summed branches' biases, the post-norm and dropout."""
        total = leave_tensor_region(partial_sum, self.mesh)
        for branch in branches:
            total = branch.add_bias(total)
        if norm is not None:
            total = norm(total)
        if seed is None or not self.dropout:
            return total
        return dropout(total, self.dropout, seed)


def build_mixer(config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> Mixer:
    kind = config.layer(layer).mixer
    if kind == layers.ATTENTION and config.latent_kv_rank:
        return MultiHeadLatentAttention(config, compute, layer, mesh)
    if kind in MIXERS:
        return MIXERS[kind](config, compute, layer, mesh)
    return CustomMixer(kind, config, layer)


def build_feed_forward(config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> FeedForward | None:
    """Return None for a block that has only a mixer."""
    kind = config.layer(layer).feed_forward
    if kind in FEED_FORWARDS:
        return FEED_FORWARDS[kind](config, compute, layer, mesh)
    if kind == layers.NONE:
        return None
    return CustomFeedForward(kind, config, layer)

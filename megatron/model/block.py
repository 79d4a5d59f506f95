"""One block: a mixer and a feed-forward, each around the residual stream."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels.dropout import dropout, seeded
from megatron.kernels.fp8 import fp8_linear
from megatron.kernels.linear import linear, plain_linear
from megatron.model.attention import Attention
from megatron.model.branch import Branch, FeedForward, Mixer, SequenceContext
from megatron.model.custom import CustomFeedForward, CustomMixer
from megatron.model.mlp import MLP
from megatron.model.norms import Norm
from megatron.model.recompute import recomputed, recomputes_inside_blocks
from megatron.model.tiling import in_tiles
from megatron.parallel.collectives import enter_tensor_region, leave_tensor_region
from megatron.parallel.layers import LinearKernel
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import DropoutSeeds

# Start each collective early and wait for it late, so that the weight gradients are computed while it runs.
OVERLAP_OPTIONS: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}
# Work a LayerNorm's output out again for its cast to FP8, rather than write it in 16 bits first.
FP8_OPTIONS: dict[str, Any] = {"realize_reads_threshold": 8}
MIXERS: dict[str, Callable[[ModelConfig, int, Mesh, LinearKernel, bool], Mixer]] = {"attention": Attention}
FEED_FORWARDS: dict[str, Callable[[ModelConfig, Mesh, LinearKernel, bool], FeedForward]] = {"mlp": MLP}


class Block(nn.Module):
    """`attention` holds any mixer, and `mlp` any feed-forward: these are names in every checkpoint."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.dropout, self.side_by_side = mesh, config.hidden_dropout, config.gpt_j_residual
        self.spec = spec = config.layer(layer)
        self.tile_tokens, self.fp8 = compute.mlp_tile_tokens, compute.fp8
        self.recomputes = recomputes_inside_blocks(config, compute)
        self.selective = compute.recompute_granularity == "selective"
        kernel = fp8_linear if compute.fp8 else linear if compute.fast_products else plain_linear
        one_norm = config.gpt_j_residual and config.gpt_j_tied
        # Two norms of one input come after a single entry to the tensor region, which saves a collective each way.
        self.enters_first = config.gpt_j_residual and not one_norm
        partial_gradient = mesh.tensor.size > 1 if self.enters_first else mesh.sequence_parallel
        self.attention_norm = Norm(config, config.hidden_size, partial_gradient)
        mixer, feed_forward = MIXERS.get(spec.mixer), FEED_FORWARDS.get(spec.feed_forward)
        fused = bool(compute.fused_kernels)
        self.attention = mixer(config, layer, mesh, kernel, fused) if mixer else CustomMixer(spec.mixer, config, layer)
        self.mlp_norm = None if one_norm else Norm(config, config.hidden_size, partial_gradient)
        # Under FP8, Inductor does better with GELU, because it takes the largest value in the same pass.
        self.mlp = (
            feed_forward(config, mesh, kernel, fused and not compute.fp8)
            if feed_forward
            else CustomFeedForward(spec.feed_forward, config, layer)
        )
        self._compiled: dict[str, Callable[..., Any]] = {}

    def compile_for_training(self, backend: str = "inductor") -> None:
        """Evaluation and generation stay eager, so their shapes and modes never cause a recompilation."""
        if self.side_by_side and self.attention.output_bias is not None and self.mlp.output_bias is not None:
            # Their gradients are equal, so Inductor may return one buffer for both, into which both would accumulate.
            self.mlp.output_bias.register_hook(torch.clone)
        # A loop over tiles stays outside the compiler, which would be free to keep all tiles alive at once.
        names = ["_before_mlp", "_mlp"] if self.tile_tokens else ["_recomputing"]
        options = (OVERLAP_OPTIONS if self.mesh.tensor.size > 1 else {}) | (FP8_OPTIONS if self.fp8 else {})
        for name in names:
            self._compiled[name] = torch.compile(
                getattr(Block, name),
                backend=backend,
                fullgraph=True,
                dynamic=False,
                options=options if backend == "inductor" else None,
            )

    def forward(self, hidden: Tensor, context: SequenceContext) -> Tensor:
        seeds = DropoutSeeds.draw(self.mesh) if self.training and (self.dropout or self.attention.dropout) else None
        with seeded(seeds.attention, hidden.device) if seeds and self.attention.dropout else nullcontext():
            return self._call("_recomputing", hidden, context, seeds)

    def _call(self, name: str, *arguments: object) -> Any:
        if name in self._compiled and self.training and torch.is_grad_enabled():
            return self._compiled[name](self, *arguments)
        return getattr(self, name)(*arguments)

    def _recomputing(self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None) -> Tensor:
        if not (self.recomputes and torch.is_grad_enabled()):
            return self._compute(hidden, context, seeds)
        return recomputed(self._compute, self.selective, hidden, context, seeds)

    def _compute(self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None) -> Tensor:
        if self.mesh.tensor.size == 1 and not (self.side_by_side or self.dropout or self.tile_tokens):
            return self._compute_onto_stream(hidden, context, seeds)
        stream, normed, mixed = self._call("_before_mlp", hidden, context, seeds)
        if self.tile_tokens:
            fed = in_tiles(partial(self._call, "_mlp"), self.mlp.inner_parameters(), normed, self.tile_tokens)
            fed = fed if mixed is None else fed + mixed
        else:
            fed = self.mlp(normed, mixed)
        branches: list[Branch] = [self.mlp] if mixed is None else [self.attention, self.mlp]
        return (hidden if stream is None else stream) + self._join(fed, branches, seeds.fed if seeds else None)

    def _compute_onto_stream(self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None) -> Tensor:
        """Where nothing comes between a branch's last product and the residual stream, the product adds to it."""
        assert self.mlp_norm is not None
        seed = seeds.attention if seeds else None
        stream = self.attention(self.attention_norm(hidden), context, seed, self.attention.add_bias(hidden))
        return self.mlp(self.mlp_norm(stream), self.mlp.add_bias(stream))

    def _before_mlp(
        self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """The residual stream if attention has joined it, the MLP's input, and attention's partial sum if not."""
        enter = partial(enter_tensor_region, mesh=self.mesh)
        entered = enter(hidden) if self.enters_first else None
        normed = enter(self.attention_norm(hidden)) if entered is None else self.attention_norm(entered)
        mixed, stream = self.attention(normed, context, seeds.attention if seeds else None), None
        # Side by side, the two branches share one reduction, unless each has a dropout mask of its own.
        if not self.side_by_side or (seeds and self.dropout):
            stream = hidden + self._join(mixed, [self.attention], seeds.mixed if seeds else None)
        if self.mlp_norm is not None:
            normed = enter(self.mlp_norm(stream)) if entered is None else self.mlp_norm(entered)
        return stream, normed, mixed if stream is None else None

    def _mlp(self, normed: Tensor) -> Tensor:
        return self.mlp(normed)

    def _join(self, partial_sum: Tensor, branches: list[Branch], seed: Tensor | None) -> Tensor:
        """One reduction over the tensor ranks, then the biases of the branches that were summed."""
        total = leave_tensor_region(partial_sum, self.mesh)
        for branch in branches:
            total = branch.add_bias(total)
        return total if seed is None or not self.dropout else dropout(total, self.dropout, seed)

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
from megatron.model.branch import Branch, SequenceContext
from megatron.model.kinds import build_feed_forward, build_mixer
from megatron.model.norms import Norm
from megatron.model.recompute import recomputed, recomputes_inside_blocks
from megatron.model.tiling import in_tiles
from megatron.parallel.collectives import enter_tensor_region, leave_tensor_region
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import DropoutSeeds

# Start each collective early and wait for it late, so that the weight gradients are computed while it runs.
OVERLAP_OPTIONS: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}
# Work a LayerNorm's output out again for its cast to FP8, rather than write it in 16 bits first.
FP8_OPTIONS: dict[str, Any] = {"realize_reads_threshold": 8}


class Block(nn.Module):
    """`attention` holds any mixer, and `mlp` any feed-forward: these are names in every checkpoint."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.spec, self.mesh, self.dropout, self.fp8 = config.layer(layer), mesh, config.hidden_dropout, compute.fp8
        self.recomputes = recomputes_inside_blocks(config, compute)
        self.selective = compute.recompute_granularity == "selective"
        mlp = build_feed_forward(config, compute, layer, mesh)
        self.parallel_residual = config.gpt_j_residual and mlp is not None
        self.tile_tokens = compute.mlp_tile_tokens if mlp is not None and mlp.tiles else None
        one_norm = mlp is None or (self.parallel_residual and config.gpt_j_tied)
        # Two norms of one input come after a single entry to the tensor region, which saves a collective each way.
        self.enters_first = self.parallel_residual and not one_norm
        partial_gradient = mesh.tensor.size > 1 if self.enters_first else mesh.sequence_parallel
        norm = partial(Norm, config, config.hidden_size, partial_gradient)
        before, after = config.norm_placement != "after", config.norm_placement != "before"
        self.attention_norm = norm() if before else nn.Identity()
        self.attention = build_mixer(config, compute, layer, mesh)
        self.attention_post_norm = norm() if after else None
        self.mlp_norm = None if one_norm else norm() if before else nn.Identity()
        self.mlp = mlp
        self.mlp_post_norm = norm() if after and mlp is not None else None
        self.mlp_compiles = mlp is None or mlp.compiles
        self.adds_onto_stream = mesh.tensor.size == 1 and self.mlp_compiles and not (self.parallel_residual or after)
        self._compiled: dict[str, Callable[..., Any]] = {}

    def compile_for_training(self, backend: str = "inductor") -> None:
        """Evaluation and generation stay eager, so their shapes and modes never cause a recompilation."""
        bias = self.mlp.output_bias if self.mlp is not None and self.parallel_residual else None
        if bias is not None and bias.requires_grad and self.attention.output_bias is not None:
            # Their gradients are equal, so Inductor may return one buffer for both, into which both would accumulate.
            bias.register_hook(torch.clone)
        # A loop over tiles stays outside the compiler, which would be free to keep all tiles alive at once.
        names = (
            ["_before_mlp", "_mlp"] if self.tile_tokens else ["_recomputing" if self.mlp_compiles else "_before_mlp"]
        )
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
        if self.adds_onto_stream and not (self.dropout or self.tile_tokens):
            return self._compute_onto_stream(hidden, context, seeds)
        stream, normed, mixed = self._call("_before_mlp", hidden, context, seeds)
        if self.mlp is None:
            return stream
        if self.tile_tokens:
            fed = in_tiles(partial(self._call, "_mlp"), self.mlp.inner_parameters(), normed, self.tile_tokens)
            fed = fed if mixed is None else fed + mixed
        else:
            fed = self.mlp(normed, context, mixed)
        branches: list[Branch] = [self.mlp] if mixed is None else [self.attention, self.mlp]
        joined = self._join(fed, branches, self.mlp_post_norm, seeds.fed if seeds else None)
        return (hidden if stream is None else stream) + joined

    def _compute_onto_stream(self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None) -> Tensor:
        """Where nothing comes between a branch's last product and the residual stream, the product adds to it."""
        seed = seeds.attention if seeds else None
        stream = self.attention(self.attention_norm(hidden), context, seed, self.attention.add_bias(hidden))
        if self.mlp is None or self.mlp_norm is None:
            return stream
        return self.mlp(self.mlp_norm(stream), context, self.mlp.add_bias(stream))

    def _before_mlp(
        self, hidden: Tensor, context: SequenceContext, seeds: DropoutSeeds | None
    ) -> tuple[Tensor | None, Tensor, Tensor | None]:
        """The residual stream if attention has joined it, the MLP's input, and attention's partial sum if not."""
        enter = partial(enter_tensor_region, mesh=self.mesh)
        entered = enter(hidden) if self.enters_first else None
        normed = enter(self.attention_norm(hidden)) if entered is None else self.attention_norm(entered)
        mixed, stream = self.attention(normed, context, seeds.attention if seeds else None), None
        # Side by side, the two branches share one reduction, unless each has a dropout mask of its own.
        if not self.parallel_residual or (seeds and self.dropout):
            stream = hidden + self._join(
                mixed, [self.attention], self.attention_post_norm, seeds.mixed if seeds else None
            )
        if self.mlp_norm is not None:
            normed = enter(self.mlp_norm(stream)) if entered is None else self.mlp_norm(entered)
        return stream, normed, mixed if stream is None else None

    def _mlp(self, normed: Tensor) -> Tensor:
        assert self.mlp is not None
        return self.mlp(normed, SequenceContext())

    def _join(self, partial_sum: Tensor, branches: list[Branch], norm: Norm | None, seed: Tensor | None) -> Tensor:
        """One reduction over the tensor ranks, then the biases of the branches that were summed."""
        total = leave_tensor_region(partial_sum, self.mesh)
        for branch in branches:
            total = branch.add_bias(total)
        if norm is not None:
            total = norm(total)
        return total if seed is None or not self.dropout else dropout(total, self.dropout, seed)

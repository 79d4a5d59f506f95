"""One block: a mixer and a feed-forward, each around the residual stream."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels.fp8 import fp8_linear
from megatron.kernels.linear import linear
from megatron.model.attention import Attention, SequenceContext
from megatron.model.mlp import MLP
from megatron.model.norms import Norm
from megatron.model.recompute import keep_attention
from megatron.parallel.collectives import enter_tensor_region, leave_tensor_region
from megatron.parallel.layers import RowLinear, sequence_axis
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import own_stream

# Start each collective early and wait for it late, so that the weight gradients are computed while it runs.
OVERLAP_OPTIONS: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}


def residual_dropout(hidden: Tensor, probability: float, mesh: Mesh) -> Tensor:
    """Tensor ranks drop alike where they hold the same tokens, and differently where they hold their own."""
    if probability == 0:
        return hidden
    if mesh.sequence_parallel:
        with own_stream(mesh.tensor, hidden.device):
            return F.dropout(hidden, probability)
    return F.dropout(hidden, probability)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.dropout, self.side_by_side = mesh, config.hidden_dropout, config.gpt_j_residual
        self.tile_tokens = compute.mlp_tile_tokens
        self.selective = compute.checkpoint_activations and compute.recompute_granularity == "selective"
        kernel = fp8_linear if compute.fp8 else linear
        one_norm = config.gpt_j_residual and config.gpt_j_tied
        self.attention_norm = Norm(config, config.hidden_size, sequence_axis(mesh))
        self.attention = Attention(config, layer, mesh, kernel)
        self.mlp_norm = None if one_norm else Norm(config, config.hidden_size, sequence_axis(mesh))
        self.mlp = MLP(config, mesh, kernel)
        self._compiled: dict[str, Callable[..., Tensor]] = {}

    def compile_for_training(self, backend: str = "inductor") -> None:
        """Evaluation and generation stay eager, so their shapes and modes never cause a recompilation."""
        if self.side_by_side and self.attention.out.bias is not None and self.mlp.down.bias is not None:
            # Their gradients are equal, so Inductor may return one buffer for both, into which both would accumulate.
            self.mlp.down.bias.register_hook(torch.clone)
        # A loop over tiles stays outside the compiler, which would be free to keep all tiles alive at once.
        whole = not self.tile_tokens
        options = OVERLAP_OPTIONS if backend == "inductor" and self.mesh.tensor.size > 1 else None
        for name in ["_recomputing"] if whole else ["_attention_branch", "_mlp_input", "_mlp"]:
            self._compiled[name] = torch.compile(getattr(Block, name), backend=backend, dynamic=False, options=options)

    def forward(self, hidden: Tensor, context: SequenceContext) -> Tensor:
        return self._call("_recomputing", hidden, context)

    def _call(self, name: str, *arguments: object) -> Tensor:
        if name in self._compiled and self.training and torch.is_grad_enabled():
            return self._compiled[name](self, *arguments)
        return getattr(self, name)(*arguments)

    def _recomputing(self, hidden: Tensor, context: SequenceContext) -> Tensor:
        if self.selective and torch.is_grad_enabled():
            return checkpoint(self._compute, hidden, context, use_reentrant=False, context_fn=keep_attention)
        return self._compute(hidden, context)

    def _compute(self, hidden: Tensor, context: SequenceContext) -> Tensor:
        normed, mixed = self._call("_attention_branch", hidden, context)
        if not self.side_by_side:
            hidden = hidden + self._join(mixed, self.attention.out)
        fed = self._feed_forward(normed if self.mlp_norm is None else self._call("_mlp_input", hidden))
        if not self.side_by_side:
            return hidden + self._join(fed, self.mlp.down)
        if self.dropout and self.training:
            return hidden + self._join(mixed, self.attention.out) + self._join(fed, self.mlp.down)
        return hidden + self._join(mixed + fed, self.attention.out, self.mlp.down)

    def _attention_branch(self, hidden: Tensor, context: SequenceContext) -> tuple[Tensor, Tensor]:
        normed = enter_tensor_region(self.attention_norm(hidden), self.mesh)
        return normed, self.attention(normed, context)

    def _mlp_input(self, hidden: Tensor) -> Tensor:
        assert self.mlp_norm is not None
        return enter_tensor_region(self.mlp_norm(hidden), self.mesh)

    def _mlp(self, normed: Tensor) -> Tensor:
        return self.mlp(normed)

    def _feed_forward(self, normed: Tensor) -> Tensor:
        if not self.tile_tokens:
            return self.mlp(normed)
        tiles = normed.flatten(0, 1).split(self.tile_tokens)
        fed = [checkpoint(self._call, "_mlp", tile, use_reentrant=False, preserve_rng_state=False) for tile in tiles]
        return torch.cat(fed).unflatten(0, normed.shape[:2])

    def _join(self, partial: Tensor, *projections: RowLinear) -> Tensor:
        """One reduction over the tensor ranks, then the biases of the projections that were summed."""
        branch = leave_tensor_region(partial, self.mesh)
        for projection in projections:
            branch = projection.add_bias(branch)
        return residual_dropout(branch, self.dropout if self.training else 0.0, self.mesh)

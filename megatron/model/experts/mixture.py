"""The feed-forward that sends each token to a few of many experts, and drops none."""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.cost.experts import shared_expert
from megatron.config.model import ModelConfig
from megatron.model.branch import FeedForward, SequenceContext
from megatron.model.experts.exchange import on_their_ranks
from megatron.model.experts.router import RoutedContext, Router
from megatron.model.experts.stacked import Experts
from megatron.model.mlp import MLP
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec


class MoE(FeedForward):
    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.compiles = mesh, compute.grouped_products and mesh.expert.size == 1
        self.router = Router(config, mesh)
        self.experts = Experts(config, compute, mesh)
        self.shared = MLP(shared_expert(config), compute, layer, mesh) if config.moe_shared_ffn_hidden_size else None
        self.shared_gate = _Gate(config, mesh) if self.shared and config.moe_shared_expert_gate else None

    def forward(self, hidden: Tensor, context: SequenceContext, onto: Tensor | None = None) -> Tensor:
        choices, scores = self.router(hidden, context.routing if isinstance(context, RoutedContext) else None)
        routed = hidden.flatten(0, -2), choices.flatten(0, -2), scores.flatten(0, -2)
        fed = on_their_ranks(self.experts, *routed, self.mesh) if self.mesh.expert.size > 1 else self.experts(*routed)
        fed = fed.view(hidden.shape) if onto is None else onto + fed.view(hidden.shape)
        if self.shared is None:
            return fed
        if self.shared_gate is None:
            return self.shared(hidden, context, fed)
        return fed + self.shared_gate(hidden) * self.shared(hidden, context)


class _Gate(ShardedModule):
    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.declare("weight", ShardSpec((1, config.hidden_size), "other", partial_gradient=mesh.tensor.size > 1))

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight).sigmoid()

"""The dropless MoE feed-forward: each token goes to its top-k experts, and perhaps to a shared expert too."""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.cost.experts import shared_expert
from megatron.config.model import ModelConfig
from megatron.model.branch import FeedForward, SequenceContext
from megatron.model.experts.exchange import run_expert_parallel
from megatron.model.experts.router import RoutedContext, Router
from megatron.model.experts.stacked import Experts
from megatron.model.mlp import MLP
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec


class MoE(FeedForward):
    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        # The loop over experts, and the all-to-all of expert parallelism, have shapes that depend on the routing.
        self.compiles = compute.grouped_products and mesh.expert.size == 1
        self.router = Router(config, mesh)
        self.experts = Experts(config, compute, mesh)
        self.shared: MLP | None = None
        self.shared_gate: _SharedExpertGate | None = None
        if config.moe_shared_ffn_hidden_size:
            self.shared = MLP(shared_expert(config), compute, layer, mesh)
            if config.moe_shared_expert_gate:
                self.shared_gate = _SharedExpertGate(config, mesh)

    def forward(self, hidden: Tensor, context: SequenceContext, onto: Tensor | None = None) -> Tensor:
        routing = None
        if isinstance(context, RoutedContext):
            routing = context.routing
        choices, scores = self.router(hidden, routing)
        # [batch, seq, ...] -> [tokens, ...]
        routed = (hidden.flatten(0, -2), choices.flatten(0, -2), scores.flatten(0, -2))
        if self.mesh.expert.size > 1:
            output = run_expert_parallel(self.experts, *routed, self.mesh)
        else:
            output = self.experts(*routed)
        output = output.view(hidden.shape)
        if onto is not None:
            output = onto + output

        if self.shared is None:
            return output
        if self.shared_gate is None:
            return self.shared(hidden, context, output)
        return output + self.shared_gate(hidden) * self.shared(hidden, context)


class _SharedExpertGate(ShardedModule):
    """Scales the shared expert's output by one sigmoid for each token."""

    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.declare("weight", ShardSpec((1, config.hidden_size), "other", partial_gradient=mesh.tensor.size > 1))

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight).sigmoid()

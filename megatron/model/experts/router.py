"""Chooses each token's experts and scores them, in fp32."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.kernels.noise import jitter
from megatron.model.aux_loss import with_loss
from megatron.model.branch import SequenceContext
from megatron.parallel.collectives import join_shares
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec

SINKHORN_ROUNDS = 3


@dataclass(frozen=True)
class Routing:
    """What one router needs in a training pass. Without it, it only picks the highest scores."""

    counted: Tensor
    """[batch, whole sequence]: 0 for padding, and otherwise 1."""
    scale: Tensor
    """The factor on one token's losses."""
    load: Tensor
    """[experts]: their shares of all choices in the step before."""
    tally: Tensor
    """Zeros whose gradient is what the router measured: each expert's choices and probability, and the z-loss.

    A pass is differentiated once however often it is recomputed, so it also counts once.
    """
    nudge: Tensor
    """[batch, sequence, experts], added for choosing. Zero but in the start-up check, where it fixes the choices."""
    seed: Tensor | None
    """For the jitter."""
    sinkhorn: bool = True
    """Without it, a `sinkhorn` router chooses as it does outside training."""


@dataclass(frozen=True)
class RoutedContext(SequenceContext):
    routing: Routing | None = None


class Router(ShardedModule):
    """All tensor ranks choose alike. `bias` has no gradient: `Balancer` moves it."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.chosen, self.sinkhorn = mesh, config.moe_top_k, config.moe_router_type == "sinkhorn"
        self.sigmoid, self.renormalize = config.router_score == "sigmoid", config.moe_renormalize
        self.groups = (config.moe_num_groups, config.moe_top_groups) if config.limits_groups else None
        self.factor, self.jitter = config.moe_routed_scale, config.moe_jitter_eps or 0.0
        self.balance_weight, self.z_weight = config.moe_loss_coeff, config.moe_z_loss_coeff
        shape = (config.moe_num_experts, config.hidden_size)
        self.declare("weight", ShardSpec(shape, "other", partial_gradient=mesh.tensor.size > 1))
        bias = ShardSpec(shape[:1], "bias", trainable=False, keeps_fp32=True)
        self.declare("bias", bias if config.moe_choice_bias else None)

    def forward(self, hidden: Tensor, routing: Routing | None) -> tuple[Tensor, Tensor]:
        """The experts and their scores, both [batch, sequence, choices]."""
        inputs = hidden.float()
        if routing is not None and routing.seed is not None:
            inputs = jitter(inputs, self.jitter, routing.seed)
        logits = F.linear(inputs, self.weight.float())
        all_scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        choices = self._choose(logits.detach(), all_scores.detach(), routing)
        scores = all_scores.gather(-1, choices)
        if self.renormalize:
            scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        if routing is not None:
            scores = with_loss(scores, self._losses(logits, all_scores, choices, routing))
        return choices, scores if self.factor == 1 else scores * self.factor

    def _choose(self, logits: Tensor, scores: Tensor, routing: Routing | None) -> Tensor:
        # Scores can round to the same 0 or 1 where logits still differ.
        ranking = scores + self.bias if self.bias is not None else scores if self.groups else logits
        if routing is not None:
            if self.sinkhorn and routing.sinkhorn:
                whole = join_shares(logits, self.mesh.context, 1, routing.counted.shape[1])
                ranking = ranking + sinkhorn_offsets(whole, routing.counted)
            ranking = ranking + routing.nudge
        if self.groups:
            grouped = ranking.unflatten(-1, (self.groups[0], -1))
            merits = grouped.topk(2).values.sum(-1)
            shut = torch.full_like(merits, -math.inf).scatter(-1, merits.topk(self.groups[1]).indices, 0.0)
            ranking = (grouped + shut.unsqueeze(-1)).flatten(-2)
        return ranking.topk(self.chosen).indices

    def _losses(self, logits: Tensor, scores: Tensor, choices: Tensor, routing: Routing) -> Tensor:
        counted = self.mesh.context.shard(routing.counted, 1).unsqueeze(-1)
        probabilities = scores / (scores.sum(-1, keepdim=True) + 1e-20) if self.sigmoid else scores
        likely = (probabilities * counted).sum((0, 1))
        z_loss = (logits.logsumexp(-1, keepdim=True).square() * counted).sum((0, 1))
        picked = (torch.zeros_like(logits).scatter(-1, choices, 1.0) * counted).sum((0, 1))
        total = (routing.tally * torch.cat([picked, likely, z_loss]).detach()).sum()
        if self.balance_weight:
            total = total + routing.scale * self.balance_weight * len(likely) * (routing.load * likely).sum()
        if self.z_weight:
            total = total + routing.scale * self.z_weight * z_loss.sum()
        return total


def sinkhorn_offsets(logits: Tensor, counted: Tensor) -> Tensor:
    """[batch, 1, experts]: added to a sample's logits, they give its experts about equal shares of its tokens.

    They are the logarithms of Sinkhorn's column factors, but for a constant. The row factors change no token's order.
    """
    # Finite, so that a sample which is all padding gives no NaN.
    left_out = (counted.unsqueeze(-1) - 1) * 1e4
    columns = -(logits + left_out).logsumexp(1, keepdim=True)
    for _ in range(SINKHORN_ROUNDS):
        rows = left_out - (logits + columns).logsumexp(2, keepdim=True)
        columns = -(logits + rows).logsumexp(1, keepdim=True)
    return columns * counted.amax(1)[:, None, None]

"""The top-k router, which runs in fp32, and its auxiliary losses: the load-balancing loss and the z-loss."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.kernels.dropout import jitter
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
    """The factor on one token's auxiliary losses."""
    load: Tensor
    """[experts]: the fraction of all choices that each got in the step before."""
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
    """All tensor ranks choose alike.

    `bias` is DeepSeek-V3's auxiliary-loss-free balancing. It affects the choice but not the scores, and has no
    gradient: `Balancer` moves it.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.top_k = config.moe_top_k
        self.sinkhorn = config.moe_router_type == "sinkhorn"
        self.sigmoid = config.router_score == "sigmoid"
        self.renormalize = config.moe_renormalize
        self.groups = None
        if config.limits_groups:
            self.groups = (config.moe_num_groups, config.moe_top_groups)
        self.routed_scale = config.moe_routed_scale
        self.jitter = config.moe_jitter_eps or 0.0
        self.balance_loss_coeff = config.moe_loss_coeff
        self.z_loss_coeff = config.moe_z_loss_coeff
        shape = (config.moe_num_experts, config.hidden_size)
        self.declare("weight", ShardSpec(shape, "other", partial_gradient=mesh.tensor.size > 1))
        bias = None
        if config.moe_choice_bias:
            bias = ShardSpec(shape[:1], "bias", trainable=False, keeps_fp32=True)
        self.declare("bias", bias)

    def forward(self, hidden: Tensor, routing: Routing | None) -> tuple[Tensor, Tensor]:
        """The chosen experts and their scores, both [batch, seq, top_k]."""
        inputs = hidden.float()
        if routing is not None and routing.seed is not None:
            inputs = jitter(inputs, self.jitter, routing.seed)
        logits = F.linear(inputs, self.weight.float())  # [batch, seq, experts]
        all_scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        choices = self._choose(logits.detach(), all_scores.detach(), routing)
        scores = all_scores.gather(-1, choices)
        if self.renormalize:
            scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        if routing is not None:
            scores = with_loss(scores, self._aux_loss(logits, all_scores, choices, routing))
        if self.routed_scale != 1:
            scores = scores * self.routed_scale
        return choices, scores

    def _choose(self, logits: Tensor, scores: Tensor, routing: Routing | None) -> Tensor:
        if self.bias is not None:
            ranking = scores + self.bias
        elif self.groups:
            ranking = scores
        else:
            ranking = logits  # scores can round to the same 0 or 1 where logits still differ

        if routing is not None:
            if self.sinkhorn and routing.sinkhorn:
                whole_logits = join_shares(logits, self.mesh.context, 1, routing.counted.shape[1])
                ranking = ranking + sinkhorn_offsets(whole_logits, routing.counted)
            ranking = ranking + routing.nudge

        if self.groups:
            # Group-limited routing: rank the groups by their two best experts, and mask all but the top groups.
            num_groups, top_groups = self.groups
            grouped = ranking.unflatten(-1, (num_groups, -1))  # [batch, seq, groups, experts / groups]
            group_scores = grouped.topk(2).values.sum(-1)
            mask = torch.full_like(group_scores, -math.inf).scatter(-1, group_scores.topk(top_groups).indices, 0.0)
            ranking = (grouped + mask.unsqueeze(-1)).flatten(-2)
        return ranking.topk(self.top_k).indices

    def _aux_loss(self, logits: Tensor, scores: Tensor, choices: Tensor, routing: Routing) -> Tensor:
        counted = self.mesh.context.shard(routing.counted, 1).unsqueeze(-1)  # [batch, seq, 1]
        probabilities = scores
        if self.sigmoid:
            probabilities = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        probability_sums = (probabilities * counted).sum((0, 1))  # [experts]
        z_loss = (logits.logsumexp(-1, keepdim=True).square() * counted).sum((0, 1))  # [1]
        choice_counts = (torch.zeros_like(logits).scatter(-1, choices, 1.0) * counted).sum((0, 1))  # [experts]

        # This term is zero. It leaves the statistics in the gradient of `tally`.
        total = (routing.tally * torch.cat([choice_counts, probability_sums, z_loss]).detach()).sum()
        if self.balance_loss_coeff:
            experts = len(probability_sums)
            total = total + routing.scale * self.balance_loss_coeff * experts * (routing.load * probability_sums).sum()
        if self.z_loss_coeff:
            total = total + routing.scale * self.z_loss_coeff * z_loss.sum()
        return total


def sinkhorn_offsets(logits: Tensor, counted: Tensor) -> Tensor:
    """[batch, 1, experts]: added to a sample's logits, they give its experts about equal numbers of its tokens.

    Sinkhorn's algorithm normalises the columns and the rows of exp(logits) in turn, here in log space. The offsets are
    the logarithms of its column factors, but for a constant. The row factors change no token's order.
    """
    # Finite, so that a sample which is all padding gives no NaN.
    padding_mask = (counted.unsqueeze(-1) - 1) * 1e4
    columns = -(logits + padding_mask).logsumexp(1, keepdim=True)
    for _ in range(SINKHORN_ROUNDS):
        rows = padding_mask - (logits + columns).logsumexp(2, keepdim=True)
        columns = -(logits + rows).logsumexp(1, keepdim=True)
    return columns * counted.amax(1)[:, None, None]

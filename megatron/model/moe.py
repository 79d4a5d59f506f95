"""Dropless mixture of experts (MoE): the router, the experts, and expert parallelism.

The router picks each token's top-k experts. The token is copied once for each choice, and such a copy is a *row*. The
rows are sorted by expert (dispatch), go through grouped matmuls, and are summed back into their tokens (combine).

In training the router also has two auxiliary losses, the load-balancing loss and the z-loss. They need statistics of
the whole step, which `load_balancing.LoadBalancer` keeps and passes in as a `Routing`.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.architecture import expert_width
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.cost.layers import shared_expert
from megatron.kernels.dropout import jitter
from megatron.kernels.grouped_matmul import combine, dispatch, sort_by_expert
from megatron.model.branch import FeedForward, SequenceContext
from megatron.model.mlp import MLP, resolve_activation
from megatron.model.recompute import checkpoint_elementwise
from megatron.parallel.collectives import all_gather_uneven, all_to_all, all_to_all_rows
from megatron.parallel.layers import Role, ShardedModule, ShardSpec
from megatron.parallel.mesh import Mesh

SINKHORN_ROUNDS = 3


@dataclass(frozen=True)
class Routing:
    """What one router needs in a training pass. Without it, it only picks the highest scores."""

    token_mask: Tensor
    """[batch, whole sequence]: 0 for padding, and otherwise 1."""
    scale: Tensor
    """The factor on one token's auxiliary losses."""
    load: Tensor
    """[experts]: the fraction of all choices that each got in the step before."""
    stats: Tensor
    """Zeros whose gradient is what the router measured: each expert's choices and probability, and the z-loss.

    A pass is differentiated once however often it is recomputed, so it also counts once.
    """
    choice_offsets: Tensor
    """[batch, sequence, experts], added before the top-k. Only the start-up check sets it, to fix the choices."""
    seed: Tensor | None
    """For the jitter."""
    sinkhorn: bool = True
    """Without it, a `sinkhorn` router chooses as it does outside training."""


@dataclass(frozen=True)
class RoutedContext(SequenceContext):
    """The context of an MoE block in a training pass."""

    routing: Routing | None = None


class MoE(FeedForward):
    """Sends each token to its top-k experts, and to the shared expert if there is one."""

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


class Router(ShardedModule):
    """Chooses each token's top-k experts, in fp32. All tensor ranks make the same choices.

    `bias` is DeepSeek-V3's auxiliary-loss-free balancing. It affects the choice but not the scores, and has no
    gradient: `LoadBalancer` moves it.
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
        """Return the chosen experts and their scores, both [batch, seq, top_k]."""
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
            scores = attach_aux_loss(scores, self._aux_loss(logits, all_scores, choices, routing))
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
                whole_logits = all_gather_uneven(logits, self.mesh.context, 1, routing.token_mask.shape[1])
                ranking = ranking + sinkhorn_offsets(whole_logits, routing.token_mask)
            ranking = ranking + routing.choice_offsets

        if self.groups:
            # Group-limited routing: rank the groups by their two best experts, and mask all but the top groups.
            num_groups, top_groups = self.groups
            grouped = ranking.unflatten(-1, (num_groups, -1))  # [batch, seq, groups, experts / groups]
            group_scores = grouped.topk(2).values.sum(-1)
            mask = torch.full_like(group_scores, -math.inf).scatter(-1, group_scores.topk(top_groups).indices, 0.0)
            ranking = (grouped + mask.unsqueeze(-1)).flatten(-2)
        return ranking.topk(self.top_k).indices

    def _aux_loss(self, logits: Tensor, scores: Tensor, choices: Tensor, routing: Routing) -> Tensor:
        """Return the load-balancing loss plus the z-loss, summed over this rank's tokens and scaled."""
        token_mask = self.mesh.context.shard(routing.token_mask, 1).unsqueeze(-1)  # [batch, seq, 1]
        probabilities = scores
        if self.sigmoid:
            probabilities = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        probability_sums = (probabilities * token_mask).sum((0, 1))  # [experts]
        z_loss = (logits.logsumexp(-1, keepdim=True).square() * token_mask).sum((0, 1))  # [1]
        choice_counts = (torch.zeros_like(logits).scatter(-1, choices, 1.0) * token_mask).sum((0, 1))  # [experts]

        # This term is zero. It leaves the statistics in the gradient of `stats`.
        total = (routing.stats * torch.cat([choice_counts, probability_sums, z_loss]).detach()).sum()
        if self.balance_loss_coeff:
            experts = len(probability_sums)
            total = total + routing.scale * self.balance_loss_coeff * experts * (routing.load * probability_sums).sum()
        if self.z_loss_coeff:
            total = total + routing.scale * self.z_loss_coeff * z_loss.sum()
        return total


def sinkhorn_offsets(logits: Tensor, token_mask: Tensor) -> Tensor:
    """Return offsets to the logits, [batch, 1, experts], that give all experts about as many of a sample's tokens.

    Sinkhorn's algorithm normalises the columns and the rows of exp(logits) in turn, here in log space. The offsets are
    the logarithms of its column factors, but for a constant. The row factors change no token's order.
    """
    # Finite, so that a sample which is all padding gives no NaN.
    padding_mask = (token_mask.unsqueeze(-1) - 1) * 1e4
    columns = -(logits + padding_mask).logsumexp(1, keepdim=True)
    for _ in range(SINKHORN_ROUNDS):
        rows = padding_mask - (logits + columns).logsumexp(2, keepdim=True)
        columns = -(logits + rows).logsumexp(1, keepdim=True)
    return columns * token_mask.amax(1)[:, None, None]


def attach_aux_loss(values: Tensor, loss: Tensor) -> Tensor:
    """Return `values`, such that a backward pass through them also differentiates `loss`, once and with a factor of 1.

    Only hidden states leave a pipeline stage, so a loss that arises inside a block has to travel with them.
    """
    return _AttachAuxLoss.apply(values, loss)


class _AttachAuxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, loss: Tensor) -> Tensor:
        ctx.dtype = loss.dtype
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], grads[0].new_ones((), dtype=ctx.dtype)


class StackedLinear(ShardedModule):
    """One linear layer of every expert: a weight of [experts, outputs, inputs].

    With one stacked parameter, an expert that has no tokens still gets a gradient.

    Tensor ranks split each expert's width. Under expert parallelism, they and the expert ranks hold whole experts.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, down: bool, mesh: Mesh) -> None:
        super().__init__()
        role: Role
        if down:
            shape = (config.moe_num_experts, config.hidden_size, expert_width(config))
            role = "output_projection"
        else:
            shape = (config.moe_num_experts, expert_width(config), config.hidden_size)
            role = "input_projection"

        if mesh.expert.size > 1:
            weight = ShardSpec.split_experts(shape, role, mesh)
            bias = replace(weight, shape=shape[:2], role="bias")
        elif down:  # row-parallel
            weight = ShardSpec.split(shape, role, 2, mesh.tensor)
            bias = ShardSpec(shape[:2], "bias", partial_gradient=mesh.tensor.size > 1)
        else:  # column-parallel
            weight = ShardSpec.split(shape, role, 1, mesh.tensor)
            bias = ShardSpec.split(shape[:2], "bias", 1, mesh.tensor)
        self.declare("weight", weight)
        self.declare("bias", bias if config.moe_use_bias else None)


class Experts(nn.Module):
    """This rank's experts, run as grouped matmuls. A loop over them is the reference implementation."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.gate: StackedLinear | None = None
        if config.gated:
            self.gate = StackedLinear(config, down=False, mesh=mesh)
        self.up = StackedLinear(config, down=False, mesh=mesh)
        self.down = StackedLinear(config, down=True, mesh=mesh)
        self.count = self.up.shard_specs["weight"].local_shape[0]
        self.grouped = compute.grouped_products
        self.triton = bool(compute.fused_kernels)
        self.activation = resolve_activation(config)
        # The tensor ranks that hold the same bias of `down`. Their outputs are summed, so each adds a fraction of it.
        self.bias_replicas = 1
        if mesh.expert.size == 1:
            self.bias_replicas = mesh.tensor.size

    def forward(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        """Return each token's sum of score x expert. `tokens` is [tokens, hidden], and the others [tokens, top_k]."""
        scores = scores.to(tokens.dtype)
        if self.grouped and not torch.jit.is_tracing():
            output = self._run_grouped(tokens, choices, scores)
        else:
            output = self._run_loop(tokens, choices, scores)
        if self.down.bias is None:
            return output
        dense_scores = scores.new_zeros(len(tokens), self.count).scatter(1, choices, scores)  # [tokens, experts]
        return output + dense_scores @ self.down.bias / self.bias_replicas

    @property
    def _input_stacks(self) -> list[StackedLinear]:
        if self.gate is None:
            return [self.up]
        return [self.up, self.gate]

    def _run_grouped(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        routes, order = sort_by_expert(choices, self.count)
        # Dispatch: [tokens, hidden] -> [tokens * top_k, width] for each stack, sorted by expert.
        projections = dispatch(tokens, routes, self.triton, *(stack.weight for stack in self._input_stacks))
        for index, stack in enumerate(self._input_stacks):
            if stack.bias is not None:
                projections[index] = projections[index] + F.embedding(choices.flatten()[order], stack.bias)
        scores = scores.flatten().gather(0, order)
        inner = checkpoint_elementwise(self._activate, scores, *projections)
        # Combine: [tokens * top_k, width] -> [tokens, hidden].
        return combine(inner, routes, self.triton, self.down.weight)

    def _run_loop(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        sums = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
        # Unbound once: indexed expert by expert, a stack would get a whole gradient from each.
        matrices = {stack: stack.weight.unbind() for stack in (*self._input_stacks, self.down)}
        for expert in range(self.count):
            token, choice = torch.where(choices == expert)
            projections = []
            for stack in self._input_stacks:
                bias = None if stack.bias is None else stack.bias[expert]
                projections.append(F.linear(tokens[token], matrices[stack][expert], bias))
            results = F.linear(self._activate(scores[token, choice], *projections), matrices[self.down][expert])
            sums = sums.index_add(0, token, results.to(sums.dtype))
        return sums.to(tokens.dtype)

    def _activate(self, scores: Tensor, up: Tensor, gate: Tensor | None = None) -> Tensor:
        """The router's scores are applied before the last matmul, whose wider result then need not be stored."""
        if gate is None:
            return self.activation(up) * scores.unsqueeze(1)
        return self.activation(gate) * up * scores.unsqueeze(1)


def run_expert_parallel(experts: Experts, tokens: Tensor, choices: Tensor, scores: Tensor, mesh: Mesh) -> Tensor:
    """Compute `experts(...)` under expert parallelism, where `choices` are among all ranks' experts.

    One all-to-all dispatches the rows to their experts' ranks, and another returns the results. Sorted by expert, the
    rows for each rank are contiguous. A rank that gets no row still joins every all-to-all.

    Each tensor rank and its expert ranks hold one range of the experts, and give that range's partial sum.
    """
    axis = mesh.expert
    local_experts = experts.count
    routes, order = sort_by_expert(choices, mesh.tensor.size * axis.size * local_experts)

    # Rows for each expert: [tp, ep, local_experts].
    counts = routes.ends.diff(prepend=routes.ends.new_zeros(1)).view(mesh.tensor.size, axis.size, local_experts)
    recv_counts = all_to_all(counts[mesh.tensor.rank], axis, 0, 0)  # [source rank, local_experts]
    # The layer's one host sync: the all-to-alls need their split sizes on the host.
    *splits_by_tensor_rank, recv_splits = torch.cat([counts, recv_counts.unsqueeze(0)]).sum(2).tolist()
    send_splits = splits_by_tensor_rank[mesh.tensor.rank]
    first = sum(map(sum, splits_by_tensor_rank[: mesh.tensor.rank]))
    span = slice(first, first + sum(send_splits))  # this tensor rank's rows

    # Dispatch: [tokens, hidden] -> [received rows, hidden], ordered by source rank and then by expert.
    rows = all_to_all_rows(
        _Permute.apply(tokens, routes.sources[span], routes.places - first), axis, send_splits, recv_splits
    )
    row_scores = all_to_all_rows(scores.flatten().gather(0, order[span]), axis, send_splits, recv_splits)
    expert_ids = torch.arange(local_experts, device=tokens.device).repeat(axis.size)
    row_choices = expert_ids.repeat_interleave(recv_counts.flatten(), output_size=len(rows))

    # Combine: each row is run as a token with one choice, sent back, and added to its token's other rows.
    results = all_to_all_rows(
        experts(rows, row_choices.unsqueeze(1), row_scores.unsqueeze(1)), axis, recv_splits, send_splits
    )
    return _Unpermute.apply(results, routes.sources[span], routes.places - first)


class _Permute(torch.autograd.Function):
    """Copies each token to its rows. This and `_Unpermute` are each other's backward pass."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return _sum_by_token(grads[0], *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    """Sums each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _sum_by_token(rows, places)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0].index_select(0, *ctx.saved_tensors), None, None


def _sum_by_token(rows: Tensor, places: Tensor) -> Tensor:
    """[rows, hidden] -> [tokens, hidden], in a fixed order. `places` is [tokens, top_k]: each token's rows."""
    if len(rows) < places.numel():
        # A place outside `rows` is another tensor rank's. It is pointed at an extra row of zeros.
        places = places.where((places >= 0) & (places < len(rows)), len(rows))
        rows = F.pad(rows, (0, 0, 0, 1))
    return F.embedding_bag(places, rows, mode="sum")

"""What a mixture of experts costs. It follows megatron.model.moe term by term, under an even load."""

import math
from dataclasses import replace

from megatron.config.cost.dense import mlp_cost
from megatron.config.cost.terms import FP32, Cost, CostOf, MicroBatch, element_bytes
from megatron.config.experts import MOE, expert_width
from megatron.config.layers import LayerSpec
from megatron.config.model import ModelConfig

_INT64 = 8  # bytes


def routed_parameters(model: ModelConfig, tensor: int = 1, expert: int = 1) -> int:
    """One layer's routed experts, on one of `tensor` x `expert` ranks."""
    up_projections = 2 if model.gated else 1
    width = expert_width(model)
    local_experts = model.moe_num_experts
    if expert == 1:  # each tensor rank holds a slice of every expert
        width = math.ceil(width / tensor)
    else:  # expert parallelism: each rank holds whole experts
        local_experts //= tensor * expert

    per_expert = (up_projections + 1) * width * model.hidden_size
    if model.moe_use_bias:
        per_expert += up_projections * width + model.hidden_size
    return local_experts * per_expert


def experts_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model = batch.model
    hidden = model.hidden_size
    up_projections = 2 if model.gated else 1
    num_experts = model.moe_num_experts
    top_k = model.moe_top_k
    expert_parallel_size = batch.parallel.moe_expert_parallel_size
    shared = _shared_cost(spec, batch)

    gate_outputs = num_experts  # the router's logits
    if model.moe_shared_expert_gate and model.moe_shared_ffn_hidden_size > 0:
        gate_outputs += 1
    routed = routed_parameters(model, batch.tensor, expert_parallel_size)
    parameters = routed + gate_outputs * hidden + shared.parameters
    if model.moe_choice_bias:
        parameters += num_experts

    intermediate = batch.split(top_k * expert_width(model))
    stored = (up_projections + 1) * intermediate
    dispatched = top_k * batch.whole  # a copy of each token for each of its experts
    if expert_parallel_size > 1:
        dispatched /= batch.tensor
        stored += dispatched
    if element_bytes(batch.compute) < FP32 or model.moe_jitter_eps:
        stored += batch.tokens * hidden * FP32  # the router's own fp32 input
    # The router's scores for all experts, and indices and weights for the chosen ones.
    stored += batch.tokens * (2 * num_experts * FP32 + top_k * (4 * _INT64 + 2 * FP32))

    # One projection's weight gradient, before it is accumulated.
    weight_gradient = routed / (up_projections + 1) * element_bytes(batch.compute)
    gradients = up_projections * intermediate + dispatched + max(dispatched, weight_gradient)

    return Cost(
        parameters=parameters,
        flops=6 * hidden * (top_k * (up_projections + 1) * expert_width(model) + gate_outputs) + shared.flops,
        stored=stored + shared.stored,
        gradients=max(gradients, shared.gradients),
    )


def _shared_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    if not batch.model.moe_shared_ffn_hidden_size:
        return Cost()
    untiled = batch.compute.model_copy(update={"mlp_tile_tokens": None})
    cost = mlp_cost(spec, replace(batch, model=shared_expert(batch.model), compute=untiled))
    if batch.model.moe_shared_expert_gate:  # the gate saves the output that it multiplies
        return replace(cost, stored=cost.stored + batch.whole)
    return cost


def shared_expert(model: ModelConfig) -> ModelConfig:
    """The model whose MLP is this one's shared expert."""
    return model.model_copy(update={"ffn_hidden_size": model.moe_shared_ffn_hidden_size, "use_bias_in_mlp": False})


FEED_FORWARDS: dict[str, CostOf] = {MOE: experts_cost}

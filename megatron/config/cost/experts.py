"""What a mixture of experts costs. It follows megatron.model.experts term by term, under an even load."""

import math
from dataclasses import replace

from megatron.config.cost.dense import mlp_cost
from megatron.config.cost.terms import FP32, Cost, CostOf, MicroBatch, element_bytes
from megatron.config.experts import MOE, expert_width
from megatron.config.layers import LayerSpec
from megatron.config.model import ModelConfig

_INDEX = 8  # bytes


def routed_parameters(model: ModelConfig, tensor: int = 1, expert: int = 1) -> int:
    """One layer's routed experts, on one of `tensor` x `expert` ranks."""
    inputs, hidden, bias = 1 + model.gated, model.hidden_size, model.moe_use_bias
    width, count = expert_width(model), model.moe_num_experts
    width, count = (math.ceil(width / tensor), count) if expert == 1 else (width, count // (tensor * expert))
    return count * (inputs * width * (hidden + bias) + hidden * (width + bias))


def experts_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model, hidden, inputs = batch.model, batch.model.hidden_size, 1 + batch.model.gated
    experts, chosen, expert = model.moe_num_experts, model.moe_top_k, batch.parallel.moe_expert_parallel_size
    shared = _shared_cost(spec, batch)
    scorers = experts + (model.moe_shared_expert_gate and model.moe_shared_ffn_hidden_size > 0)
    layer = batch.split(chosen * expert_width(model))
    rows = chosen * batch.whole / (batch.tensor if expert > 1 else 1)  # a copy of each token for each choice
    router_input = batch.tokens * hidden * FP32 * (element_bytes(batch.compute) < FP32 or bool(model.moe_jitter_eps))
    routes = batch.tokens * (2 * experts * FP32 + chosen * (4 * _INDEX + 2 * FP32))
    routed = routed_parameters(model, batch.tensor, expert)
    fresh_gradient = routed / (inputs + 1) * element_bytes(batch.compute)  # of one matrix, on its way to its sum
    return Cost(
        parameters=routed + scorers * hidden + experts * model.moe_choice_bias + shared.parameters,
        flops=6 * hidden * (chosen * (inputs + 1) * expert_width(model) + scorers) + shared.flops,
        stored=(inputs + 1) * layer + rows * (expert > 1) + router_input + routes + shared.stored,
        gradients=max(inputs * layer + rows + max(rows, fresh_gradient), shared.gradients),
    )


def _shared_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    if not batch.model.moe_shared_ffn_hidden_size:
        return Cost()
    untiled = batch.compute.model_copy(update={"mlp_tile_tokens": None})
    cost = mlp_cost(spec, replace(batch, model=shared_expert(batch.model), compute=untiled))
    return replace(cost, stored=cost.stored + batch.whole * batch.model.moe_shared_expert_gate)


def shared_expert(model: ModelConfig) -> ModelConfig:
    """The model whose MLP is this one's shared expert."""
    return model.model_copy(update={"ffn_hidden_size": model.moe_shared_ffn_hidden_size, "use_bias_in_mlp": False})


FEED_FORWARDS: dict[str, CostOf] = {MOE: experts_cost}

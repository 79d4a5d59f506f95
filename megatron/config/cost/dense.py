"""What attention and the MLP cost. It follows megatron.model term by term."""

import math

from megatron.config.compute import QUERY_TILE
from megatron.config.cost.terms import FP32, Cost, MicroBatch, element_bytes, norm_parameters
from megatron.config.layers import LayerSpec


def attention_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model, hidden, length = batch.model, batch.model.hidden_size, batch.seq_length
    queries, keys = model.num_attention_heads * model.head_width, model.kv_heads * model.head_width
    parameters = (queries + 2 * keys) // batch.tensor * (hidden + model.use_bias_in_attn_linear)
    parameters += hidden * (queries // batch.tensor + model.attention_output_bias)
    parameters += 2 * model.use_qk_layernorm * norm_parameters(model, model.head_width)
    # A window cuts the corner off the causal triangle. Without one, a token sees half of the sequence on average.
    window = min(spec.window or length, length)
    mean_keys = window - window**2 / (2 * length) if length else 0
    # KV heads are repeated until the context ranks can divide them.
    exchanged = math.lcm(model.kv_heads, batch.tensor * batch.parallel.context_parallel_size) * model.head_width
    if batch.parallel.context_parallel_size > 1:  # the exchanged q, k and v, and the output on both sides
        stored = 3 * queries + 2 * exchanged + (queries + 2 * keys) * model.use_qk_layernorm
    else:  # q, k, v and the output. Their source stays too if it is normalised, or if only q is copied out of it
        copies_only_queries = model.pos_emb != "rotary" and keys < queries
        source = queries + 2 * keys if model.use_qk_layernorm else queries * copies_only_queries
        stored = 2 * queries + 2 * keys + source
    stored_scores, passing_scores = _score_bytes(batch)
    return Cost(
        parameters=parameters,
        flops=12 * hidden * (queries + keys) + 12 * queries * mean_keys,
        stored=batch.split(stored) + stored_scores,
        kept=batch.split(queries),
        # Of the output, q, k and v. Fused kernels also sum q's in fp32, and k's and v's per query head.
        gradients=batch.split(6 * queries + 2 * exchanged) + passing_scores,
    )


def _score_bytes(batch: MicroBatch) -> tuple[float, float]:
    """What attention's kernel stores, and what its backward pass adds."""
    backend, size = batch.compute.attention_backend, element_bytes(batch.compute)
    rows = batch.tokens * batch.model.num_attention_heads / batch.tensor
    if backend == "plain":
        return rows * batch.seq_length * (FP32 + 2 * (size < FP32)), rows * batch.seq_length * 2 * FP32
    if backend == "tiled":  # one tile's mask, in fp32 and again in the model's format
        by_head = batch.model.pos_emb == "alibi"
        return 0, (rows * min(QUERY_TILE, batch.seq_length) if by_head else batch.tokens * QUERY_TILE) * (FP32 + size)
    return 0, 0


def mlp_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model, hidden, inputs = batch.model, batch.model.hidden_size, 1 + batch.model.gated
    width, bias = math.ceil(model.mlp_width / batch.tensor), model.use_bias_in_mlp
    layer = batch.split(model.mlp_width)
    stored, gradients = (inputs + 1) * layer, inputs * layer
    if tile := batch.compute.mlp_tile_tokens:
        stored, gradients = 0, (stored + gradients) * min(tile / batch.tokens, 1) + 2 * batch.whole
    return Cost(
        parameters=inputs * width * (hidden + bias) + hidden * (width + bias),
        flops=6 * (inputs + 1) * hidden * model.mlp_width,
        stored=stored,
        gradients=gradients,
    )

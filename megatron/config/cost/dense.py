"""What attention and the MLP cost. It follows megatron.model term by term."""

import math

from megatron.config.compute import QUERY_TILE
from megatron.config.cost.terms import FP32, Cost, MicroBatch, element_bytes, norm_parameters
from megatron.config.layers import LayerSpec


def attention_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model, length = batch.model, batch.seq_length
    queries, keys = model.num_attention_heads * model.qk_head_dim, model.kv_heads * model.qk_head_dim
    own = _latent_projections(batch) if model.latent_kv_rank else _projections(spec, batch)
    # A window cuts the corner off the causal triangle. Without one, a token sees half of the sequence on average.
    window = min(spec.window - (spec.window_step - 1) / 2 if spec.window else length, length)
    mean_keys = window - window**2 / (2 * length) if length else 0
    # KV heads are repeated until the context ranks can divide them.
    exchanged = math.lcm(model.kv_heads, batch.tensor * batch.parallel.context_parallel_size) * model.qk_head_dim
    # q, k, v and the output, which context ranks hold on both sides of their exchange.
    stored = 3 * queries + 2 * exchanged if batch.parallel.context_parallel_size > 1 else 2 * queries + 2 * keys
    stored_scores, passing_scores = _score_bytes(batch)
    return Cost(
        parameters=own.parameters,
        flops=own.flops + 6 * model.num_attention_heads * (model.qk_head_dim + model.v_head_dim) * mean_keys,
        stored=own.stored + batch.split(stored) + stored_scores,
        kept=batch.split(queries),
        # Of the output, q, k and v. Fused kernels also sum q's in fp32, and k's and v's per query head.
        gradients=batch.split(6 * queries + 2 * exchanged) + passing_scores,
    )


def _projections(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """All around the kernel."""
    model, hidden = batch.model, batch.model.hidden_size
    queries, keys = model.num_attention_heads * model.qk_head_dim, model.kv_heads * model.qk_head_dim
    gates = queries * model.attention_output_gate
    parameters = (queries + 2 * keys + gates) // batch.tensor * (hidden + model.use_bias_in_attn_linear)
    parameters += hidden * (queries // batch.tensor + model.attention_output_bias)
    if model.use_qk_layernorm and model.qk_norm_across_heads:
        parameters += (queries + keys) // batch.tensor
    elif model.use_qk_layernorm:
        parameters += 2 * norm_parameters(model, model.qk_head_dim)
    # The source of q, k and v stays if it is normalised or clipped, or if only q is copied out of it.
    sources = model.use_qk_layernorm + (model.clip_qkv is not None)
    copies_only_queries = spec.rotary == "none" and keys < queries and batch.parallel.context_parallel_size == 1
    stored = sources * (queries + 2 * keys) or queries * copies_only_queries
    return Cost(parameters, 6 * hidden * (2 * queries + 2 * keys + gates), batch.split(stored + 2 * gates))


def _latent_projections(batch: MicroBatch) -> Cost:
    model, hidden, heads = batch.model, batch.model.hidden_size, batch.model.num_attention_heads
    kv_rank, query_rank, values = model.latent_kv_rank or 0, model.latent_query_rank or 0, heads * model.v_head_dim
    narrow = query_rank + kv_rank + model.rotary_dim  # each tensor rank computes all of these
    unturned = heads * (model.qk_head_dim - model.rotary_dim)
    by_head = (query_rank or hidden) * heads * model.qk_head_dim + kv_rank * (unturned + values) + values * hidden
    vectors = narrow * model.use_bias_in_attn_linear + query_rank + kv_rank + hidden * model.attention_output_bias
    return Cost(
        parameters=narrow * hidden + by_head // batch.tensor + vectors,
        flops=6 * (narrow * hidden + by_head),
        stored=2 * narrow * batch.whole / hidden + batch.split(values * (model.v_head_dim < model.qk_head_dim)),
    )


def _score_bytes(batch: MicroBatch) -> tuple[float, float]:
    """What attention's kernel stores, and what its backward pass adds."""
    model, backend, size = batch.model, batch.compute.attention_backend, element_bytes(batch.compute)
    rows, capped = batch.tokens * model.num_attention_heads / batch.tensor, model.attention_softcap is not None
    if backend == "plain":
        return rows * batch.seq_length * (FP32 + 2 * (size < FP32) + FP32 * capped), rows * batch.seq_length * 2 * FP32
    tile = rows * min(QUERY_TILE, batch.seq_length)
    if model.pos_emb == "rpe" or (backend == "tiled" and capped):  # one tile's scores, their shares, and gradients
        return 0, tile * (4 + capped) * FP32
    if backend == "tiled":  # one tile's mask, in fp32 and again in the model's format
        return 0, (tile if model.pos_emb == "alibi" else batch.tokens * QUERY_TILE) * (FP32 + size)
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

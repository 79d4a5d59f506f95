"""Counts a model's weights without building it. With `tensor` ranks, a count is that of the largest shard."""

import math

from megatron.config.model import ModelConfig


def total_parameters(model: ModelConfig) -> int:
    return stage_parameters(model, model.num_layers, first=True, last=True)


def non_embedding_parameters(model: ModelConfig) -> int:
    return model.num_layers * block_parameters(model) + _norm_parameters(model, model.hidden_size)


def stage_parameters(model: ModelConfig, blocks: int, first: bool, last: bool, tensor: int = 1) -> int:
    """What one rank of a pipeline stage holds. A tied head on a stage of its own is a second copy."""
    rows = math.ceil(model.vocab_rows / tensor)
    count = blocks * block_parameters(model, tensor)
    if first:
        positions = model.max_position_embeddings if model.pos_emb == "learned" else 0
        count += (rows + positions) * model.hidden_size
    if last:
        count += _norm_parameters(model, model.hidden_size) + rows * model.use_bias_in_head
        count += rows * model.hidden_size * (model.no_weight_tying or not first)
    return count


def block_parameters(model: ModelConfig, tensor: int = 1) -> int:
    hidden, width = model.hidden_size, math.ceil(model.mlp_width / tensor)
    queries = model.num_attention_heads * model.head_width // tensor
    keys = model.kv_heads * model.head_width // tensor
    attention = (queries + 2 * keys) * (hidden + model.use_bias_in_attn_linear)
    attention += hidden * (queries + model.attention_output_bias)
    mlp = (1 + model.gated) * width * (hidden + model.use_bias_in_mlp) + hidden * (width + model.use_bias_in_mlp)
    norms = (1 if model.gpt_j_residual and model.gpt_j_tied else 2) * _norm_parameters(model, hidden)
    return attention + mlp + norms + 2 * model.use_qk_layernorm * _norm_parameters(model, model.head_width)


def _norm_parameters(model: ModelConfig, width: int) -> int:
    return {"layernorm": 2 * width, "rmsnorm": width, "scalenorm": 1}.get(model.norm, 0)

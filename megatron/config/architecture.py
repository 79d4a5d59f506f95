"""A model's architecture in canonical form, and the sizes that follow from its keys.

One model can be written in many ways: `head_dim` may be given or implied, and `rotary_pct` is irrelevant without RoPE.
`architecture_of` reduces a `ModelConfig` to the keys that decide the function it computes, each with its resolved
value. Resumes, exports and a model's hash all use that form. A new key becomes part of it without any change here.
"""

import math
from typing import Any, NamedTuple

from megatron.config.schema.base import FOLDED, TRAINING_ONLY, ActiveWhen, ArchitectureWhen
from megatron.config.schema.layers import ATTENTION, MOE, SparsityConfig, repeating, shortest_pattern
from megatron.config.schema.model import ModelConfig

_POSITIONS_INSIDE_ATTENTION = ("rotary", "alibi", "rpe")


def architecture_of(model: ModelConfig) -> dict[str, Any]:
    """Return the resolved value of each key that decides what the model computes.

    Two spellings of one model give equal results. Stored hashes are taken of this, so it must stay as it is for
    existing models.
    """
    values = model.model_dump(mode="json")
    values.update(_resolve_transformer_keys(model))
    values.update(_resolve_attention_keys(model))
    values.update(_resolve_expert_keys(model))
    values.update(_resolve_recurrent_keys(model))
    if not (values["sliding_window_width"] or values["sliding_rotary_emb_base"]):
        del values["sliding_window_layers"]
    return {key: value for key, value in values.items() if _is_in_architecture(model, key)}


def architecture_differences(first: ModelConfig, second: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """Return both models' values for each key in which their architectures differ.

    A key that only one architecture has is left out. It is inactive in the other because of a key that both have, and
    that key is reported.
    """
    second_values = architecture_of(second)
    differences = {}
    for key, value in architecture_of(first).items():
        if key in second_values and value != second_values[key]:
            differences[key] = (value, second_values[key])
    return differences


def has_unused_positions(model: ModelConfig) -> bool:
    """Return whether `pos_emb` names a method that works inside attention, in a model without attention."""
    return model.is_attention_free and model.pos_emb in _POSITIONS_INSIDE_ATTENTION


def expert_layers(model: ModelConfig) -> list[int]:
    """Return the indices of the MoE layers."""
    return [index for index, layer in enumerate(model.layers) if layer.feed_forward == MOE]


def expert_width(model: ModelConfig) -> int:
    """Return the hidden size of one routed expert."""
    return model.moe_ffn_hidden_size or model.mlp_width


def aux_loss_ratio(model: ModelConfig) -> float:
    """Return the factor that converts `moe_loss_coeff` to an equally strong `router_aux_loss_coef` of `transformers`.

    Under an even load, `transformers` computes one loss for all layers, whose value is top-k. Deepy computes a loss of
    1 in each layer, and adds them up.
    """
    return len(expert_layers(model)) / model.moe_top_k


class MambaSizes(NamedTuple):
    """The resolved sizes of a Mamba layer. `rank` is that of the time step (dt) projection."""

    inner: int
    state: int
    kernel: int
    rank: int
    x_proj_bias: bool


def mamba_sizes(model: ModelConfig) -> MambaSizes:
    expanded_size = int((model.expansion_factor or 2) * model.hidden_size)
    x_proj_bias = model.mamba_use_bias_in_x_proj
    if x_proj_bias is None:
        x_proj_bias = model.mamba_use_bias_in_linears
    return MambaSizes(
        inner=model.mamba_inner_size or model.intermediate_size or expanded_size,
        state=model.mamba_state_size,
        kernel=model.mamba_conv_kernel,
        rank=model.mamba_time_step_rank or math.ceil(model.hidden_size / 16),
        x_proj_bias=x_proj_bias,
    )


class DeltaSizes(NamedTuple):
    """The resolved sizes of a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    qk_head_dim: int
    v_head_dim: int
    kernel: int

    @property
    def values(self) -> int:
        """The total size of all value heads."""
        return self.value_heads * self.v_head_dim

    @property
    def channels(self) -> int:
        """The total size of all query, key and value heads."""
        return 2 * self.key_heads * self.qk_head_dim + self.values


def delta_sizes(model: ModelConfig) -> DeltaSizes:
    key_heads = model.linear_num_key_heads or model.num_attention_heads
    qk_head_dim = model.linear_key_head_dim or model.qk_head_dim
    return DeltaSizes(
        key_heads=key_heads,
        value_heads=model.linear_num_value_heads or key_heads,
        qk_head_dim=qk_head_dim,
        v_head_dim=model.linear_value_head_dim or qk_head_dim,
        kernel=model.linear_conv_kernel_dim,
    )


class RwkvSizes(NamedTuple):
    """The resolved sizes of RWKV's time mix."""

    inner: int
    qk_head_dim: int

    @property
    def heads(self) -> int:
        return self.inner // self.qk_head_dim


def rwkv_sizes(model: ModelConfig) -> RwkvSizes:
    inner = model.dim_att or model.hidden_size
    return RwkvSizes(inner, model.head_size or max(inner // model.num_attention_heads, 1))


def channel_mix_width(model: ModelConfig) -> int:
    """Return the hidden size of RWKV's channel mix."""
    nominal = model.intermediate_size or int((model.expansion_factor or 3.5) * model.hidden_size)
    return model.ffn_dim or model.ffn_hidden_size or nominal // 32 * 32


def mup_ratios(model: ModelConfig) -> tuple[float, float]:
    """Return how many times wider and how many times deeper the model is than its muP base model."""
    base_width = model.base_size.hidden_size or model.hidden_size
    base_depth = model.base_size.num_layers or model.num_layers
    return model.hidden_size / base_width, model.num_layers / base_depth


def _is_in_architecture(model: ModelConfig, key: str) -> bool:
    if key == "trainable_token_ids":
        # Its condition depends on `freeze`, which is training-only, but a model that has these rows always uses them.
        return True
    for marker in model.markers_of(key):
        if marker in (TRAINING_ONLY, FOLDED):
            return False
        if isinstance(marker, ActiveWhen | ArchitectureWhen) and not marker.condition(model):
            return False
    return True


def _resolve_transformer_keys(model: ModelConfig) -> dict[str, Any]:
    resolved = {
        "attention_config": shortest_pattern(model.attention_config),
        "mlp_config": shortest_pattern([layer.feed_forward for layer in model.layers]),
        "ffn_hidden_size": model.mlp_width,
        "lora_alpha": model.lora_scale * (model.lora_rank or 0),
        "trainable_token_ids": model.trainable_token_ids or None,
    }
    if model.activation == "swish":
        resolved["activation"] = "silu"
    if has_unused_positions(model):
        resolved["pos_emb"] = "none"
    return resolved


def _resolve_attention_keys(model: ModelConfig) -> dict[str, Any]:
    attention_layers = [index for index, layer in enumerate(model.layers) if layer.mixer == ATTENTION]
    # `local` layers take their window from `sparsity_config`, so only `global` ones can have the sliding window.
    global_layers = [index for index in attention_layers if repeating(model.attention_config, index) == "global"]
    is_sliding = [model.uses_sliding_window(index) for index in global_layers]

    window_width = None
    sliding_base = None
    if any(is_sliding):
        window_width = model.window_width
        is_same_rope = model.sliding_rotary_emb_base == model.rotary_emb_base and not model.rope_scaling
        if model.pos_emb == "rotary" and not is_same_rope:
            sliding_base = model.sliding_rotary_emb_base

    attention_scale = None
    if model.query_scale != 1:
        # Other formats give the scale as a formula. Rounding keeps its last digits from making it a different model.
        attention_scale = float(f"{model.attention_scale:.6g}")

    resolved = {
        "num_kv_heads": model.kv_heads,
        "head_dim": model.qk_head_dim,
        "latent_value_head_dim": model.v_head_dim,
        "use_bias_in_attn_output": model.attention_output_bias,
        "attention_scale": attention_scale,
        "sliding_window_width": window_width,
        "sliding_window_layers": shortest_pattern(is_sliding),
        "sliding_rotary_emb_base": sliding_base,
        "sparsity_config": (model.sparsity_config or SparsityConfig()).model_dump(),
        "rotary_pct": model.rotary_dim / model.qk_head_dim if model.qk_head_dim else 0.0,
        "rotary_layers": shortest_pattern([model.uses_rope(index) for index in attention_layers]),
    }
    if model.rope_scaling:
        resolved["rope_scaling"] = model.rope_scaling.active_values(model.max_position_embeddings)
    return resolved


def _resolve_expert_keys(model: ModelConfig) -> dict[str, Any]:
    return {
        "moe_ffn_hidden_size": expert_width(model),
        "moe_router_score": model.router_score,
        "moe_num_groups": model.moe_num_groups if model.limits_groups else 1,
    }


def _resolve_recurrent_keys(model: ModelConfig) -> dict[str, Any]:
    mamba = mamba_sizes(model)
    delta = delta_sizes(model)
    rwkv = rwkv_sizes(model)
    return {
        "mamba_inner_size": mamba.inner,
        "mamba_time_step_rank": mamba.rank,
        "mamba_use_bias_in_x_proj": mamba.x_proj_bias,
        "linear_num_key_heads": delta.key_heads,
        "linear_num_value_heads": delta.value_heads,
        "linear_key_head_dim": delta.qk_head_dim,
        "linear_value_head_dim": delta.v_head_dim,
        "dim_att": rwkv.inner,
        "head_size": rwkv.qk_head_dim,
        "ffn_dim": channel_mix_width(model),
    }

"""Reduces a model's keys to those that decide its function, each in one spelling."""

import math
from typing import Any, NamedTuple

from megatron.config.schema.base import is_import_string
from megatron.config.schema.layers import (
    ATTENTION,
    ATTENTION_KEYS,
    KEYS_OF,
    MLP_KEYS,
    MOE,
    POSITIONS_IN_ATTENTION,
    ExpertKeys,
    SparsityConfig,
    repeating,
    shortest_pattern,
)
from megatron.config.schema.model import ModelConfig


def architecture_of(model: ModelConfig) -> dict[str, Any]:
    """Every field is here as it stands, unless it is marked training-only, is spelt out below, or is idle.

    A key that only one of two models has is idle in the other because of a key that both have.
    """
    rotary = model.pos_emb == "rotary"
    spelt_out = {
        "num_kv_heads": model.kv_heads,
        "head_dim": model.qk_head_dim,
        "ffn_hidden_size": model.mlp_width,
        "activation": "silu" if model.activation == "swish" else model.activation,
        "use_bias_in_attn_output": model.attention_output_bias,
        "rotary_pct": model.rotary_dim / model.qk_head_dim if model.qk_head_dim else 0.0,
        "rope_scaling": model.rope_scaling and model.rope_scaling.active_values(model.max_position_embeddings),
        "lora_alpha": model.lora_scale * (model.lora_rank or 0),
        "trainable_token_ids": model.trainable_token_ids or None,
        "attention_config": shortest_pattern(model.attention_config),
        "mlp_config": shortest_pattern([layer.feed_forward for layer in model.layers]),
    }
    in_use = {
        **dict.fromkeys(("intermediate_size", "expansion_factor", "mlp_multiple_of"), False),  # in the MLP's width
        **{key: key == model.epsilon_key for key in ("layernorm_epsilon", "rms_norm_epsilon", "scalenorm_epsilon")},
        **dict.fromkeys(("rotary_pct", "rotary_emb_base", "rope_scaling"), rotary),
        "max_position_embeddings": model.pos_emb == "learned",
        "bias_gelu_fusion": model.activation == "gelu",
        **dict.fromkeys(("lora_alpha", "lora_targets"), bool(model.lora_rank)),
        **dict.fromkeys(("no_weight_tying", "use_bias_in_head"), not model.reward_head),
        "reward_pad_token_id": model.reward_head,
        "sliding_window_excludes_self": False,  # in the window's width
        "gpt_j_tied": model.gpt_j_residual,
        "mixer_options": any(map(is_import_string, model.attention_config)),
        "mlp_options": any(map(is_import_string, model.mlp_config)),
        "make_vocab_size_divisible_by": model.padded_vocab_size is None,
    }
    for spelt, used in (_variant_meaning(model), expert_meaning(model), recurrent_meaning(model)):
        spelt_out, in_use = spelt_out | spelt, in_use | used
    values = model.model_dump(mode="json", exclude=model.training_only_keys()) | spelt_out
    return {key: value for key, value in values.items() if in_use.get(key, True)}


def _variant_meaning(model: ModelConfig) -> tuple[dict[str, Any], dict[str, bool]]:
    """The keys to spell out, and whether keys are in use."""
    rotary, latent = model.pos_emb == "rotary", model.latent_kv_rank is not None
    attending = [number for number, layer in enumerate(model.layers) if layer.mixer == ATTENTION]
    windowed = [number for number in attending if repeating(model.attention_config, number) == "global"]
    sliding = [model.uses_sliding_window(number) for number in windowed]
    own_base = model.sliding_rotary_emb_base if rotary and any(sliding) else None
    if own_base == model.rotary_emb_base and not model.rope_scaling:
        own_base = None
    spelt_out = {
        "sliding_window_width": model.window_width if any(sliding) else None,
        "sliding_window_layers": shortest_pattern(sliding),
        "sliding_rotary_emb_base": own_base,
        "rotary_layers": shortest_pattern([model.uses_rope(number) for number in attending]),
        "sparsity_config": (model.sparsity_config or SparsityConfig()).model_dump(),
        # Other formats give the scale as a formula, whose last digits must not make another model of it.
        "attention_scale": None if model.query_scale == 1 else float(f"{model.attention_scale:.6g}"),
        "latent_value_head_dim": model.v_head_dim,
    }
    in_use = {
        "sliding_window_layers": bool(spelt_out["sliding_window_width"] or own_base),
        **dict.fromkeys(("sliding_rotary_emb_base", "rotary_layers"), rotary),
        "sparsity_config": "local" in model.attention_config,
        **dict.fromkeys(("rpe_num_buckets", "rpe_max_distance"), model.pos_emb == "rpe"),
        "qk_norm_across_heads": model.use_qk_layernorm,
        **dict.fromkeys(("latent_query_rank", "latent_value_head_dim"), latent),
    }
    return spelt_out, in_use


def expert_meaning(model: ModelConfig) -> tuple[dict[str, Any], dict[str, bool]]:
    """For `ModelConfig.meaning`: the keys to spell out, and whether keys are in use."""
    sparse = len(expert_layers(model))
    if not sparse:
        return {}, dict.fromkeys(ExpertKeys.model_fields, False)
    spelt_out = {
        "moe_ffn_hidden_size": expert_width(model),
        "moe_router_score": model.router_score,
        "moe_num_groups": model.moe_num_groups if model.limits_groups else 1,
    }
    in_use = {
        **dict.fromkeys(("moe_expert_interval", "moe_first_layer"), False),  # in `mlp_config`
        "moe_router_type": False,  # but for the scores, it decides only how the router is trained
        "moe_top_groups": model.limits_groups,
        "moe_shared_expert_gate": model.moe_shared_ffn_hidden_size > 0,
    }
    if sparse == model.num_layers:
        in_use |= dict.fromkeys(("ffn_hidden_size", "use_bias_in_mlp"), False)
    return spelt_out, in_use


def recurrent_meaning(model: ModelConfig) -> tuple[dict[str, Any], dict[str, bool]]:
    """For `ModelConfig.meaning`: the keys to spell out, and whether keys are in use."""
    mamba, delta, rwkv, kinds = mamba_sizes(model), delta_sizes(model), rwkv_sizes(model), model.layer_kinds
    spelt_out: dict[str, Any] = {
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
    idle = [key for kind, keys in KEYS_OF.items() if kind not in kinds for key in keys]
    if model.is_attention_free:
        idle += ["num_attention_heads", "head_dim", "rotary_pct", "rotary_emb_base", "rope_scaling", *ATTENTION_KEYS]
        if model.pos_emb in POSITIONS_IN_ATTENTION:
            spelt_out["pos_emb"] = "none"
    if model.is_mlp_free:
        idle += ["ffn_hidden_size", *MLP_KEYS]
    if model.is_feed_forward_free:
        idle += ["gpt_j_residual", "gpt_j_tied"]
    return spelt_out, dict.fromkeys(idle, False)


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

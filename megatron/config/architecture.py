"""Reduces a model's keys to those that decide its function, each in one spelling."""

from typing import TYPE_CHECKING, Any

from megatron.config.custom import is_import_string
from megatron.config.schema.layers import (
    ATTENTION,
    SparsityConfig,
    expert_meaning,
    recurrent_meaning,
    repeating,
    shortest_pattern,
)

if TYPE_CHECKING:
    from megatron.config.schema.model import ModelConfig


def meaning_of(model: "ModelConfig") -> dict[str, Any]:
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
        "rope_scaling": model.rope_scaling and model.rope_scaling.in_use(model.max_position_embeddings),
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


def _variant_meaning(model: "ModelConfig") -> tuple[dict[str, Any], dict[str, bool]]:
    """The keys to spell out, and whether keys are in use."""
    rotary, latent = model.pos_emb == "rotary", model.latent_kv_rank is not None
    attending = [number for number, layer in enumerate(model.layers) if layer.mixer == ATTENTION]
    windowed = [number for number in attending if repeating(model.attention_config, number) == "global"]
    sliding = [model.slides(number) for number in windowed]
    own_base = model.sliding_rotary_emb_base if rotary and any(sliding) else None
    if own_base == model.rotary_emb_base and not model.rope_scaling:
        own_base = None
    spelt_out = {
        "sliding_window_width": model.window_width if any(sliding) else None,
        "sliding_window_layers": shortest_pattern(sliding),
        "sliding_rotary_emb_base": own_base,
        "rotary_layers": shortest_pattern([model.turns(number) for number in attending]),
        "sparsity_config": (model.sparsity_config or SparsityConfig()).model_dump(),
        # Other formats give the scale as a formula, whose last digits must not make another model of it.
        "attention_scale": None if model.query_gain == 1 else float(f"{model.attention_scale:.6g}"),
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

"""Keeps stored weights from being run as a different model."""

from typing import Any

from megatron.config.model import ModelConfig, RopeScaling
from megatron.messages import UserError

_TRAINING_ONLY = {"hidden_dropout", "attention_dropout", "init_method", "output_layer_init_method", "init_method_std"}
# Changing these on purpose is how a model's context is extended.
_CONTEXT_KEYS = ("rope_scaling", "rotary_emb_base", "sliding_window_width")


def inheritable_keys(stored: ModelConfig) -> dict[str, Any]:
    """The keys that a config need not repeat when it loads this model."""
    return stored.model_dump(mode="json", exclude=_TRAINING_ONLY)


def check_same_architecture(wanted: ModelConfig, stored: ModelConfig, source: str, resuming: bool) -> list[str]:
    """Refuse a difference, or return a notice for one that a new run may make."""
    old, new = _meaning(stored), _meaning(wanted)
    changes = {key: f"{key} is {old[key]} there and {new[key]} here" for key in old if old[key] != new[key]}
    refused = [text for key, text in changes.items() if resuming or key not in _CONTEXT_KEYS]
    if refused:
        remedy = "Restore the keys, or choose a new `save`." if resuming else "Leave those keys out to take its own."
        raise UserError(f"the config's architecture differs from that of {source}: {'; '.join(refused)}.\n{remedy}")
    return [f"the context settings differ from those of {source}: {'; '.join(changes.values())}."] if changes else []


def _meaning(model: ModelConfig) -> dict[str, Any]:
    """Only what decides the function computed, so that two spellings of one model compare equal."""
    rotary = model.pos_emb == "rotary"
    literal = ["num_layers", "hidden_size", "num_attention_heads", "norm", "use_qk_layernorm", "pos_emb"]
    literal += ["sliding_window_width", "gpt_j_residual", "no_weight_tying"]
    literal += ["use_bias_in_attn_linear", "use_bias_in_mlp", "use_bias_in_head"]
    return {
        **{key: getattr(model, key) for key in literal},
        "num_kv_heads": model.kv_heads,
        "head_dim": model.head_width,
        "the MLP's width": model.mlp_width,
        "activation": "silu" if model.activation == "swish" else model.activation,
        "bias_gelu_fusion": model.bias_gelu_fusion and model.activation == "gelu",
        "the norm's epsilon": model.norm_epsilon,
        "gpt_j_tied": model.gpt_j_tied and model.gpt_j_residual,
        "use_bias_in_attn_output": model.attention_output_bias,
        "max_position_embeddings": model.max_position_embeddings if model.pos_emb == "learned" else None,
        "the rotary width (rotary_pct)": model.rotary_width,
        "rotary_emb_base": model.rotary_emb_base if rotary else None,
        "rope_scaling": _stretch(model.rope_scaling) if rotary and model.rope_scaling else None,
    }


def _stretch(scaling: RopeScaling) -> dict[str, Any]:
    unused = {"original_max_position_embeddings"} if scaling.rope_type == "linear" else None
    return scaling.model_dump(exclude=unused, exclude_defaults=True)

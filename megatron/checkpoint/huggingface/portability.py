"""The settings that llama.cpp fixes by architecture, whatever config.json says.

It converts and runs such a model without an error, and computes another function. Models that its converter or loader
refuses are not listed, since nobody is misled by them. vLLM overlooks a few of the same settings, and no others.
tests/checkpoint/test_llama_cpp.py holds this table to the program itself.
"""

import math
from typing import Any

from megatron.checkpoint.huggingface.family import Family
from megatron.config.architecture import architecture_differences
from megatron.config.schema.layers import RopeScaling
from megatron.config.schema.model import ModelConfig

_LLAMA = ("llama", "mistral", "mixtral")
_GEMMA = ("gemma2", "gemma3_text")
_USUAL_BASE = 10000.0
_WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6, "olmo3": 4}
_RENORMALIZES = {"qwen2_moe": False, "qwen3_moe": True, "olmoe": False}
_WITHOUT_TYING = ("gpt_neox", "olmo2", "olmo3", "olmoe", "qwen2_moe")
# Gemma's 27B models scale their scores differently, and llama.cpp knows them by their depth.
_DEPTH_OF_27B = {"gemma2": 46, "gemma3_text": 62}


def misread_settings(family: Family, config: ModelConfig) -> dict[str, tuple[Any, Any]]:
    """The model's value and the one that llama.cpp is right with, for each key in which they differ."""
    if config.reward_head or family.model_type in ("gptj", "mamba"):  # it refuses the first two, and reads Mamba whole
        return {}
    name = family.model_type
    fixed = _activation(name, config) | _windows(name, config) | _positions(name, config) | _others(name, config)
    if scale := fixed_attention_scale(family, config):
        fixed["attention_scale"] = scale
    return architecture_differences(config, config.model_copy(update=fixed))


def overlooked_window(misread: dict[str, tuple[Any, Any]]) -> int | None:
    """The width of a window that llama.cpp does not apply. Texts that fit it are right all the same."""
    width, in_llama_cpp = misread.get("sliding_window_width", (None, None))
    return width if in_llama_cpp is None else None


def fixed_attention_scale(family: Family, config: ModelConfig) -> float | None:
    """Gemma's, for which llama.cpp does not read `query_pre_attn_scalar`. None in other families."""
    if family.model_type not in _GEMMA:
        return None
    if config.num_layers == _DEPTH_OF_27B[family.model_type]:
        return float((config.hidden_size // config.num_attention_heads) ** -0.5)
    return float(config.qk_head_dim**-0.5)


def needs_copy_of_head(family: Family, config: ModelConfig) -> bool:
    """llama.cpp ties no head in these families. `transformers` ties a stored one that equals the embedding."""
    return config.ties_head and family.model_type in _WITHOUT_TYING


def rope_flags(family: Family, config: ModelConfig) -> list[str]:
    """The flags that give llama.cpp the RoPE settings which its converter drops from a GPT-NeoX model."""
    if family.model_type != "gpt_neox" or config.reward_head:
        return []
    flags = []
    if config.rotary_emb_base != _USUAL_BASE:
        flags += ["--rope-freq-base", f"{config.rotary_emb_base:.10g}"]
    if scaling := _rope_scaling(family.model_type, config):
        flags += ["--rope-scaling", scaling.rope_type, "--rope-scale", f"{scaling.factor:.10g}"]
        if scaling.rope_type == "yarn":
            flags += ["--yarn-orig-ctx", str(scaling.original_max_position_embeddings)]
    return flags


def _activation(name: str, config: ModelConfig) -> dict[str, Any]:
    """Its one GELU stands for both forms, which are as close as rounding to 16 bits leaves them."""
    if name in _GEMMA:
        return {} if config.activation == "geglu" else {"activation": "geglu_tanh"}
    return {"activation": "swiglu" if config.gated else "gelu"}


def _windows(name: str, config: ModelConfig) -> dict[str, Any]:
    width = config.sliding_window_width or config.max_position_embeddings
    hides_tokens = width < config.max_position_embeddings
    if name not in _WINDOW_PERIODS:
        return {"sliding_window_width": None} if hides_tokens else {}
    # The blocks with a window also have a RoPE of their own.
    own_rope = config.rope_scaling or config.sliding_rotary_emb_base not in (None, config.rotary_emb_base)
    if not (hides_tokens or own_rope):
        return {}
    pattern = (*[True] * (_WINDOW_PERIODS[name] - 1), False)
    return {"sliding_window_width": width, "sliding_window_layers": pattern}


def _positions(name: str, config: ModelConfig) -> dict[str, Any]:
    if name == "gemma2":
        return {"rotary_emb_base": _USUAL_BASE, "rope_scaling": None}
    scaling = _rope_scaling(name, config)
    fixed: dict[str, Any] = {"rope_scaling": scaling}
    if name == "olmo3" and config.sliding_rotary_emb_base:
        fixed["sliding_rotary_emb_base"] = config.rotary_emb_base
    if name == "deepseek_v3" and scaling and config.query_scale == 1:
        fixed["attention_scale"] = _yarn_gain(scaling) ** 2 / math.sqrt(config.qk_head_dim)
    if name == "smollm3":
        fixed["rotary_layers"] = (True, True, True, False)
    return fixed


def _rope_scaling(name: str, config: ModelConfig) -> RopeScaling | None:
    scaling = config.rope_scaling
    if scaling is None or (name == "deepseek_v3" and scaling.rope_type != "yarn"):
        return None
    if scaling.rope_type == "linear":
        return scaling
    if scaling.rope_type == "llama3":
        return scaling if name in (*_LLAMA, "smollm3") else None
    original = scaling.original_max_position_embeddings or config.max_position_embeddings
    if scaling.rope_type == "longrope":
        if name != "phi3":
            return None
        return scaling.model_copy(
            update={"factor": config.max_position_embeddings / original, "attention_factor": None}
        )
    # Of YaRN's settings it reads the factor and the original length.
    usual = RopeScaling(rope_type="yarn", factor=scaling.factor, original_max_position_embeddings=original)
    attention_factor = 1.0 if name == "deepseek_v3" else _yarn_gain(scaling)
    if math.isclose(scaling.attention_factor or _yarn_gain(scaling), attention_factor, rel_tol=1e-4):
        return usual.model_copy(update={"attention_factor": scaling.attention_factor})
    return usual.model_copy(update={"attention_factor": attention_factor})


def _yarn_gain(scaling: RopeScaling) -> float:
    return 1 + 0.1 * math.log(scaling.factor)


def _others(name: str, config: ModelConfig) -> dict[str, Any]:
    fixed: dict[str, Any] = {}
    if name in _RENORMALIZES:
        fixed["moe_renormalize"] = _RENORMALIZES[name]
    if name == "deepseek_v3" and config.rms_norm_epsilon > 1e-4:
        # It takes this for the latent norms too, which have 1e-6 in transformers. A small one makes no difference.
        fixed["rms_norm_epsilon"] = 1e-6
    if name == "gemma2":
        fixed["no_weight_tying"] = False  # the converter drops the head
    if name == "olmoe":
        fixed |= {"clip_qkv": None, "rms_norm_epsilon": 1e-5}
    return fixed

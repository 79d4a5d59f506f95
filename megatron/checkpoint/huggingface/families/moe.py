"""The families with a mixture of experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.checkpoint.huggingface.families import base
from megatron.checkpoint.huggingface.families.base import Content, Join, Key, Rule
from megatron.checkpoint.huggingface.families.dense import (
    ATTENTION_BIAS,
    LLAMA,
    MISTRAL,
    NORMS_ACROSS_HEADS,
    QWEN3_5,
    usual_keys,
)
from megatron.checkpoint.huggingface.families.rules import LATENT_ROTARY, ROTARY, SWITCHED_WINDOW, windows
from megatron.config.architecture import aux_loss_ratio, expert_layers, expert_width
from megatron.config.schema.layers import MLP, MOE, shortest_pattern
from megatron.config.schema.model import ModelConfig

_FIXED = {**LLAMA.fixed, "mlp_config": [MOE], "moe_router_type": "topk", "moe_router_score": "softmax"}
_PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MODULES = {
    **LLAMA.modules,
    "moe.router": "mlp.gate",
    **{f"moe.experts.{ours}": f"mlp.experts.{{}}.{theirs}" for ours, theirs in _PROJECTIONS.items()},
}
_RENORMALIZE = {"moe_renormalize": Key("norm_topk_prob", False)}


def _experts(count: Key, chosen: int, width: Key) -> dict[str, Key]:
    return {"moe_num_experts": count, "moe_top_k": Key("num_experts_per_tok", chosen), "moe_ffn_hidden_size": width}


def _without(keys: Mapping[str, Key], *left_out: str) -> dict[str, Key]:
    return {ours: key for ours, key in keys.items() if ours not in left_out}


def _shared(module: str) -> dict[str, str]:
    return {f"moe.shared.{ours}": f"mlp.{module}.{theirs}" for ours, theirs in _PROJECTIONS.items()}


def _balance_loss(default: float = 0.001) -> Rule:
    """It follows the rule that places the experts."""

    def read(content: Content, config: ModelConfig) -> dict[str, Any]:
        weight = content.get("router_aux_loss_coef", default) or 0.0
        return {"moe_loss_coeff": weight / aux_loss_ratio(config)} if expert_layers(config) else {}

    def write(config: ModelConfig) -> dict[str, Any]:
        return {"router_aux_loss_coef": float(f"{config.moe_loss_coeff * aux_loss_ratio(config):.12g}")}

    return Rule(read, write)


def _read_qwen_layers(content: Content, config: ModelConfig) -> dict[str, Any]:
    step, dense = content.get("decoder_sparse_step", 1), content.get("mlp_only_layers") or ()
    kinds = [MLP if number in dense or (number + 1) % step else MOE for number in range(config.num_layers)]
    return {"mlp_config": shortest_pattern(kinds)}


def _write_qwen_layers(config: ModelConfig) -> dict[str, Any]:
    return {"decoder_sparse_step": 1, "mlp_only_layers": sorted({*range(config.num_layers)} - {*expert_layers(config)})}


_QWEN_LAYERS = Rule(_read_qwen_layers, _write_qwen_layers)
_QWEN_SHARED_MODULES = {**_MODULES, **_shared("shared_expert"), "moe.shared_gate": "mlp.shared_expert_gate"}


def _qwen_shared_expert(usual_width: int) -> Rule:
    key = "shared_expert_intermediate_size"
    return Rule(
        lambda content, config: {"moe_shared_ffn_hidden_size": content.get(key, usual_width)},
        lambda config: {key: config.moe_shared_ffn_hidden_size or 1},  # it always has one
    )


MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    keys={
        **_without(
            usual_keys(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5), "ffn_hidden_size"
        ),
        **_experts(Key("num_local_experts", 8), 2, Key("intermediate_size", 14336)),
        "sliding_window_width": Key("sliding_window", None),
    },
    aliases={"num_experts": "num_local_experts"},
    fixed={**_FIXED, "moe_renormalize": True, "rotary_emb_base": 1e6},
    rules=(ROTARY, _balance_loss()),
    modules={
        **LLAMA.modules,
        "moe.router": "block_sparse_moe.gate",
        "moe.experts.gate": "block_sparse_moe.experts.{}.w1",
        "moe.experts.up": "block_sparse_moe.experts.{}.w3",
        "moe.experts.down": "block_sparse_moe.experts.{}.w2",
    },
    respellings={".mlp.": ".block_sparse_moe."},
)

_QWEN = {"vocab_size": 151936, "num_hidden_layers": 24, "hidden_size": 2048, "max_position_embeddings": 32768}

QWEN2_MOE = replace(
    MISTRAL,
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    keys={
        **usual_keys(**_QWEN, num_attention_heads=16, num_key_value_heads=16, intermediate_size=5632),
        **_experts(Key("num_experts", 60), 4, Key("moe_intermediate_size", 1408)),
        **_RENORMALIZE,
        "use_bias_in_attn_linear": Key("qkv_bias", True),
    },
    fixed={**_FIXED, "use_bias_in_attn_output": False, "moe_shared_expert_gate": True},
    rules=(
        ROTARY,
        windows(lambda content, n: n % 2 == 0 and n < content.get("max_window_layers", 28), switched=True),
        _QWEN_LAYERS,
        _qwen_shared_expert(5632),
        _balance_loss(),
    ),
    modules=_QWEN_SHARED_MODULES,
)

QWEN3_MOE = replace(
    MISTRAL,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys={
        **usual_keys(**_QWEN, num_key_value_heads=4, intermediate_size=6144),
        **_experts(Key("num_experts", 128), 8, Key("moe_intermediate_size", 768)),
        **_RENORMALIZE,
        **ATTENTION_BIAS,
    },
    aliases={"num_local_experts": "num_experts"},
    fixed={**_FIXED, "use_qk_layernorm": True},
    rules=(ROTARY, SWITCHED_WINDOW, _QWEN_LAYERS, _balance_loss()),
    modules=_MODULES,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    keys={
        **_without(QWEN3_5.keys, "ffn_hidden_size"),
        "num_layers": Key("num_hidden_layers", 40),
        "hidden_size": Key("hidden_size", 2048),
        "num_kv_heads": Key("num_key_value_heads", 2),
        **_experts(Key("num_experts", 256), 8, Key("moe_intermediate_size", 512)),
    },
    fixed={**_FIXED, **QWEN3_5.fixed, "moe_renormalize": True, "moe_shared_expert_gate": True},
    rules=(*QWEN3_5.rules, _qwen_shared_expert(512), _balance_loss()),
    # vLLM reads these two, and transformers does not.
    required={**QWEN3_5.required, "norm_topk_prob": True, "mlp_only_layers": []},
    modules={**_QWEN_SHARED_MODULES, **QWEN3_5.modules},
)

_OLMOE = {"vocab_size": 50304, "num_hidden_layers": 16, "hidden_size": 2048, "num_attention_heads": 16}

OLMOE = replace(
    LLAMA,
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    keys={
        **_without(
            usual_keys(**_OLMOE, max_position_embeddings=4096, rms_norm_eps=1e-5), "ffn_hidden_size", "head_dim"
        ),
        **_experts(Key("num_experts", 64), 8, Key("intermediate_size", 2048)),
        **_RENORMALIZE,
        **ATTENTION_BIAS,
        "clip_qkv": Key("clip_qkv", None),
    },
    aliases={"num_local_experts": "num_experts"},
    fixed={**_FIXED, **NORMS_ACROSS_HEADS},
    rules=(*LLAMA.rules, _balance_loss(0.01)),
    modules=_MODULES,
)


def _read_deepseek(content: Content, config: ModelConfig) -> dict[str, Any]:
    return {
        "moe_shared_ffn_hidden_size": content.get("n_shared_experts", 1) * expert_width(config),
        "moe_num_groups": content.get("n_group", 8) or 1,
        "moe_top_groups": content.get("topk_group", 4) or 1,
    }


def _write_deepseek(config: ModelConfig) -> dict[str, Any]:
    groups, best = (config.moe_num_groups, config.moe_top_groups) if config.limits_groups else (1, 1)
    return {
        "n_shared_experts": max(config.moe_shared_ffn_hidden_size // expert_width(config), 1),
        "first_k_dense_replace": min(expert_layers(config), default=config.num_layers),
        "n_group": groups,
        "topk_group": best,
    }


def _latent_joins(content: Content) -> tuple[Join, ...]:
    adjacent = bool(content.get("rope_interleave", True))
    query = "self_attn.q_b_proj" if content.get("q_lora_rank", 1536) else "self_attn.q_proj"
    return (
        Join(("attention.query",), (query,), partial(base.latent_query, adjacent)),
        Join(("attention.kv_down",), ("self_attn.kv_a_proj_with_mqa",), partial(base.latent_and_shared_key, adjacent)),
    )


def _deepseek_extras(content: Content) -> str:
    """The layers after the last, which predict further tokens, and Kimi-K2.5's vision tower."""
    first = content.get("num_hidden_layers", 61)
    count = content.get("num_nextn_predict_layers") or content.get("num_mtp_layers")
    if not isinstance(count, int) or not 0 < count <= first:
        count = 1
    numbers = "|".join(map(str, range(first, first + count)))
    return rf"model\.layers\.({numbers})\.|(model\.)?(vision_tower|mm_projector)\."


_DEEPSEEK = {
    "vocab_size": 129280,
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "intermediate_size": 18432,
    "max_position_embeddings": 4096,
}
# transformers takes these for granted. Without them, llama.cpp and vLLM route as DeepSeek-V2 does.
_DEEPSEEK_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

DEEPSEEK_V3 = replace(
    MISTRAL,
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    keys={
        **_without(usual_keys(**_DEEPSEEK), "head_dim"),
        **_experts(Key("n_routed_experts", 256), 8, Key("moe_intermediate_size", 2048)),
        **ATTENTION_BIAS,
        "moe_first_layer": Key("first_k_dense_replace", 3),
        "moe_renormalize": Key("norm_topk_prob", True),
        "moe_routed_scale": Key("routed_scaling_factor", 2.5),
        "latent_kv_rank": Key("kv_lora_rank", 512),
        "latent_query_rank": Key("q_lora_rank", 1536),
        "latent_value_head_dim": Key("v_head_dim", 128),
    },
    aliases={"num_local_experts": "n_routed_experts"},
    fixed={**_FIXED, "mlp_config": ["auto"], "moe_router_score": "sigmoid", "moe_choice_bias": True},
    rules=(LATENT_ROTARY, Rule(_read_deepseek, _write_deepseek)),
    required={**LLAMA.required, **_DEEPSEEK_ROUTER},
    stated={**_DEEPSEEK_ROUTER, "num_nextn_predict_layers": 0},
    once_remote=True,
    modules={
        **_MODULES,
        **_shared("shared_experts"),
        "moe.router.bias": "mlp.gate.e_score_correction_bias",
        "attention.query_down": "self_attn.q_a_proj",
        "attention.query_norm": "self_attn.q_a_layernorm",
        "attention.kv_norm": "self_attn.kv_a_layernorm",
        "attention.kv": "self_attn.kv_b_proj",
    },
    joins=(),
    joins_of=_latent_joins,
    respellings={"model.language_model.": "model.", "language_model.": ""},
    unused=_deepseek_extras,
)

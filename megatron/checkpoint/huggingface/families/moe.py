"""The mixture-of-experts (MoE) families. Each extends a table in dense.py with a router and experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from megatron.checkpoint.huggingface.families.base import ConfigJson, Join, Key, Rule, mla_kv_down, mla_query
from megatron.checkpoint.huggingface.families.dense import (
    ATTENTION_BIAS,
    LLAMA,
    MISTRAL,
    QK_NORM_ACROSS_HEADS,
    QWEN3_5,
    llama_keys,
)
from megatron.checkpoint.huggingface.families.rules import MLA_ROPE, ROPE, SWITCHED_WINDOW, sliding_window_rule
from megatron.config.architecture import aux_loss_ratio, expert_layers, expert_width
from megatron.config.schema.layers import MLP, MOE, shortest_pattern
from megatron.config.schema.model import ModelConfig

_FIXED = {**LLAMA.fixed, "mlp_config": [MOE], "moe_router_type": "topk", "moe_router_score": "softmax"}
_MODULES = {
    **LLAMA.modules,
    "moe.router": "mlp.gate",
    "moe.experts.gate": "mlp.experts.{}.gate_proj",
    "moe.experts.up": "mlp.experts.{}.up_proj",
    "moe.experts.down": "mlp.experts.{}.down_proj",
}
_RENORMALIZE = {"moe_renormalize": Key("norm_topk_prob", False)}


def _expert_keys(num_experts: Key, width: Key, default_top_k: int) -> dict[str, Key]:
    return {
        "moe_num_experts": num_experts,
        "moe_top_k": Key("num_experts_per_tok", default_top_k),
        "moe_ffn_hidden_size": width,
    }


def _without_keys(keys: Mapping[str, Key], *omitted: str) -> dict[str, Key]:
    return {name: key for name, key in keys.items() if name not in omitted}


def _shared_expert_modules(hf_module: str) -> dict[str, str]:
    return {
        "moe.shared.gate": f"mlp.{hf_module}.gate_proj",
        "moe.shared.up": f"mlp.{hf_module}.up_proj",
        "moe.shared.down": f"mlp.{hf_module}.down_proj",
    }


def _aux_loss_rule(default: float = 0.001) -> Rule:
    """Return the rule for the load-balancing loss's weight. It must come after any rule that places the experts."""

    def read(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
        if not expert_layers(config):
            return {}
        coefficient = content.get("router_aux_loss_coef", default) or 0.0
        return {"moe_loss_coeff": coefficient / aux_loss_ratio(config)}

    def write(config: ModelConfig) -> dict[str, Any]:
        coefficient = config.moe_loss_coeff * aux_loss_ratio(config)
        return {"router_aux_loss_coef": float(f"{coefficient:.12g}")}

    return Rule(read, write)


def _read_qwen_layers(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    sparse_step = content.get("decoder_sparse_step", 1)
    dense_layers = content.get("mlp_only_layers") or ()
    kinds = []
    for layer in range(config.num_layers):
        is_sparse = layer not in dense_layers and (layer + 1) % sparse_step == 0
        kinds.append(MOE if is_sparse else MLP)
    return {"mlp_config": shortest_pattern(kinds)}


def _write_qwen_layers(config: ModelConfig) -> dict[str, Any]:
    dense_layers = set(range(config.num_layers)) - set(expert_layers(config))
    return {"decoder_sparse_step": 1, "mlp_only_layers": sorted(dense_layers)}


_QWEN_LAYERS = Rule(_read_qwen_layers, _write_qwen_layers)
_QWEN_SHARED_MODULES = {
    **_MODULES,
    **_shared_expert_modules("shared_expert"),
    "moe.shared_gate": "mlp.shared_expert_gate",
}


def _qwen_shared_expert_rule(default_width: int) -> Rule:
    key = "shared_expert_intermediate_size"
    return Rule(
        read=lambda content, config: {"moe_shared_ffn_hidden_size": content.get(key, default_width)},
        write=lambda config: {key: config.moe_shared_ffn_hidden_size or 1},  # the family always has a shared expert
    )


MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    keys={
        **_without_keys(
            llama_keys(num_key_value_heads=8, max_position_embeddings=131072, rms_norm_eps=1e-5), "ffn_hidden_size"
        ),
        **_expert_keys(Key("num_local_experts", 8), Key("intermediate_size", 14336), default_top_k=2),
        "sliding_window_width": Key("sliding_window", None),
    },
    key_aliases={"num_experts": "num_local_experts"},
    fixed={**_FIXED, "moe_renormalize": True, "rotary_emb_base": 1e6},
    rules=(ROPE, _aux_loss_rule()),
    modules={
        **LLAMA.modules,
        "moe.router": "block_sparse_moe.gate",
        "moe.experts.gate": "block_sparse_moe.experts.{}.w1",
        "moe.experts.up": "block_sparse_moe.experts.{}.w3",
        "moe.experts.down": "block_sparse_moe.experts.{}.w2",
    },
    name_aliases={".mlp.": ".block_sparse_moe."},
)

_QWEN_DEFAULTS = {"vocab_size": 151936, "num_hidden_layers": 24, "hidden_size": 2048, "max_position_embeddings": 32768}

QWEN2_MOE = replace(
    MISTRAL,
    model_type="qwen2_moe",
    architecture="Qwen2MoeForCausalLM",
    keys={
        **llama_keys(**_QWEN_DEFAULTS, num_attention_heads=16, num_key_value_heads=16, intermediate_size=5632),
        **_expert_keys(Key("num_experts", 60), Key("moe_intermediate_size", 1408), default_top_k=4),
        **_RENORMALIZE,
        "use_bias_in_attn_linear": Key("qkv_bias", True),
    },
    fixed={**_FIXED, "use_bias_in_attn_output": False, "moe_shared_expert_gate": True},
    rules=(
        ROPE,
        sliding_window_rule(
            lambda content, layer: layer % 2 == 0 and layer < content.get("max_window_layers", 28), has_switch=True
        ),
        _QWEN_LAYERS,
        _qwen_shared_expert_rule(5632),
        _aux_loss_rule(),
    ),
    modules=_QWEN_SHARED_MODULES,
)

QWEN3_MOE = replace(
    MISTRAL,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys={
        **llama_keys(**_QWEN_DEFAULTS, num_key_value_heads=4, intermediate_size=6144),
        **_expert_keys(Key("num_experts", 128), Key("moe_intermediate_size", 768), default_top_k=8),
        **_RENORMALIZE,
        **ATTENTION_BIAS,
    },
    key_aliases={"num_local_experts": "num_experts"},
    fixed={**_FIXED, "use_qk_layernorm": True},
    rules=(ROPE, SWITCHED_WINDOW, _QWEN_LAYERS, _aux_loss_rule()),
    modules=_MODULES,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    keys={
        **_without_keys(QWEN3_5.keys, "ffn_hidden_size"),
        "num_layers": Key("num_hidden_layers", 40),
        "hidden_size": Key("hidden_size", 2048),
        "num_kv_heads": Key("num_key_value_heads", 2),
        **_expert_keys(Key("num_experts", 256), Key("moe_intermediate_size", 512), default_top_k=8),
    },
    fixed={**_FIXED, **QWEN3_5.fixed, "moe_renormalize": True, "moe_shared_expert_gate": True},
    rules=(*QWEN3_5.rules, _qwen_shared_expert_rule(512), _aux_loss_rule()),
    # vLLM reads these two, and transformers does not.
    required={**QWEN3_5.required, "norm_topk_prob": True, "mlp_only_layers": []},
    modules={**_QWEN_SHARED_MODULES, **QWEN3_5.modules},
)

_OLMOE_DEFAULTS = {"vocab_size": 50304, "num_hidden_layers": 16, "hidden_size": 2048, "num_attention_heads": 16}

OLMOE = replace(
    LLAMA,
    model_type="olmoe",
    architecture="OlmoeForCausalLM",
    keys={
        **_without_keys(
            llama_keys(**_OLMOE_DEFAULTS, max_position_embeddings=4096, rms_norm_eps=1e-5),
            "ffn_hidden_size",
            "head_dim",
        ),
        **_expert_keys(Key("num_experts", 64), Key("intermediate_size", 2048), default_top_k=8),
        **_RENORMALIZE,
        **ATTENTION_BIAS,
        "clip_qkv": Key("clip_qkv", None),
    },
    key_aliases={"num_local_experts": "num_experts"},
    fixed={**_FIXED, **QK_NORM_ACROSS_HEADS},
    rules=(*LLAMA.rules, _aux_loss_rule(0.01)),
    modules=_MODULES,
)


def _read_deepseek_experts(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    return {
        "moe_shared_ffn_hidden_size": content.get("n_shared_experts", 1) * expert_width(config),
        "moe_num_groups": content.get("n_group", 8) or 1,
        "moe_top_groups": content.get("topk_group", 4) or 1,
    }


def _write_deepseek_experts(config: ModelConfig) -> dict[str, Any]:
    content = {
        "n_shared_experts": max(config.moe_shared_ffn_hidden_size // expert_width(config), 1),
        "first_k_dense_replace": min(expert_layers(config), default=config.num_layers),
        "n_group": 1,
        "topk_group": 1,
    }
    if config.limits_groups:
        content["n_group"] = config.moe_num_groups
        content["topk_group"] = config.moe_top_groups
    return content


def _mla_joins(content: ConfigJson) -> tuple[Join, ...]:
    interleaved = bool(content.get("rope_interleave", True))
    query = "self_attn.q_b_proj" if content.get("q_lora_rank", 1536) else "self_attn.q_proj"
    return (
        Join(("attention.query",), (query,), partial(mla_query, interleaved=interleaved)),
        Join(("attention.kv_down",), ("self_attn.kv_a_proj_with_mqa",), partial(mla_kv_down, interleaved=interleaved)),
    )


def _deepseek_unused_pattern(content: ConfigJson) -> str:
    """Match the multi-token prediction layers, which follow the last block, and Kimi-K2.5's vision tower."""
    first = content.get("num_hidden_layers", 61)
    count = content.get("num_nextn_predict_layers") or content.get("num_mtp_layers")
    if not isinstance(count, int) or not 0 < count <= first:
        count = 1
    layers = "|".join(map(str, range(first, first + count)))
    return rf"model\.layers\.({layers})\.|(model\.)?(vision_tower|mm_projector)\."


_DEEPSEEK_DEFAULTS = {
    "vocab_size": 129280,
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "intermediate_size": 18432,
    "max_position_embeddings": 4096,
}
# transformers assumes these values. Without them, llama.cpp and vLLM route as DeepSeek-V2 does.
_DEEPSEEK_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

DEEPSEEK_V3 = replace(
    MISTRAL,
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    keys={
        **_without_keys(llama_keys(**_DEEPSEEK_DEFAULTS), "head_dim"),
        **_expert_keys(Key("n_routed_experts", 256), Key("moe_intermediate_size", 2048), default_top_k=8),
        **ATTENTION_BIAS,
        "moe_first_layer": Key("first_k_dense_replace", 3),
        "moe_renormalize": Key("norm_topk_prob", True),
        "moe_routed_scale": Key("routed_scaling_factor", 2.5),
        "latent_kv_rank": Key("kv_lora_rank", 512),
        "latent_query_rank": Key("q_lora_rank", 1536),
        "latent_value_head_dim": Key("v_head_dim", 128),
    },
    key_aliases={"num_local_experts": "n_routed_experts"},
    fixed={**_FIXED, "mlp_config": ["auto"], "moe_router_score": "sigmoid", "moe_choice_bias": True},
    rules=(MLA_ROPE, Rule(_read_deepseek_experts, _write_deepseek_experts)),
    required={**LLAMA.required, **_DEEPSEEK_ROUTER},
    always_written={**_DEEPSEEK_ROUTER, "num_nextn_predict_layers": 0},
    had_remote_code=True,
    modules={
        **_MODULES,
        **_shared_expert_modules("shared_experts"),
        "moe.router.bias": "mlp.gate.e_score_correction_bias",
        "attention.query_down": "self_attn.q_a_proj",
        "attention.query_norm": "self_attn.q_a_layernorm",
        "attention.kv_norm": "self_attn.kv_a_layernorm",
        "attention.kv": "self_attn.kv_b_proj",
    },
    joins=(),
    joins_for=_mla_joins,
    name_aliases={"model.language_model.": "model.", "language_model.": ""},
    unused_pattern=_deepseek_unused_pattern,
)

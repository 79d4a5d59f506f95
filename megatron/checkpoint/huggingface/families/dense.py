"""The families without experts: the GPT models, Llama and its variants, and the recurrent models.

Most tables are an earlier one with a few entries replaced. The default of each `Key` is that of the family's config
class in `transformers`, since a config.json may leave such keys out.
"""

from dataclasses import replace
from typing import Any

from megatron.checkpoint.huggingface.families.base import (
    ConfigJson,
    Family,
    Join,
    Key,
    Rule,
    concatenate_rows,
    gated_query_qkv,
    interleaved_rope_qkv,
    separate_qkv,
    stacked_delta_qkv,
    stacked_qkv,
)
from megatron.checkpoint.huggingface.families.rules import (
    DELTA_LAYERS,
    GPT_J_ROPE,
    PARTIAL_ROPE,
    PHI3_ROPE,
    ROPE,
    ROPE_LAYERS,
    all_but_every,
    layer_has_rope,
    rope_by_layer_type_rule,
    rope_rule,
    sliding_window_rule,
)
from megatron.config.architecture import mamba_sizes
from megatron.config.schema.model import ModelConfig

# GPT-style models: LayerNorm, and an MLP without a gate.

_GPT_KEY_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
# These two rules only write.
_EMBEDDING_DROPOUT = Rule(lambda *_: {}, lambda config: {"embd_pdrop": config.hidden_dropout})
_N_CTX = Rule(lambda *_: {}, lambda config: {"n_ctx": config.max_position_embeddings})  # for llama.cpp's converter

GPT_NEOX = Family(
    model_type="gpt_neox",
    architecture="GPTNeoXForCausalLM",
    keys={
        "padded_vocab_size": Key("vocab_size", 50432),
        "num_layers": Key("num_hidden_layers", 44),
        "hidden_size": Key("hidden_size", 6144),
        "num_attention_heads": Key("num_attention_heads", 64),
        "ffn_hidden_size": Key("intermediate_size", 24576),
        "max_position_embeddings": Key("max_position_embeddings", 2048),
        "layernorm_epsilon": Key("layer_norm_eps", 1e-5),
        "gpt_j_residual": Key("use_parallel_residual", True),
        "use_bias_in_attn_linear": Key("attention_bias", True),
        "hidden_dropout": Key("hidden_dropout", 0.0),
        "attention_dropout": Key("attention_dropout", 0.0),
    },
    fixed={"pos_emb": "rotary", "rotary_pct": 0.25},
    activation=Key("hidden_act", "gelu"),
    tied_head=Key("tie_word_embeddings", False),
    rules=(rope_rule("rotary_emb_base", "rotary_pct"),),
    base_prefix="gpt_neox.",
    blocks_name="layers",
    modules={
        "embed": "embed_in",
        "attention_norm": "input_layernorm",
        "attention.qkv": "attention.query_key_value",
        "attention.out": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": "embed_out",
    },
)

GPT_J = Family(
    model_type="gptj",
    architecture="GPTJForCausalLM",
    keys={
        "padded_vocab_size": Key("vocab_size", 50400),
        "num_layers": Key("n_layer", 28),
        "hidden_size": Key("n_embd", 4096),
        "num_attention_heads": Key("n_head", 16),
        "ffn_hidden_size": Key("n_inner", None),
        "max_position_embeddings": Key("n_positions", 2048),
        "layernorm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "hidden_dropout": Key("resid_pdrop", 0.0),
        "attention_dropout": Key("attn_pdrop", 0.0),
    },
    fixed={
        "pos_emb": "rotary",
        "gpt_j_residual": True,
        "gpt_j_tied": True,
        "use_bias_in_attn_linear": False,
        "use_bias_in_head": True,
    },
    activation=Key("activation_function", "gelu_new"),
    tied_head=Key("tie_word_embeddings", False),
    key_aliases=_GPT_KEY_ALIASES,
    rules=(GPT_J_ROPE, _EMBEDDING_DROPOUT),
    joins=(Join(("attention.qkv",), ("attn.q_proj", "attn.k_proj", "attn.v_proj"), interleaved_rope_qkv),),
    base_prefix="transformer.",
    blocks_name="h",
    modules={
        "embed": "wte",
        "attention_norm": "ln_1",
        "attention.out": "attn.out_proj",
        "mlp.up": "mlp.fc_in",
        "mlp.down": "mlp.fc_out",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
)

GPT_2 = Family(
    model_type="gpt2",
    architecture="GPT2LMHeadModel",
    keys={
        "padded_vocab_size": Key("vocab_size", 50257),
        "num_layers": Key("n_layer", 12),
        "hidden_size": Key("n_embd", 768),
        "num_attention_heads": Key("n_head", 12),
        "ffn_hidden_size": Key("n_inner", None),
        "max_position_embeddings": Key("n_positions", 1024),
        "layernorm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "hidden_dropout": Key("resid_pdrop", 0.1),
        "attention_dropout": Key("attn_pdrop", 0.1),
    },
    fixed={"pos_emb": "learned"},
    activation=Key("activation_function", "gelu_new"),
    tied_head=Key("tie_word_embeddings", True),
    required={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    transposed=True,
    key_aliases=_GPT_KEY_ALIASES,
    rules=(_EMBEDDING_DROPOUT, _N_CTX),
    joins=(Join(("attention.qkv",), ("attn.c_attn",), stacked_qkv),),
    base_prefix="transformer.",
    blocks_name="h",
    modules={
        "embed": "wte",
        "positions": "wpe",
        "attention_norm": "ln_1",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
)


# Llama and its variants: RMSNorm, RoPE and a gated MLP.

_LLAMA_KEYS = {
    "padded_vocab_size": Key("vocab_size", 32000),
    "num_layers": Key("num_hidden_layers", 32),
    "hidden_size": Key("hidden_size", 4096),
    "num_attention_heads": Key("num_attention_heads", 32),
    "num_kv_heads": Key("num_key_value_heads", None),
    "head_dim": Key("head_dim", None),
    "ffn_hidden_size": Key("intermediate_size", 11008),
    "max_position_embeddings": Key("max_position_embeddings", 2048),
    "rms_norm_epsilon": Key("rms_norm_eps", 1e-6),
    "attention_dropout": Key("attention_dropout", 0.0),
}
ATTENTION_BIAS = {"use_bias_in_attn_linear": Key("attention_bias", False)}
_BIASES = {**ATTENTION_BIAS, "use_bias_in_mlp": Key("mlp_bias", False)}
_TIED_BY_DEFAULT = Key("tie_word_embeddings", True)
_QKV_PROJECTIONS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


def llama_keys(**defaults: Any) -> dict[str, Key]:
    """Return Llama's keys, with the given defaults in place of Llama's. Arguments are named as in config.json."""
    return {name: Key(key.name, defaults.get(key.name, key.default)) for name, key in _LLAMA_KEYS.items()}


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys=llama_keys() | _BIASES,
    fixed={"pos_emb": "rotary", "norm": "rmsnorm", "use_bias_in_attn_linear": False, "use_bias_in_mlp": False},
    activation=Key("hidden_act", "silu"),
    tied_head=Key("tie_word_embeddings", False),
    gated=True,
    rules=(ROPE,),
    required={"partial_rotary_factor": 1.0},
    base_prefix="model.",
    blocks_name="layers",
    modules={
        "embed": "embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    },
    joins=(Join(("attention.qkv",), _QKV_PROJECTIONS, separate_qkv),),
)

# Given `layer_types`, transformers loads a different class than Mistral's. So that list is read, but never written.
_MISTRAL_WINDOW = Rule(
    read=sliding_window_rule(lambda content, layer: True).read,
    write=lambda config: {"sliding_window": config.sliding_window_width},
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    keys=llama_keys(num_key_value_heads=8, intermediate_size=14336, max_position_embeddings=131072),
    rules=(ROPE, _MISTRAL_WINDOW),
    allows_uneven_heads=True,
)

_QWEN_DEFAULTS = {
    "vocab_size": 151936,
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
}

QWEN2 = replace(
    MISTRAL,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    keys=llama_keys(**_QWEN_DEFAULTS),
    fixed={**LLAMA.fixed, "use_bias_in_attn_linear": True, "use_bias_in_attn_output": False},
    rules=(
        ROPE,
        sliding_window_rule(lambda content, layer: layer >= content.get("max_window_layers", 28), has_switch=True),
    ),
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    keys=llama_keys(**_QWEN_DEFAULTS, head_dim=128) | ATTENTION_BIAS,
    fixed={**LLAMA.fixed, "use_qk_layernorm": True},
)

SMOLLM3 = replace(
    MISTRAL,
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    keys=llama_keys(
        vocab_size=128256,
        num_hidden_layers=36,
        hidden_size=2048,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=32768,
    )
    | _BIASES,
    fixed={**LLAMA.fixed, "rotary_emb_base": 2e6},
    tied_head=_TIED_BY_DEFAULT,
    rules=(
        ROPE,
        ROPE_LAYERS,
        sliding_window_rule(
            lambda content, layer: not layer_has_rope(content, layer), default_width=None, has_switch=True
        ),
    ),
)

PHI3 = replace(
    MISTRAL,
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    keys=llama_keys(
        vocab_size=32064, hidden_size=3072, intermediate_size=8192, max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    | {"sliding_window_width": Key("sliding_window", None), "hidden_dropout": Key("resid_pdrop", 0.0)},
    rules=(PHI3_ROPE,),
    required={},
    had_remote_code=True,
    joins=(
        Join(("attention.qkv",), ("self_attn.qkv_proj",), stacked_qkv),
        Join(("mlp.gate", "mlp.up"), ("mlp.gate_up_proj",), concatenate_rows),
    ),
)

_POST_NORMS = {"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}
QK_NORM_ACROSS_HEADS = {"use_qk_layernorm": True, "qk_norm_across_heads": True}

OLMO2 = replace(
    MISTRAL,
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    keys=llama_keys(vocab_size=50304, rms_norm_eps=1e-5) | ATTENTION_BIAS,
    fixed={**LLAMA.fixed, **QK_NORM_ACROSS_HEADS, "norm_placement": "after"},
    rules=(ROPE,),
    modules={**LLAMA.modules, **_POST_NORMS},
)

OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    fixed={**OLMO2.fixed, "rotary_emb_base": 5e5},
    rules=(sliding_window_rule(all_but_every(4)), rope_by_layer_type_rule(5e5)),
)

_GEMMA_DEFAULTS = {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 9216,
}
_GEMMA_ATTENTION_SCALE = Rule(
    read=lambda content, config: {"attention_scale": content.get("query_pre_attn_scalar", 256) ** -0.5},
    write=lambda config: {"query_pre_attn_scalar": max(round(config.qk_head_dim / config.query_scale**2), 1)},
)

GEMMA2 = replace(
    LLAMA,
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    keys={
        **llama_keys(**_GEMMA_DEFAULTS, vocab_size=256000, max_position_embeddings=8192),
        **ATTENTION_BIAS,
        "attention_softcap": Key("attn_logit_softcapping", 50.0),
        "logit_softcap": Key("final_logit_softcapping", 30.0),
    },
    fixed={**LLAMA.fixed, "norm_placement": "both", "zero_centered_gains": True, "scale_embeddings": True},
    activation=Key("hidden_activation", "gelu_pytorch_tanh"),
    tied_head=_TIED_BY_DEFAULT,
    rules=(ROPE, sliding_window_rule(all_but_every(2)), _GEMMA_ATTENTION_SCALE),
    required={**LLAMA.required, "use_bidirectional_attention": False},
    modules={**LLAMA.modules, **_POST_NORMS, "mlp_norm": "pre_feedforward_layernorm"},
)

GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    keys={
        **llama_keys(**_GEMMA_DEFAULTS, vocab_size=262208, max_position_embeddings=131072),
        **ATTENTION_BIAS,
        "logit_softcap": Key("final_logit_softcapping", None),
    },
    fixed={**GEMMA2.fixed, "use_qk_layernorm": True, "rotary_emb_base": 1e6},
    rules=(
        sliding_window_rule(all_but_every(6, "sliding_window_pattern")),
        rope_by_layer_type_rule(1e4, "rope_local_base_freq"),
        _GEMMA_ATTENTION_SCALE,
    ),
    required={**GEMMA2.required, "attn_logit_softcapping": None},  # transformers reads it but ignores it
    name_aliases={"model.language_model.": "model.", "language_model.": ""},
    unused_pattern=lambda content: r"(model\.)?(vision_tower|multi_modal_projector)\.",
)


# Models with recurrent mixers.


def _read_mamba_sizes(content: ConfigJson, config: ModelConfig) -> dict[str, Any]:
    inner = content.get("intermediate_size") or int(content.get("expand", 2) * config.hidden_size)
    rank = content.get("time_step_rank", "auto")
    if rank == "auto":
        rank = mamba_sizes(config).rank
    return {"mamba_inner_size": inner, "mamba_time_step_rank": rank}


def _write_mamba_sizes(config: ModelConfig) -> dict[str, Any]:
    sizes = mamba_sizes(config)
    expand = max(sizes.inner // config.hidden_size, 1)  # must be an integer; `intermediate_size` overrides it
    return {"intermediate_size": sizes.inner, "expand": expand, "time_step_rank": sizes.rank}


MAMBA = Family(
    model_type="mamba",
    architecture="MambaForCausalLM",
    keys={
        "padded_vocab_size": Key("vocab_size", 50280),
        "num_layers": Key("num_hidden_layers", 32),
        "hidden_size": Key("hidden_size", 768),
        # transformers has no limit. The published models were trained at this length.
        "max_position_embeddings": Key("max_position_embeddings", 2048),
        "rms_norm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "mamba_state_size": Key("state_size", 16),
        "mamba_conv_kernel": Key("conv_kernel", 4),
        "mamba_use_bias_in_conv": Key("use_conv_bias", True),
        "mamba_use_bias_in_linears": Key("use_bias", False),
    },
    fixed={
        "attention_config": ["mamba"],
        "num_attention_heads": 1,
        "norm": "rmsnorm",
        "pos_emb": "none",
        "mamba_use_bias_in_x_proj": False,
    },
    activation=None,
    tied_head=Key("tie_word_embeddings", True),
    rules=(Rule(_read_mamba_sizes, _write_mamba_sizes),),
    required={"hidden_act": "silu"},
    allows_uneven_heads=True,
    base_prefix="backbone.",
    blocks_name="layers",
    modules={
        "embed": "embeddings",
        "attention_norm": "norm",
        "mamba.conv": "mixer.conv1d",
        "mamba.x_proj": "mixer.x_proj",
        "mamba.dt_proj": "mixer.dt_proj",
        "mamba.A_log": "mixer.A_log",
        "mamba.D": "mixer.D",
        "mamba.out": "mixer.out_proj",
        "final_norm": "norm_f",
        "head": "lm_head",
    },
    joins=(Join(("mamba.up", "mamba.gate"), ("mixer.in_proj",), concatenate_rows),),
)

QWEN3_5 = replace(
    QWEN3,
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    keys={
        **llama_keys(
            vocab_size=248320,
            num_attention_heads=16,
            num_key_value_heads=4,
            head_dim=256,
            intermediate_size=12288,
            max_position_embeddings=32768,
        ),
        **ATTENTION_BIAS,
        "linear_num_key_heads": Key("linear_num_key_heads", 16),
        "linear_num_value_heads": Key("linear_num_value_heads", 32),
        "linear_key_head_dim": Key("linear_key_head_dim", 128),
        "linear_value_head_dim": Key("linear_value_head_dim", 128),
        "linear_conv_kernel_dim": Key("linear_conv_kernel_dim", 4),
    },
    fixed={**QWEN3.fixed, "zero_centered_gains": True, "attention_output_gate": True, "rotary_pct": 0.25},
    rules=(PARTIAL_ROPE, DELTA_LAYERS),
    name_aliases={"model.language_model.": "model."},
    unused_pattern=lambda content: r"mtp\.|model\.visual\.",  # multi-token prediction, and the vision tower
    required={"hidden_act": "silu", "attn_output_gate": True},  # the DeltaNet uses `hidden_act` too
    always_written={"mtp_num_hidden_layers": 0},
    modules={
        **QWEN3.modules,
        "gated_delta_net.gate": "linear_attn.in_proj_z",
        "gated_delta_net.strength": "linear_attn.in_proj_b",
        "gated_delta_net.decay": "linear_attn.in_proj_a",
        "gated_delta_net.A_log": "linear_attn.A_log",
        "gated_delta_net.dt_bias": "linear_attn.dt_bias",
        "gated_delta_net.norm": "linear_attn.norm",
        "gated_delta_net.out": "linear_attn.out_proj",
    },
    joins=(
        Join(("attention.qkv", "attention.gate"), _QKV_PROJECTIONS, gated_query_qkv),
        Join(("gated_delta_net.qkv",), ("linear_attn.in_proj_qkv",), stacked_delta_qkv),
        Join(("gated_delta_net.conv",), ("linear_attn.conv1d",), stacked_delta_qkv),
    ),
)

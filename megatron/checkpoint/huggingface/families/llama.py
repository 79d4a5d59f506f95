"""Llama, and the dense families that are a few settings away from it."""

from dataclasses import replace
from typing import Any

from megatron.checkpoint.huggingface import rows
from megatron.checkpoint.huggingface.family import Family, Join, Key, Rule
from megatron.checkpoint.huggingface.layer_rules import ROTARY_LAYERS, all_but_every, has_rotary, windows
from megatron.checkpoint.huggingface.rotary_rules import PHI3_ROTARY, ROTARY, rotary_by_layer_type

_KEYS = {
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
_TIED = Key("tie_word_embeddings", True)
PROJECTIONS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


def usual_keys(**defaults: Any) -> dict[str, Key]:
    """Llama's keys, with other defaults by their names in config.json."""
    return {ours: Key(key.name, defaults.get(key.name, key.default)) for ours, key in _KEYS.items()}


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys=usual_keys() | _BIASES,
    fixed={"pos_emb": "rotary", "norm": "rmsnorm", "use_bias_in_attn_linear": False, "use_bias_in_mlp": False},
    activation=Key("hidden_act", "silu"),
    tied_head=Key("tie_word_embeddings", False),
    gated=True,
    rules=(ROTARY,),
    required={"partial_rotary_factor": 1.0},
    base="model.",
    block="layers",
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
    joins=(Join(("attention.qkv",), PROJECTIONS, rows.separate_qkv),),
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    keys=usual_keys(num_key_value_heads=8, intermediate_size=14336, max_position_embeddings=131072),
    # With `layer_types`, transformers loads another class. So that list is read, and never written.
    rules=(ROTARY, Rule(windows(lambda *_: True).read, lambda config: {"sliding_window": config.sliding_window_width})),
    uneven_heads=True,
)

_QWEN = {"vocab_size": 151936, "num_key_value_heads": 32, "intermediate_size": 22016, "max_position_embeddings": 32768}

QWEN2 = replace(
    MISTRAL,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    keys=usual_keys(**_QWEN),
    fixed={**LLAMA.fixed, "use_bias_in_attn_linear": True, "use_bias_in_attn_output": False},
    rules=(ROTARY, windows(lambda content, number: number >= content.get("max_window_layers", 28), switched=True)),
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    keys=usual_keys(**_QWEN, head_dim=128) | ATTENTION_BIAS,
    fixed={**LLAMA.fixed, "use_qk_layernorm": True},
)

SMOLLM3 = replace(
    MISTRAL,
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    keys=usual_keys(
        vocab_size=128256,
        num_hidden_layers=36,
        hidden_size=2048,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=32768,
    )
    | _BIASES,
    fixed={**LLAMA.fixed, "rotary_emb_base": 2e6},
    tied_head=_TIED,
    rules=(ROTARY, ROTARY_LAYERS, windows(lambda *layer: not has_rotary(*layer), None, switched=True)),
)

PHI3 = replace(
    MISTRAL,
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    keys=usual_keys(
        vocab_size=32064, hidden_size=3072, intermediate_size=8192, max_position_embeddings=4096, rms_norm_eps=1e-5
    )
    | {"sliding_window_width": Key("sliding_window", None), "hidden_dropout": Key("resid_pdrop", 0.0)},
    rules=(PHI3_ROTARY,),
    required={},
    once_remote=True,
    joins=(
        Join(("attention.qkv",), ("self_attn.qkv_proj",), rows.stacked_qkv),
        Join(("mlp.gate", "mlp.up"), ("mlp.gate_up_proj",), rows.one_after_another),
    ),
)

_POST_NORMS = {"attention_post_norm": "post_attention_layernorm", "mlp_post_norm": "post_feedforward_layernorm"}
NORMS_ACROSS_HEADS = {"use_qk_layernorm": True, "qk_norm_across_heads": True}

OLMO2 = replace(
    MISTRAL,
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    keys=usual_keys(vocab_size=50304, rms_norm_eps=1e-5) | ATTENTION_BIAS,
    fixed={**LLAMA.fixed, **NORMS_ACROSS_HEADS, "norm_placement": "after"},
    rules=(ROTARY,),
    modules={**LLAMA.modules, **_POST_NORMS},
)

OLMO3 = replace(
    OLMO2,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    fixed={**OLMO2.fixed, "rotary_emb_base": 5e5},
    rules=(windows(all_but_every(4)), rotary_by_layer_type(5e5)),
)

_GEMMA = {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 9216,
}
_GEMMA_SCALE = Rule(
    lambda content, config: {"attention_scale": content.get("query_pre_attn_scalar", 256) ** -0.5},
    lambda config: {"query_pre_attn_scalar": max(round(config.qk_head_dim / config.query_scale**2), 1)},
)

GEMMA2 = replace(
    LLAMA,
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    keys={
        **usual_keys(**_GEMMA, vocab_size=256000, max_position_embeddings=8192),
        **ATTENTION_BIAS,
        "attention_softcap": Key("attn_logit_softcapping", 50.0),
        "logit_softcap": Key("final_logit_softcapping", 30.0),
    },
    fixed={**LLAMA.fixed, "norm_placement": "both", "zero_centered_gains": True, "scale_embeddings": True},
    activation=Key("hidden_activation", "gelu_pytorch_tanh"),
    tied_head=_TIED,
    rules=(ROTARY, windows(all_but_every(2)), _GEMMA_SCALE),
    required={**LLAMA.required, "use_bidirectional_attention": False},
    modules={**LLAMA.modules, **_POST_NORMS, "mlp_norm": "pre_feedforward_layernorm"},
)

GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    keys={
        **usual_keys(**_GEMMA, vocab_size=262208, max_position_embeddings=131072),
        **ATTENTION_BIAS,
        "logit_softcap": Key("final_logit_softcapping", None),
    },
    fixed={**GEMMA2.fixed, "use_qk_layernorm": True, "rotary_emb_base": 1e6},
    rules=(
        windows(all_but_every(6, "sliding_window_pattern")),
        rotary_by_layer_type(1e4, "rope_local_base_freq"),
        _GEMMA_SCALE,
    ),
    required={**GEMMA2.required, "attn_logit_softcapping": None},  # which transformers reads and does not apply
    respellings={"model.language_model.": "model.", "language_model.": ""},
    unused=lambda content: r"(model\.)?(vision_tower|multi_modal_projector)\.",
)

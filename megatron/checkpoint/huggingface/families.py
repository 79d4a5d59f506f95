"""One table per architecture of `transformers`: its config keys and its tensor names, beside Deepy's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Key(NamedTuple):
    """A key of config.json, and what `transformers` takes when it is absent."""

    name: str
    default: Any


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    keys: Mapping[str, Key]
    """By the Deepy key that takes the same value."""
    fixed: Mapping[str, Any]
    """Deepy keys that have one value in this family."""
    activation: Key
    tied_head: Key
    base: str
    """What precedes every tensor's name but the head's."""
    block: str
    modules: Mapping[str, str | tuple[str, ...]]
    """By Deepy's module. A tuple holds the query, key and value projections."""
    gated: bool = False
    rope_keys: Mapping[str, str] = field(default_factory=dict)
    """Entries of `rope_parameters`, with the top-level key that `transformers` 4 has for each."""
    required: Mapping[str, Any] = field(default_factory=dict)
    """Keys of config.json that Deepy can compute with at one value only."""
    transposed: bool = False
    """The blocks' matrices are [in, out]."""
    stacked_qkv: bool = False
    """One tensor holds all queries, then all keys, then all values."""
    adjacent_rotary_pairs: bool = False
    """Channel 2i turns with channel 2i + 1."""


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
    rope_keys={"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    base="gpt_neox.",
    block="layers",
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

_LLAMA_LIKE_KEYS = {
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

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    keys={
        **_LLAMA_LIKE_KEYS,
        "use_bias_in_attn_linear": Key("attention_bias", False),
        "use_bias_in_mlp": Key("mlp_bias", False),
    },
    fixed={"pos_emb": "rotary", "norm": "rmsnorm"},
    activation=Key("hidden_act", "silu"),
    tied_head=Key("tie_word_embeddings", False),
    gated=True,
    rope_keys={"rope_theta": "rope_theta"},
    required={"partial_rotary_factor": 1.0},
    base="model.",
    block="layers",
    modules={
        "embed": "embed_tokens",
        "attention_norm": "input_layernorm",
        "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    },
)

MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    keys={
        **_LLAMA_LIKE_KEYS,
        "num_kv_heads": Key("num_key_value_heads", 8),
        "ffn_hidden_size": Key("intermediate_size", 14336),
        "max_position_embeddings": Key("max_position_embeddings", 131072),
        "sliding_window_width": Key("sliding_window", 4096),
    },
    fixed={**LLAMA.fixed, "use_bias_in_attn_linear": False, "use_bias_in_mlp": False},
)

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    keys={
        **_LLAMA_LIKE_KEYS,
        "padded_vocab_size": Key("vocab_size", 151936),
        "num_kv_heads": Key("num_key_value_heads", 32),
        "ffn_hidden_size": Key("intermediate_size", 22016),
        "max_position_embeddings": Key("max_position_embeddings", 32768),
        "sliding_window_width": Key("sliding_window", 4096),
    },
    fixed={**LLAMA.fixed, "use_bias_in_attn_linear": True, "use_bias_in_attn_output": False, "use_bias_in_mlp": False},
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
    adjacent_rotary_pairs=True,
    base="transformer.",
    block="h",
    modules={
        "embed": "wte",
        "attention_norm": "ln_1",
        "attention.qkv": ("attn.q_proj", "attn.k_proj", "attn.v_proj"),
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
    stacked_qkv=True,
    base="transformer.",
    block="h",
    modules={
        "embed": "wte",
        "positions": "wpe",
        "attention_norm": "ln_1",
        "attention.qkv": "attn.c_attn",
        "attention.out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
        "final_norm": "ln_f",
        "head": "lm_head",
    },
)

FAMILIES = {family.model_type: family for family in (GPT_NEOX, LLAMA, MISTRAL, QWEN2, GPT_J, GPT_2)}

"""The families with LayerNorm and an MLP without a gate."""

from megatron.checkpoint.huggingface import rows
from megatron.checkpoint.huggingface.family import Family, Join, Key, Rule
from megatron.checkpoint.huggingface.rotary_rules import GPT_J_ROTARY, rotary

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_EMBEDDING_DROPOUT = Rule(lambda *_: {}, lambda config: {"embd_pdrop": config.hidden_dropout})
# llama.cpp's converter reads this older name.
_CONTEXT = Rule(lambda *_: {}, lambda config: {"n_ctx": config.max_position_embeddings})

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
    rules=(rotary("rotary_emb_base", "rotary_pct"),),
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
    aliases=_ALIASES,
    rules=(GPT_J_ROTARY, _EMBEDDING_DROPOUT),
    joins=(Join(("attention.qkv",), ("attn.q_proj", "attn.k_proj", "attn.v_proj"), rows.qkv_in_adjacent_pairs),),
    base="transformer.",
    block="h",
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
    aliases=_ALIASES,
    rules=(_EMBEDDING_DROPOUT, _CONTEXT),
    joins=(Join(("attention.qkv",), ("attn.c_attn",), rows.stacked_qkv),),
    base="transformer.",
    block="h",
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

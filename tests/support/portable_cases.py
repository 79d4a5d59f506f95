"""Each family as the manual gives its keys, and settings that a user may add, at sizes that llama.cpp takes."""

from tests.support.llama_cpp import ROWS

GPT_2 = {"padded_vocab_size": ROWS, "hidden_size": 32, "num_attention_heads": 2, "no_weight_tying": True}
NO_BIASES = {"use_bias_in_attn_linear": False, "use_bias_in_mlp": False}
LLAMA = {**GPT_2, **NO_BIASES, "pos_emb": "rotary", "norm": "rmsnorm", "activation": "swiglu", "rms_norm_epsilon": 1e-5}
QWEN2 = {**LLAMA, "use_bias_in_attn_linear": True, "use_bias_in_attn_output": False}
QWEN3 = {**LLAMA, "use_qk_layernorm": True}
OLMO2 = {**QWEN3, "qk_norm_across_heads": True, "norm_placement": "after"}
GEMMA = {
    **LLAMA,
    "norm_placement": "both",
    "zero_centered_gains": True,
    "scale_embeddings": True,
    "activation": "geglu_tanh",
    "no_weight_tying": False,
    "sliding_window_width": 9,
}
EXPERTS = {"moe_num_experts": 6, "moe_top_k": 2, "moe_router_type": "topk", "moe_ffn_hidden_size": 16}
SHARED_EXPERT = {"moe_shared_ffn_hidden_size": 32, "moe_shared_expert_gate": True}
QWEN3_5 = {
    **QWEN3,
    "num_layers": 4,
    "attention_config": ["gated_delta_net"] * 3 + ["global"],
    "attention_output_gate": True,
    "zero_centered_gains": True,
    "rotary_pct": 0.25,
    "head_dim": 32,
}
THREE_IN_FOUR = [True, True, True, False]

FAMILY_KEYS = {
    "gpt2": GPT_2,
    "gpt_neox": {**GPT_2, "pos_emb": "rotary", "rotary_pct": 0.5, "gpt_j_residual": True},
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "phi3": {**LLAMA, "rotary_pct": 0.5},
    "smollm3": {**LLAMA, "num_layers": 4, "rotary_layers": THREE_IN_FOUR},
    "olmo2": OLMO2,
    "olmo3": {
        **OLMO2,
        "num_layers": 4,
        "sliding_window_width": 9,
        "sliding_window_layers": THREE_IN_FOUR,
        "sliding_rotary_emb_base": 10000,
    },
    "gemma2": {**GEMMA, "attention_softcap": 2, "logit_softcap": 3, "sliding_window_layers": [True, False]},
    "gemma3_text": {
        **GEMMA,
        "num_layers": 6,
        "padded_vocab_size": 260,  # the converter cuts the embedding to what it counts in the tokenizer
        "use_qk_layernorm": True,
        "sliding_window_layers": [True] * 5 + [False],
        "sliding_rotary_emb_base": 300,
    },
    "mixtral": {**LLAMA, **EXPERTS, "moe_renormalize": True},
    "qwen2_moe": {**QWEN2, **EXPERTS, **SHARED_EXPERT},
    "qwen3_moe": {**QWEN3, **EXPERTS, "moe_renormalize": True},
    "olmoe": {**QWEN3, **EXPERTS, "qk_norm_across_heads": True},
    "deepseek_v3": {
        **LLAMA,
        **EXPERTS,
        "latent_kv_rank": 16,
        "latent_query_rank": 24,
        "latent_value_head_dim": 8,
        "rotary_pct": 0.5,
        "moe_first_layer": 1,
        "moe_router_score": "sigmoid",
        "moe_choice_bias": True,
        "moe_routed_scale": 2.5,
        "moe_shared_ffn_hidden_size": 32,
    },
    "mamba": {
        **GPT_2,
        "attention_config": ["mamba"],
        "norm": "rmsnorm",
        "pos_emb": "none",
        "mamba_inner_size": 64,
        "mamba_use_bias_in_x_proj": False,
    },
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": {**QWEN3_5, **EXPERTS, **SHARED_EXPERT, "moe_renormalize": True},
}

STRETCH = {"factor": 4, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", **STRETCH}
LONGROPE = {"rope_type": "longrope", **STRETCH, "short_factor": [1, 1.5, 2, 2], "long_factor": [2, 3, 9, 9]}
DEEPSEEK_SCALE = 0.32411931  # (1 + 0.1 ln 4) squared, over the root of the heads' 16 channels

VARIATIONS = {
    "usual": {},
    "geglu": {"activation": "geglu"},
    "swiglu": {"activation": "swiglu"},
    "relu": {"activation": "relu"},
    "tanh-gelu": {"bias_gelu_fusion": True},
    "epsilon": {"rms_norm_epsilon": 0.01, "layernorm_epsilon": 0.01},
    "tied": {"no_weight_tying": False},
    "untied": {"no_weight_tying": True},
    "grouped": {"num_kv_heads": 1},
    "head-width": {"head_dim": 40},
    "mlp-width": {"ffn_hidden_size": 40},
    "biases": {"use_bias_in_attn_linear": True, "use_bias_in_attn_output": True},
    "mlp-biases": {"use_bias_in_mlp": True},
    "sequential": {"gpt_j_residual": False},
    "scale": {"attention_scale": 0.5},
    "no-caps": {"attention_softcap": None, "logit_softcap": None},
    "logit-cap": {"logit_softcap": 2},
    "clip": {"clip_qkv": 0.7},
    "window": {"sliding_window_width": 5, "sliding_window_layers": None},
    "first-window": {"sliding_window_width": 5, "sliding_window_layers": [False, True]},
    "wide-window": {"sliding_window_width": 64, "sliding_window_layers": None, "sliding_rotary_emb_base": None},
    "no-window": {"sliding_window_width": None, "sliding_window_layers": None, "sliding_rotary_emb_base": None},
    "no-window-linear": {
        "sliding_window_width": None,
        "sliding_window_layers": None,
        "sliding_rotary_emb_base": None,
        "rope_scaling": {"rope_type": "linear", "factor": 4},
    },
    "window-base": {"sliding_rotary_emb_base": 40},
    "base": {"rotary_emb_base": 50},
    "rotary-share": {"rotary_pct": 0.75},
    "rotary-layers": {"rotary_layers": [True, False]},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4}},
    "llama3": {"rope_scaling": {"rope_type": "llama3", **STRETCH}},
    "yarn": {"rope_scaling": YARN},
    "yarn-betas": {"rope_scaling": {**YARN, "beta_fast": 2, "beta_slow": 0.01}},
    "yarn-factor": {"rope_scaling": {**YARN, "attention_factor": 1.5}},
    # At this base and length the ramp ends between two pairs of channels, also where only four pairs turn.
    "yarn-untruncated": {
        "rope_scaling": {**YARN, "truncate": False, "original_max_position_embeddings": 32},
        "rotary_emb_base": 100,
    },
    "yarn-of-deepseek": {"rope_scaling": {**YARN, "attention_factor": 1}, "attention_scale": DEEPSEEK_SCALE},
    "yarn-other-scale": {"rope_scaling": {**YARN, "attention_factor": 1}, "attention_scale": 0.29},
    "yarn-no-scale": {"rope_scaling": {**YARN, "attention_factor": 1}},
    "linear-scale": {"rope_scaling": {"rope_type": "linear", "factor": 4}, "attention_scale": 0.29},
    "longrope": {"rope_scaling": LONGROPE, "rotary_pct": 0.5},
    "longrope-whole": {"rope_scaling": LONGROPE, "rotary_pct": 1, "num_attention_heads": 4},
    "longrope-factor": {"rope_scaling": {**LONGROPE, "attention_factor": 1.6}, "rotary_pct": 0.5},
    "renormalized": {"moe_renormalize": True},
    "not-renormalized": {"moe_renormalize": False},
    "one-expert": {"moe_top_k": 1},
    "expert-groups": {"moe_num_groups": 3, "moe_top_groups": 2},
    "dense-first": {"moe_first_layer": 1},
    "direct-queries": {"latent_query_rank": None},
    "every-other-delta": {"attention_config": ["gated_delta_net", "global"]},
    "more-value-heads": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}

"""Small models of the newer families, with every setting that changes their function away from its default."""

SHORT = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}
GROUPED = {"num_key_value_heads": 2, "rms_norm_eps": 0.01}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}
BIASED = {**GROUPED, "attention_bias": True}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
GEMMA = {**BIASED, "num_hidden_layers": 3, "head_dim": 10, "query_pre_attn_scalar": 7, "sliding_window": 7}
BY_LAYER_TYPE = {FULL: {**YARN, "rope_theta": 300.0}, SLIDING: {"rope_type": "default", "rope_theta": 20.0}}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 9.0]}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "rms_norm_eps": 0.01,
    "kv_lora_rank": 14,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 5,
    "v_head_dim": 9,
    "n_routed_experts": 9,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
}
QWEN3_5 = {
    **BIASED,
    "head_dim": 16,
    "layer_types": [LINEAR, FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": {"rope_theta": 50.0, "partial_rotary_factor": 0.5},
}

# By name: the `model_type`, and its settings. A case that is named after its family is trained too.
NEWER_CASES = {
    "qwen3": ("qwen3", {**BIASED, **WINDOW, "max_window_layers": 1, "head_dim": 10, "rope_parameters": YARN}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3_text": (
        "gemma3_text",
        {
            **GEMMA,
            "layer_types": [FULL, SLIDING, SLIDING],
            "rope_parameters": BY_LAYER_TYPE,
            "final_logit_softcapping": 3.0,
            "hidden_activation": "silu",
            "tie_word_embeddings": False,
        },
    ),
    "olmo2": ("olmo2", {**BIASED, "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 50.0}}),
    "olmo3": (
        "olmo3",
        {**GROUPED, "sliding_window": 7, "layer_types": [SLIDING, FULL], "rope_parameters": BY_LAYER_TYPE},
    ),
    "phi3": (
        "phi3",
        {**GROUPED, **SHORT, "sliding_window": 30, "rope_parameters": {**LONGROPE, "partial_rotary_factor": 0.5}},
    ),
    "smollm3": ("smollm3", {**BIASED, **WINDOW, "num_hidden_layers": 3, "no_rope_layer_interval": 2, "mlp_bias": True}),
    "mixtral": ("mixtral", {**GROUPED, "num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 7}),
    "qwen2_moe": (
        "qwen2_moe",
        {**GROUPED, **WINDOW, **QWEN_EXPERTS, "decoder_sparse_step": 2, "shared_expert_intermediate_size": 40},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {**BIASED, **WINDOW, **QWEN_EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": True, "head_dim": 10},
    ),
    "olmoe": ("olmoe", {**BIASED, "num_experts": 5, "num_experts_per_tok": 2, "clip_qkv": 1.2}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **DEEPSEEK,
            "q_lora_rank": 20,
            "attention_bias": True,
            "first_k_dense_replace": 1,
            "n_group": 3,
            "topk_group": 2,
            "n_shared_experts": 2,
            "routed_scaling_factor": 1.7,
            "rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.2},
        },
    ),
    "deepseek_v3-direct-queries": (
        "deepseek_v3",
        {
            **DEEPSEEK,
            "q_lora_rank": None,
            "rope_interleave": False,
            "first_k_dense_replace": 0,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": False,
        },
    ),
    "mamba": (
        "mamba",
        {"state_size": 5, "conv_kernel": 3, "time_step_rank": 7, "use_bias": True, "layer_norm_epsilon": 0.01},
    ),
    "mamba-wider": ("mamba", {"expand": 3, "use_conv_bias": False, "tie_word_embeddings": False}),
    "qwen3_5_text": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {**QWEN3_5, **QWEN_EXPERTS, "shared_expert_intermediate_size": 40}),
}

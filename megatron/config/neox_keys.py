"""Tables of the GPT-NeoX and DeepSpeed keys that are not in Deepy's schema.

Each such key is in exactly one table:

- `RENAMED` and `SWITCHES`: another name for one of Deepy's keys, or for one value of it;
- `TRANSLATED`: a block that `megatron.config.translation` reads;
- `IGNORED`: does not change the mathematics, and draws a notice;
- `REFUSED`: asks for a feature that Deepy lacks.

`IGNORED` and `REFUSED` group their keys by the reason that the user is given, and map each key to its default in
GPT-NeoX. At that value a key is accepted silently.

Retired keys are those of earlier GPT-NeoX versions, which published configs still hold. They have tables of the same
kinds, and `RetiredConfig` for those that need a typed value.
"""

from typing import Any, Literal, NamedTuple

from megatron.config.schema.base import Count, NonNegative, Section


class AnyOf(tuple[Any, ...]):
    """Several values that are accepted silently: the default, then those that describe what Deepy does anyway."""


class Alias(NamedTuple):
    """The key of Deepy's that an alias sets, and the alias's own default in GPT-NeoX."""

    target: str
    default: Any = None


def _default_false(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), False)


def _default_none(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


def _in_block(block: str, defaults: dict[str, Any]) -> dict[str, Any]:
    return {f"{block}.{key}": default for key, default in defaults.items()}


RETIRED_MOE_RENAMED = {"num_experts": Alias("moe_num_experts", 1), "expert_interval": Alias("moe_expert_interval")}
_RETIRED_RENAMED = {
    "save_interval": Alias("checkpoint_factor"),
    "slurm_comment": Alias("comment"),
    "label_data_paths": Alias("train_label_data_paths"),
    "out_seq_length": Alias("maximum_tokens"),
    "adam_eps": Alias("optimizer.params.eps"),
    "momentum": Alias("optimizer.params.momentum", 0),
    "optimizer.params.max_grad_norm": Alias("gradient_clipping"),
    **RETIRED_MOE_RENAMED,
}

RENAMED = {
    "batch_size": Alias("train_micro_batch_size_per_gpu"),
    "clip_grad": Alias("gradient_clipping", 1.0),
    "lr": Alias("optimizer.params.lr"),
    "optimizer_type": Alias("optimizer.type", "adam"),
    "optimizer.params.weight_decay": Alias("weight_decay"),
    "hysteresis": Alias("fp16.hysteresis", 2),
    "loss_scale": Alias("fp16.loss_scale"),
    "loss_scale_window": Alias("fp16.loss_scale_window", 1000),
    "min_scale": Alias("fp16.min_loss_scale", 1),
    "zero_stage": Alias("zero_optimization.stage"),
    "zero_reduce_scatter": Alias("zero_optimization.reduce_scatter"),
    "zero_contiguous_gradients": Alias("zero_optimization.contiguous_gradients"),
    "zero_reduce_bucket_size": Alias("zero_optimization.reduce_bucket_size"),
    "zero_allgather_bucket_size": Alias("zero_optimization.allgather_bucket_size"),
    "comms_logger": Alias("deepspeed_extra_args.comms_logger"),
    "flops_profiler": Alias("deepspeed_extra_args.flops_profiler"),
    "rope_scaling.type": Alias("rope_scaling.rope_type"),
    "rope_scaling.rope_theta": Alias("rotary_emb_base"),
    "sparsity_config.num_sliding_window_blocks": Alias("sparsity_config.num_local_blocks"),
    **{
        f"pos_{split}_{kind}": Alias(f"{split}_{kind}")
        for split in ("train", "valid", "test")
        for kind in ("data_paths", "label_data_paths")
    },
    **_RETIRED_RENAMED,
}

# Booleans that, when true, stand for one value of another key.
_RETIRED_SWITCHES: dict[str, tuple[str, Any]] = {
    "greedy": ("top_k", 1),
    "sinusoidal_pos_emb": ("pos_emb", "sinusoidal"),
    "cpu_optimizer": ("zero_optimization.offload_optimizer.device", "cpu"),
}
SWITCHES: dict[str, tuple[str, Any]] = {
    "fp32_allreduce": ("communication_data_type", "fp32"),
    "zero_optimization.cpu_offload": ("zero_optimization.offload_optimizer.device", "cpu"),
    "zero_optimization.cpu_offload_param": ("zero_optimization.offload_param.device", "cpu"),
    "zero_optimization.cpu_offload_params": ("zero_optimization.offload_param.device", "cpu"),
    **_RETIRED_SWITCHES,
}

# Blocks that megatron.config.translation reads, with their entry in the key reference.
TRANSLATED = {
    "bf16": "`{enabled: true}` means `precision: bfloat16`.",
    "data_types": "`grad_accum_dtype: fp32` is what Deepy always does. Other formats are ignored with a notice.",
}

# Other spellings of a key's values.
VALUE_ALIASES = {
    "norm": {"te_layernorm": "layernorm", "te_rmsnorm": "rmsnorm"},
    "precision": {"bf16": "bfloat16", "float16": "fp16", "float32": "fp32"},
    "communication_data_type": {"bfp16": "bf16", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"},
    "optimizer.type": {"adamw": "adam", "cpu_adam": "adam"},
}

# Reasons for ignoring a key.
KERNELS = "Deepy picks its own kernels and buffers"
LOGGING = "Deepy keeps its own logs"
COMPUTED_AT_START = "worked out when the run starts"
NO_EFFECT = "no effect in GPT-NeoX either"
FULL_PRECISION = "Deepy keeps this in 32 bits, which takes more memory"

IGNORED: dict[str, dict[str, Any]] = {
    KERNELS: {
        **_default_false("""
            scaled_upper_triang_masked_softmax_fusion scaled_masked_softmax_fusion bias_dropout_fusion rope_fusion
            layernorm_fusion rmsnorm_fusion use_flashattn_swiglu apply_query_key_layer_scaling attention_softmax_in_fp32
            use_cpu_initialization rotary_save_freqs_buffer onnx_safe partition_activations synchronize_each_layer
            contiguous_checkpointing prescale_gradients sparse_gradients mmap_warmup fp16.auto_cast"""),
        **_default_false("mamba_selective_scan_fusion mamba_causal_conv_fusion mamba_inner_func_fusion"),
        **_default_none("fused_kernels_build_path activation_checkpointing"),
        **_in_block("optimizer.params", _default_none("torch_adam fused foreach")),
        **_in_block("zero_optimization", _default_none("""
            round_robin_gradients use_multi_rank_bucket_allreduce memory_efficient_linear ignore_unused_parameters
            cpu_offload_use_pin_memory""")),
        **_in_block("zero_optimization.offload_optimizer", _default_none("""
            buffer_count fast_init pipeline_read pipeline_write""")),
        **_in_block("zero_optimization.offload_param", _default_none("buffer_count buffer_size max_in_cpu")),
        "deepspeed": True,
        "deepspeed_activation_checkpointing": True,
        "gradient_predivide_factor": 1.0,
        "output_layer_parallelism": "column",
        "pipe_partition_method": "type:transformer|mlp",
        "use_shared_fs": True,
    },
    "Transformer Engine is not used; `fp8: true` runs the matmuls in FP8": {
        **_default_false("te_columnparallel te_rowparallel te_layernorm_mlp te_mha te_fp8_mha"),
        "te_fp8_format": "hybrid",
        "te_fp8_wgrad": True,
        "te_fp8_amax_history_len": 1,
        "te_fp8_amax_compute_algo": "most_recent",
        "te_fp8_margin": 0,
    },
    FULL_PRECISION: _default_false("use_bnb_optimizer fp16_lm_cross_entropy"),
    "routers and their losses are always in 32 bits": {"moe_lbl_in_fp32": AnyOf((False, True))},
    "log-probabilities are always in 32 bits": dict.fromkeys(("dpo_fp32", "kto_fp32"), True),
    LOGGING: {
        **_default_false("""
            wall_clock_breakdown dump_state wandb_init_all_ranks log_grad_pct_zeros log_optimizer_states char_level_ppl
            log_gradient_noise_scale gradient_noise_scale_cpu_offload memory_profiling profile_backward"""),
        **_default_none("tensorboard wandb csv_monitor memory_profiling_path comet_experiment"),
        "log_grad_norm": AnyOf((False, True)),
        "gradient_noise_scale_n_batches": 5,
        "steps_per_print": 10,
    },
    "Deepy's checkpoints always hold checksums, fp32 weights and the random state": {
        **_default_false("checkpoint_validation_with_forward_pass no_save_rng no_load_rng"),
        "checkpoint": None,
        **_in_block("zero_optimization", {
            "load_from_fp32_weights": True,
            **_default_false("elastic_checkpoint stage3_gather_16bit_weights_on_model_save"),
            **_default_false("stage3_gather_fp16_weights_on_model_save"),
        }),
    },
    COMPUTED_AT_START: {
        **_default_false("is_pipe_parallel lazy_mpu_init deepspeed_mpi deepspeed_slurm"),
        **_default_none("""
            world_size global_num_gpus rank local_rank user_script config_files git_hash dynamic_loss_scale
            do_train do_valid do_test"""),
        "curriculum_seqlen": 0,
    },
    NO_EFFECT: {
        **_default_false("adlr_autoresume deepscale"),
        "deepscale_config": None,
        "adlr_autoresume_interval": 1000,
        "short_seq_prob": 0.1,
        "use_bias_in_norms": True,
        "fp16.fp16": AnyOf((True, False)),
    },
}  # fmt: skip

RETIRED_IGNORED: dict[str, dict[str, Any]] = {
    "GPT-NeoX overwrote it with `gradient_accumulation_steps`": {"gas": None},
    KERNELS: {"distribute_checkpointed_activations": False, "zero_allow_untested_optimizer": False},
    "GPUs are used in their visible order": {"detect_nvlink_pairs": False},
    COMPUTED_AT_START: {"save_iters": None},
    "samples go to `sample_output_file`": {"genfile": None},
}

# Features that Deepy lacks.
SPARSE_ATTENTION = "sparse attention other than `local`"
REINFORCE = "REINFORCE (DPO, KTO and reward models work)"
GMLP = "gMLP"
NVME = "offload to NVMe (`device: cpu` works)"
PARTIAL_OFFLOAD = "partial offload"
AUTOTUNING = "DeepSpeed's autotuning (`deepy check --gpu-memory` proposes a layout)"
LOGITS = "returning logits from generation"
# The same model is trained without these features. Only for them may an error advise removing the key.
SAFE_TO_REMOVE = (NVME, PARTIAL_OFFLOAD, AUTOTUNING, LOGITS)

REFUSED: dict[str, dict[str, Any]] = {
    GMLP: {"gmlp_attn_dim": 64},
    SPARSE_ATTENTION: {
        "sparse_attention": None,
        **_in_block("sparsity_config", _default_none("""
            different_layout_per_head num_global_blocks num_different_global_patterns num_random_blocks
            local_window_blocks global_block_indices global_block_end_indices""")),
    },
    "OPT's offset positions": {"opt_pos_emb_offset": 0},
    "sharing weights between layers": {"num_unique_layers": None, "param_sharing_style": "grouped"},
    "soft prompts": {"soft_prompt_tuning": None},
    "`coord_check` as a key (`deepy coord-check` runs it)": {"coord_check": False},
    "GPT-NeoX's shape files and multipliers for muP (`mup_base` turns muP on)": {
        "save_base_shapes": False,
        **dict.fromkeys(("mup_init_scale", "mup_attn_temp", "mup_output_temp"), 1.0),
        **dict.fromkeys(("mup_embedding_mult", "mup_rp_embedding_mult"), 1.0),
        "base_shapes_file": None,
        "mup_width_scale": 2,
    },
    REINFORCE: {
        **_default_false("reinforce_leave_one_out serve_model_weights"),
        "fp32_reinforce": True,
        "kl_div_beta": 0.1,
        "kl_impl": "mse",
        "weight_server_port": 6000,
        "online_dataserver_ips": "localhost",
        "online_dataserver_ports": 10000,
    },
    "dataset formats other than `mmap`": {"data_impl": AnyOf(("infer", "mmap"))},
    "DeepSpeed's data efficiency (`curriculum_learning` works)": {"data_efficiency": None},
    "DeepSpeed's schedulers (`lr_decay_style` sets the schedule)": {"scheduler": None},
    "apex AMP (`precision` sets the number format)": {"amp": None},
    AUTOTUNING: _default_none("autotuning autotuning_run"),
    "DeepSpeed's elastic batches (`train_batch_size` holds on any number of ranks)": {"elasticity": None},
    "compression training": {"compression_training": None},
    LOGITS: {"return_logits": False},
    "other forms of Adam": _in_block("optimizer.params", {
        "adam_w_mode": True,
        "bias_correction": True,
        "amsgrad": False,
    }),
    "other forms of loss scaling": _in_block("fp16", _default_false("""
        consecutive_hysteresis fp16_master_weights_and_grads""")),
    "ZeRO++ and MiCS": _in_block("zero_optimization", {
        **_default_false("zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients"),
        "zero_hpz_partition_size": 1,
        "mics_shard_size": -1,
    }),
    NVME: _in_block("zero_optimization", _default_none("offload_optimizer.nvme_path offload_param.nvme_path")),
    PARTIAL_OFFLOAD: {"zero_optimization.offload_optimizer.ratio": 1.0},
}  # fmt: skip

RETIRED_REFUSED: dict[str, dict[str, Any]] = {
    SPARSE_ATTENTION: {"sparsity": "none"},
    "BERT's order of norm and residual": {"apply_residual_connection_post_layernorm": False},
    "optimizers other than AdamW, SGD and Muon": dict.fromkeys(
        ("onebitadam", "cpu_torch_adam", "sm3", "no_adamw"), False
    ),
}

# Keys that Deepy has, with the values of them that it lacks.
REFUSED_VALUES = {
    "train_impl": {"reinforce": REINFORCE},
    "dataset_impl": {"online": REINFORCE},
    "optimizer.type": {
        name: f"the optimizer {name} (Adam, SGD, Muon and Lion work)"
        for name in ("onebitadam", "cpu_torch_adam", "sm3", "madgrad_wd")
    },
    "zero_optimization.offload_optimizer.device": {"nvme": NVME},
    "zero_optimization.offload_param.device": {"nvme": NVME},
}

REFUSED_LAYER_KINDS = {
    **dict.fromkeys(("gmlp", "amlp"), GMLP),
    **dict.fromkeys(("sparse_fixed", "sparse_variable", "bigbird", "bslongformer"), SPARSE_ATTENTION),
}

# The entries of `deepspeed_extra_args` that cannot change a result, with the type of each.
DEEPSPEED_LOGGING_KEYS: dict[str, Any] = {
    **dict.fromkeys(("comms_logger", "flops_profiler", "csv_monitor", "tensorboard"), dict),
    **dict.fromkeys(("wall_clock_breakdown", "memory_breakdown", "dump_state"), bool),
    "steps_per_print": int,
}

# The gated form of each activation, as GPT-NeoX's `mlp_type: llama` computed it.
GATED_FORMS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}


class RetiredExpertKeys(Section):
    """The keys of the MoE that GPT-NeoX had until May 2025."""

    moe_type: Literal["megablocks", "deepspeed"] = "megablocks"
    """In an MoE model, `deepspeed` is refused."""
    moe_glu: bool = False
    """Use gated experts. It needs a gated `activation`, which gates the experts even without this key."""
    moe_token_dropping: bool = False
    """In an MoE model, `true` is refused."""
    moe_train_capacity_factor: NonNegative = 1.0
    """Ignored, because no token is dropped."""
    moe_eval_capacity_factor: NonNegative = 1.0
    """Ignored, because no token is dropped."""
    moe_min_capacity: NonNegative = 4
    """Ignored, because no token is dropped."""
    moe_use_residual: bool = True
    """Ignored. It belongs to `moe_type: deepspeed`."""
    use_tutel: bool = False
    """Ignored."""
    create_moe_param_group: bool = True
    """Ignored."""
    enable_expert_tensor_parallelism: bool = False
    """Ignored. The experts are always sharded across the tensor parallel ranks."""


class RetiredConfig(RetiredExpertKeys):
    """Keys of earlier GPT-NeoX versions"""

    mlp_type: Literal["regular", "llama"] | None = None
    """`llama` selects a gated MLP without biases, with `activation` on the gate. Its hidden size is exactly
    `intermediate_size`, or else 8/3 of `hidden_size`, rounded up."""
    llama_mlp_multiple_of: Count = 256
    """The default hidden size of a `llama` MLP is rounded up to a multiple of this."""
    geglu: bool = False
    """The same as `activation: geglu` with an MLP hidden size of four times `hidden_size`."""
    openai_gelu: bool = False
    """The same as `bias_gelu_fusion: true`."""
    reset_attention_mask: bool = False
    """The same as `document_masking` with `document_boundaries: eod`. With learned position embeddings, it also needs
    `reset_position_ids`."""
    reset_position_ids: bool = False
    """Restart learned position embeddings at each document. It also needs `reset_attention_mask`."""


def _keys_of(*tables: dict[str, dict[str, Any]]) -> set[str]:
    """Return the keys of tables that are grouped by reason."""
    keys: set[str] = set()
    for table in tables:
        keys.update(*table.values())
    return keys


RETIRED_KEYS = {
    *_RETIRED_RENAMED,
    *_RETIRED_SWITCHES,
    *RetiredConfig.model_fields,
    *_keys_of(RETIRED_IGNORED, RETIRED_REFUSED),
}
# Every dotted key of this module.
ALL_KEYS = {*RENAMED, *SWITCHES, *TRANSLATED, *_keys_of(IGNORED, REFUSED), *RETIRED_KEYS}


def canonical_key(key: str) -> str:
    """Return the key of Deepy's that `key` is an alias of, or `key` itself."""
    alias = RENAMED.get(key)
    return alias.target if alias else key


def is_default(value: Any, default: Any) -> bool:
    """Return whether an ignored or refused key is unset, turned off or at its `default`, and so asks for nothing."""
    if isinstance(value, dict):
        return not value or value.get("enabled") is False
    if value is None or value == "None" or (value is False and default is None):
        return True
    if isinstance(default, AnyOf):
        return value in default
    return bool(value == default)

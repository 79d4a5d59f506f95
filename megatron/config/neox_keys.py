"""The GPT-NeoX keys that no section holds: other names for a key, keys without effect, and features that we lack.

A key maps to its value in GPT-NeoX's defaults. At that value it passes without a word.
"""

from typing import Any, NamedTuple


class Harmless(tuple[Any, ...]):
    """Several values that pass without a word: the default, then those that describe what Deepy does anyway."""


class Alias(NamedTuple):
    target: str
    default: Any = None


def _off(keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), False)


def _absent(keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split())


def _under(block: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {f"{block}.{key}": default for key, default in keys.items()}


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
}

# A switch that, when on, stands for one value of another key.
SWITCHES: dict[str, tuple[str, Any]] = {
    "fp32_allreduce": ("communication_data_type", "fp32"),
    "zero_optimization.cpu_offload": ("zero_optimization.offload_optimizer.device", "cpu"),
    "zero_optimization.cpu_offload_param": ("zero_optimization.offload_param.device", "cpu"),
    "zero_optimization.cpu_offload_params": ("zero_optimization.offload_param.device", "cpu"),
}

# Blocks that megatron.config.translation reads, with their entry in the key reference.
TRANSLATED = {
    "bf16": "`{enabled: true}` means `precision: bfloat16`.",
    "data_types": "`grad_accum_dtype: fp32` is what Deepy always does. Other formats are ignored with a notice.",
}

VALUE_ALIASES = {
    "norm": {"te_layernorm": "layernorm", "te_rmsnorm": "rmsnorm"},
    "precision": {"bf16": "bfloat16", "float16": "fp16", "float32": "fp32"},
    "communication_data_type": {"bfp16": "bf16", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"},
    "optimizer.type": {"adamw": "adam", "cpu_adam": "adam"},
}

KERNELS = "Deepy picks its own kernels and buffers"
REPORTS = "Deepy keeps its own logs"
WORKED_OUT = "worked out when the run starts"
NO_EFFECT = "no effect in GPT-NeoX either"
FULL_PRECISION = "Deepy keeps this in 32 bits, which takes more memory"

IGNORED: dict[str, dict[str, Any]] = {
    KERNELS: {
        **_off("""
            scaled_upper_triang_masked_softmax_fusion scaled_masked_softmax_fusion bias_dropout_fusion rope_fusion
            layernorm_fusion rmsnorm_fusion use_flashattn_swiglu apply_query_key_layer_scaling attention_softmax_in_fp32
            use_cpu_initialization rotary_save_freqs_buffer onnx_safe partition_activations synchronize_each_layer
            contiguous_checkpointing prescale_gradients sparse_gradients mmap_warmup fp16.auto_cast"""),
        **_off("mamba_selective_scan_fusion mamba_causal_conv_fusion mamba_inner_func_fusion"),
        **_absent("fused_kernels_build_path activation_checkpointing"),
        **_under("optimizer.params", _absent("torch_adam fused foreach")),
        **_under("zero_optimization", _absent("""
            round_robin_gradients use_multi_rank_bucket_allreduce memory_efficient_linear ignore_unused_parameters
            cpu_offload_use_pin_memory""")),
        **_under("zero_optimization.offload_optimizer", _absent("buffer_count fast_init pipeline_read pipeline_write")),
        **_under("zero_optimization.offload_param", _absent("buffer_count buffer_size max_in_cpu")),
        "deepspeed": True,
        "deepspeed_activation_checkpointing": True,
        "gradient_predivide_factor": 1.0,
        "output_layer_parallelism": "column",
        "pipe_partition_method": "type:transformer|mlp",
        "use_shared_fs": True,
    },
    "Transformer Engine is not used; `fp8: true` runs the matrix products in FP8": {
        **_off("te_columnparallel te_rowparallel te_layernorm_mlp te_mha te_fp8_mha"),
        "te_fp8_format": "hybrid",
        "te_fp8_wgrad": True,
        "te_fp8_amax_history_len": 1,
        "te_fp8_amax_compute_algo": "most_recent",
        "te_fp8_margin": 0,
    },
    FULL_PRECISION: _off("use_bnb_optimizer fp16_lm_cross_entropy"),
    "routers and their losses are always in 32 bits": {"moe_lbl_in_fp32": Harmless((False, True))},
    "log-probabilities are always in 32 bits": dict.fromkeys(("dpo_fp32", "kto_fp32"), True),
    REPORTS: {
        **_off("""
            wall_clock_breakdown dump_state wandb_init_all_ranks log_grad_pct_zeros log_optimizer_states char_level_ppl
            log_gradient_noise_scale gradient_noise_scale_cpu_offload memory_profiling profile_backward"""),
        **_absent("tensorboard wandb csv_monitor memory_profiling_path comet_experiment"),
        "log_grad_norm": Harmless((False, True)),
        "gradient_noise_scale_n_batches": 5,
        "steps_per_print": 10,
    },
    "Deepy's checkpoints always hold checksums, fp32 weights and the random state": {
        **_off("checkpoint_validation_with_forward_pass no_save_rng no_load_rng"),
        "checkpoint": None,
        **_under("zero_optimization", {
            "load_from_fp32_weights": True,
            **_off("elastic_checkpoint stage3_gather_16bit_weights_on_model_save"),
            **_off("stage3_gather_fp16_weights_on_model_save"),
        }),
    },
    WORKED_OUT: {
        **_off("is_pipe_parallel lazy_mpu_init deepspeed_mpi deepspeed_slurm"),
        **_absent("""
            world_size global_num_gpus rank local_rank user_script config_files git_hash dynamic_loss_scale
            do_train do_valid do_test"""),
        "curriculum_seqlen": 0,
    },
    NO_EFFECT: {
        **_off("adlr_autoresume deepscale"),
        "deepscale_config": None,
        "adlr_autoresume_interval": 1000,
        "short_seq_prob": 0.1,
        "use_bias_in_norms": True,
        "fp16.fp16": Harmless((True, False)),
    },
}  # fmt: skip

SPARSE_ATTENTION = "sparse attention other than `local`"
REINFORCE = "REINFORCE (DPO, KTO and reward models work)"
GMLP = "gMLP"
NVME = "offload to NVMe (`device: cpu` works)"
PARTIAL_OFFLOAD = "partial offload"
AUTOTUNING = "DeepSpeed's autotuning (`deepy check --gpu-memory` proposes a layout)"
LOGITS = "returning logits from generation"
# Without one of these the same model is trained. Only then may a refusal say to remove the key.
DISPENSABLE = (NVME, PARTIAL_OFFLOAD, AUTOTUNING, LOGITS)

REFUSED: dict[str, dict[str, Any]] = {
    GMLP: {"gmlp_attn_dim": 64},
    SPARSE_ATTENTION: {
        "sparse_attention": None,
        **_under("sparsity_config", _absent("""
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
        **_off("reinforce_leave_one_out serve_model_weights"),
        "fp32_reinforce": True,
        "kl_div_beta": 0.1,
        "kl_impl": "mse",
        "weight_server_port": 6000,
        "online_dataserver_ips": "localhost",
        "online_dataserver_ports": 10000,
    },
    "dataset formats other than `mmap`": {"data_impl": Harmless(("infer", "mmap"))},
    "DeepSpeed's data efficiency (`curriculum_learning` works)": {"data_efficiency": None},
    "DeepSpeed's schedulers (`lr_decay_style` sets the schedule)": {"scheduler": None},
    "apex AMP (`precision` sets the number format)": {"amp": None},
    AUTOTUNING: _absent("autotuning autotuning_run"),
    "DeepSpeed's elastic batches (`train_batch_size` holds on any number of ranks)": {"elasticity": None},
    "compression training": {"compression_training": None},
    LOGITS: {"return_logits": False},
    "other forms of Adam": _under("optimizer.params", {"adam_w_mode": True, "bias_correction": True, "amsgrad": False}),
    "other forms of loss scaling": _under("fp16", _off("consecutive_hysteresis fp16_master_weights_and_grads")),
    "ZeRO++ and MiCS": _under("zero_optimization", {
        **_off("zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients"),
        "zero_hpz_partition_size": 1,
        "mics_shard_size": -1,
    }),
    NVME: _under("zero_optimization", _absent("offload_optimizer.nvme_path offload_param.nvme_path")),
    PARTIAL_OFFLOAD: {"zero_optimization.offload_optimizer.ratio": 1.0},
}  # fmt: skip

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
OBSERVING_DEEPSPEED_KEYS: dict[str, Any] = {
    **dict.fromkeys(("comms_logger", "flops_profiler", "csv_monitor", "tensorboard"), dict),
    **dict.fromkeys(("wall_clock_breakdown", "memory_breakdown", "dump_state"), bool),
    "steps_per_print": int,
}


def is_harmless(value: Any, default: Any) -> bool:
    if isinstance(value, dict):
        return not value or value.get("enabled") is False
    if value is None or value == "None" or (value is False and default is None):
        return True
    return value in default if isinstance(default, Harmless) else bool(value == default)


def other_keys() -> set[str]:
    """Every dotted key in this module's tables."""
    grouped = (key for table in (IGNORED, REFUSED) for keys in table.values() for key in keys)
    return {*RENAMED, *SWITCHES, *TRANSLATED, *grouped}

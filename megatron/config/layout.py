"""Which parallel layouts work for a model, and how a layout divides the ranks and the batch.

A layout is the `parallel` and `compute` sections of a config: the parallel sizes, ZeRO, the precision and the kernels.
`check_layout` holds every rule that can refuse one. Building a config runs it, and so does the search for a layout that
fits in memory. Each refusal names a setting that would work.

The number of ranks is known only at launch, so `count_replicas` and `plan_batch` apply the rules that depend on it.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from megatron.config.architecture import channel_mix_width, delta_sizes, expert_width, mamba_sizes, rwkv_sizes
from megatron.config.errors import Report
from megatron.config.schema.base import is_import_string
from megatron.config.schema.compute import ATTENTION_BACKENDS
from megatron.config.schema.layers import CHANNEL_MIX, DELTA_NET, MAMBA, MLP, RWKV
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.run import RunConfig
from megatron.config.schema.training import TrainingConfig
from megatron.messages import UserError

FP8_ALIGNMENT = 16
"""Each dimension of an FP8 matmul must be a multiple of this."""
MAX_RANKS = 2**20
_MAX_SUGGESTED_SIZE = 1024


@dataclass(frozen=True)
class BatchPlan:
    """How a step's samples are divided: `global_batch = micro_batch * accumulation * data_parallel`."""

    global_batch: int
    micro_batch: int
    accumulation: int
    data_parallel: int


def check_layout(config: RunConfig, report: Report) -> None:
    """Add to `report` every reason why the config's model, data and optimizer cannot run under its layout."""
    model = config.model
    parallel = config.parallel
    if model.has_attention:
        _check_head_sharding(model, parallel, config.data.seq_length, report)
    _check_sequence_sharding(config, report)
    _check_pipeline(model, parallel, report)
    if model.custom_code:
        _check_custom_layers(config, report)
    if model.has_moe_layers and model.moe_num_experts > 1:
        _check_expert_sharding(model, parallel, report)
    if model.recurrent_mixers:
        _check_recurrent_sharding(model, parallel, report)
    _check_zero(config, report)
    if config.compute.fp8:
        _check_fp8(config, report)
    if config.compute.attention_backend != "auto":
        _check_attention_backend(config, report)
    if model.lora_rank and model.lora_dropout and config.compute.mlp_tile_tokens:
        report.refuse("lora_dropout", "`lora_dropout` does not work with `mlp_tile_tokens`. Remove one.")


def count_replicas(parallel: ParallelConfig, world_size: int) -> int:
    """Return the data-parallel size on `world_size` ranks. Raise `UserError` if the layout does not divide them."""
    if world_size > MAX_RANKS:
        raise UserError(
            f"the run would take {world_size:,} ranks, and the limit is {MAX_RANKS:,}. "
            "Check `num_gpus`, `num_nodes`, the parallel sizes and the three keys of the batch."
        )
    replica_ranks = parallel.ranks_per_replica
    if world_size < 1 or world_size % replica_ranks:
        keys = ("model_parallel_size", "pipe_parallel_size", "context_parallel_size")
        factors = " x ".join(f"`{key}` {getattr(parallel, key)}" for key in keys if getattr(parallel, key) > 1)
        raise UserError(
            f"one copy of the model takes {replica_ranks} ranks ({factors}), but the run has {world_size}. "
            f"Run on a multiple of {replica_ranks} (`num_gpus` sets the ranks per node), or lower these sizes."
        )
    expert_ranks = replica_ranks * parallel.replicas_per_expert_group
    if world_size % expert_ranks:
        raise UserError(
            f"with `moe_expert_parallel_size` {parallel.moe_expert_parallel_size}, one copy of the experts takes "
            f"{expert_ranks} ranks, but the run has {world_size}. Run on a multiple of {expert_ranks} (`num_gpus` sets "
            "the ranks per node), or lower that size."
        )
    return world_size // replica_ranks


def min_world_size(training: TrainingConfig, parallel: ParallelConfig) -> int:
    """Return the ranks for one copy of the model with all its experts, or more if the three batch keys imply more."""
    replicas = 1
    if training.train_micro_batch_size_per_gpu and training.gradient_accumulation_steps:
        replica_batch = training.train_micro_batch_size_per_gpu * training.gradient_accumulation_steps
        replicas = (training.train_batch_size or 0) // replica_batch
    return parallel.ranks_per_replica * max(replicas, parallel.replicas_per_expert_group)


def plan_batch(
    training: TrainingConfig, parallel: ParallelConfig, world_size: int, keep_global_batch: int | None = None
) -> BatchPlan:
    """Derive the batch sizes that the config leaves out. Raise `UserError` if those that it gives do not agree.

    `keep_global_batch` is the global batch size of a run that is being resumed. It applies unless `train_batch_size` is
    set. The micro-batch size and the accumulation then adapt, so that the run can resume on another number of ranks.
    """
    replicas = count_replicas(parallel, world_size)
    is_resume = keep_global_batch is not None
    global_batch = training.train_batch_size or keep_global_batch
    given_micro_batch = training.train_micro_batch_size_per_gpu
    given_accumulation = training.gradient_accumulation_steps

    if global_batch is None:
        if given_micro_batch is None:
            raise UserError("the batch has no size. Set `train_micro_batch_size_per_gpu` or `train_batch_size`.")
        accumulation = given_accumulation or 1
        return BatchPlan(given_micro_batch * accumulation * replicas, given_micro_batch, accumulation, replicas)

    if global_batch % replicas:
        source = "`train_batch_size`" if training.train_batch_size else "the checkpoint's batch size"
        advice = _suggest_batch_fix(training, parallel, global_batch, replicas, is_resume)
        raise UserError(f"{source} {global_batch} cannot be shared among {replicas} data-parallel ranks. {advice}")

    replica_batch = global_batch // replicas
    max_micro_batch = given_micro_batch or math.ceil(replica_batch / (given_accumulation or 1))
    micro_batch = divisors(replica_batch, max_micro_batch)[-1]
    accumulation = replica_batch // micro_batch
    is_as_given = given_micro_batch in (None, micro_batch) and given_accumulation in (None, accumulation)
    if not (is_as_given or is_resume):
        raise UserError(
            f"`train_batch_size` {global_batch} is not `train_micro_batch_size_per_gpu` {given_micro_batch or '(any)'} "
            f"x `gradient_accumulation_steps` {given_accumulation or '(any)'} x {replicas} data-parallel ranks. "
            f"`train_micro_batch_size_per_gpu: {micro_batch}` with `gradient_accumulation_steps: {accumulation}` works."
        )
    return BatchPlan(global_batch, micro_batch, accumulation, replicas)


def divisors(number: int, limit: int = _MAX_SUGGESTED_SIZE) -> list[int]:
    """Return the divisors of `number` up to `limit`, in increasing order."""
    found: set[int] = set()
    for divisor in range(1, math.isqrt(number) + 1):
        if number % divisor == 0:
            found.update((divisor, number // divisor))
    return sorted(divisor for divisor in found if divisor <= limit)


def _check_head_sharding(model: ModelConfig, parallel: ParallelConfig, seq_length: int | None, report: Report) -> None:
    """Tensor parallelism shards the attention heads, and context parallelism (Ulysses) shards them again."""
    tp_size = parallel.model_parallel_size
    cp_size = parallel.context_parallel_size
    heads = model.num_attention_heads
    if heads % tp_size:
        key = "model_parallel_size"
        problem = f"`{key}` {tp_size} does not divide `num_attention_heads` {heads}."
    elif model.kv_heads % tp_size:
        key = "model_parallel_size"
        problem = f"`{key}` {tp_size} does not divide `num_kv_heads` {model.kv_heads}."
    elif (heads // tp_size) % cp_size:
        key = "context_parallel_size"
        problem = f"`{key}` {cp_size} does not divide the {heads // tp_size} heads of a tensor rank."
    else:
        return
    sizes = [
        size for size in divisors(heads) if _shards_evenly(model, parallel.model_copy(update={key: size}), seq_length)
    ]
    report.refuse(key, f"{problem} {_suggest_sizes(sizes or [1])}")


def _shards_evenly(model: ModelConfig, parallel: ParallelConfig, seq_length: int | None) -> bool:
    """Return whether a layout divides the heads, the sequence and the experts."""
    tp_size = parallel.model_parallel_size
    ep_size = parallel.moe_expert_parallel_size
    return (
        model.kv_heads % tp_size == 0
        and model.num_attention_heads % (tp_size * parallel.context_parallel_size) == 0
        and (seq_length or 0) % parallel.sequence_shards == 0
        and (ep_size == 1 or model.moe_num_experts % (ep_size * tp_size) == 0)
    )


def _check_sequence_sharding(config: RunConfig, report: Report) -> None:
    seq_length = config.data.seq_length
    shards = config.parallel.sequence_shards
    if seq_length and seq_length % shards:
        keys = "` and `".join(config.parallel.changed_keys("context_parallel_size", "sequence_parallel"))
        problem = f"`seq_length` {seq_length} cannot be cut into {shards} equal pieces for `{keys}`."
        report.refuse("seq_length", f"{problem} Use {max(seq_length // shards, 1) * shards}.")

    curriculum = config.data.curriculum_learning
    if not curriculum.enabled:
        return
    if curriculum.schedule_type == "fixed_discrete":
        lengths = curriculum.schedule_config.difficulty
    else:
        # Every length is a multiple of `difficulty_step`, or else the final length.
        final_length = curriculum.max_difficulty or seq_length or curriculum.min_difficulty
        lengths = (curriculum.schedule_config.difficulty_step, final_length)
    multiple = shards * FP8_ALIGNMENT if config.compute.fp8 else shards
    if any(length % multiple for length in lengths):
        key = "curriculum_learning"
        report.refuse(key, f"in this layout and precision, the lengths of `{key}` must be multiples of {multiple}.")


def _check_pipeline(model: ModelConfig, parallel: ParallelConfig, report: Report) -> None:
    key = "pipe_parallel_size"
    if parallel.stages > 1 and model.pos_emb == "rpe" and model.has_attention:
        problem = f"`pos_emb: rpe` has one table for all blocks, which `{key}` cannot split."
        report.refuse(key, f"{problem} Set it to 1, and use ZeRO or `model_parallel_size`.")
    if parallel.stages > model.num_layers:
        problem = f"`{key}` {parallel.stages} is more than `num_layers`."
        report.refuse(key, f"{problem} Use at most {model.num_layers} stages.")


def _check_custom_layers(config: RunConfig, report: Report) -> None:
    classes = " and ".join(config.model.custom_code)
    for key in config.parallel.changed_keys("model_parallel_size", "context_parallel_size"):
        report.refuse(key, f"`{key}` cannot split {classes}. Set it to 1, and use ZeRO or `pipe_parallel_size`.")
    if config.compute.mlp_tile_tokens and any(map(is_import_string, config.model.mlp_config)):
        problem = "`mlp_tile_tokens` works only with Deepy's own MLP."
        report.refuse("mlp_tile_tokens", f"{problem} Remove it; `checkpoint_activations` works.")


def _check_expert_sharding(model: ModelConfig, parallel: ParallelConfig, report: Report) -> None:
    """Tensor ranks shard each expert's width. Under expert parallelism, they hold whole experts instead."""
    key = "moe_expert_parallel_size"
    num_experts = model.moe_num_experts
    ep_size = parallel.moe_expert_parallel_size
    tp_size = parallel.model_parallel_size
    if ep_size == 1:
        if expert_width(model) < tp_size:
            problem = f"`model_parallel_size` {tp_size} is more than an expert's width."
            report.refuse("model_parallel_size", f"{problem} Use at most {expert_width(model)}.")
        return

    if num_experts % (ep_size * tp_size):
        factors = f"`{key}` {ep_size}"
        if tp_size > 1:
            factors += f" x `model_parallel_size` {tp_size}"
        sizes = [1] if num_experts % tp_size else divisors(num_experts // tp_size)
        report.refuse(key, f"{factors} does not divide `moe_num_experts` {num_experts}. {_suggest_sizes(sizes)}")
    if not parallel.zero_optimization.is_native:
        problem = f"`{key}` {ep_size} does not work with ZeRO stage 3 or offload."
        report.refuse(key, f"{problem} Use stage 1 or 2 without offload, or `{key}: 1`.")


def _check_recurrent_sharding(model: ModelConfig, parallel: ParallelConfig, report: Report) -> None:
    mixers = model.recurrent_mixers
    if parallel.context_parallel_size > 1:
        problem = f"`context_parallel_size` cannot split {' and '.join(sorted(mixers))} layers."
        report.refuse("context_parallel_size", f"{problem} Set it to 1, and use `model_parallel_size`.")

    # What tensor parallelism shards in each mixer: how many there are, and what they are called.
    units = {
        DELTA_NET: (delta_sizes(model).key_heads, "key heads"),
        RWKV: (rwkv_sizes(model).heads, "heads"),
        MAMBA: (mamba_sizes(model).inner, "inner channels"),
    }
    common_divisor = math.gcd(*(units[mixer][0] for mixer in mixers))
    if model.has_attention:
        common_divisor = math.gcd(common_divisor, model.kv_heads)
    tp_size = parallel.model_parallel_size
    for mixer, (count, unit) in units.items():
        if mixer in mixers and count % tp_size:
            problem = f"`model_parallel_size` {tp_size} does not divide the {count} {unit} of {mixer}."
            report.refuse("model_parallel_size", f"{problem} {_suggest_sizes(divisors(common_divisor))}")


def _check_zero(config: RunConfig, report: Report) -> None:
    zero = config.parallel.zero_optimization
    stage_key = "zero_optimization.stage"
    if config.parallel.stages > 1:
        pipeline = f"{report.cite('pipe_parallel_size')} {config.parallel.stages}"
        if zero.stage > 1:
            problem = f"`{stage_key}` {zero.stage} does not work with {pipeline}."
            report.refuse(stage_key, f"{problem} Use stage 1, or `pipe_parallel_size: 1`.")
        for name in ("offload_optimizer", "offload_param"):
            if getattr(zero, name).device == "cpu":
                key = f"zero_optimization.{name}"
                problem = f"`{key}` does not work with {pipeline}."
                report.refuse(f"{key}.device", f"{problem} Remove the offload, or use `pipe_parallel_size: 1`.")

    if zero.offload_param.device == "cpu" and zero.stage < 3:
        key = "zero_optimization.offload_param"
        report.refuse(f"{key}.device", f"`{key}` needs `{stage_key}` 3. Use that, or offload only the optimizer.")
    for name in ("reduce_scatter", "contiguous_gradients", "allgather_partitions"):
        if zero.is_native and getattr(zero, name) is False:
            report.ignore(f"zero_optimization.{name}", "always on at stages 1 and 2 without offload")

    if zero.stage < 3:
        return
    if config.model.has_frozen_weights:
        report.remark("ZeRO-3 divides only the trained weights. To divide the frozen ones, use `model_parallel_size`")
    if config.evaluation.eval_tasks_interval:
        key = "eval_tasks_interval"
        advice = "Use stage 1 or 2, or run `deepy eval --all-checkpoints` beside the run."
        report.refuse(key, f"`{key}` does not work with ZeRO-3. {advice}")
    if config.optimizer.optimizer.type == "muon":
        report.refuse(stage_key, f"Muon does not work with `{stage_key}` 3. Use stage 1 or 2, or Adam.")


def _check_fp8(config: RunConfig, report: Report) -> None:
    """Check the precision, and the alignment of each dimension that reaches an FP8 matmul on one rank."""
    model = config.model
    kinds = model.layer_kinds
    tp_size = config.parallel.model_parallel_size
    if config.compute.precision != "bfloat16":
        report.refuse("fp8", f"`fp8` needs `precision: bfloat16`, not {config.compute.precision}.")

    sizes: dict[str, float] = {"`hidden_size`": model.hidden_size}
    if MLP in kinds:
        sizes["the MLP's width per tensor rank"] = model.mlp_width / tp_size
    sizes["the shared expert's width per tensor rank"] = model.moe_shared_ffn_hidden_size / tp_size
    if model.has_attention:
        sizes["`head_dim`"] = model.qk_head_dim
    sizes["`seq_length` per context rank"] = (config.data.seq_length or 0) / config.parallel.context_parallel_size
    sizes["`mlp_tile_tokens`"] = config.compute.mlp_tile_tokens or 0
    _check_fp8_sizes(sizes, report)

    if model.latent_kv_rank and model.has_attention:
        latent_sizes = {
            "`latent_kv_rank`": model.latent_kv_rank,
            "`latent_query_rank`": model.latent_query_rank or 0,
            "`latent_value_head_dim`": model.latent_value_head_dim or 0,
            "the rotary width": model.rotary_dim,
        }
        _check_fp8_sizes(latent_sizes, report)

    delta = delta_sizes(model)
    recurrent_widths = {
        CHANNEL_MIX: [channel_mix_width(model), model.hidden_size],
        DELTA_NET: [delta.channels, delta.values],
        MAMBA: [mamba_sizes(model).inner],
        RWKV: [rwkv_sizes(model).inner],
    }
    for kind, widths in recurrent_widths.items():
        misaligned = [width / tp_size for width in widths if width % (FP8_ALIGNMENT * tp_size)]
        if kind in kinds and misaligned:
            _refuse_fp8(f"{kind} has a width of {misaligned[0]:g} per tensor rank", report)


def _check_fp8_sizes(sizes: Mapping[str, float], report: Report) -> None:
    misaligned = [f"{name} is {size:g}" for name, size in sizes.items() if size % FP8_ALIGNMENT]
    if misaligned:
        _refuse_fp8(" and ".join(misaligned), report)


def _refuse_fp8(misalignment: str, report: Report) -> None:
    problem = f"`fp8` needs sizes that are multiples of {FP8_ALIGNMENT}, but {misalignment}."
    report.refuse("fp8", f"{problem} Change that, or set `fp8: false`.")


def _check_attention_backend(config: RunConfig, report: Report) -> None:
    """Refuse a backend that lacks a feature which the run needs. What the device can run is checked later."""
    model = config.model
    name = config.compute.attention_backend
    backend = ATTENTION_BACKENDS[name]

    def refuse(feature: str, alternatives: str) -> None:
        report.refuse("attention_backend", f"`attention_backend: {name}` cannot honour {feature}. Use {alternatives}.")

    if model.has_attention:
        if model.pos_emb == "rpe" and not backend.learned_bias:
            refuse("`pos_emb: rpe`", "auto or tiled")
        if model.attention_softcap and not backend.masks:
            refuse("`attention_softcap`", "auto or flex or tiled")
        if "local" in model.attention_config and not backend.masks:
            refuse("`local` attention", "auto or flex or tiled")

    masks = {
        "`document_masking`": config.data.document_masking,
        "`sliding_window_width`": model.sliding_window_width,
        "`pos_emb: alibi`": model.pos_emb == "alibi",
    }
    needed = [feature for feature, is_needed in masks.items() if is_needed]
    if needed and not backend.masks:
        refuse(" and ".join(needed), "auto, flex or tiled")


def _suggest_sizes(sizes: Iterable[int]) -> str:
    return f"Sizes that work: {', '.join(map(str, sizes))}."


def _suggest_batch_fix(
    training: TrainingConfig, parallel: ParallelConfig, global_batch: int, replicas: int, is_resume: bool
) -> str:
    """Suggest a global batch size that `replicas` divides, and if possible fewer ranks that divide the present one.

    Both suggestions keep the micro-batch size and the accumulation that the config gives, except on a resume, where
    those adapt.
    """
    micro_batch = None
    accumulation = None
    if not is_resume:
        micro_batch = training.train_micro_batch_size_per_gpu
        accumulation = training.gradient_accumulation_steps
    # A replica's batch must be a multiple of `unit`, and equal to it if both factors are given.
    unit = (micro_batch or 1) * (accumulation or 1)
    is_exact = bool(micro_batch and accumulation)

    suggested_batch = unit * replicas
    if not is_exact:
        suggested_batch *= math.ceil(global_batch / suggested_batch)

    for fewer_replicas in reversed(divisors(global_batch, replicas)):
        replica_batch = global_batch // fewer_replicas
        fits = replica_batch == unit if is_exact else replica_batch % unit == 0
        if fits and fewer_replicas % parallel.replicas_per_expert_group == 0:
            world_size = fewer_replicas * parallel.ranks_per_replica
            return f"Run on {world_size} ranks in all, or set `train_batch_size: {suggested_batch}`."
    return f"Set `train_batch_size: {suggested_batch}`."

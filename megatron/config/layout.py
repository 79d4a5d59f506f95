"""Layouts and kernels that cannot work together. Each refusal names a setting that can.

How one step's samples are divided among ranks and forward passes.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from megatron.config.errors import Report
from megatron.config.limits import MAX_RANKS
from megatron.config.schema.base import is_import_string
from megatron.config.schema.compute import CAUSAL_ONLY_BACKENDS, ComputeConfig
from megatron.config.schema.layers import ATTENTION, MLP
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.run import RunConfig
from megatron.config.schema.training import CheckpointConfig, OptimizerConfig, TrainingConfig
from megatron.config.validate import changed
from megatron.messages import UserError
from megatron.paths import is_url

_LARGEST_SIZE_OFFERED = 1024
FP8_ALIGNMENT = 16


def divisors(number: int, limit: int = _LARGEST_SIZE_OFFERED) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted(size for size in {*small, *(number // size for size in small)} if size <= limit)


def _offer(sizes: Iterable[int]) -> str:
    return f"Sizes that work: {', '.join(map(str, sizes))}."


def _sizes_that_split(key: str, model: ModelConfig, parallel: ParallelConfig, seq_length: int | None) -> list[int]:
    """The values of `key` that divide the heads, the experts and the sequence, with the other sizes as they are."""

    def splits(layout: ParallelConfig) -> bool:
        tensor = layout.model_parallel_size
        experts = layout.moe_expert_parallel_size
        return not (
            model.kv_heads % tensor
            or model.num_attention_heads % (tensor * layout.context_parallel_size)
            or (seq_length or 0) % _sequence_pieces(layout)
            or (experts > 1 and model.moe_num_experts % (experts * tensor))
        )

    sizes = divisors(model.num_attention_heads)
    return [size for size in sizes if splits(parallel.model_copy(update={key: size}))] or [1]


def check_split(model: ModelConfig, parallel: ParallelConfig, seq_length: int | None, report: Report) -> None:
    tensor, context, heads = parallel.model_parallel_size, parallel.context_parallel_size, model.num_attention_heads
    attends = any(layer.mixer == ATTENTION for layer in model.layers)
    if attends and (heads % tensor or model.kv_heads % tensor):
        key, count = ("num_attention_heads", heads) if heads % tensor else ("num_kv_heads", model.kv_heads)
        text = f"`model_parallel_size` {tensor} does not divide `{key}` {count}."
        sizes = _sizes_that_split("model_parallel_size", model, parallel, seq_length)
        report.refuse("model_parallel_size", f"{text} {_offer(sizes)}")
    elif attends and (heads // tensor) % context:
        text = f"`context_parallel_size` {context} does not divide the {heads // tensor} heads of a tensor rank."
        sizes = _sizes_that_split("context_parallel_size", model, parallel, seq_length)
        report.refuse("context_parallel_size", f"{text} {_offer(sizes)}")
    pieces = _sequence_pieces(parallel)
    if seq_length and seq_length % pieces:
        keys = changed(parallel, "context_parallel_size", "sequence_parallel")
        text = f"`seq_length` {seq_length} cannot be cut into {pieces} equal pieces for `{'` and `'.join(keys)}`."
        report.refuse("seq_length", f"{text} Use {max(seq_length // pieces, 1) * pieces}.")
    if parallel.stages > model.num_layers:
        text = f"`pipe_parallel_size` {parallel.stages} is more than `num_layers`."
        report.refuse("pipe_parallel_size", f"{text} Use at most {model.num_layers} stages.")


def check_curriculum(config: RunConfig, report: Report) -> None:
    curriculum, seq_length, key = config.data.curriculum_learning, config.data.seq_length, "curriculum_learning"
    if not curriculum.enabled:
        return
    numbers, largest = curriculum.schedule_config, curriculum.max_difficulty or seq_length or curriculum.min_difficulty
    lengths: tuple[int, ...] = (numbers.difficulty_step, largest)
    if curriculum.schedule_type == "fixed_discrete":
        lengths = numbers.difficulty
        if len(lengths) != len(numbers.max_step) + 1 or list(numbers.max_step) != sorted(numbers.max_step):
            report.refuse(key, f"`{key}` needs one more `difficulty` than `max_step`, and the steps in rising order.")
    elif numbers.total_curriculum_step is None:
        report.refuse(key, f"`{key}` needs `schedule_config.total_curriculum_step`.")
    elif curriculum.min_difficulty > min(largest, seq_length or largest):
        report.refuse(key, f"`{key}.min_difficulty` must be at most `max_difficulty` and `seq_length`.")
    multiple = _sequence_pieces(config.parallel) * (FP8_ALIGNMENT if config.compute.fp8 else 1)
    if any(length % multiple for length in lengths):
        report.refuse(key, f"in this layout and precision, the lengths of `{key}` must be multiples of {multiple}.")
    if config.optimizer.objective.reads_whole_examples:
        report.refuse(key, f"`{key}` would cut off the responses that `train_impl` compares. Remove it.")


def _sequence_pieces(parallel: ParallelConfig) -> int:
    return parallel.context_parallel_size * (parallel.model_parallel_size if parallel.sequence_parallel else 1)


def check_adapters(config: RunConfig, report: Report) -> None:
    model = config.model
    if model.lora_rank and model.lora_dropout and config.compute.mlp_tile_tokens:
        report.refuse("lora_dropout", "`lora_dropout` does not work with `mlp_tile_tokens`. Remove one.")
    if model.has_frozen_weights and config.parallel.zero_optimization.stage == 3:
        report.remark("ZeRO-3 divides only the trained weights. To divide the frozen ones, use `model_parallel_size`")


def check_scoring(config: RunConfig, report: Report) -> None:
    key, interval = "eval_tasks_interval", config.evaluation.eval_tasks_interval
    if interval and not config.evaluation.task_names:
        report.refuse(key, f"`{key}` needs `eval_tasks`.")
    if interval and config.model.reward_head:
        report.refuse(key, f"a reward model writes no text, so it has no scores. Remove `{key}`.")
    if interval and config.parallel.zero_optimization.stage == 3:
        text = f"`{key}` does not work with ZeRO-3."
        report.refuse(key, f"{text} Use stage 1 or 2, or run `deepy eval --all-checkpoints` beside the run.")
    key, best = "keep_best_checkpoint", config.checkpoint.keep_best_checkpoint
    if best and not best.startswith(("valid/", "eval/")):
        report.refuse(key, f"`{key}` must name a metric that begins with valid/ or eval/, such as valid/loss.")
    elif best and best.startswith("eval/") and not interval:
        report.refuse(
            key, f"`{key}` names {best}, which is never measured. Set `eval_tasks` and `eval_tasks_interval`."
        )
    elif best and best.startswith("valid/") and not config.training.eval_iters:
        report.refuse(key, f"`{key}` names {best}, which is never measured. Set `eval_iters` above 0.")


def check_buckets(keys: CheckpointConfig, report: Report) -> None:
    if keys.s3_path and not is_url(keys.s3_path):
        report.refuse("s3_path", "`s3_path` must be a URL, such as s3://bucket/folder.")
    elif keys.s3_path and is_url(keys.save):
        report.refuse("s3_path", "`s3_path` copies a local `save`, and this one is in a bucket. Remove `s3_path`.")


def check_custom_code(model: ModelConfig, parallel: ParallelConfig, compute: ComputeConfig, report: Report) -> None:
    if not (names := " and ".join(model.custom_code)):
        return
    for key in changed(parallel, "model_parallel_size", "context_parallel_size"):
        report.refuse(key, f"`{key}` cannot split {names}. Set it to 1, and use ZeRO or `pipe_parallel_size`.")
    if compute.mlp_tile_tokens and any(map(is_import_string, model.mlp_config)):
        text = "`mlp_tile_tokens` works only with Deepy's own MLP."
        report.refuse("mlp_tile_tokens", f"{text} Remove it; `checkpoint_activations` works.")


def check_zero(parallel: ParallelConfig, optimizer: OptimizerConfig, report: Report) -> None:
    zero, stage_key = parallel.zero_optimization, "zero_optimization.stage"
    offloaded = [name for name in ("offload_optimizer", "offload_param") if getattr(zero, name).device == "cpu"]
    pipeline = report.cite("pipe_parallel_size")
    if parallel.stages > 1 and zero.stage > 1:
        text = f"`{stage_key}` {zero.stage} does not work with {pipeline} {parallel.stages}."
        report.refuse(stage_key, f"{text} Use stage 1, or `pipe_parallel_size: 1`.")
    for key in (f"zero_optimization.{name}" for name in offloaded if parallel.stages > 1):
        text = f"`{key}` does not work with {pipeline} {parallel.stages}."
        report.refuse(f"{key}.device", f"{text} Remove the offload, or use `pipe_parallel_size: 1`.")
    if "offload_param" in offloaded and zero.stage < 3:
        key = "zero_optimization.offload_param"
        report.refuse(f"{key}.device", f"`{key}` needs `{stage_key}` 3. Use that, or offload only the optimizer.")
    for name in ("reduce_scatter", "contiguous_gradients", "allgather_partitions"):
        if zero.is_native and getattr(zero, name) is False:
            report.ignore(f"zero_optimization.{name}", "always on at stages 1 and 2 without offload")
    if optimizer.optimizer.type == "muon" and zero.stage == 3:
        report.refuse(stage_key, f"Muon does not work with `{stage_key}` 3. Use stage 1 or 2, or Adam.")


def check_fp8(
    compute: ComputeConfig, model: ModelConfig, parallel: ParallelConfig, seq_length: int | None, report: Report
) -> None:
    if not compute.fp8:
        return
    if compute.precision != "bfloat16":
        report.refuse("fp8", f"`fp8` needs `precision: bfloat16`, not {compute.precision}.")
    kinds = {kind for layer in model.layers for kind in (layer.mixer, layer.feed_forward)}
    sizes = {
        "`hidden_size`": model.hidden_size,
        "the MLP's width per tensor rank": model.mlp_width / parallel.model_parallel_size * (MLP in kinds),
        "the shared expert's width per tensor rank": model.moe_shared_ffn_hidden_size / parallel.model_parallel_size,
        "`head_dim`": model.qk_head_dim * (ATTENTION in kinds),
        "`seq_length` per context rank": (seq_length or 0) / parallel.context_parallel_size,
        "`mlp_tile_tokens`": compute.mlp_tile_tokens or 0,
    }
    if odd := [f"{name} is {size:g}" for name, size in sizes.items() if size % FP8_ALIGNMENT]:
        text = f"`fp8` needs sizes that are multiples of {FP8_ALIGNMENT}, but {' and '.join(odd)}."
        report.refuse("fp8", f"{text} Change that, or set `fp8: false`.")


def check_compute(compute: ComputeConfig, model: ModelConfig, document_masking: bool, report: Report) -> None:
    if compute.tf32 and compute.precision != "fp32":
        report.ignore("tf32", "only for `precision: fp32`")
    masks = {
        "`document_masking`": document_masking,
        "`sliding_window_width`": model.sliding_window_width,
        "`pos_emb: alibi`": model.pos_emb == "alibi",
    }
    wanted = " and ".join(key for key, value in masks.items() if value)
    if wanted and compute.attention_backend in CAUSAL_ONLY_BACKENDS:
        text = f"`attention_backend: {compute.attention_backend}` cannot honour {wanted}."
        report.refuse("attention_backend", f"{text} Use auto, flex or tiled.")
    if not compute.checkpoint_activations:
        for key in changed(compute, "checkpoint_in_cpu", "recompute_granularity", "checkpoint_num_layers"):
            report.ignore(key, "`checkpoint_activations` is off")
    elif compute.recompute_granularity == "selective":
        for key in changed(compute, "checkpoint_num_layers"):
            report.ignore(key, "only for `recompute_granularity: full`")


@dataclass(frozen=True)
class BatchPlan:
    global_batch: int
    micro_batch: int
    accumulation: int
    data_parallel: int


def plan_batch(
    training: TrainingConfig, parallel: ParallelConfig, world_size: int, keep_global_batch: int | None = None
) -> BatchPlan:
    """`keep_global_batch` is a resumed run's. It holds unless `train_batch_size` is given, and the rest adapts."""
    replicas = count_replicas(parallel, world_size)
    total = training.train_batch_size or keep_global_batch
    micro, accumulation = training.train_micro_batch_size_per_gpu, training.gradient_accumulation_steps
    if total is None:
        if micro is None:
            raise UserError("the batch has no size. Set `train_micro_batch_size_per_gpu` or `train_batch_size`.")
        return BatchPlan(micro * (accumulation or 1) * replicas, micro, accumulation or 1, replicas)
    if total % replicas:
        source = "`train_batch_size`" if training.train_batch_size else "the checkpoint's batch size"
        advice = _ways_to_share(training, parallel, total, replicas, adapts=keep_global_batch is not None)
        raise UserError(f"{source} {total} cannot be shared among {replicas} data-parallel ranks. {advice}")
    share = total // replicas
    fitting = _largest_divisor(share, micro or math.ceil(share / (accumulation or 1)))
    plan = BatchPlan(total, fitting, share // fitting, replicas)
    as_asked = micro in (None, plan.micro_batch) and accumulation in (None, plan.accumulation)
    if not as_asked and keep_global_batch is None:
        raise UserError(
            f"`train_batch_size` {total} is not `train_micro_batch_size_per_gpu` {micro or '(any)'} x "
            f"`gradient_accumulation_steps` {accumulation or '(any)'} x {replicas} data-parallel ranks. "
            f"`train_micro_batch_size_per_gpu: {plan.micro_batch}` with `gradient_accumulation_steps: "
            f"{plan.accumulation}` works."
        )
    return plan


def _ways_to_share(training: TrainingConfig, parallel: ParallelConfig, total: int, replicas: int, adapts: bool) -> str:
    """Unless the batch `adapts`, as on resume, each way keeps the micro-batch and the accumulation that are given."""
    given = [] if adapts else [training.train_micro_batch_size_per_gpu, training.gradient_accumulation_steps]
    factors = [factor for factor in given if factor]
    least_share = math.prod(factors)
    is_fixed = len(factors) == 2

    def fits(share: int) -> bool:
        return share == least_share if is_fixed else share % least_share == 0

    least_total = least_share * replicas
    size = least_total if is_fixed else math.ceil(total / least_total) * least_total
    group = parallel.replicas_per_expert_group
    if fewer := [count for count in divisors(total, replicas) if count % group == 0 and fits(total // count)]:
        return f"Run on {fewer[-1] * parallel.ranks_per_replica} ranks in all, or set `train_batch_size: {size}`."
    return f"Set `train_batch_size: {size}`."


def min_world_size(training: TrainingConfig, parallel: ParallelConfig) -> int:
    """One copy of the model with all its experts, unless the three batch keys together call for more."""
    per_replica = (training.train_micro_batch_size_per_gpu or 0) * (training.gradient_accumulation_steps or 0)
    replicas = (training.train_batch_size or 0) // per_replica if per_replica else 1
    return parallel.ranks_per_replica * max(replicas, parallel.replicas_per_expert_group)


def count_replicas(parallel: ParallelConfig, world_size: int) -> int:
    needed = parallel.ranks_per_replica
    if world_size > MAX_RANKS:
        raise UserError(
            f"the run would take {world_size:,} ranks, and the limit is {MAX_RANKS:,}. "
            "Check `num_gpus`, `num_nodes`, the parallel sizes and the three keys of the batch."
        )
    if world_size < 1 or world_size % needed:
        keys = ("model_parallel_size", "pipe_parallel_size", "context_parallel_size")
        factors = " x ".join(f"`{key}` {getattr(parallel, key)}" for key in keys if getattr(parallel, key) > 1)
        raise UserError(
            f"one copy of the model takes {needed} ranks ({factors}), but the run has {world_size}. "
            f"Run on a multiple of {needed} (`num_gpus` sets the ranks per node), or lower these sizes."
        )
    if world_size % (group := needed * parallel.replicas_per_expert_group):
        raise UserError(
            f"with `moe_expert_parallel_size` {parallel.moe_expert_parallel_size}, one copy of the experts takes "
            f"{group} ranks, but the run has {world_size}. Run on a multiple of {group} (`num_gpus` sets the ranks "
            "per node), or lower that size."
        )
    return world_size // needed


def _largest_divisor(number: int, limit: int) -> int:
    return divisors(number, limit)[-1]

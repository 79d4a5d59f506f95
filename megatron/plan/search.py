"""Search for a layout under which a run fits its GPUs, with the same model and the same global batch.

The search enumerates the parallel sizes, the ZeRO stage and offload, activation checkpointing and the micro-batch
size. It drops what `check_layout` refuses, sorts the rest by a rough slowdown, and takes the first that fits.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megatron.config.architecture import expert_layers
from megatron.config.errors import Report
from megatron.config.layout import MAX_RANKS, BatchPlan, check_layout, divisors
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.parallel import ParallelConfig, ZeroConfig
from megatron.config.schema.run import RunConfig
from megatron.messages import UserError
from megatron.plan.architecture import count_weights
from megatron.plan.memory import MemoryEstimate, Workload, estimate_memory

GPUS_PER_NODE = 8  # tensor parallelism is not proposed across nodes
_MAX_STAGES = 128
_MAX_CONTEXT_SIZE = 128
_MAX_DOUBLINGS = 10  # of the world size
_MLP_TILE_TOKENS = 8192


class _Zero(NamedTuple):
    stage: int
    offload_optimizer: bool = False
    offload_param: bool = False


class _Recompute(NamedTuple):
    checkpoint_activations: bool = False
    tile_mlp: bool = False
    offload_checkpoints: bool = False


_NO_RECOMPUTE = _Recompute()
_FULL_RECOMPUTE = _Recompute(checkpoint_activations=True, tile_mlp=True, offload_checkpoints=True)

# These costs and those in `_slowdown` only rank the candidates. They are rules of thumb, not predictions of speed.
_ZERO_SLOWDOWN = {
    _Zero(stage=1): 0.0,
    _Zero(stage=2): 0.08,
    _Zero(stage=3): 0.2,
    _Zero(stage=2, offload_optimizer=True): 0.7,
    _Zero(stage=3, offload_optimizer=True): 0.9,
    _Zero(stage=3, offload_optimizer=True, offload_param=True): 1.4,
}
_RECOMPUTE_SLOWDOWN = {
    _NO_RECOMPUTE: 0.0,
    _Recompute(checkpoint_activations=True): 0.3,
    _Recompute(checkpoint_activations=True, tile_mlp=True): 0.4,
    _FULL_RECOMPUTE: 0.5,
}


@dataclass(frozen=True)
class Proposal:
    """A layout that fits."""

    world_size: int
    changes: dict[str, Any]
    """Values for `--set`, by dotted key."""
    memory: MemoryEstimate


Recheck = Callable[[dict[str, Any], int], Workload]
"""Runs changes for `--set` and a world size through `deepy check`, and raises `UserError` if that refuses them."""


def propose_layout(config: RunConfig, given: Workload, gpu_bytes: float, recheck: Recheck) -> Proposal | None:
    """Return the layout that fits and should run fastest. If none fits on the given ranks, try twice as many, etc.

    Only a layout that has passed `recheck` is proposed. That is slow, so cheaper checks filter the candidates first.
    """
    given_world_size = given.batch.data_parallel * given.parallel.ranks_per_replica
    for doublings in range(_MAX_DOUBLINGS + 1):
        world_size = given_world_size * 2**doublings
        if world_size > MAX_RANKS:
            break
        for candidate in _fitting_candidates(config, given, world_size, gpu_bytes):
            changes = _changed_keys(given, candidate)
            with suppress(UserError):
                checked = recheck(changes, world_size)
                memory = estimate_memory(checked)
                if memory.fits(gpu_bytes) and checked.batch.global_batch == given.batch.global_batch:
                    return Proposal(world_size, changes, memory)
    return None


def _fitting_candidates(config: RunConfig, given: Workload, world_size: int, gpu_bytes: float) -> Iterator[Workload]:
    """Yield the valid workloads that fit, from the fastest to the slowest."""
    given_problems = _layout_problems(config, given)  # these are not held against a candidate
    without_recompute = _with_recompute(given.compute, _NO_RECOMPUTE)
    candidates = []
    for parallel in _parallel_configs(given, world_size):
        if _layout_problems(config, replace(given, parallel=parallel, compute=without_recompute)) <= given_problems:
            candidates += _batch_and_recompute_variants(given, parallel, world_size, gpu_bytes)
    for candidate in sorted(candidates, key=lambda workload: _slowdown(given, workload)):
        if estimate_memory(candidate).fits(gpu_bytes) and _layout_problems(config, candidate) <= given_problems:
            yield candidate


def _layout_problems(config: RunConfig, workload: Workload) -> set[str]:
    report = Report()
    check_layout(config.model_copy(update={"compute": workload.compute, "parallel": workload.parallel}), report)
    return set(report.problems)


def _parallel_configs(given: Workload, world_size: int) -> Iterator[ParallelConfig]:
    """Yield each combination of parallel sizes and ZeRO settings that divides the ranks and the batch."""
    model = given.model
    tensor_sizes = divisors(model.kv_heads, GPUS_PER_NODE)
    pipeline_sizes = _pipeline_sizes(given, world_size)
    context_sizes = divisors(model.num_attention_heads, _MAX_CONTEXT_SIZE)
    expert_sizes = [1]
    if expert_layers(model):
        expert_sizes = divisors(math.gcd(world_size, model.moe_num_experts))

    for tensor, stages, context, expert in itertools.product(tensor_sizes, pipeline_sizes, context_sizes, expert_sizes):
        replicas, unused_ranks = divmod(world_size, tensor * stages * context)
        if unused_ranks or given.batch.global_batch % replicas or replicas * context % expert:
            continue
        for zero in _ZERO_SLOWDOWN:
            update = {
                "model_parallel_size": tensor,
                "sequence_parallel": tensor > 1 and given.seq_length % (tensor * context) == 0,
                "pipe_parallel_size": stages,
                "context_parallel_size": context,
                "moe_expert_parallel_size": expert,
                "zero_optimization": _with_zero(given.parallel.zero_optimization, zero),
            }
            yield given.parallel.model_copy(update=update)


def _pipeline_sizes(given: Workload, world_size: int) -> list[int]:
    """Return the numbers of stages under which every stage has weights to train."""
    model = given.model
    sizes = divisors(world_size, min(model.num_layers, _MAX_STAGES))
    if not model.has_frozen_weights:
        return sizes
    return [size for size in sizes if all(count_weights(model, stage, size)["trained"] for stage in range(size))]


def _batch_and_recompute_variants(
    given: Workload, parallel: ParallelConfig, world_size: int, gpu_bytes: float
) -> list[Workload]:
    """Return a workload for each micro-batch size and way to recompute, or none if even the smallest does not fit."""
    replicas = world_size // parallel.ranks_per_replica
    samples_per_replica = given.batch.global_batch // replicas

    def variant(micro_batch: int, recompute: _Recompute) -> Workload:
        batch = BatchPlan(given.batch.global_batch, micro_batch, samples_per_replica // micro_batch, replicas)
        return replace(given, compute=_with_recompute(given.compute, recompute), parallel=parallel, batch=batch)

    if not estimate_memory(variant(1, _FULL_RECOMPUTE)).fits(gpu_bytes):
        return []
    micro_batches = divisors(samples_per_replica, given.batch.micro_batch)
    return [variant(micro_batch, recompute) for micro_batch in micro_batches for recompute in _RECOMPUTE_SLOWDOWN]


def _with_zero(zero: ZeroConfig, choice: _Zero) -> ZeroConfig:
    update: dict[str, Any] = {"stage": choice.stage}
    for key, is_offloaded in (("offload_optimizer", choice.offload_optimizer), ("offload_param", choice.offload_param)):
        update[key] = getattr(zero, key).model_copy(update={"device": "cpu" if is_offloaded else "none"})
    return zero.model_copy(update=update)


def _with_recompute(compute: ComputeConfig, choice: _Recompute) -> ComputeConfig:
    """Apply the choice. Also turn off the two reference paths that materialise whole logits or attention scores."""
    update: dict[str, Any] = {
        "checkpoint_activations": choice.checkpoint_activations,
        "checkpoint_num_layers": 1,
        "recompute_granularity": "full",
        "checkpoint_in_cpu": choice.offload_checkpoints,
        "mlp_tile_tokens": None,
        "fused_loss": True,
    }
    if choice.tile_mlp:
        update["mlp_tile_tokens"] = compute.mlp_tile_tokens or _MLP_TILE_TOKENS
    if compute.attention_backend == "plain":
        update["attention_backend"] = "auto"
    return compute.model_copy(update=update)


def _slowdown(given: Workload, candidate: Workload) -> float:
    """Return a score for how much slower a candidate is than plain data parallelism. Lower is faster."""
    parallel = candidate.parallel
    compute = candidate.compute
    zero = parallel.zero_optimization
    zero_choice = _Zero(zero.stage, zero.offload_optimizer.device == "cpu", zero.offload_param.device == "cpu")
    recompute = _Recompute(compute.checkpoint_activations, bool(compute.mlp_tile_tokens), compute.checkpoint_in_cpu)
    return (
        _ZERO_SLOWDOWN[zero_choice]
        + _RECOMPUTE_SLOWDOWN[recompute]
        + 0.07 * math.log2(parallel.model_parallel_size)
        + 0.06 * math.log2(parallel.context_parallel_size)
        + 0.06 * math.log2(parallel.stages)
        + 0.04 * math.log2(parallel.moe_expert_parallel_size)
        + (parallel.stages - 1) / candidate.batch.accumulation  # the pipeline bubble
        + 0.02 * math.log2(given.batch.micro_batch / candidate.batch.micro_batch)
    )


def _changed_keys(given: Workload, chosen: Workload) -> dict[str, Any]:
    """Return the values for `--set` that turn `given` into `chosen`."""
    given_keys = _layout_keys(given)
    changes = {key: value for key, value in _layout_keys(chosen).items() if value != given_keys[key]}
    if chosen.batch != given.batch:
        changes["train_micro_batch_size_per_gpu"] = chosen.batch.micro_batch
        changes["gradient_accumulation_steps"] = chosen.batch.accumulation
    return changes


def _layout_keys(workload: Workload) -> dict[str, Any]:
    parallel = workload.parallel
    zero = parallel.zero_optimization
    return {
        "model_parallel_size": parallel.model_parallel_size,
        "sequence_parallel": parallel.sequence_parallel,
        "pipe_parallel_size": parallel.stages,
        "context_parallel_size": parallel.context_parallel_size,
        "moe_expert_parallel_size": parallel.moe_expert_parallel_size,
        "zero_optimization.stage": zero.effective_stage,
        "zero_optimization.offload_optimizer.device": zero.offload_optimizer.device,
        "zero_optimization.offload_param.device": zero.offload_param.device,
        **workload.compute.model_dump(),
    }

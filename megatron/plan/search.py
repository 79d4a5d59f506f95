"""Searches for settings under which a run fits its GPUs, with the same model and the same batch."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from megatron.config import layout
from megatron.config.architecture import expert_layers
from megatron.config.errors import Report
from megatron.config.layout import MAX_RANKS, BatchPlan, check_layout
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.parallel import ParallelConfig
from megatron.config.schema.run import RunConfig
from megatron.messages import UserError
from megatron.plan.architecture import count_weights
from megatron.plan.memory import MemoryEstimate, Workload, estimate_memory

GPUS_PER_NODE = 8  # tensor parallelism is not proposed across nodes
_TILE_TOKENS = 8192
_MOST_DOUBLINGS = 10
_MOST_STAGES = _MOST_CONTEXT_RANKS = 128

# The costs here and in _slowdown rank the candidates. They are rules of thumb, not predictions of speed.
_ZERO_CHOICES = {  # stage, optimizer offloaded, weights offloaded
    (1, False, False): 0.0,
    (2, False, False): 0.08,
    (3, False, False): 0.2,
    (2, True, False): 0.7,
    (3, True, False): 0.9,
    (3, True, True): 1.4,
}
_RECOMPUTE_CHOICES = {  # recomputed, MLP tiled, checkpoints offloaded; from the fastest to the leanest
    (False, False, False): 0.0,
    (True, False, False): 0.3,
    (True, True, False): 0.4,
    (True, True, True): 0.5,
}


@dataclass(frozen=True)
class Proposal:
    world_size: int
    changes: dict[str, Any]
    """Values for `--set`, by dotted key."""
    memory: MemoryEstimate


Recheck = Callable[[dict[str, Any], int], Workload]
"""Takes changes for `--set` and a number of ranks through `deepy check`. Raises UserError where that refuses them."""


def propose_layout(config: RunConfig, given: Workload, gpu_bytes: float, recheck: Recheck) -> Proposal | None:
    """The layout that fits and should run fastest, on as many ranks as given, or else on twice as many, and so on.

    Only what has passed `recheck` is proposed. That is slow, so the cheap checks sift the candidates first.
    """
    world_size = given.batch.data_parallel * given.parallel.ranks_per_replica
    known_problems = _problems(config, given)
    for ranks in (world_size * 2**doublings for doublings in range(_MOST_DOUBLINGS + 1)):
        if ranks > MAX_RANKS:
            break
        candidates = []
        for parallel in _layouts(given, ranks):
            plain = replace(given, parallel=parallel, compute=_with_recomputation(given.compute, False, False, False))
            if _problems(config, plain) <= known_problems:
                candidates += _variants(given, parallel, ranks, gpu_bytes)
        for candidate in sorted(candidates, key=lambda workload: _slowdown(given, workload)):
            if estimate_memory(candidate).fits(gpu_bytes) and _problems(config, candidate) <= known_problems:
                changes = _changes(given, candidate)
                with suppress(UserError):
                    checked = recheck(changes, ranks)
                    memory = estimate_memory(checked)
                    if memory.fits(gpu_bytes) and checked.batch.global_batch == given.batch.global_batch:
                        return Proposal(ranks, changes, memory)
    return None


def _problems(config: RunConfig, workload: Workload) -> set[str]:
    report = Report()
    check_layout(config.model_copy(update={"compute": workload.compute, "parallel": workload.parallel}), report)
    return set(report.problems)


def _stage_counts(given: Workload, ranks: int) -> list[int]:
    """Those under which every stage has weights to train."""
    model = given.model
    counts = layout.divisors(ranks, min(model.num_layers, _MOST_STAGES))
    if not model.has_frozen_weights:
        return counts
    return [count for count in counts if all(count_weights(model, stage, count)["trained"] for stage in range(count))]


def _layouts(given: Workload, ranks: int) -> Iterator[ParallelConfig]:
    model = given.model
    sizes = itertools.product(
        layout.divisors(model.kv_heads, GPUS_PER_NODE),
        _stage_counts(given, ranks),
        layout.divisors(model.num_attention_heads, _MOST_CONTEXT_RANKS),
        layout.divisors(math.gcd(ranks, model.moe_num_experts)) if expert_layers(model) else [1],
    )
    for tensor, stages, context, expert in sizes:
        replicas, left_over = divmod(ranks, tensor * stages * context)
        if left_over or given.batch.global_batch % replicas or replicas * context % expert:
            continue
        for stage, *offloaded in _ZERO_CHOICES:
            zero = given.parallel.zero_optimization
            offloads = {
                name: getattr(zero, name).model_copy(update={"device": "cpu" if on_host else "none"})
                for name, on_host in zip(("offload_optimizer", "offload_param"), offloaded, strict=True)
            }
            update = {
                "model_parallel_size": tensor,
                "sequence_parallel": tensor > 1 and given.seq_length % (tensor * context) == 0,
                "pipe_parallel_size": stages,
                "context_parallel_size": context,
                "moe_expert_parallel_size": expert,
                "zero_optimization": zero.model_copy(update={"stage": stage, **offloads}),
            }
            yield given.parallel.model_copy(update=update)


def _variants(given: Workload, parallel: ParallelConfig, ranks: int, gpu_bytes: float) -> list[Workload]:
    """A layout's micro-batches and ways to recompute. None if even the leanest does not fit."""
    replicas = ranks // parallel.ranks_per_replica
    share = given.batch.global_batch // replicas

    def variant(micro: int, recompute: tuple[bool, bool, bool]) -> Workload:
        batch = BatchPlan(given.batch.global_batch, micro, share // micro, replicas)
        compute = _with_recomputation(given.compute, *recompute)
        return replace(given, compute=compute, parallel=parallel, batch=batch)

    if not estimate_memory(variant(1, (True, True, True))).fits(gpu_bytes):
        return []
    choices = itertools.product(layout.divisors(share, given.batch.micro_batch), _RECOMPUTE_CHOICES)
    return list(itertools.starmap(variant, choices))


def _with_recomputation(compute: ComputeConfig, recomputed: bool, tiled: bool, offloaded: bool) -> ComputeConfig:
    update = {
        "checkpoint_activations": recomputed,
        "checkpoint_num_layers": 1,
        "recompute_granularity": "full",
        "checkpoint_in_cpu": offloaded,
        "mlp_tile_tokens": (compute.mlp_tile_tokens or _TILE_TOKENS) if tiled else None,
        "fused_loss": True,
        "attention_backend": "auto" if compute.attention_backend == "plain" else compute.attention_backend,
    }
    return compute.model_copy(update=update)


def _slowdown(given: Workload, candidate: Workload) -> float:
    parallel, compute, zero = candidate.parallel, candidate.compute, candidate.parallel.zero_optimization
    return (
        _ZERO_CHOICES[zero.stage, zero.offload_optimizer.device == "cpu", zero.offload_param.device == "cpu"]
        + _RECOMPUTE_CHOICES[compute.checkpoint_activations, bool(compute.mlp_tile_tokens), compute.checkpoint_in_cpu]
        + 0.07 * math.log2(parallel.model_parallel_size)
        + 0.06 * math.log2(parallel.context_parallel_size)
        + 0.06 * math.log2(parallel.stages)
        + 0.04 * math.log2(parallel.moe_expert_parallel_size)
        + (parallel.stages - 1) / candidate.batch.accumulation  # the pipeline's bubble
        + 0.02 * math.log2(given.batch.micro_batch / candidate.batch.micro_batch)
    )


def _changes(given: Workload, chosen: Workload) -> dict[str, Any]:
    before, after = _layout_keys(given), _layout_keys(chosen)
    changes = {key: value for key, value in after.items() if value != before[key]}
    if chosen.batch != given.batch:
        changes["train_micro_batch_size_per_gpu"] = chosen.batch.micro_batch
        changes["gradient_accumulation_steps"] = chosen.batch.accumulation
    return changes


def _layout_keys(workload: Workload) -> dict[str, Any]:
    parallel, zero = workload.parallel, workload.parallel.zero_optimization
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

"""How one step's samples are divided among ranks and forward passes."""

import math
from dataclasses import dataclass

from megatron.config.feasibility import divisors
from megatron.config.limits import MAX_RANKS
from megatron.config.parallel import ParallelConfig
from megatron.config.training import TrainingConfig
from megatron.messages import UserError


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


def fewest_ranks(training: TrainingConfig, parallel: ParallelConfig) -> int:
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

"""Turns running out of memory into the settings that would help."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from megatron.config.batch import BatchPlan, plan_batch
from megatron.config.feasibility import divisors
from megatron.config.loading import Settings, with_overrides
from megatron.config.overrides import spell_overrides
from megatron.config.root import RunConfig, build_config
from megatron.messages import UserError, exhausted_memory
from megatron.plan.architecture import inheritable_keys
from megatron.plan.memory import estimate_memory
from megatron.plan.summary import workload_of


@contextmanager
def explaining_out_of_memory(settings: Settings, config: RunConfig, plan: BatchPlan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        memory = exhausted_memory(error)
        if not memory:
            raise
        text = f"out of {memory} memory."
        found = remedies(settings, config, plan, memory == "GPU")
        if found:
            text += " Each of these lines would help, the cheapest first:"
        for overrides in found:
            text += "\n  " + " ".join(f"--set {override}" for override in overrides)
        raise UserError(
            f"{text}\n`deepy check CONFIG --world-size N --gpu-memory GB` estimates the need and proposes a layout, "
            "on more ranks if need be."
        ) from None


def remedies(settings: Settings, config: RunConfig, plan: BatchPlan, on_gpu: bool) -> list[list[str]]:
    """Lists of `--set` options that the config's checks accept, and that lower the memory estimate."""

    def need(changed: RunConfig, batch: BatchPlan) -> float:
        estimate = estimate_memory(workload_of(changed, config.model, batch, config.data.seq_length or 1))
        if on_gpu:
            return estimate.device
        return estimate.device + estimate.host

    world_size = plan.data_parallel * config.parallel.ranks_per_replica
    found = []
    for overrides in map(spell_overrides, _candidates(config, plan, on_gpu)):
        with suppress(UserError):
            changed = build_config(with_overrides(settings, overrides), inheritable_keys(config.model))[0]
            batch = plan_batch(changed.training, changed.parallel, world_size, plan.global_batch)
            # Both sides as written, since `config` has been fitted to the device.
            written = build_config(settings, inheritable_keys(config.model))[0]
            if need(changed, batch) < need(written, plan):
                found.append(overrides)
    return found


def _candidates(config: RunConfig, plan: BatchPlan, on_gpu: bool) -> Iterator[dict[str, Any]]:
    """Changes that may save memory, the cheapest first. `remedies` drops those that do not."""
    if plan.micro_batch > 1:
        micro_batch = divisors(plan.micro_batch, plan.micro_batch // 2)[-1]
        accumulation = plan.accumulation * plan.micro_batch // micro_batch
        yield {"train_micro_batch_size_per_gpu": micro_batch, "gradient_accumulation_steps": accumulation}
    if on_gpu and config.compute.precision == "fp32":
        yield {"precision": "bfloat16"}
    yield {"fused_loss": True}
    if config.compute.attention_backend == "plain":
        yield {"attention_backend": "auto"}
    recomputed: dict[str, Any] = {}  # full activation checkpointing
    if not config.compute.checkpoint_activations:
        recomputed["checkpoint_activations"] = True
    if config.compute.recompute_granularity == "selective":
        recomputed["recompute_granularity"] = "full"
    yield recomputed
    yield {"mlp_tile_tokens": 4096}
    if on_gpu:
        yield recomputed | {"checkpoint_in_cpu": True}
    if plan.data_parallel > 1:
        yield {"zero_optimization.stage": 3}
    if on_gpu:
        stage = max(config.parallel.zero_optimization.stage, 2)
        yield {"zero_optimization.stage": stage, "zero_optimization.offload_optimizer.device": "cpu"}
    else:
        yield {"checkpoint_in_background": False}

"""Fits a run to the device that it has been given.

`fit_to_device` resolves the config keys that depend on the hardware. `explain_out_of_memory` turns an out-of-memory
error into a list of settings that would help. `keep_freed_memory` tunes the CPU's allocator, and
`isolate_torch_state` protects a caller's torch state.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from megatron.config.build import build_config
from megatron.config.layout import BatchPlan, divisors, plan_batch
from megatron.config.loading import Settings, format_overrides, with_overrides
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.run import RunConfig
from megatron.kernels.device import can_build_gpu_kernels, faster_precision, has_bfloat16, has_tf32
from megatron.kernels.fp8 import require_fp8
from megatron.messages import UserError, exhausted_memory, notice
from megatron.parallel.randomness import preserve_torch_state
from megatron.plan.architecture import inheritable_keys
from megatron.plan.memory import estimate_memory
from megatron.plan.summary import build_workload

# mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_MALLOC_DEFAULTS = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_MAX: 65536}  # the values that glibc would reach by itself
_MALLOC_KEEP_MEMORY = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}  # never trim the heap, and never use mmap


def fit_to_device(config: RunConfig, settings: Settings, device: torch.device) -> RunConfig:
    """Resolve the keys whose default depends on the device. Change or refuse what it cannot do, and print a notice."""
    compute = config.compute
    parallel = config.parallel
    if compute.fp8:
        require_fp8(device)
    if device.type == "cuda":
        compute = _fit_to_gpu(compute, device)
        torch.backends.cuda.matmul.allow_tf32 = compute.tf32
    else:
        compute = _fit_to_cpu(compute, asked_for_nccl=settings.values.get("distributed_backend") == "nccl")
        parallel = parallel.model_copy(update={"distributed_backend": "gloo"})
    faster = faster_precision(compute.precision, device)
    if faster and not compute.tf32:
        advice = f"{faster.reason} Try `precision: {faster.name}`."
        if has_tf32(device):
            advice += " `tf32: true` also helps, and keeps fp32 weights."
        notice(advice)
    return config.model_copy(update={"compute": compute, "parallel": parallel})


@contextmanager
def explain_out_of_memory(settings: Settings, config: RunConfig, plan: BatchPlan) -> Iterator[None]:
    """Turn an out-of-memory error into a `UserError` that lists the `--set` options which would help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        memory = exhausted_memory(error)
        if not memory:
            raise
        text = f"out of {memory} memory."
        found = memory_saving_overrides(settings, config, plan, memory == "GPU")
        if found:
            text += " Each of these lines would help, the cheapest first:"
        for overrides in found:
            text += "\n  " + " ".join(f"--set {override}" for override in overrides)
        raise UserError(
            f"{text}\n`deepy check CONFIG --world-size N --gpu-memory GB` estimates the need and proposes a layout, "
            "on more ranks if need be."
        ) from None


@contextmanager
def isolate_torch_state() -> Iterator[None]:
    """Restore torch's global state and destroy new process groups on exit.

    A single rank runs in the caller's process, which may be a script or a notebook.
    """
    groups = dist.distributed_c10d._world.pg_map
    before = set(groups)
    had_default = dist.is_initialized()
    try:
        with preserve_torch_state(), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        if had_default:
            for group in set(groups) - before:
                dist.destroy_process_group(group)
        elif dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed memory within this context.

    By default it maps each large tensor afresh with mmap, and the page faults can take a sixth of a step.
    """
    tuned_by_user = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if tuned_by_user or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # a step reuses little of what start-up has freed
    for setting in _MALLOC_KEEP_MEMORY.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _MALLOC_DEFAULTS.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


def memory_saving_overrides(settings: Settings, config: RunConfig, plan: BatchPlan, on_gpu: bool) -> list[list[str]]:
    """Return the lists of `--set` options that validation accepts and that lower the memory estimate."""

    def estimated_bytes(changed: RunConfig, batch: BatchPlan) -> float:
        estimate = estimate_memory(build_workload(changed, config.model, batch, config.data.seq_length or 1))
        if on_gpu:
            return estimate.device
        return estimate.device + estimate.host

    world_size = plan.data_parallel * config.parallel.ranks_per_replica
    found = []
    for overrides in map(format_overrides, _candidate_overrides(config, plan, on_gpu)):
        with suppress(UserError):
            changed = build_config(with_overrides(settings, overrides), inheritable_keys(config.model))[0]
            batch = plan_batch(changed.training, changed.parallel, world_size, plan.global_batch)
            # Compare with the config as the user wrote it, because `config` has been fitted to the device.
            written = build_config(settings, inheritable_keys(config.model))[0]
            if estimated_bytes(changed, batch) < estimated_bytes(written, plan):
                found.append(overrides)
    return found


def _candidate_overrides(config: RunConfig, plan: BatchPlan, on_gpu: bool) -> Iterator[dict[str, Any]]:
    """Yield changes that may save memory, the cheapest first. The caller drops those that do not."""
    if plan.micro_batch > 1:
        micro_batch = divisors(plan.micro_batch, plan.micro_batch // 2)[-1]
        accumulation = plan.accumulation * plan.micro_batch // micro_batch
        yield {"train_micro_batch_size_per_gpu": micro_batch, "gradient_accumulation_steps": accumulation}
    if on_gpu and config.compute.precision == "fp32":
        yield {"precision": "bfloat16"}
    yield {"fused_loss": True}
    if config.compute.attention_backend == "plain":
        yield {"attention_backend": "auto"}
    full_checkpointing: dict[str, Any] = {}
    if not config.compute.checkpoint_activations:
        full_checkpointing["checkpoint_activations"] = True
    if config.compute.recompute_granularity == "selective":
        full_checkpointing["recompute_granularity"] = "full"
    yield full_checkpointing
    yield {"mlp_tile_tokens": 4096}
    if on_gpu:
        yield full_checkpointing | {"checkpoint_in_cpu": True}
    if plan.data_parallel > 1:
        yield {"zero_optimization.stage": 3}
    if on_gpu:
        stage = max(config.parallel.zero_optimization.stage, 2)
        yield {"zero_optimization.stage": stage, "zero_optimization.offload_optimizer.device": "cpu"}
    else:
        yield {"checkpoint_in_background": False}


def _fit_to_gpu(compute: ComputeConfig, device: torch.device) -> ComputeConfig:
    """Turn on torch.compile and the Triton kernels by default, if they can be built."""
    name = torch.cuda.get_device_name(device)
    if compute.precision == "bfloat16" and not has_bfloat16(device):
        raise UserError(f"{name} has no bfloat16. Set `precision: fp16`.")
    if compute.tf32 and not has_tf32(device):
        notice(f"`tf32` is ignored, because {name} does not have it.")
    can_build = can_build_gpu_kernels()
    unset = [key for key in ("compile", "fused_kernels") if getattr(compute, key) is None]
    if unset and not can_build:
        notice("this runs without compiled kernels, which is slower. They need Triton, and a C compiler on PATH.")
    tf32 = compute.tf32 and compute.precision == "fp32" and has_tf32(device)
    return compute.model_copy(update={**dict.fromkeys(unset, can_build), "tf32": tf32})


def _fit_to_cpu(compute: ComputeConfig, asked_for_nccl: bool) -> ComputeConfig:
    """Replace what only a GPU has, and print one notice that lists the changes."""
    as_fp32 = compute.precision == "fp16" and not compute.fp16_on_cpu
    changes = {
        "gloo in place of nccl": asked_for_nccl,
        "fp32 in place of fp16": as_fp32,
        "no TF32": compute.tf32,
        "no Triton kernels": compute.fused_kernels,
    }
    applied = [change for change, applies in changes.items() if applies]
    if applied:
        notice(f"there is no GPU, so this runs on the CPU, with {' and '.join(applied)}.")
    precision = "fp32" if as_fp32 else compute.precision
    return compute.model_copy(
        update={"precision": precision, "compile": bool(compute.compile), "tf32": False, "fused_kernels": False}
    )

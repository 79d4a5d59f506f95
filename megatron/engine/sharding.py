"""The config that DeepSpeed is given. It accepts misspelt top-level keys in silence, so none come from the user."""

from typing import Any

from megatron.config.layout import BatchPlan
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.parallel import DEEPSPEED_BUCKET, ParallelConfig


def deepspeed_config(
    compute: ComputeConfig, parallel: ParallelConfig, plan: BatchPlan, clipping: float, parameters: int
) -> dict[str, Any]:
    """`parameters` is the number that this rank's stage and tensor slice holds."""
    config: dict[str, Any] = {
        **(parallel.deepspeed_extra_args or {}),
        "train_micro_batch_size_per_gpu": plan.micro_batch,
        "gradient_accumulation_steps": plan.accumulation,
        # The throughput timer would wait for the device around every micro-step.
        "timers": {"throughput": {"enabled": False}},
        # Stages send exactly what they computed, which under sequence parallelism is a shard already.
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False, "use_reentrant": False},
        "gradient_clipping": 0.0,
    }
    if parallel.zero_optimization.is_lean:
        # DeepSpeed then only runs the schedule, and is told of neither the precision nor ZeRO.
        return config
    if compute.precision == "bfloat16":
        config["bf16"] = {"enabled": True, "immediate_grad_update": True}
    elif compute.precision == "fp16":
        config["fp16"] = {**compute.fp16.model_dump(), "enabled": True}
    if compute.precision != "fp32":
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config | {
        "gradient_clipping": clipping,
        "zero_optimization": _zero_config(parallel, parameters),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "communication_data_type": parallel.communication_data_type or "fp32",
    }


def _zero_config(parallel: ParallelConfig, parameters: int) -> dict[str, Any]:
    settings = parallel.zero_optimization
    zero = settings.model_dump(exclude_none=True, exclude={"offload_optimizer", "offload_param"})
    zero["stage"] = settings.effective_stage
    for name, offload in (("offload_optimizer", settings.offload_optimizer), ("offload_param", settings.offload_param)):
        if offload.device != "none":
            zero[name] = offload.model_dump()
    # Buckets are allocated whole, so one larger than the model is wasted memory.
    for name in ("reduce_bucket_size", "allgather_bucket_size"):
        size = min(zero.get(name, DEEPSPEED_BUCKET), parameters)
        zero[name] = size + size % 2
    if settings.effective_stage == 2:
        zero.setdefault("overlap_comm", True)
    if settings.effective_stage == 3:
        # It would replace F.linear for the whole process, with code that the compiler cannot trace.
        zero["memory_efficient_linear"] = False
    return zero

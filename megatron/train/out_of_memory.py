"""Turns running out of memory into the settings that would help."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatron.config.batch import BatchPlan
from megatron.config.compute import ComputeConfig
from megatron.config.parallel import ParallelConfig
from megatron.messages import UserError, exhausted_memory


@contextmanager
def explaining_out_of_memory(compute: ComputeConfig, parallel: ParallelConfig, plan: BatchPlan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (memory := exhausted_memory(error)):
            raise
        on_gpu = memory == "GPU"
        lines = "".join(f"\n  {remedy}" for remedy in _remedies(compute, parallel, plan, on_gpu))
        raise UserError(
            f"out of {'GPU' if on_gpu else 'host'} memory. These settings would help, the cheapest first:{lines}\n"
            "`deepy check CONFIG --world-size N --gpu-memory GB` estimates the need and proposes a layout."
        ) from None


def _remedies(compute: ComputeConfig, parallel: ParallelConfig, plan: BatchPlan, on_gpu: bool) -> list[str]:
    zero, flat = parallel.zero_optimization, parallel.stages == 1
    candidates = {
        "a smaller train_micro_batch_size_per_gpu, with more gradient_accumulation_steps": plan.micro_batch > 1,
        "precision: bfloat16": compute.precision == "fp32" and on_gpu,
        "fused_loss: true": not compute.fused_loss,
        "attention_backend: auto": compute.attention_backend == "plain",
        "checkpoint_activations: true": not compute.checkpoint_activations,
        "recompute_granularity: full": compute.recompute_granularity == "selective",
        "mlp_tile_tokens: 4096": not compute.mlp_tile_tokens,
        "checkpoint_in_cpu: true": on_gpu and not compute.checkpoint_in_cpu,
        "zero_optimization: {stage: 3}": flat and plan.data_parallel > 1 and zero.stage < 3,
        "zero_optimization: {stage: 2, offload_optimizer: {device: cpu}}": (
            on_gpu and flat and zero.offload_optimizer.device == "none"
        ),
        "checkpoint_in_background: false": not on_gpu,
        "more ranks, with context_parallel_size, model_parallel_size or pipe_parallel_size": True,
    }
    return [remedy for remedy, applies in candidates.items() if applies]

"""Compares the peak resident memory of the fullest CPU rank under each layout with what `deepy check` predicts.

    python -m benchmarks.layout_memory

Each layout loads the same checkpoint, takes two steps and saves, so the peak covers all three. The memory of Python and
its libraries, measured as the peak of a tiny model, is subtracted.
"""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness import train, write_random_data
from megatron.config.build import build_config
from megatron.config.layout import plan_batch
from megatron.plan.memory import CUBLAS_WORKSPACES, GIB, estimate_memory
from megatron.plan.summary import build_workload

MODEL = {
    "num_layers": 8,
    "hidden_size": 768,
    "num_attention_heads": 4,
    "padded_vocab_size": 512,
    "seq_length": 8,
    "max_position_embeddings": 8,
    "train_micro_batch_size_per_gpu": 1,
    "train_batch_size": 4,
    "num_workers": 0,
    "checkpoint_in_background": False,
    "peak_theoretical_tflops": 1,
}
# ZeRO's default buffers are sized for models far larger than this one.
BUCKET = {"reduce_bucket_size": 2_500_000}
STAGE3 = {"stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
LAYOUTS: dict[str, dict[str, Any]] = {
    "one process": {"num_gpus": 1},
    "data x4, ZeRO-1": {"num_gpus": 4},
    "data x4, ZeRO-2": {"num_gpus": 4, "zero_optimization": {"stage": 2, **BUCKET}},
    "data x4, ZeRO-3": {"num_gpus": 4, "zero_optimization": {"stage": 3, **BUCKET, **STAGE3}},
    "tensor x2": {"num_gpus": 2, "model_parallel_size": 2},
    "tensor x2, pipeline x2": {"num_gpus": 4, "model_parallel_size": 2, "pipe_parallel_size": 2},
}


def predicted_gib(keys: dict[str, Any]) -> float:
    """Return the memory estimate for a CPU rank, which holds the device's share and the host's, without cuBLAS."""
    config, _ = build_config(keys)
    plan = plan_batch(config.training, config.parallel, keys["num_gpus"])
    estimate = estimate_memory(build_workload(config, config.model, plan, keys["seq_length"]))
    return (estimate.device - CUBLAS_WORKSPACES + estimate.host) / GIB


def main() -> None:
    # Make glibc return freed tensors to the system at once, so that resident memory equals the memory in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    print("| layout | predicted, GiB | loading and training | with saving |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        common = {**MODEL, **write_random_data(folder, 100, 20), "zero_optimization": BUCKET}
        train(folder / "start", {**common, "train_iters": 1, "save": folder / "start"})
        overhead = train(folder / "tiny", {**common, "hidden_size": 8, "train_iters": 2}).peak_resident_gib
        for title, layout in LAYOUTS.items():
            keys = {**common, **layout, "train_iters": 3, "load": folder / "start", "save": folder / "run"}
            keys["override_lr_scheduler"] = True
            run = train(folder / "run", keys)
            training_peak = run.last("train/peak_memory_gib") - overhead
            overall_peak = run.peak_resident_gib - overhead
            print(f"| {title} | {predicted_gib(keys):.2f} | {training_peak:.2f} | {overall_peak:.2f} |", flush=True)
            shutil.rmtree(folder / "run")


if __name__ == "__main__":
    main()

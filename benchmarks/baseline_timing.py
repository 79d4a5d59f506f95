"""The timing loop that the baselines of benchmarks/train.py share.

A baseline takes one JSON argument, made by `comparison.baseline_job`, and writes its result to a JSON file.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.harness import RANDOM_VOCAB_SIZE

TrainStep = Callable[[Tensor], None]
"""Takes one optimizer step on tokens of shape [accumulation, micro_batch, length]."""


def time_steps(build_step: Callable[[dict[str, Any], torch.device], TrainStep]) -> None:
    """Build a baseline from the job on the command line, and write its tokens per second and peak memory."""
    job = json.loads(sys.argv[1])
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    step = build_step(job, device)
    tokens = torch.randint(RANDOM_VOCAB_SIZE, (job["accumulation"], job["micro_batch"], job["length"]), device=device)

    rates = []
    for _ in range(job["windows"]):
        start = time.perf_counter()
        for _ in range(job["window_steps"]):
            step(tokens)
        if on_gpu:
            torch.cuda.synchronize()
        rates.append(job["window_steps"] * tokens.numel() / (time.perf_counter() - start))

    if on_gpu:
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(job["result"]).write_text(json.dumps({"rates": rates, "peak_gib": peak_bytes / 2**30}))
    if dist.is_initialized():
        dist.destroy_process_group()


def init_single_rank_group() -> None:
    """Start a process group that holds only this process."""
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

"""What the peers of benchmarks/train.py share. A peer takes one JSON argument, and writes its result as JSON."""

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

from benchmarks.harness import RANDOM_IDS

Step = Callable[[Tensor], None]
"""Trains on tokens of the shape [accumulation, micro-batch, length]."""


def time_steps(build: Callable[[dict[str, Any], torch.device], Step]) -> None:
    job, gpu = json.loads(sys.argv[1]), torch.cuda.is_available()
    device = torch.device("cuda:0" if gpu else "cpu")
    step = build(job, device)
    tokens = torch.randint(RANDOM_IDS, (job["accumulation"], job["micro_batch"], job["length"]), device=device)
    rates = []
    for _ in range(job["windows"]):
        start = time.perf_counter()
        for _ in range(job["window_steps"]):
            step(tokens)
        if gpu:
            torch.cuda.synchronize()
        rates.append(job["window_steps"] * tokens.numel() / (time.perf_counter() - start))
    peak = torch.cuda.max_memory_allocated() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(job["result"]).write_text(json.dumps({"rates": rates, "peak_gib": peak / 2**30}))
    if dist.is_initialized():
        dist.destroy_process_group()


def join_alone() -> None:
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )

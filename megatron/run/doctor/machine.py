"""Each rank's software and device, and how they compare."""

import os
import platform
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass

import torch

from megatron.kernels.capabilities import c_compiler, can_build_gpu_kernels, has_bfloat16
from megatron.kernels.products import product
from megatron.launch import RankInfo
from megatron.launch.hosts import has_gpu_driver
from megatron.launch.local import threads_per_rank
from megatron.launch.stall import name_ranks
from megatron.parallel.host_group import HostGroup
from megatron.run.cli import installed_version
from megatron.run.doctor.verdict import Verdict

# Ranks that differ in these may compute differently, or not understand each other.
_MUST_AGREE = ("Deepy", "torch", "DeepSpeed", "NCCL")
_SLOW_SHARE = 0.6
_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class _Machine:
    host: str
    versions: dict[str, str]
    device: str
    product_flops: float
    warnings: list[str]


def examine_machines(rank: RankInfo, device: torch.device, ranks: HostGroup, verdict: Verdict) -> None:
    versions, description, warnings = _versions(), _describe(device), list(_warnings(rank, device))
    ranks.any(False)  # all are timed at once, as they will work
    own = _Machine(socket.gethostname(), versions, description, _product_flops(device), warnings)
    machines = [_Machine(**fields) for fields in ranks.gather(asdict(own))]

    software = _ranks_by(", ".join(" ".join(pair) for pair in machine.versions.items()) for machine in machines)
    verdict.show(
        "versions", (f"{name_ranks(group)}: " * (len(software) > 1) + text for text, group in software.items())
    )
    for name in _MUST_AGREE:
        if len({machine.versions.get(name) for machine in machines}) > 1:
            verdict.faults.append(f"The ranks have different versions of {name}. Install the same on every node.")

    lines = []
    for text, group in _ranks_by(f"on {machine.host}: {machine.device}" for machine in machines).items():
        slowest = min(machines[number].product_flops for number in group)
        lines.append(f"{name_ranks(group)} {text}, {slowest / 1e9:,.0f} GFLOP/s in a matrix product")
    verdict.show("devices", lines)
    usual = statistics.median_high(machine.product_flops for machine in machines)
    if slow := [number for number, machine in enumerate(machines) if machine.product_flops < _SLOW_SHARE * usual]:
        verdict.warnings.append(
            f"On {name_ranks(slow)}, a product runs at under {_SLOW_SHARE:.0%} of the usual speed, and every step "
            "waits for the slowest rank. Look for another job or for throttling there, or leave it out with `exclude`."
        )
    for text in dict.fromkeys(text for machine in machines for text in machine.warnings):
        group = [number for number, machine in enumerate(machines) if text in machine.warnings]
        verdict.warnings.append(f"On {name_ranks(group)}, {text}")


def _ranks_by(texts: Iterable[str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for rank, text in enumerate(texts):
        groups[text].append(rank)
    return groups


def _versions() -> dict[str, str]:
    found = {
        "Deepy": installed_version("deepy-lm"),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    found |= {"DeepSpeed": installed_version("deepspeed"), "Triton": installed_version("triton")}
    if torch.cuda.is_available():
        found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found | {"C compiler": c_compiler() or "not found"}


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, compute capability {gpu.major}.{gpu.minor}"
    name, threads = torch.cpu.get_capabilities().get("cpu_name") or platform.machine(), torch.get_num_threads()
    return f"CPU ({name}, {'with' if has_bfloat16(device) else 'no'} bfloat16), {threads} thread{'s' * (threads > 1)}"


def _warnings(rank: RankInfo, device: torch.device) -> Iterable[str]:
    if device.type == "cuda":
        if not can_build_gpu_kernels():
            yield "no kernel can be compiled. Install Triton (`pip install triton`) and a C compiler such as gcc."
        free, total = torch.cuda.mem_get_info(device)
        if total - free > max(0.1 * total, 3 * 2**30):
            yield "another process holds part of the GPU's memory. `nvidia-smi` names it."
        return
    if has_gpu_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        cause = "cannot reach it: see `nvidia-smi`" if torch.version.cuda else "is built without CUDA: install another"
        yield f"there is a GPU's driver, but training would use the CPU. This torch {cause}."
    if torch.get_num_threads() > (fitting := threads_per_rank(rank.local_world_size)) and rank.local_world_size > 1:
        yield f"the ranks start more threads than there are cores. Set OMP_NUM_THREADS={fitting}."


def _product_flops(device: torch.device) -> float:
    """In 16 bits on a GPU, and in fp32 on a CPU."""
    size, dtype = (8192, torch.float16) if device.type == "cuda" else (512, torch.float32)
    matrix = torch.rand(size, size, device=device, dtype=dtype)
    times: list[float] = []
    while len(times) < 3 or sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        product(matrix, matrix.T)[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)

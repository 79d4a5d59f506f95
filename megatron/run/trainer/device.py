"""This rank's device, what the config must become on it, and the process group."""

import atexit
import importlib.util
import os
import shutil
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron.config.compute import ComputeConfig
from megatron.config.loading import Settings
from megatron.config.root import RunConfig
from megatron.kernels.fp8 import ALIGNMENT, require_fp8
from megatron.messages import UserError, notice
from megatron.run.launch import RankInfo


def claim_device(rank: RankInfo) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if rank.local_rank >= visible > 1:
        raise UserError(f"this node runs {rank.local_world_size} ranks but has {visible} GPUs. Start one rank per GPU.")
    # Slurm can give each task a GPU of its own, which is then number 0. DeepSpeed reads the variables.
    device = torch.device("cuda", rank.local_rank % visible)
    for name in {"LOCAL_RANK"} | ({"OMPI_COMM_WORLD_LOCAL_RANK"} & os.environ.keys()):
        os.environ[name] = str(device.index)
    torch.cuda.set_device(device)
    return device


def fit_to_device(config: RunConfig, settings: Settings, device: torch.device) -> RunConfig:
    """Settle `compile`, change what a CPU cannot do and say so, and refuse what this GPU cannot do."""
    compute, parallel = config.compute, config.parallel
    if compute.fp8:
        _check_fp8(config, device)
    if device.type == "cuda":
        if compute.precision == "bfloat16" and torch.cuda.get_device_capability(device) < (8, 0):
            raise UserError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Set `precision: fp16`.")
        return config.model_copy(update={"compute": compute.model_copy(update={"compile": _can_compile(compute)})})
    changes = []
    if settings.values.get("distributed_backend") == "nccl":
        changes.append("gloo in place of nccl")
    if compute.precision == "fp16" and not compute.fp16_on_cpu:
        changes.append("fp32 in place of fp16")
        compute = compute.model_copy(update={"precision": "fp32"})
    if compute.precision == "bfloat16" and not _cpu_has_bfloat16():
        notice("this CPU has no instructions for bfloat16. `--set precision=fp32` is many times faster on it.")
    if changes:
        notice(f"there is no GPU, so this runs on the CPU, with {' and '.join(changes)}.")
    return config.model_copy(
        update={
            "compute": compute.model_copy(update={"compile": bool(compute.compile)}),
            "parallel": parallel.model_copy(update={"distributed_backend": "gloo"}),
        }
    )


def join_process_group(rank: RankInfo, backend: str, timeout: timedelta) -> dist.Store:
    """A group that exists already is used, so that a process can run several jobs in turn."""
    if not dist.is_initialized():
        # A lone rank needs no port.
        store = dist.HashStore() if rank.world_size == 1 else None
        dist.init_process_group(backend, store=store, rank=rank.rank, world_size=rank.world_size, timeout=timeout)
        if backend == "nccl":
            # DeepSpeed's pipeline makes groups of its own, which would give up after 10 minutes.
            dist.distributed_c10d.default_pg_nccl_timeout = timeout
            atexit.register(dist.destroy_process_group)
    return dist.distributed_c10d._get_default_store()


def _cpu_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _can_compile(compute: ComputeConfig) -> bool:
    if compute.compile is not None:
        return compute.compile
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if importlib.util.find_spec("triton") and compiler:
        return True
    notice("blocks run uncompiled, which is slower: compiling them needs Triton, and a C compiler on PATH.")
    return False


def _check_fp8(config: RunConfig, device: torch.device) -> None:
    require_fp8(device)
    model, parallel = config.model, config.parallel
    tokens = (config.data.seq_length or 0) // parallel.context_parallel_size
    sizes = {
        "hidden_size": model.hidden_size,
        "the MLP's width per tensor rank": model.mlp_width / parallel.model_parallel_size,
        "head_dim": model.head_width,
        "seq_length per context rank": tokens,
        "mlp_tile_tokens": config.compute.mlp_tile_tokens or 0,
    }
    if odd := [f"{name} is {size:g}" for name, size in sizes.items() if size % ALIGNMENT]:
        raise UserError(f"fp8 needs sizes that are multiples of {ALIGNMENT}, but {' and '.join(odd)}.")

"""Patches the few parts of training that need real values or other ranks, neither of which the null driver has."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from megatron.engine import muon
from megatron.engine.engine import Engine
from megatron.model import language_model
from megatron.parallel.mesh import HostGroup
from megatron.train import worker
from megatron.train.metrics import TrainingMeter

# Patched by its dotted name, because megatron.engine must be the first to import DeepSpeed.
ZERO3_RANK_COMPARISON = "deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"


@contextmanager
def patch_for_null_driver(ranks: int) -> Iterator[None]:
    """Let `deepy train` run on the null driver. With several ranks, this process acts as rank 0 and no others exist."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(language_model, "initial_tensor", _empty_tensor))
        # torch builds this kernel at run time, which the null driver cannot.
        stack.enter_context(mock.patch.object(torch.nn.init, "trunc_normal_", lambda tensor, *_, **__: tensor))
        # These read a value back from the device, and would get zero.
        stack.enter_context(mock.patch.object(TrainingMeter, "take", _placeholder_metrics))
        stack.enter_context(mock.patch.object(Engine, "dry_run_step", _do_nothing))
        stack.enter_context(mock.patch(ZERO3_RANK_COMPARISON, _do_nothing))
        if ranks > 1:
            os.environ.update(
                RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(torch.cuda.device_count())
            )
            os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(ranks)  # or torch would wait for a second root
            os.environ["MASTER_ADDR"] = "127.0.0.1"
            device = torch.device("cuda", 0)
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks, device_id=device)
            stack.callback(dist.destroy_process_group)
            stack.enter_context(mock.patch.object(HostGroup, "__init__", _init_single_rank))
            stack.enter_context(mock.patch.object(worker, "Watchdog", mock.MagicMock()))
            stack.enter_context(mock.patch.object(worker, "broadcast_text", lambda store, rank, text: text))
            stack.enter_context(mock.patch.object(muon, "_pieces_by_rank", _pieces_shared_with_rank_1))
        yield


def _empty_tensor(config: Any, seed: int, name: str, spec: Any) -> torch.Tensor:
    return torch.empty(spec.local_shape, device="cuda")


def _placeholder_metrics(meter: TrainingMeter) -> dict[str, float]:
    """Return the real peak memory, with constants for the other metrics."""
    peak = torch.cuda.max_memory_allocated() / 2**30
    return {"train/loss": 1.0, "train/tokens_per_second": 1.0, "train/peak_memory_gib": peak}


def _pieces_shared_with_rank_1(specs: Any, held: Any, *args: Any) -> dict[str, dict[int, Any]]:
    """Tell Muon that rank 1 holds an equal piece of each matrix that this rank holds only in part."""
    pieces: dict[str, dict[int, Any]] = {name: {} for name in specs}
    for name, part in held.items():
        holders = [0] if part.count == math.prod(part.spec.shape) else [0, 1]
        pieces[name] = dict.fromkeys(holders, muon._Piece(part.spec, part.offset, part.count))
    return pieces


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _init_single_rank(group: HostGroup, *args: Any, **kwargs: Any) -> None:
    group.size = 1
    group.rank = 0

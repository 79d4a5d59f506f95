"""How a CPU run gets its tensors' memory. This module does not import torch.

A whole training job: validates, starts the ranks, and is what each rank runs. It starts without torch.
"""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from megatron.config.build import check_trainable
from megatron.config.layout import BatchPlan, min_world_size, plan_batch
from megatron.config.loading import Settings
from megatron.launch import RankInfo, current_rank, launch, planned_world_size, run_as_rank
from megatron.launch.hosts import has_gpu_driver
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.resuming import check_before_launch
from megatron.plan.settings import settings_for
from megatron.plan.summary import missing_start

# mallopt's parameters from glibc's malloc.h, with the values that it would come to by itself.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_MAX: 65536}
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}  # never trim the heap, and never use mmap


def align_tensors_to_pages() -> None:
    """Packed end to end, equal tensors collide in the cache, and a step between them can take five times as long.

    torch reads this variable once, when it first allocates. It asks for huge pages too, and warns if there are none.
    """
    if "torch" not in sys.modules and not has_gpu_driver() and os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc reuse freed memory. It would mmap each large tensor, and the page faults can take 1/6 of a step."""
    tuned_by_user = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if tuned_by_user or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # a step reuses little of what start-up has freed
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


def train(configs: Sequence[str], overrides: Sequence[str] = (), conf_dir: str | None = None) -> int:
    """Returns 0, or the status for a signal. A lone local rank runs in this process, and others run `deepy train`."""
    read = partial(settings_for, "train", configs, overrides, conf_dir)
    align_tensors_to_pages()
    rank = current_rank()
    if rank is not None:  # a launcher has started this process
        return run_as_rank(rank, lambda rank: _train(*_resolve(read()), rank))
    settings, run = _resolve(read())
    world_size = planned_world_size(run.config.launch, min_world_size(run.config.training, run.config.parallel))
    check_before_launch(run, _plan(run, world_size).global_batch)
    argv = [f"./{name}" if name.startswith("-") else name for name in configs]
    argv += [f"--set={override}" for override in overrides]
    if conf_dir:
        argv.append(f"--conf_dir={conf_dir}")
    return launch("train", argv, run.config.launch, world_size, partial(_train, settings, run))


def _resolve(settings: Settings) -> tuple[Settings, ResolvedRun]:
    run = resolve_run(settings)
    check_trainable(run.config, missing_start(settings, run))
    return settings, run


def _plan(run: ResolvedRun, world_size: int) -> BatchPlan:
    resumed_global_batch = run.progress.global_batch if run.progress else None
    return plan_batch(run.config.training, run.config.parallel, world_size, resumed_global_batch)


def _train(settings: Settings, run: ResolvedRun, rank: RankInfo) -> int:
    _plan(run, rank.world_size)
    # Imported late, so that a mistake is reported, and other ranks are started, without waiting for torch.
    from megatron.train.device import leaving_no_trace
    from megatron.train.worker import holding_save_folder, meet_ranks, new_save_folder, train_on_rank

    with leaving_no_trace() if rank.world_size == 1 else nullcontext():
        store = meet_ranks(run.config, rank)
        if "save" not in settings.values and "save" not in settings.unset:
            values = {**settings.values, "save": new_save_folder(store, rank)}
            settings, run = _resolve(replace(settings, values=values))
        with holding_save_folder(run.config, rank, store):
            if run.is_outdated:  # the run's last attempt was still saving
                settings, run = _resolve(settings)
            train_on_rank(settings, run, _plan(run, rank.world_size), rank, store)
    return 0

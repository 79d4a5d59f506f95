"""The entry point of a training job: validate the config, start the ranks, and run `worker` on each.

This module does not import torch, so that a mistake in the config is reported, and the other ranks are started, without
waiting for that import.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from megatron.config.build import check_trainable
from megatron.config.layout import BatchPlan, min_world_size, plan_batch
from megatron.config.loading import Settings
from megatron.launch.failures import run_as_rank
from megatron.launch.hosts import has_gpu_driver, planned_world_size
from megatron.launch.launcher import launch
from megatron.launch.ranks import RankInfo, current_rank
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.resuming import check_before_launch
from megatron.plan.settings import settings_for
from megatron.plan.summary import missing_start


def train(configs: Sequence[str], overrides: Sequence[str] = (), conf_dir: str | None = None) -> int:
    """Run a training job, and return 0 or the exit status for a signal.

    A single local rank runs in this process. Otherwise each rank is a new `deepy train` process, which comes back to
    this function with its rank set.
    """
    read_settings = partial(settings_for, "train", configs, overrides, conf_dir)
    align_tensors_to_pages()
    rank = current_rank()
    if rank is not None:  # a launcher has started this process
        return run_as_rank(rank, lambda rank: _run_rank(*_resolve_trainable(read_settings()), rank))
    settings, run = _resolve_trainable(read_settings())
    world_size = planned_world_size(run.config.launch, min_world_size(run.config.training, run.config.parallel))
    check_before_launch(run, _plan_batch(run, world_size).global_batch)
    # A file name that starts with a dash must not be parsed as a flag.
    argv = [f"./{name}" if name.startswith("-") else name for name in configs]
    argv += [f"--set={override}" for override in overrides]
    if conf_dir:
        argv.append(f"--conf_dir={conf_dir}")
    return launch("train", argv, run.config.launch, world_size, partial(_run_rank, settings, run))


def align_tensors_to_pages() -> None:
    """Make torch align large CPU tensors to pages, unless it has been imported already.

    Tensors of equal size that lie end to end collide in the cache, and an operation between them can take five times as
    long. torch reads this variable once, when it first allocates. It then asks for huge pages too, and warns if there
    are none.
    """
    if "torch" not in sys.modules and not has_gpu_driver() and os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _run_rank(settings: Settings, run: ResolvedRun, rank: RankInfo) -> int:
    """Meet the other ranks, lock the save folder, and train."""
    _plan_batch(run, rank.world_size)  # refuse a batch size that does not fit, before the slow imports
    from megatron.train.device import isolate_torch_state
    from megatron.train.worker import hold_save_folder, new_save_folder, rendezvous_ranks, train_on_rank

    with isolate_torch_state() if rank.world_size == 1 else nullcontext():
        store = rendezvous_ranks(run.config, rank)
        if "save" not in settings.values and "save" not in settings.unset:
            values = {**settings.values, "save": new_save_folder(store, rank)}
            settings, run = _resolve_trainable(replace(settings, values=values))
        with hold_save_folder(run.config, rank, store):
            if run.is_outdated:  # the run's last attempt was still saving
                settings, run = _resolve_trainable(settings)
            train_on_rank(settings, run, _plan_batch(run, rank.world_size), rank, store)
    return 0


def _resolve_trainable(settings: Settings) -> tuple[Settings, ResolvedRun]:
    run = resolve_run(settings)
    check_trainable(run.config, missing_start(settings, run))
    return settings, run


def _plan_batch(run: ResolvedRun, world_size: int) -> BatchPlan:
    resumed_global_batch = run.progress.global_batch if run.progress else None
    return plan_batch(run.config.training, run.config.parallel, world_size, resumed_global_batch)

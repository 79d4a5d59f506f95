"""A whole training job: validates, starts the ranks, and is what each rank runs. It starts without torch."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from megatron.config.batch import BatchPlan, fewest_ranks, plan_batch
from megatron.config.loading import Settings
from megatron.config.root import check_trainable
from megatron.launch import RankInfo, current_rank, launch, planned_world_size, run_as_rank
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.resuming import check_before_launch
from megatron.plan.settings import settings_for
from megatron.plan.summary import missing_start
from megatron.train.allocator import align_tensors_to_pages


def train(configs: Sequence[str], overrides: Sequence[str] = (), conf_dir: str | None = None) -> int:
    """Returns 0, or the status for a signal. A lone local rank runs in this process, and others run `deepy train`."""
    read = partial(settings_for, "train", configs, overrides, conf_dir)
    align_tensors_to_pages()
    rank = current_rank()
    if rank is not None:  # a launcher has started this process
        return run_as_rank(rank, lambda rank: _train(*_resolve(read()), rank))
    settings, run = _resolve(read())
    world_size = planned_world_size(run.config.launch, fewest_ranks(run.config.training, run.config.parallel))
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
    from megatron.train.wiring import holding_save_folder, meet_ranks, new_save_folder, train_on_rank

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

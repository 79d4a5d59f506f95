"""Builds one rank's trainer from the config, and runs it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.checkpoint.generation_config import generation_of_run
from megatron.checkpoint.pruning import marks_from
from megatron.checkpoint.writer import RunDescription
from megatron.config.batch import BatchPlan
from megatron.config.loading import Settings
from megatron.config.paths import is_url
from megatron.config.root import RunConfig
from megatron.data.loader import step_loader
from megatron.data.splits import Splits
from megatron.engine.zero_internals import check_version
from megatron.infer.defaults import ModelDefaults
from megatron.launch import RankInfo
from megatron.launch.meeting import from_first_rank, meet
from megatron.launch.watchdog import Watchdog
from megatron.messages import UserError, notice
from megatron.parallel.host_group import HostGroup
from megatron.parallel.mesh import Mesh, data_rank_of
from megatron.plan.reading import splits_of_run
from megatron.plan.resolve import ResolvedRun
from megatron.plan.run_bucket import RunBucket, folder_on_disk
from megatron.plan.save_folder import (
    RunIdentity,
    claimed,
    evaluation_marker,
    new_identity,
    read_identity,
    write_identity,
)
from megatron.signals import StopRequest
from megatron.storage.lease import leased
from megatron.storage.place import place
from megatron.tracking.reporter import Reporter
from megatron.train.allocator import keeping_freed_memory
from megatron.train.best import BestKeeper
from megatron.train.device import claim_device, fit_to_device, join_process_group
from megatron.train.expert_load import ExpertLoad
from megatron.train.health import Health
from megatron.train.insight import Insight
from megatron.train.loop import Trainer
from megatron.train.meter import build_meter
from megatron.train.out_of_memory import explaining_out_of_memory
from megatron.train.precomputed import with_checked_reference
from megatron.train.profiler import StepProfiler
from megatron.train.rates import plan_rates
from megatron.train.saver import Saver, make_up_for_copy
from megatron.train.start import describe_run, rehearse_worst_case, start_engine
from megatron.train.task_scores import TaskScores
from megatron.train.validation import Validation


@contextmanager
def holding_save_folder(config: RunConfig, rank: RankInfo) -> Iterator[dist.Store]:
    """Meets the other ranks. None goes on until rank 0 has the lock, so that all see the same checkpoints."""
    store, problem = meet(rank, _timeout(config)), ""
    with ExitStack() as stack:
        if not config.checkpoint.save:
            notice("`save` is not set, so this run keeps no checkpoint.")
        elif rank.rank == 0:
            try:
                if not is_url(config.checkpoint.save):
                    stack.enter_context(claimed(Path(config.checkpoint.save)))
                if bucket := RunBucket.of(config.checkpoint):
                    stack.enter_context(leased(bucket.folder))
                    bucket.fetch_records()
            except UserError as error:
                problem = str(error)
        if problem := from_first_rank(store, rank, problem):
            raise UserError(problem)
        yield store
        if rank.rank == 0:
            make_up_for_copy(config.checkpoint)


def train_on_rank(settings: Settings, run: ResolvedRun, plan: BatchPlan, rank: RankInfo, store: dist.Store) -> None:
    assert run.tokenizer is not None
    check_version()
    for text in run.notices:
        notice(text)
    device = claim_device(rank)
    config = fit_to_device(run.config, settings, device)
    with ExitStack() as stack:
        # Before the ranks join, because tokenising can take longer than any timeout between them.
        splits = splits_of_run(config, run.tokenizer, run.progress, plan.global_batch)
        if run.progress and run.stored and _is_finished(run, run.progress.step, splits.train_iters):
            notice(
                f"nothing is left to train: {run.stored.source} is at step {run.progress.step} of "
                f"{splits.train_iters}. To go on, raise `train_iters`; to start over from its weights, give it as "
                "`load` with `finetune: true` and a new `save`."
            )
            return
        if run.progress and run.progress.validation not in (None, splits.validation_fingerprint) and splits.valid:
            notice(
                "validation reads other samples than before, so `valid/loss` cannot be compared across step "
                f"{run.progress.step}. They follow from its data, `eval_iters` and the batch size."
            )
        stack.enter_context(explaining_out_of_memory(config.compute, config.parallel, plan))
        # Before the engine: a forked worker would keep a copy of every page that the first update changes.
        loader = step_loader(
            splits.train,
            run.samples_consumed,
            plan,
            data_rank_of(rank.rank, config.parallel, plan.data_parallel),
            num_workers=config.data.num_workers,
            pin_memory=device.type == "cuda",
        )
        stack.enter_context(loader)
        trainer = _build_trainer(stack, settings, config, run, plan, splits, rank, store, device)
        if device.type == "cpu":
            stack.enter_context(keeping_freed_memory())
        trainer.run(loader)
        trainer.profiler.finish()
        # Rank 0 holds the store and the watchdog's links, so it must not leave first.
        trainer.ranks.any(False)


def _timeout(config: RunConfig) -> timedelta:
    # The watchdog must speak first: it can name the rank, and a collective's timeout cannot.
    return timedelta(minutes=max(2 * config.parallel.hang_timeout_minutes, 30))


def _is_finished(run: ResolvedRun, step: int, last_step: int) -> bool:
    return step > last_step or (step == last_step and not _is_unevaluated(run))


def _is_unevaluated(run: ResolvedRun) -> bool:
    save = run.config.checkpoint.save
    return bool(save and run.resuming and run.progress and evaluation_marker(save, run.progress.step).is_file())


def _build_trainer(
    stack: ExitStack,
    settings: Settings,
    config: RunConfig,
    run: ResolvedRun,
    plan: BatchPlan,
    splits: Splits,
    rank: RankInfo,
    store: dist.Store,
    device: torch.device,
) -> Trainer:
    assert run.tokenizer is not None and config.data.seq_length is not None
    timeout = _timeout(config)
    stop = stack.enter_context(StopRequest())
    join_process_group(rank, store, config.parallel.distributed_backend, timeout)
    mesh, ranks = Mesh.create(config.parallel, timeout), HostGroup(timeout)
    step = run.progress.step if run.progress else 0
    if len(set(ranks.gather(step))) > 1:
        raise UserError("the ranks see different checkpoints. `save` and `load` must be on a shared file system.")
    if len(set(ranks.gather(run.origin and run.origin.commit))) > 1:
        raise UserError(f"{config.checkpoint.load} changed on the hub while the ranks started. Start the run again.")
    watchdog = stack.enter_context(Watchdog(rank, 60 * config.parallel.hang_timeout_minutes, store))
    engine = start_engine(config, run, plan, mesh, ranks, device)
    config = with_checked_reference(config, run, splits, engine, plan, ranks)
    log_dir = folder_on_disk(folder) if (folder := config.logging.log_dir or config.checkpoint.save) else None
    identity = _settle_identity(run) if rank.rank == 0 else None
    reporter = stack.enter_context(_reporter(config, identity.id, log_dir, step, splits)) if identity else None
    say: Callable[[str], None] = reporter.say if reporter else lambda text: None
    for line in describe_run(config, engine, plan):
        say(line)
    if run.stored:
        say(f"{'resuming' if run.progress else 'starting'} from {run.stored.source}")
    scores = None
    if config.evaluation.eval_tasks_interval:
        watchdog.beat("loading the tasks")
        rows = config.model.vocab_rows
        generation = generation_of_run(run.origin, config.to_flat(), rows, run.tokenizer)
        defaults = ModelDefaults.read(generation, run.tokenizer.eod_id, rows)
        scores = TaskScores(stack, config, engine, run.tokenizer, defaults, ranks)
    comparable = not run.progress or run.progress.validation in (None, splits.validation_fingerprint)
    watchdog.beat("the worst-case batch")
    if rehearse_worst_case(config, engine, plan):
        say("the worst-case batch fits in memory")
    description = RunDescription(config.to_flat(), run.tokenizer, settings.files, run.origin)
    kept = identity.kept if identity else ()
    saver = Saver(config.checkpoint, engine.state, description, kept, HostGroup(timeout), say)
    stack.enter_context(saver)
    return Trainer(
        config=config,
        plan=plan,
        splits=splits,
        rates=plan_rates(config, splits.train_iters, run.stored if run.progress else None),
        engine=engine,
        validation=Validation(engine, config, plan, run.tokenizer),
        scores=scores,
        best=BestKeeper(config.checkpoint, step if run.resuming else -1, comparable, ranks, saver.deliver),
        health=Health(engine, bool(run.progress and run.progress.diverged), config.optimizer.train_impl == "normal"),
        saver=saver,
        insight=Insight(config.logging, engine, run.tokenizer, ranks, reporter),
        profiler=StepProfiler(config.logging, (log_dir or Path()) if reporter else None, say),
        meter=build_meter(config, mesh, ranks, device),
        expert_load=ExpertLoad(config.model),
        reporter=reporter,
        ranks=ranks,
        stop=stop,
        say=say,
        beat=watchdog.beat,
        step=step,
        samples_consumed=run.samples_consumed,
        skipped_steps=run.progress.skipped_steps if run.progress else 0,
        unevaluated=_is_unevaluated(run),
    )


def _settle_identity(run: ResolvedRun) -> RunIdentity:
    checkpoint = run.config.checkpoint
    if not checkpoint.save:
        return new_identity()
    save = place(checkpoint.save)
    identity = found = read_identity(save)
    if identity is None or not run.resuming:
        fresh = new_identity(None if run.resuming else checkpoint.iteration)
        # An attempt that died before its first save was still this run.
        identity = replace(fresh, id=identity.id) if identity else fresh
    if run.resuming and run.progress and run.progress.step == checkpoint.iteration:
        identity = replace(identity, kept=tuple(sorted({*identity.kept, *marks_from(save, run.progress.step)})))
    if identity != found:
        write_identity(save, identity)
    return identity


def _reporter(config: RunConfig, run_id: str, log_dir: Path | None, start_step: int, splits: Splits) -> Reporter:
    return Reporter(
        config.logging,
        log_dir=log_dir,
        run_id=run_id,
        start_step=start_step,
        total_steps=splits.train_iters,
        settings=config.to_flat(),
    )

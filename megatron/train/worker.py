"""One rank's part of a training job.

`job.py` calls `rendezvous_ranks`, `hold_save_folder` and `train_on_rank`, in that order. The last opens the data,
creates the process groups, builds the engine and the loop's other components, and runs the `Trainer`. Everything that
must be closed goes on one `ExitStack`.
"""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.checkpoint.format import saved_steps, step_folder
from megatron.checkpoint.provenance import build_generation_config, stages_before_run
from megatron.checkpoint.retention import last_healthy_step, manifest_digest, manifest_digests_from
from megatron.checkpoint.writer import RunDescription
from megatron.config.layout import BatchPlan
from megatron.config.loading import Settings
from megatron.config.schema.run import RunConfig
from megatron.data.batch import RunData
from megatron.data.loader import EvalLoader, StepLoader
from megatron.data.splits import Splits
from megatron.engine.deepspeed_internals import check_version
from megatron.engine.engine import Engine
from megatron.jobs.loading import GenerationDefaults
from megatron.jobs.prompts import resolve_prompt_line_break
from megatron.launch.failures import REPORT_VARIABLE
from megatron.launch.ranks import RankInfo
from megatron.launch.rendezvous import broadcast_text, claim_device, join_process_group, rendezvous
from megatron.launch.watchdog import Watchdog
from megatron.messages import UserError, notice
from megatron.parallel.mesh import HostGroup, Mesh, data_rank_of
from megatron.paths import is_url
from megatron.plan.continuation import describe_load, evaluation_digest, has_same_training_loss, recorded_load
from megatron.plan.resolve import ResolvedRun, build_run_splits
from megatron.plan.resuming import check_omitted_keys, check_resume, describe_finished, is_rollback, is_unevaluated
from megatron.plan.save_folder import (
    RunBucket,
    RunIdentity,
    local_run_folder,
    lock_save_folder,
    new_identity,
    read_identity,
    write_identity,
)
from megatron.plan.schedule import LRScheduler, build_lr_scheduler
from megatron.signals import StopRequest
from megatron.storage.bucket import StoragePath, hold_lease, storage_path
from megatron.tracking.reporter import Reporter
from megatron.train.checkpointing import BestCheckpointTracker, CheckpointSaver, finish_bucket_copy
from megatron.train.device import explain_out_of_memory, fit_to_device, keep_freed_memory
from megatron.train.diagnostics import Diagnostics, StepProfiler
from megatron.train.divergence import DivergenceDetector
from megatron.train.evaluation import TaskEvaluator, Validator
from megatron.train.loop import Trainer
from megatron.train.metrics import ExpertLoadMeter, build_meter
from megatron.train.startup import check_precomputed_reference, describe_run, dry_run_worst_case, start_engine


def rendezvous_ranks(config: RunConfig, rank: RankInfo) -> dist.Store:
    """Rendezvous with the other ranks. The returned store lets them exchange values before there is a process group."""
    return rendezvous(rank, _collective_timeout(config))


def new_save_folder(store: dist.Store, rank: RankInfo) -> str:
    """Choose a folder for a config without `save`. Each start gets a new one, so that no run is resumed by mistake."""
    folder = broadcast_text(store, rank, f"runs/{new_identity().id}")
    notice(f"`save` is not set, so the checkpoints go to {folder}. With `save: null`, none are kept.")
    return folder


@contextmanager
def hold_save_folder(config: RunConfig, rank: RankInfo, store: dist.Store) -> Iterator[None]:
    """Lock `save` for this job. No rank goes on until rank 0 has the lock, so that all see the same checkpoints."""
    problem = ""
    with ExitStack() as stack:
        if config.checkpoint.save and rank.rank == 0:
            try:
                if not is_url(config.checkpoint.save):
                    stack.enter_context(lock_save_folder(Path(config.checkpoint.save)))
                bucket = RunBucket.of(config.checkpoint)
                if bucket:
                    stack.enter_context(hold_lease(bucket.folder))
                    bucket.fetch_records()
            except UserError as error:
                problem = str(error)
        problem = broadcast_text(store, rank, problem)
        if problem:
            raise UserError(problem)
        yield
        if rank.rank == 0:
            finish_bucket_copy(config.checkpoint)


def train_on_rank(settings: Settings, run: ResolvedRun, plan: BatchPlan, rank: RankInfo, store: dist.Store) -> None:
    """Claim a device, open the data, build the trainer, and run the loop."""
    assert run.tokenizer is not None
    check_version()
    for text in run.notices:
        notice(text)
    device = claim_device(rank)
    config = fit_to_device(run.config, settings, device)
    with ExitStack() as stack:
        # The data is opened before the process group exists: tokenising can outlast any collective's timeout.
        splits = build_run_splits(config, run.tokenizer, run.progress, plan.global_batch, store)
        check_resume(run, splits.train_iters, splits.validation_fingerprint)
        if run.progress and _is_finished(run, run.progress.step, splits.train_iters):
            check_omitted_keys(settings, run)
            notice(describe_finished(run, splits.train_iters))
            return
        if run.progress and run.progress.validation not in (None, splits.validation_fingerprint) and splits.valid:
            notice(
                "validation reads other samples than before, so `valid/loss` cannot be compared across step "
                f"{run.progress.step}. They follow from its data, `eval_iters` and the batch size."
            )
        stack.enter_context(explain_out_of_memory(settings, config, plan))

        # The loader's workers fork before the engine is built. Otherwise copy-on-write would leave them holding a
        # copy of every page that the first update changes.
        data = open_data(stack, config, run, plan, splits, rank, device)

        trainer = _build_trainer(stack, settings, config, run, plan, splits, data, rank, store, device)
        if device.type == "cpu":
            stack.enter_context(keep_freed_memory())
        # Deepy's own launchers handle Ctrl-C themselves, and interrupt a rank only to end it.
        if rank.world_size == 1 or REPORT_VARIABLE not in os.environ:
            stack.enter_context(trainer.stop.catch_ctrl_c())
        trainer.run(_resume_hint(settings, config))
        trainer.profiler.finish()
        # A barrier: rank 0 hosts the store and the watchdog's connections, so it must not exit first.
        trainer.ranks.any(False)
    if trainer.stop.interrupted:
        raise KeyboardInterrupt  # a script or a sweep must not go on to its next run


def open_data(
    stack: ExitStack,
    config: RunConfig,
    run: ResolvedRun,
    plan: BatchPlan,
    splits: Splits,
    rank: RankInfo,
    device: torch.device,
) -> RunData:
    """Open this rank's sources of batches, at the position that the run resumes from. `stack` closes them."""
    data_rank = data_rank_of(rank.rank, config.parallel, plan.data_parallel)
    train = StepLoader(
        splits.train,
        run.samples_consumed,
        plan,
        data_rank,
        num_workers=config.data.num_workers,
        pin_memory=device.type == "cuda",
    )
    stack.enter_context(train)
    valid = None
    if splits.valid is not None:
        valid = EvalLoader(splits.valid, plan, data_rank, config.training.eval_iters)
    test = None
    if splits.test is not None:
        test = EvalLoader(splits.test, plan, data_rank, config.training.eval_iters)
    return RunData(train, valid, test, splits.train_iters, splits.validation_fingerprint)


def _build_trainer(
    stack: ExitStack,
    settings: Settings,
    config: RunConfig,
    run: ResolvedRun,
    plan: BatchPlan,
    splits: Splits,
    data: RunData,
    rank: RankInfo,
    store: dist.Store,
    device: torch.device,
) -> Trainer:
    """Set up all that the loop needs. Many steps are collectives, and `stack` closes what they open."""
    assert run.tokenizer is not None and config.data.seq_length is not None

    # Create the process groups, and check that all ranks start from the same checkpoint.
    timeout = _collective_timeout(config)
    stop = stack.enter_context(StopRequest())
    join_process_group(rank, store, config.parallel.distributed_backend, timeout)
    mesh = Mesh.create(config.parallel, timeout)
    ranks = HostGroup(timeout)
    step = 0
    skipped_steps = 0
    if run.progress:
        step = run.progress.step
        skipped_steps = run.progress.skipped_steps
    _check_same_start(run, step, ranks)
    watchdog = stack.enter_context(Watchdog(rank, 60 * config.parallel.hang_timeout_minutes, store))

    # Build the model and the optimizer, and initialise or load them.
    engine = start_engine(config, run, plan, mesh, ranks, device)
    config = check_precomputed_reference(config, run, splits, engine, plan, ranks)
    config = resolve_prompt_line_break(config, splits.train, run.tokenizer)

    # Set up logging. Only rank 0 has the run's identity and a reporter.
    log_dir = _log_dir(config)
    resumed = None
    resumed_progress = None
    if run.resuming:
        resumed = run.stored
        resumed_progress = run.progress
    metrics_digest = evaluation_digest(config, splits.validation_fingerprint)
    best = BestCheckpointTracker(config.checkpoint, resumed, metrics_digest, ranks)
    same_loss = bool(run.stored and run.progress and has_same_training_loss(run.config, run.stored))
    never_pruned: tuple[str, ...] = ()
    reporter = None
    profile_dir = None
    say: Callable[[str], None] = _say_nothing
    if rank.rank == 0:
        identity = _resolve_identity(run, best.outdated, same_loss)
        never_pruned = (*identity.kept, *identity.spared)
        reporter = stack.enter_context(_build_reporter(config, identity.id, log_dir, step, splits))
        if run.progress and run.resuming and same_loss:
            reporter.replay_losses(with_validation=run.progress.validation == splits.validation_fingerprint)
        profile_dir = log_dir or Path()
        say = reporter.say
    for line in describe_run(config, engine, plan):
        say(line)
    if run.stored:
        verb = "resuming" if run.progress else "starting"
        say(f"{verb} from {run.stored.source}")

    # Fail before step 1 on what would fail later: a broken evaluation task, or a batch that runs out of memory.
    task_evaluator = None
    if config.evaluation.eval_tasks_interval:
        watchdog.beat("loading the tasks")
        task_evaluator = _build_task_evaluator(stack, config, run, engine, ranks)
    watchdog.beat("the worst-case batch")
    if dry_run_worst_case(config, engine, plan):
        say("the worst-case batch fits in memory")

    # Set up checkpointing and the LR schedule.
    history = stages_before_run(run.stored, resumes=run.progress is not None)
    description = RunDescription(config.to_flat(), run.tokenizer, settings.files, run.origin, history)
    new_group = partial(HostGroup, timeout)
    saver = CheckpointSaver(config.checkpoint, engine.state, description, never_pruned, new_group, say)
    stack.enter_context(saver)
    lr_scheduler = build_lr_scheduler(config, splits.train_iters, run.stored if run.progress else None)
    _warn_of_long_warmup(config, lr_scheduler)

    return Trainer(
        config=config,
        plan=plan,
        data=data,
        lr_scheduler=lr_scheduler,
        engine=engine,
        validator=Validator(engine, config, run.tokenizer),
        task_evaluator=task_evaluator,
        best=best,
        divergence=DivergenceDetector(engine, run.progress, same_loss, data.train.reread),
        saver=saver,
        diagnostics=Diagnostics(config, engine, run.tokenizer, ranks, reporter),
        profiler=StepProfiler(config.logging, profile_dir, say),
        meter=build_meter(config, mesh, ranks, device),
        expert_load=ExpertLoadMeter(config.model),
        reporter=reporter,
        ranks=ranks,
        stop=stop,
        say=say,
        heartbeat=watchdog.beat,
        step=step,
        samples_consumed=run.samples_consumed,
        skipped_steps=skipped_steps,
        evaluation_pending=is_unevaluated(run),
        resumed=resumed_progress,
        stretches=_extend_lineage(run, ranks),
        began_from=recorded_load(resumed) if resumed else describe_load(config.checkpoint, ranks),
    )


def _check_same_start(run: ResolvedRun, step: int, ranks: HostGroup) -> None:
    """Check that all ranks found the same checkpoint, or the same commit of a model on the hub."""
    if len(set(ranks.gather(step))) > 1:
        raise UserError("the ranks see different checkpoints. `save` and `load` must be on a shared file system.")
    if len(set(ranks.gather(run.origin and run.origin.commit))) > 1:
        load = run.config.checkpoint.load
        raise UserError(f"{load} changed on the hub while the ranks started. Start the run again.")


def _resolve_identity(run: ResolvedRun, outdated_best: StoragePath | None, same_loss: bool) -> RunIdentity:
    """Read or create the run's id, and update its lists of checkpoints that pruning must keep. Only rank 0 calls it."""
    checkpoint = run.config.checkpoint
    if not checkpoint.save:
        return new_identity()
    save = storage_path(checkpoint.save)
    found = read_identity(save)
    if found is None:
        identity = new_identity(None if run.resuming else checkpoint.iteration)
    elif run.resuming:
        identity = found
    else:
        # An attempt that died before its first save was still this run.
        identity = replace(new_identity(checkpoint.iteration), id=found.id)
    if run.resuming and run.progress:
        step = run.progress.step
        if is_rollback(run):
            # Going back deletes nothing, so the checkpoints from this step on are kept.
            kept = {*identity.kept, *manifest_digests_from(save, step)}
            identity = replace(identity, kept=tuple(sorted(kept)))
        # A loss that is measured in another way cannot show that a later checkpoint is better than these.
        spared = []
        if outdated_best:
            spared.append(outdated_best)
        if not same_loss:
            healthy_step = last_healthy_step(save, step)
            if healthy_step is not None and healthy_step != step:
                spared.append(step_folder(save, healthy_step))
        spared_digests = {*identity.spared, *map(manifest_digest, spared)}
        identity = replace(identity, spared=tuple(sorted(spared_digests)))
    if identity != found:
        write_identity(save, identity)
    return identity


def _build_reporter(config: RunConfig, run_id: str, log_dir: Path | None, start_step: int, splits: Splits) -> Reporter:
    own_folder = None
    if config.checkpoint.save:
        own_folder = local_run_folder(config.checkpoint.save)
    return Reporter(
        config.logging,
        log_dir=log_dir,
        own_folder=own_folder,
        run_id=run_id,
        start_step=start_step,
        total_steps=splits.train_iters,
        settings=config.to_flat(),
    )


def _build_task_evaluator(
    stack: ExitStack, config: RunConfig, run: ResolvedRun, engine: Engine, ranks: HostGroup
) -> TaskEvaluator:
    """Load `eval_tasks`, with the generation settings that this run's checkpoints will have."""
    assert run.tokenizer is not None
    vocab_rows = config.model.vocab_rows
    generation = build_generation_config(run.origin, config.to_flat(), vocab_rows, run.tokenizer)
    defaults = GenerationDefaults.read(generation, run.tokenizer.eod_id, vocab_rows)
    return TaskEvaluator(stack, config, engine, run.tokenizer, defaults, ranks)


def _warn_of_long_warmup(config: RunConfig, scheduler: LRScheduler) -> None:
    warmup_steps = scheduler.warmup_steps
    if config.schedule.warmup_iters and warmup_steps > scheduler.schedule_steps:
        notice(f"`warmup_iters` is {warmup_steps:g}, so the run ends at step {scheduler.train_iters} as it warms up.")


def _log_dir(config: RunConfig) -> Path | None:
    folder = config.logging.log_dir or config.checkpoint.save
    return local_run_folder(folder) if folder else None


def _extend_lineage(run: ResolvedRun, ranks: HostGroup) -> list[tuple[int, str]]:
    """Return the run's lineage, for `Progress.stretches`.

    A start that resumes at the end of the checkpoint's last stretch continues it. Any other adds a new one.
    """
    name = ranks.gather(secrets.token_hex(6))[0]  # rank 0's draw
    if run.progress is None:
        return [(0, name)]
    stretches = list(run.progress.stretches)
    save = run.config.checkpoint.save
    is_at_the_end = save and run.resuming and max(saved_steps(storage_path(save)), default=0) <= run.progress.step
    if not (stretches and is_at_the_end) or is_rollback(run):
        stretches.append((run.progress.step, name))
    return stretches


def _collective_timeout(config: RunConfig) -> timedelta:
    # The watchdog must fire first: it can name the rank that hangs, and a collective's timeout cannot.
    return timedelta(minutes=max(2 * config.parallel.hang_timeout_minutes, 30))


def _is_finished(run: ResolvedRun, step: int, last_step: int) -> bool:
    return step > last_step or (step == last_step and not is_unevaluated(run))


def _resume_hint(settings: Settings, config: RunConfig) -> str:
    """Return the advice that a stopped run prints on how to continue."""
    if not config.checkpoint.save:
        return "nothing is saved, as `save: null` asks"
    if "save" not in settings.origins:
        return f"to go on from there, add: --set save={config.checkpoint.save}"
    return "the same command goes on from there"


def _say_nothing(text: str) -> None:
    pass

"""The training loop: fetch a batch, take an optimizer step, log, save a checkpoint, evaluate.

`Trainer._train` is the loop, and the methods below it are its parts. It knows neither the parallel layout, which is the
engine's, nor where the batches come from, which is the `BatchSource`'s.

Every rank runs it. A decision that depends on one rank's clock, disk or signals goes through a vote on `ranks`, so that
all ranks reach the same collectives.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from megatron.checkpoint.format import Progress
from megatron.config.layout import BatchPlan
from megatron.config.schema.run import RunConfig
from megatron.data.batch import RunData, StepData
from megatron.engine.engine import Engine
from megatron.messages import UserError
from megatron.parallel.mesh import HostGroup
from megatron.parallel.randomness import seed_step
from megatron.paths import is_url
from megatron.plan.schedule import LRScheduler
from megatron.signals import StopRequest
from megatron.tracking.reporter import Reporter
from megatron.train.checkpointing import BestCheckpointTracker, CheckpointSaver, is_save_step
from megatron.train.diagnostics import Diagnostics, StepProfiler
from megatron.train.divergence import DivergenceDetector
from megatron.train.evaluation import TaskEvaluator, Validator
from megatron.train.metrics import ExpertLoadMeter, TrainingMeter

# The shortest and the longest interval between two autosaves.
AUTOSAVE_SECONDS = (60.0, 1800.0)


class Halt(Exception):
    """Ends a run early. All ranks raise it together, between two updates.

    The run then saves a checkpoint, and fails if there is a `problem`.
    """

    def __init__(self, problem: str | None = None) -> None:
        self.problem = problem


class AutosaveClock:
    """Exponential backoff for `autosave`.

    Each wait is as long as the training before it, so a short run loses little and a long one seldom saves.
    """

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._saved = self._started

    def is_due(self) -> bool:
        shortest, longest = AUTOSAVE_SECONDS
        wait = min(max(self._saved - self._started, shortest), longest)
        return time.monotonic() - self._saved >= wait

    def record_save(self) -> None:
        self._saved = time.monotonic()


@dataclass
class Trainer:
    """One rank's training state, and the components that the loop calls. `worker.py` builds it."""

    config: RunConfig
    plan: BatchPlan
    data: RunData
    lr_scheduler: LRScheduler
    engine: Engine
    validator: Validator
    task_evaluator: TaskEvaluator | None
    best: BestCheckpointTracker
    divergence: DivergenceDetector
    saver: CheckpointSaver
    meter: TrainingMeter
    expert_load: ExpertLoadMeter
    diagnostics: Diagnostics
    profiler: StepProfiler
    reporter: Reporter | None
    """Only rank 0 has one."""
    ranks: HostGroup
    stop: StopRequest
    say: Callable[[str], None]
    """Prints a line on rank 0, and does nothing on the others."""
    heartbeat: Callable[[str], None]
    """Tells the hang watchdog what this rank does next."""
    step: int
    samples_consumed: int
    skipped_steps: int
    evaluation_pending: bool
    """Whether this step's validation, task scores or test are still to come."""
    resumed: Progress | None
    """The progress in the run's own checkpoint, if it resumes from one."""
    stretches: Sequence[tuple[int, str]]
    """The run's lineage. See `Progress.stretches`."""
    began_from: Mapping[str, Any] | None
    """The model that the run was first loaded from. See `Progress.began_from`."""
    nonfinite_streak: int = 0
    """Consecutive steps with a non-finite gradient, apart from overflows that a lower loss scale may cure."""
    _logged_step: int = field(init=False)
    _has_temporary_checkpoint: bool = field(init=False)
    _clock: AutosaveClock = field(init=False, default_factory=AutosaveClock)

    def run(self, resume_hint: str) -> None:
        """Train to the last step, or to a `Halt`. `resume_hint` tells the user how to go on after a stop."""
        first_step = self.step
        last_step = self.data.train_iters
        self._logged_step = first_step
        self._has_temporary_checkpoint = bool(self.resumed and self.resumed.temporary)
        try:
            self._train(self.meter.time_batches(self.data.train))
        except Halt as halt:
            self._log_training_metrics()
            if self.step > first_step:
                self._save(last=True, for_resume=self.step < last_step)
            self.saver.wait()
            if halt.problem:
                raise UserError(f"{halt.problem}\n{self.saver.describe_saved(self.step)}") from None
            self.say(f"stopped after step {self.step} of {last_step}; {resume_hint}")

    def _train(self, loader: Iterator[StepData]) -> None:
        training = self.config.training
        last_step = self.data.train_iters

        with self.meter.paused():
            self.best.measure_again(self.engine, self.saver, self._measure_for_best)
        if self.step == 0:
            self.evaluation_pending = training.eval_at_start
            with self.meter.paused():
                self.diagnostics.log_graph()
            if is_save_step(self.config.checkpoint, 0) and not self.resumed:
                self._save()
        self._evaluate_if_due()  # `eval_at_start`, or an evaluation that the last attempt did not finish

        while self.step < last_step:
            # Take one optimizer step.
            data = self._fetch(loader, f"step {self.step + 1}")
            self.step += 1
            self._train_step(data)
            is_last = self.step == last_step
            self.evaluation_pending = is_last or self.step % training.eval_interval == 0 or self._tasks_are_due

            # Log, and give up on a run whose gradients stay non-finite.
            if is_last or self.step % self.config.logging.log_interval == 0:
                self._log_training_metrics()
            if self.nonfinite_streak >= training.max_nonfinite_steps:
                raise Halt(
                    f"the gradient was not finite in {self.nonfinite_streak} steps in a row, up to step {self.step}. "
                    "None of them changed the weights.\nLook at their batches with `deepy inspect`, or go back to an "
                    "earlier checkpoint with `iteration`, and set `skip_steps` or a lower learning rate."
                )

            # Save before evaluating, so that a job which is killed in an evaluation loses no training.
            exits = False
            if training.exit_interval and not is_last:
                exits = self.step % training.exit_interval == 0
            if is_last or self.saver.is_due(self.step, self.ranks):
                self._save(last=is_last, for_resume=exits)
            elif not exits and self._autosave_is_due():
                self._save(temporary=True, for_resume=True)

            self._evaluate_if_due()
            if exits:
                raise Halt  # `run` saves this step

    def _autosave_is_due(self) -> bool:
        """Return whether to write a temporary checkpoint now. All ranks get the same answer."""
        checkpoint = self.config.checkpoint
        if not (checkpoint.save and checkpoint.autosave) or checkpoint.checkpoint_minutes:
            return False
        # An autosave never makes training wait for an earlier save that is still being written.
        due, busy = self.ranks.any(self._clock.is_due(), self.saver.is_busy)
        if not due or busy:
            return False
        save = checkpoint.save
        if self._has_room_for_autosave(save):
            return True
        self._clock.record_save()
        self.say(f"warning: step {self.step} is not saved, since {save} has no room for it beside a later one.")
        return False

    def _has_room_for_autosave(self, save: str) -> bool:
        """Return whether the disk can hold this checkpoint and the next, which is written before this is deleted."""
        if is_url(save):
            return True
        # Every tensor is saved in fp32.
        own_bytes = sum(4 * part.count * len(part.tensors) for part in self.engine.state.fragments())
        size = sum(self.ranks.gather(own_bytes))
        # An earlier autosave already occupies the room of one of the two.
        needed = size if self._has_temporary_checkpoint else 2 * size
        try:
            disk = shutil.disk_usage(save)
        except OSError:
            disk = None  # the save will say what is wrong
        # Some mounts report no size at all.
        is_full = disk is not None and disk.total > 0 and disk.free < needed
        return not self.ranks.any(is_full)[0]

    def _fetch(self, loader: Iterator[StepData], what: str) -> StepData:
        """Return the next step's micro-batches. All ranks halt if any one is asked to stop, or cannot read its data."""
        self.heartbeat(what)
        data = None
        problem = None
        try:
            data = next(loader)
        except UserError as error:
            problem = str(error)
        must_halt = self.ranks.any(self.stop.requested or data is None)[0]
        if must_halt or data is None:
            problems = self.ranks.gather(problem)
            raise Halt(next(filter(None, problems), None))
        return data

    def _train_step(self, data: StepData) -> None:
        """Run the forward and backward passes and the optimizer's update, and record the result."""
        self.samples_consumed += self.plan.global_batch
        if _contains_step(self.config.training.skip_steps, self.step):
            self.skipped_steps += 1
            self.say(f"step {self.step} is skipped, as skip_steps asks")
            return
        seed_step(self.config.training.seed, self.step, self.engine.mesh)

        batches = data.batches
        truncated_to = None
        compile_stance: AbstractContextManager[Any] = nullcontext()
        if self._seq_length < self.data.train.seq_length:
            # Sequence length warmup. It runs eagerly, since each new length would trigger a recompilation.
            truncated_to = self._seq_length
            batches = [batch.cut(truncated_to) for batch in data.batches]
            if self.config.compute.compile:
                compile_stance = torch.compiler.set_stance("force_eager")
        with self.profiler.step(self.step), self.diagnostics.log_histograms(self.step), compile_stance:
            result = self.engine.train_step(batches, self.lr_scheduler.at(self.step))

        self.meter.add(result, data.counts)
        if result.router_stats:
            self.expert_load.add(result.router_stats)
        self.divergence.record_step(batches, result, self.samples_consumed, truncated_to)
        if self.reporter:
            self.reporter.advance(self.step)
        if result.applied:
            self.nonfinite_streak = 0
        else:
            self._count_nonfinite_step()

    @property
    def _seq_length(self) -> int:
        """This step's sequence length, which a curriculum may shorten."""
        curriculum = self.config.data.curriculum_learning
        full_length = self.data.train.seq_length
        if curriculum.enabled:
            return curriculum.length_at(self.step, full_length)
        return full_length

    def _count_nonfinite_step(self) -> None:
        """Count a step whose update was skipped.

        Overflows are normal under fp16 loss scaling, so they extend `nonfinite_streak` only at the minimum scale.
        """
        self.skipped_steps += 1
        scaler = self.engine.loss_scaler
        if scaler and scaler["cur_scale"] > self.config.compute.fp16.min_loss_scale:
            self.say(f"step {self.step} overflowed and is skipped; the loss scale is {scaler['cur_scale']:g}")
        else:
            self.say(f"warning: step {self.step} is skipped, because its gradient is not finite")
            self.nonfinite_streak += 1

    def _log_training_metrics(self) -> None:
        """Log the training metrics since the last record, at most once a step."""
        if self._logged_step == self.step:
            return
        self._logged_step = self.step
        values = self.meter.take() | self.expert_load.take() | self.diagnostics.parameter_norm()
        values["train/lr"] = self.lr_scheduler.at(self.step)
        full_length = self.data.train.seq_length
        values["train/tokens"] = self.samples_consumed * full_length
        curriculum = self.config.data.curriculum_learning
        if curriculum.enabled:
            values["train/tokens"] -= self.plan.global_batch * curriculum.skipped_positions(self.step, full_length)
            values["train/seq_length"] = self._seq_length
        values["train/skipped_steps"] = self.skipped_steps
        scaler = self.engine.loss_scaler
        if scaler:
            values["train/loss_scale"] = scaler["cur_scale"]
        self._log(values)

    def _evaluate_if_due(self) -> None:
        """Run validation and the lm-evaluation-harness tasks, and keep the checkpoint if it is the best so far."""
        if not self.evaluation_pending:
            return
        is_last = self.step == self.data.train_iters
        if is_last:
            self._fail_if_diverged()  # a run that restarts at its last step comes straight here
        with self.meter.paused():
            only_tasks_are_due = self._tasks_are_due and self.step % self.config.training.eval_interval != 0
            values = {}
            if is_last or not only_tasks_are_due:
                values = self._validate(is_last)
            if self.task_evaluator and (is_last or self._tasks_are_due):
                scores = self.task_evaluator.measure(self._should_stop_tasks)
                if scores is None:
                    raise Halt
                self._log(scores)
                values |= scores
        self._keep_if_best(values)
        self.evaluation_pending = False
        self.saver.mark_evaluation(self.step, due=False)

    def _validate(self, is_last: bool) -> dict[str, float]:
        """Log the validation metrics and return them. The last step also runs the test split."""
        training = self.config.training
        # Under `eval_moving_window`, the validation that ends the n-th interval reads window n - 1.
        intervals_done, steps_into_interval = divmod(self.step, training.eval_interval)
        ends_interval = steps_into_interval == 0
        window = intervals_done
        if ends_interval:
            window = max(intervals_done - 1, 0)
        values = self._evaluate_split("valid", window)
        if is_last and ends_interval and training.eval_moving_window:
            # GPT-NeoX closes with one more validation, whatever came before.
            values = self._evaluate_split("valid", intervals_done)
        self._log(self.expert_load.per_expert_loads())
        self.diagnostics.log_samples(self.step)
        if is_last:
            self._evaluate_split("test", 0)
            self.diagnostics.log_embeddings(self.step)
        return values

    def _evaluate_split(self, name: str, window: int) -> dict[str, float]:
        """Evaluate the `valid` or `test` split, if the run has it. Log the metrics and return them."""
        split = getattr(self.data, name)
        if split is None:
            return {}
        values = self.validator.measure(split, name, window, self._fetch)
        self._log(values)
        return values

    @property
    def _tasks_are_due(self) -> bool:
        interval = self.config.evaluation.eval_tasks_interval
        return interval is not None and self.step % interval == 0

    def _should_stop_tasks(self) -> bool:
        self.heartbeat(f"scoring step {self.step}")
        return self.ranks.any(self.stop.requested)[0]

    def _measure_for_best(self) -> Mapping[str, float]:
        """Evaluate the engine's weights on the group of metrics that `keep_best_checkpoint` names, without logging."""
        if self.task_evaluator and str(self.best.metric).startswith("eval/"):
            scores = self.task_evaluator.measure(self._should_stop_tasks)
            if scores is None:
                raise Halt
            return scores
        if self.data.valid is None:
            return {}
        return self.validator.measure(self.data.valid, "valid", 0, self._fetch)

    def _keep_if_best(self, values: Mapping[str, float]) -> None:
        """If `values` hold a new best, make sure that this step is saved, and record it in `best.json`."""
        higher_is_better = {f"valid/{metric}" for metric in self.engine.objective.higher_is_better}
        if self.task_evaluator:
            higher_is_better |= self.task_evaluator.higher_is_better
        try:
            if not self.best.is_new_best(values, higher_is_better):
                return
        except UserError as error:
            raise Halt(str(error)) from None
        if self.resumed and self.resumed.step == self.step:
            # These are the weights that the run resumed from, so their checkpoint exists.
            self.best.record(self.step, values, self.resumed.stretch, self.saver)
            return
        self._save()
        with self.meter.paused():
            if self.saver.has_saved(self.step):
                self.best.record(self.step, values, self.stretches[-1][1], self.saver)

    def _log(self, values: Mapping[str, float]) -> None:
        if self.reporter and values:
            self.reporter.record(self.step, values)

    def _save(self, last: bool = False, temporary: bool = False, for_resume: bool = False) -> None:
        """Check the weights for divergence, and write a checkpoint.

        The `last` save of a job blocks, and its failure fails the job. A `temporary` one is replaced by the next save.
        One that is written `for_resume` has the optimizer's state, even under `no_save_optim`.
        """
        with_optimizer = for_resume or not self.config.checkpoint.no_save_optim
        self.heartbeat(f"saving step {self.step}")
        with self.meter.paused():
            self.divergence.check_weights()
            self.saver.mark_evaluation(self.step, due=self.evaluation_pending)
            # Weights that look healthy in a streak of non-finite gradients may still be its cause, so earlier
            # checkpoints are not pruned.
            prune = self.divergence.diverged or not self.nonfinite_streak
            self.saver.save(self._progress(temporary), with_optimizer, last, prune)
        self._clock.record_save()
        self._has_temporary_checkpoint = temporary
        if last:
            self._fail_if_diverged()
        elif self.divergence.diverged:
            self.say(f"warning: {self.divergence.describe(self.step)} The last healthy checkpoint is kept.")

    def _fail_if_diverged(self) -> None:
        if self.divergence.diverged:
            raise UserError(f"{self.divergence.describe(self.step)}\n{self.saver.rollback_hint(self.step)}")

    def _progress(self, temporary: bool) -> Progress:
        """Return all that a checkpoint stores beside the tensors, so that a resumed run continues exactly."""
        balancer = self.engine.balancer
        return Progress(
            step=self.step,
            samples_consumed=self.samples_consumed,
            global_batch=self.plan.global_batch,
            optimizer_steps=self.engine.optimizer_steps,
            skipped_steps=self.skipped_steps,
            data_position=self.data.train.position_after(self.samples_consumed),
            loss_scaler=self.engine.loss_scaler,
            train_iters=self.data.train_iters,
            warmup=self.lr_scheduler.schedule.warmup,
            schedule_pace=self.lr_scheduler.pace,
            validation=self.data.validation_fingerprint,
            diverged=self.divergence.diverged,
            expert_choices=balancer.last_choices if balancer else None,
            risen=self.divergence.risen,
            losses=self.divergence.history.model_dump(mode="json"),
            temporary=temporary,
            stretches=self.stretches,
            began_from=self.began_from,
        )


def _contains_step(steps: tuple[int | tuple[int, int], ...], step: int) -> bool:
    """Return whether `steps` includes `step`. Each entry is a step number or an inclusive range."""
    for entry in steps:
        if isinstance(entry, int):
            if step == entry:
                return True
        elif entry[0] <= step <= entry[1]:
            return True
    return False

"""The training loop."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from megatron.checkpoint.stored import Progress
from megatron.config.batch import BatchPlan
from megatron.config.root import RunConfig
from megatron.data.loader import StepData
from megatron.data.splits import Splits
from megatron.engine.engine import Engine
from megatron.engine.schedule import learning_rate
from megatron.messages import UserError
from megatron.parallel.host_group import HostGroup
from megatron.parallel.randomness import seed_step
from megatron.run.launch.signals import StopRequest
from megatron.run.trainer.insight import Insight
from megatron.run.trainer.meter import Meter
from megatron.run.trainer.profiler import StepProfiler
from megatron.run.trainer.saver import Saver, is_save_step
from megatron.run.trainer.validation import held_out_losses
from megatron.tracking.reporter import Reporter


@dataclass
class Trainer:
    """Every rank runs the same loop. Only rank 0 has a reporter."""

    config: RunConfig
    plan: BatchPlan
    splits: Splits
    engine: Engine
    saver: Saver
    meter: Meter
    insight: Insight
    profiler: StepProfiler
    reporter: Reporter | None
    ranks: HostGroup
    stop: StopRequest
    say: Callable[[str], None]
    beat: Callable[[str], None]
    step: int
    samples_consumed: int
    skipped_steps: int
    nonfinite_streak: int = 0

    def run(self, loader: Iterator[StepData]) -> None:
        training, last_step = self.config.training, self.splits.train_iters
        if self.step == 0:
            with self.meter.paused():
                self._begin()
        while self.step < last_step:
            self.step += 1
            self._train_step(loader)
            stopping, timed = self.ranks.any(self.stop.requested, self.saver.time_is_up)
            stopping = stopping or bool(training.exit_interval and self.step % training.exit_interval == 0)
            if self.step % self.config.logging.log_interval == 0 or self.step == last_step or stopping:
                self._record_training()
            if self.step % training.eval_interval == 0:
                self._validate(self.step // training.eval_interval - 1)
            if self.step == last_step:
                break
            if stopping:
                self._save(last=True)
                self.say(f"stopped after step {self.step} of {last_step}; the same command goes on from there")
                return
            if timed or is_save_step(self.config.checkpoint, self.step):
                self._save()
        self._validate(last_step // training.eval_interval)
        self._save(last=True)
        self._evaluate("test", 0)
        self.insight.embeddings(self.step)

    def _begin(self) -> None:
        self.insight.graph()
        if self.config.training.eval_at_start:
            self._evaluate("valid", 0)
        if is_save_step(self.config.checkpoint, 0):
            self._save()

    def _train_step(self, loader: Iterator[StepData]) -> None:
        self.beat(f"step {self.step}")
        with self.meter.waiting_for_data():
            data = next(loader)
        self.samples_consumed += self.plan.global_batch
        if _is_listed(self.step, self.config.training.skip_steps):
            self.skipped_steps += 1
            self.say(f"step {self.step} is skipped, as skip_steps asks")
            return
        seed_step(self.config.training.seed, self.step, self.engine.mesh)
        with self.profiler.step(self.step), self.insight.histograms(self.step):
            result = self.engine.train_step(data.batches, self._learning_rate())
        self.meter.add(result, data.counts)
        if self.reporter:
            self.reporter.advance(self.step)
        if result.applied:
            self.nonfinite_streak = 0
        else:
            self._count_nonfinite_step()

    def _count_nonfinite_step(self) -> None:
        self.skipped_steps += 1
        scaler = self.engine.loss_scaler
        if scaler and scaler["cur_scale"] > self.config.compute.fp16.min_loss_scale:
            self.say(f"step {self.step} overflowed and is skipped; the loss scale is {scaler['cur_scale']:g}")
            return
        self.say(f"warning: step {self.step} is skipped, because its gradient is not finite")
        self.nonfinite_streak += 1
        if self.nonfinite_streak >= self.config.training.max_nonfinite_steps:
            self._record_training()
            # These weights may be the cause, so no earlier checkpoint makes way for them.
            self._save(last=True, prune=False)
            raise UserError(
                f"the gradient was not finite in {self.nonfinite_streak} steps in a row, up to step {self.step}. "
                "None of them changed the weights.\nLook at their batches with `deepy inspect`, or go back to an "
                "earlier checkpoint with `iteration`, and set `skip_steps` or a lower learning rate."
            )

    def _learning_rate(self) -> float:
        peak = self.config.optimizer.optimizer.params.lr
        return learning_rate(self.config.schedule, peak, self.splits.train_iters, self.step - 1)

    def _record_training(self) -> None:
        values = self.meter.take() | self.insight.parameter_norm()
        values["train/lr"] = self._learning_rate()
        values["train/tokens"] = self.samples_consumed * self.splits.train.rules.seq_length
        values["train/skipped_steps"] = self.skipped_steps
        if scaler := self.engine.loss_scaler:
            values["train/loss_scale"] = scaler["cur_scale"]
        self._record(values)

    def _validate(self, number: int) -> None:
        with self.meter.paused():
            self._evaluate("valid", number)
            self.insight.samples(self.step)

    def _evaluate(self, name: str, number: int) -> None:
        """Each evaluation reads the next batches of its split, so its number says where it begins."""
        split, training = getattr(self.splits, name), self.config.training
        if split is not None:
            steps = range(number * training.eval_iters, (number + 1) * training.eval_iters)
            buckets = training.eval_position_buckets
            self._record(held_out_losses(self.engine, split, name, self.plan, steps, buckets, self.beat))

    def _record(self, values: Mapping[str, float]) -> None:
        if self.reporter and values:
            self.reporter.record(self.step, values)

    def _save(self, last: bool = False, prune: bool = True) -> None:
        self.beat(f"saving step {self.step}")
        progress = Progress(
            step=self.step,
            samples_consumed=self.samples_consumed,
            global_batch=self.plan.global_batch,
            optimizer_steps=self.engine.optimizer_steps,
            skipped_steps=self.skipped_steps,
            data_position=self.splits.train.position_after(self.samples_consumed).to_json(),
            loss_scaler=self.engine.loss_scaler,
        )
        with self.meter.paused():
            self.saver.save(progress, last, prune)


def _is_listed(step: int, steps: tuple[int | tuple[int, int], ...]) -> bool:
    return any(step == entry if isinstance(entry, int) else entry[0] <= step <= entry[1] for entry in steps)

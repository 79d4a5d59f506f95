"""The learning rates of one run, which may go on from a checkpoint that was trained on another schedule.

The step at which a run ends, where the config gives a cooldown or a number of tokens.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from megatron.config.build import RunConfig
from megatron.config.errors import Report
from megatron.config.loading import Settings
from megatron.config.schema.training import ScheduleConfig, TrainingConfig, decay_steps, learning_rate, warmup_steps
from megatron.messages import UserError
from megatron.plan.continuation import (
    RATE_KEYS,
    changed_settings,
    planned_steps,
    stored_peak,
    stored_schedule,
    with_peak,
)

if TYPE_CHECKING:
    from megatron.checkpoint.format import Progress
    from megatron.checkpoint.stored import StoredModel


# A rate that leaves its old course by more than this share has jumped.
_JUMP = 0.05
# The presets decay to about this share of their peak.
_FLOOR_SHARE = 0.1


class Pace(NamedTuple):
    """Where a run stands in a schedule that was laid out for another batch size."""

    schedule_steps: int
    """The length of that schedule."""
    step: int
    position: float
    """The schedule's steps that were done after the run's `step`."""
    speed: float
    """The schedule's steps in each of the run's."""


@dataclass(frozen=True)
class LRScheduler:
    schedule: ScheduleConfig
    peak: float
    train_iters: int
    pace: Pace | None = None

    def at(self, step: int) -> float:
        return learning_rate(self.schedule, self.peak, self.schedule_steps, self._position(step - 1))

    @property
    def schedule_steps(self) -> int:
        return self.pace.schedule_steps if self.pace else self.train_iters

    @property
    def decay_steps(self) -> int:
        return decay_steps(self.schedule, self.schedule_steps)

    @property
    def warmup_steps(self) -> float:
        return warmup_steps(self.schedule, self.schedule_steps)

    def ending_at(self, train_iters: int, step: int) -> "LRScheduler":
        """What is left of this schedule after `step`, spread over the steps up to `train_iters`."""
        if train_iters == self.train_iters:
            return self
        position = self._position(step)
        speed = (self.schedule_steps - position) / max(train_iters - step, 1)
        return replace(self, train_iters=train_iters, pace=Pace(self.schedule_steps, step, position, speed))

    def _position(self, steps_done: int) -> float:
        if self.pace is None:
            return steps_done
        return self.pace.position + (steps_done - self.pace.step) * self.pace.speed

    def with_warmup(self, share: float) -> "LRScheduler":
        return replace(self, schedule=self.schedule.model_copy(update={"warmup": share}))

    def jumps_from(self, before: "LRScheduler", step: int) -> bool:
        """Whether the step after `step` has a rate that is neither about the last one, nor what was to come."""
        course = (before.at(step), before.at(step + 1))
        return not min(course) * (1 - _JUMP) <= self.at(step + 1) <= max(course) * (1 + _JUMP)


def stored_lr_scheduler(stored: "StoredModel | None") -> LRScheduler | None:
    """Those that the checkpoint was trained with, if it tells."""
    if not (stored and stored.progress and (steps := planned_steps(stored))):
        return None
    pace = Pace(*stored.progress.schedule_pace) if stored.progress.schedule_pace else None
    rates = LRScheduler(stored_schedule(stored), stored_peak(stored, 0.0), steps, pace)
    return rates if stored.progress.warmup is None else rates.with_warmup(stored.progress.warmup)


def floor_default(config: RunConfig, settings: Settings, before: "StoredModel | None") -> dict[str, float]:
    """A lower `min_lr`, where `--set` or an extending file has put the peak below the one that was meant for another.

    `before` is the checkpoint that the run goes on from.
    """
    params = config.optimizer.optimizer.params
    floor = config.schedule.min_lr
    precedence = Report(settings.origins, settings.extended).precedence
    peak_key = "lr" if "lr" in settings.values else "optimizer.params.lr"
    if floor <= params.lr or "lr" not in params.model_fields_set or precedence(peak_key) <= precedence("min_lr"):
        return {}
    if before is not None and (config.schedule.cooldown_iters or stored_peak(before, math.nan) == params.lr):
        return {"min_lr": min(floor, stored_schedule(before).min_lr)}
    return {"min_lr": float(f"{params.lr * _FLOOR_SHARE:.3g}")}


def build_lr_scheduler(config: RunConfig, train_iters: int, continued: "StoredModel | None") -> LRScheduler:
    rates = LRScheduler(config.schedule, config.optimizer.optimizer.params.lr, train_iters)
    before = stored_lr_scheduler(continued)
    if not (continued and continued.progress and before) or config.schedule.override_lr_scheduler:
        return rates
    if _is_laid_out_in_data(config, continued) and train_iters > continued.progress.step:
        return before.ending_at(train_iters, continued.progress.step)
    if config.schedule.use_checkpoint_lr_scheduler and before.pace:
        return replace(before, train_iters=train_iters)
    asked = stored_schedule(continued)
    # `warmup` is a share of the run, so a longer run would be thrown back in it. It keeps its length instead.
    warms_up_again = 0 < continued.progress.step < rates.warmup_steps and before.warmup_steps < rates.warmup_steps
    same_share = asked.warmup == rates.schedule.warmup and asked.warmup_iters is rates.schedule.warmup_iters is None
    if same_share and (warms_up_again or before.schedule.warmup != asked.warmup):
        # The ratio first, so that an unchanged length gives the same share to the last bit.
        rates = rates.with_warmup(min(before.schedule.warmup * (before.decay_steps / rates.decay_steps), asked.warmup))
    return rates


def _is_laid_out_in_data(config: RunConfig, continued: "StoredModel") -> bool:
    """Whether the schedule is the checkpoint's, and spans tokens or epochs, whose steps follow from the batch size."""
    if config.training.train_iters or config.schedule.lr_decay_iters:
        return False
    return RATE_KEYS.isdisjoint(changed_settings(config, continued))


def resolve_train_iters(config: RunConfig, progress: "Progress | None", global_batch: int) -> TrainingConfig:
    """With `train_tokens` as `train_iters`. It counts the samples read so far, whatever their batch size was."""
    training, length = config.training, config.data.seq_length
    if not (training.train_tokens and length):
        return training
    step, samples = (progress.step, progress.samples_consumed) if progress else (0, 0)
    steps_left = -((samples * length - training.train_tokens) // (global_batch * length))
    return training.model_copy(update={"train_iters": max(step + steps_left, 1), "train_tokens": None})


def resolve_cooldown(config: RunConfig, stored: "StoredModel | None", resuming: bool, notices: list[str]) -> RunConfig:
    """With the schedule and the length that `cooldown_iters` stands for. Its checkpoints then hold those."""
    steps, floor = config.schedule.cooldown_iters or 0, config.schedule.min_lr
    before = stored_lr_scheduler(stored)
    if not (before and stored and stored.progress and stored.progress.data_position):
        raise UserError(
            "`cooldown_iters` goes on from a checkpoint that Deepy has trained. Name its run in `load`, "
            "without `finetune`."
        )
    start = stored.progress.step
    if resuming and before.schedule.cooldown_iters:
        start = before.train_iters - before.schedule.cooldown_iters
        rate = before.peak
    else:
        rate = before.at(start + 1)
    if rate == 0:
        raise UserError(
            f"the learning rate of {stored.source} has already fallen to 0, so there is nothing to cool down.\n"
            "If the run kept a step from before the end of its decay, name that with `iteration`. To train on from "
            "these weights, take `cooldown_iters` out, and set `finetune: true` and a new `save`."
        )
    if rate <= floor:
        raise UserError(
            f"the learning rate of {stored.source} is {rate:.3g}, so it cannot fall to `min_lr` {floor:g}. "
            "Choose an earlier step with `iteration`, or lower `min_lr`."
        )
    end = start + steps
    notices.append(
        f"cooling down: the rate falls from the checkpoint's {rate:.3g} after step {start} to {floor:g} after step "
        f"{end}. The config's own peak rate, schedule and length are not used."
    )
    schedule = ScheduleConfig(
        lr_decay_style="wsd",
        wsd_decay_fraction=steps / end,
        warmup=0,
        min_lr=floor,
        cooldown_iters=steps,
        override_lr_scheduler=config.schedule.override_lr_scheduler,
    )
    training = config.training.model_copy(update={"train_iters": end, "train_epochs": None, "train_tokens": None})
    return with_peak(config, rate).model_copy(update={"schedule": schedule, "training": training})


def starts_cooldown(config: RunConfig, progress: "Progress | None") -> bool:
    steps = config.schedule.cooldown_iters
    return bool(steps and progress and progress.step + steps == config.training.train_iters)

"""The learning rate and the length of a run, which may continue from a checkpoint that had another schedule.

The schedule's formulas are in `megatron.config`. This module fits them to the run's history:

- a run that is made longer keeps the length of its warm-up;
- a run of so many tokens or epochs keeps its place in the schedule when the batch size changes;
- `cooldown_iters` decays from the rate that the checkpoint had reached.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from megatron.checkpoint.format import Progress
from megatron.config.schema.run import RunConfig
from megatron.config.schema.training import ScheduleConfig, TrainingConfig, decay_steps, learning_rate, warmup_steps
from megatron.messages import UserError
from megatron.plan.continuation import RATE_KEYS, changed_settings

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel

_SCHEDULE_KEYS = tuple(key for key in ScheduleConfig.model_fields if key in RATE_KEYS)
# A rate that leaves its old schedule by more than this fraction has jumped.
_JUMP_TOLERANCE = 0.05


class Pace(NamedTuple):
    """Maps a run's steps onto a schedule that was made for another batch size. Checkpoints store it as a list."""

    schedule_steps: int
    """The length of that schedule."""
    step: int
    """The run's step at which the batch size changed."""
    position: float
    """The schedule's steps that were done by then."""
    speed: float
    """The schedule's steps for each later step of the run."""


@dataclass(frozen=True)
class LRScheduler:
    """The learning rate as a pure function of the step."""

    schedule: ScheduleConfig
    peak: float
    train_iters: int
    pace: Pace | None = None

    def at(self, step: int) -> float:
        """Return the rate of a step. Steps count from 1."""
        return learning_rate(self.schedule, self.peak, self.schedule_steps, self._position(step - 1))

    @property
    def schedule_steps(self) -> int:
        if self.pace:
            return self.pace.schedule_steps
        return self.train_iters

    @property
    def decay_steps(self) -> int:
        return decay_steps(self.schedule, self.schedule_steps)

    @property
    def warmup_steps(self) -> float:
        return warmup_steps(self.schedule, self.schedule_steps)

    def ending_at(self, train_iters: int, step: int) -> "LRScheduler":
        """Return a scheduler that spreads what is left after `step` over the steps up to `train_iters`."""
        if train_iters == self.train_iters:
            return self
        position = self._position(step)
        speed = (self.schedule_steps - position) / max(train_iters - step, 1)
        return replace(self, train_iters=train_iters, pace=Pace(self.schedule_steps, step, position, speed))

    def with_warmup(self, fraction: float) -> "LRScheduler":
        return replace(self, schedule=self.schedule.model_copy(update={"warmup": fraction}))

    def jumps_from(self, previous: "LRScheduler", step: int) -> bool:
        """Return whether the rate after `step` is far from both the last rate of `previous` and its next one."""
        old_rates = (previous.at(step), previous.at(step + 1))
        lowest = min(old_rates) * (1 - _JUMP_TOLERANCE)
        highest = max(old_rates) * (1 + _JUMP_TOLERANCE)
        return not lowest <= self.at(step + 1) <= highest

    def _position(self, steps_done: int) -> float:
        if self.pace is None:
            return steps_done
        return self.pace.position + (steps_done - self.pace.step) * self.pace.speed


def build_lr_scheduler(config: RunConfig, train_iters: int, continued: "StoredModel | None") -> LRScheduler:
    """Return the scheduler for a run of `train_iters` steps, which may continue from the checkpoint `continued`."""
    scheduler = LRScheduler(config.schedule, config.optimizer.optimizer.params.lr, train_iters)
    previous = stored_lr_scheduler(continued)
    if not (continued and continued.progress and previous) or config.schedule.override_lr_scheduler:
        return scheduler
    step = continued.progress.step
    if _keeps_schedule_in_tokens(config, continued) and train_iters > step:
        return previous.ending_at(train_iters, step)
    if config.schedule.use_checkpoint_lr_scheduler and previous.pace:
        return replace(previous, train_iters=train_iters)

    # `warmup` is a fraction of the run, so a longer run could find itself back in the warm-up. If the user has not
    # changed the key, the warm-up keeps its number of steps instead.
    configured = stored_schedule(continued)
    is_same_fraction = (
        configured.warmup == config.schedule.warmup
        and configured.warmup_iters is None
        and config.schedule.warmup_iters is None
    )
    warms_up_again = 0 < step < scheduler.warmup_steps and previous.warmup_steps < scheduler.warmup_steps
    was_extended_before = previous.schedule.warmup != configured.warmup
    if is_same_fraction and (warms_up_again or was_extended_before):
        # The ratio comes first, so that an unchanged length gives the same fraction to the last bit.
        ratio = previous.decay_steps / scheduler.decay_steps
        return scheduler.with_warmup(min(previous.schedule.warmup * ratio, configured.warmup))
    return scheduler


def _keeps_schedule_in_tokens(config: RunConfig, continued: "StoredModel") -> bool:
    """Return whether the schedule is unchanged and spans tokens or epochs, so that its steps depend on the batch."""
    if config.training.train_iters or config.schedule.lr_decay_iters:
        return False
    return RATE_KEYS.isdisjoint(changed_settings(config, continued))


def resolve_train_iters(config: RunConfig, progress: Progress | None, global_batch: int) -> TrainingConfig:
    """Return the training section with `train_tokens` converted to `train_iters`.

    The samples that are already consumed count, whatever their batch size was.
    """
    training = config.training
    seq_length = config.data.seq_length
    if not (training.train_tokens and seq_length):
        return training
    step = 0
    tokens_left = training.train_tokens
    if progress:
        step = progress.step
        tokens_left -= progress.samples_consumed * seq_length
    steps_left = -(-tokens_left // (global_batch * seq_length))  # rounded up
    return training.model_copy(update={"train_iters": max(step + steps_left, 1), "train_tokens": None})


def resolve_cooldown(
    config: RunConfig, continued: "StoredModel | None", resuming: bool, notices: list[str]
) -> RunConfig:
    """Return the config with the schedule and length that `cooldown_iters` stands for.

    A cooldown is the decay phase of a warmup-stable-decay (WSD) schedule, whose peak is the checkpoint's rate. The
    cooldown's own checkpoints store that schedule, so it can be resumed.
    """
    cooldown_steps = config.schedule.cooldown_iters or 0
    min_lr = config.schedule.min_lr
    previous = stored_lr_scheduler(continued)
    if not (previous and continued and continued.progress and continued.progress.data_position):
        raise UserError(
            "`cooldown_iters` goes on from a checkpoint that Deepy has trained. Name its run in `load`, "
            "without `finetune`."
        )
    if resuming and previous.schedule.cooldown_iters:  # the cooldown has already begun
        start = previous.train_iters - previous.schedule.cooldown_iters
        start_lr = previous.peak
    else:
        start = continued.progress.step
        start_lr = previous.at(start + 1)
    if start_lr == 0:
        raise UserError(
            f"the learning rate of {continued.source} has already fallen to 0, so there is nothing to cool down.\n"
            "If the run kept a step from before the end of its decay, name that with `iteration`. To train on from "
            "these weights, take `cooldown_iters` out, and set `finetune: true` and a new `save`."
        )
    if start_lr <= min_lr:
        raise UserError(
            f"the learning rate of {continued.source} is {start_lr:.3g}, so it cannot fall to `min_lr` {min_lr:g}. "
            "Choose an earlier step with `iteration`, or lower `min_lr`."
        )

    end = start + cooldown_steps
    notices.append(
        f"cooling down: the rate falls from the checkpoint's {start_lr:.3g} after step {start} to {min_lr:g} after "
        f"step {end}. The config's own peak rate, schedule and length are not used."
    )
    schedule = ScheduleConfig(
        lr_decay_style="wsd",
        wsd_decay_fraction=cooldown_steps / end,
        warmup=0,
        min_lr=min_lr,
        cooldown_iters=cooldown_steps,
        override_lr_scheduler=config.schedule.override_lr_scheduler,
    )
    training = config.training.model_copy(update={"train_iters": end, "train_epochs": None, "train_tokens": None})
    return with_peak_lr(config, start_lr).model_copy(update={"schedule": schedule, "training": training})


def starts_cooldown(config: RunConfig, progress: Progress | None) -> bool:
    """Return whether the next step is the first of a cooldown. `config` must have been through `resolve_cooldown`."""
    steps = config.schedule.cooldown_iters
    return bool(steps and progress and progress.step + steps == config.training.train_iters)


def with_peak_lr(config: RunConfig, lr: float) -> RunConfig:
    """Return the config with `optimizer.params.lr` replaced."""
    block = config.optimizer.optimizer
    block = block.model_copy(update={"params": block.params.model_copy(update={"lr": lr})})
    return config.model_copy(update={"optimizer": config.optimizer.model_copy(update={"optimizer": block})})


# The schedule that a checkpoint was trained with


def with_stored_schedule(config: RunConfig, stored: "StoredModel") -> RunConfig:
    """Return the config with the checkpoint's schedule and peak rate, for `use_checkpoint_lr_scheduler`."""
    values = _stored_schedule_values(stored)
    steps = planned_steps(stored)
    if steps and not values.get("lr_decay_iters"):  # the decay must end where it did, however long this run is
        values["lr_decay_iters"] = max(int(steps * (values.get("lr_decay_fraction") or 1)), 1)
    schedule = config.schedule.model_copy(update={"warmup_iters": None, **values, "cooldown_iters": None})
    config = with_peak_lr(config, stored_peak_lr(stored, config.optimizer.optimizer.params.lr))
    return config.model_copy(update={"schedule": schedule})


def stored_lr_scheduler(stored: "StoredModel | None") -> LRScheduler | None:
    """Return the scheduler that the checkpoint was trained with, or None if it does not record one."""
    if not (stored and stored.progress):
        return None
    steps = planned_steps(stored)
    if not steps:
        return None
    progress = stored.progress
    pace = None
    if progress.schedule_pace:
        pace = Pace(*progress.schedule_pace)
    scheduler = LRScheduler(stored_schedule(stored), stored_peak_lr(stored, 0.0), steps, pace)
    if progress.warmup is not None:
        scheduler = scheduler.with_warmup(progress.warmup)
    return scheduler


def stored_schedule(stored: "StoredModel") -> ScheduleConfig:
    """Return the schedule as the checkpoint's config stated it."""
    return ScheduleConfig(**_stored_schedule_values(stored))


def stored_peak_lr(stored: "StoredModel", default: float) -> float:
    optimizer = dict(stored.settings.get("optimizer") or {})
    return float(optimizer.get("params", {}).get("lr", default))


def planned_steps(stored: "StoredModel") -> int | None:
    """Return the number of steps that the checkpoint's run was planned for, if it is known."""
    return (stored.progress and stored.progress.train_iters) or stored.settings.get("train_iters")


def _stored_schedule_values(stored: "StoredModel") -> dict[str, Any]:
    return {key: stored.settings[key] for key in _SCHEDULE_KEYS if key in stored.settings}

"""The step at which a run ends, where the config gives a cooldown or a number of tokens."""

from typing import TYPE_CHECKING

from megatron.config.optimizer import ScheduleConfig
from megatron.config.root import RunConfig
from megatron.config.training import TrainingConfig
from megatron.messages import UserError
from megatron.plan.continuation import with_peak
from megatron.plan.rates import stored_rates

if TYPE_CHECKING:
    from megatron.checkpoint import Progress, StoredModel


def in_steps(config: RunConfig, progress: "Progress | None", global_batch: int) -> TrainingConfig:
    """With `train_tokens` as `train_iters`. It counts the samples read so far, whatever their batch size was."""
    training, length = config.training, config.data.seq_length
    if not (training.train_tokens and length):
        return training
    step, samples = (progress.step, progress.samples_consumed) if progress else (0, 0)
    steps_left = -((samples * length - training.train_tokens) // (global_batch * length))
    return training.model_copy(update={"train_iters": max(step + steps_left, 1), "train_tokens": None})


def as_cooldown(config: RunConfig, stored: "StoredModel | None", resuming: bool, notices: list[str]) -> RunConfig:
    """With the schedule and the length that `cooldown_iters` stands for. Its checkpoints then hold those."""
    steps, floor = config.schedule.cooldown_iters or 0, config.schedule.min_lr
    before = stored_rates(stored)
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

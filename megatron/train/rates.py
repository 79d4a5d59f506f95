"""The learning rates of one run, which may go on from a checkpoint that was trained on another schedule."""

import math
from dataclasses import dataclass, replace

from megatron.checkpoint.stored import StoredModel
from megatron.config.optimizer import ScheduleConfig
from megatron.config.root import RunConfig
from megatron.config.schedule import decay_steps, learning_rate, warmup_steps
from megatron.messages import notice
from megatron.plan.continuation import planned_steps, stored_peak, stored_schedule


@dataclass(frozen=True)
class Rates:
    schedule: ScheduleConfig
    peak: float
    train_iters: int

    def at(self, step: int) -> float:
        return learning_rate(self.schedule, self.peak, self.train_iters, step - 1)

    @property
    def decay_steps(self) -> int:
        return decay_steps(self.schedule, self.train_iters)

    @property
    def warmup_steps(self) -> float:
        return warmup_steps(self.schedule, self.train_iters)

    def with_warmup(self, share: float) -> "Rates":
        return replace(self, schedule=self.schedule.model_copy(update={"warmup": share}))


def plan_rates(config: RunConfig, train_iters: int, continued: StoredModel | None) -> Rates:
    rates = Rates(config.schedule, config.optimizer.optimizer.params.lr, train_iters)
    if rates.warmup_steps > train_iters and config.schedule.warmup_iters:
        notice(f"`warmup_iters` is {rates.warmup_steps:g}, so the run ends at step {train_iters} while it warms up.")
    steps_before = planned_steps(continued) if continued else None
    if not (continued and continued.progress and steps_before) or config.schedule.override_lr_scheduler:
        return rates
    step, share = continued.progress.step, continued.progress.warmup
    asked = stored_schedule(continued)
    before = Rates(asked, stored_peak(continued, rates.peak), steps_before)
    before = before if share is None else before.with_warmup(share)
    # `warmup` is a share of the run, so a longer run would be thrown back in it. It keeps its length instead.
    warms_up_again = 0 < step < rates.warmup_steps and before.warmup_steps < rates.warmup_steps
    same_share = asked.warmup == rates.schedule.warmup and asked.warmup_iters is rates.schedule.warmup_iters is None
    if same_share and (warms_up_again or before.schedule.warmup != asked.warmup):
        # The ratio first, so that an unchanged length gives the same share to the last bit.
        rates = rates.with_warmup(min(before.schedule.warmup * (before.decay_steps / rates.decay_steps), asked.warmup))
    if 0 < step < train_iters and not all(
        math.isclose(before.at(later), rates.at(later)) for later in (step + 1, train_iters)
    ):
        notice(_describe_change(before, rates, step))
    return rates


def _describe_change(before: Rates, rates: Rates, step: int) -> str:
    coming = " and ".join(f"{rates.at(later):.3g} at step {later}" for later in sorted({step + 1, rates.train_iters}))
    text = (
        f"the learning rate was {before.at(step):.3g} at step {step}. On the config's schedule it is {coming}. "
        "`use_checkpoint_lr_scheduler: true` keeps the old schedule."
    )
    if before.at(step) == rates.peak > rates.at(step + 1) and step < rates.decay_steps:
        text += f" To fall from here with no jump, set `cooldown_iters: {rates.decay_steps - step}`."
    return text

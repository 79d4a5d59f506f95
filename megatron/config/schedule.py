"""The learning rate, as a function of the step alone."""

import math

from megatron.config.optimizer import ScheduleConfig


def decay_steps(schedule: ScheduleConfig, train_iters: int) -> int:
    fraction = 1 if schedule.lr_decay_fraction is None else schedule.lr_decay_fraction
    return max(schedule.lr_decay_iters or int(train_iters * fraction), 1)


def warmup_steps(schedule: ScheduleConfig, train_iters: int) -> float:
    steps = schedule.warmup_iters
    return schedule.warmup * decay_steps(schedule, train_iters) if steps is None else steps


def learning_rate(schedule: ScheduleConfig, peak: float, train_iters: int, steps_done: float) -> float:
    """The rate of step `steps_done + 1`."""
    decay_end = decay_steps(schedule, train_iters)
    warmup_end = warmup_steps(schedule, train_iters)
    if warmup_end > 0 and steps_done <= warmup_end:
        return peak * min(max(steps_done, 1) / warmup_end, 1)
    progress = min((steps_done - warmup_end) / (decay_end - warmup_end), 1) if decay_end > warmup_end else 1
    floor = schedule.min_lr
    if schedule.lr_decay_style == "wsd":
        left = max(1 - steps_done / decay_end, 0)
        height = min(left / schedule.wsd_decay_fraction, 1) if schedule.wsd_decay_fraction else float(left > 0)
        return floor + (peak - floor) * height
    shapes = {
        "constant": peak,
        "linear": peak * (1 - progress),
        "cosine": floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2,
        "exponential": peak * math.exp(-0.693 * progress),
    }
    return max(shapes[schedule.lr_decay_style], floor)

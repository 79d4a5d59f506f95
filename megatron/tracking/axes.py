"""Puts a run's curves on an axis of tokens or time, and smooths them."""

import math
from collections.abc import Mapping

import numpy as np

from megatron.messages import UserError
from megatron.tracking.metrics_file import Curves

Curve = Mapping[float, float]
LABELS = {"step": "step", "tokens": "tokens", "time": "seconds of training"}
_SOURCES = {"tokens": "train/tokens", "time": "train/step_seconds"}


def against(axis: str, curves: Curves, label: str, start: int = 0) -> dict[str, Curve]:
    """The curves with `axis` in place of the step. `start` is the step at which the run's own clock begins."""
    if axis == "step":
        return {name: dict(curve.items()) for name, curve in curves.items()}
    source = curves.get(_SOURCES[axis])
    if not source:
        raise UserError(f"{label} has not recorded {_SOURCES[axis]}, which that axis needs. Use --x step.")
    steps, values = (np.array(column) for column in zip(*sorted(source.items()), strict=True))
    first_step = 0
    if axis == "time":
        # Each record has the mean seconds of the steps since the record before.
        values = np.cumsum(values * np.diff(steps, prepend=start))
        first_step = start
    steps = np.append(first_step, steps)
    values = np.append(0, values)
    # Steps between two records are interpolated, and those after the last are extrapolated at its pace.
    pace = (values[-1] - values[-2]) / max(steps[-1] - steps[-2], 1)

    def place(step: int) -> float:
        return float(np.interp(step, steps, values) + pace * max(step - steps[-1], 0))

    return {name: {place(step): value for step, value in curve.items()} for name, curve in curves.items()}


def smoothed(curve: Curve, weight: float) -> Curve:
    """A bias-corrected exponential moving average. A value that is not finite stays as it is."""
    total = 0.0
    count = 0.0
    result = {}
    for place, value in sorted(curve.items()):
        if math.isfinite(value):
            total = weight * total + value
            count = weight * count + 1
            result[place] = total / count
        else:
            result[place] = value
    return result

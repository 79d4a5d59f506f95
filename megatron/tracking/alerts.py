"""Warnings drawn from a run's metrics: a loss spike, overfitting, a slow data loader and MoE routing collapse."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

# A loss spike: the loss exceeds the median of the last _SPIKE_HISTORY records by a fraction of that median, by a
# multiple of the noise in the last _SPIKE_WINDOW records, and by a minimum amount.
_SPIKE_WINDOW = 20
_SPIKE_HISTORY = 5
_SPIKE_RISE = 0.1
_SPIKE_DEVIATIONS = 10
_SPIKE_MIN_JUMP = 0.05
# Overfitting: the last two validation losses lie this share above the best, while the training loss has fallen.
_OVERFIT_RISE = 0.01
# A slow loader: in several records in a row, this share of the time goes on waiting for data.
_DATA_WAIT_SHARE = 0.2
_DATA_WAIT_RECORDS = 3
# Routing collapse: in several records in a row, this share of a layer's experts is idle.
_COLLAPSED_SHARE = 0.25
_COLLAPSED_RECORDS = 3
IDLE_LOAD = 0.1  # an expert is idle below this fraction of an even share of the tokens

# A check returns its warning, None once the cause has gone, or _UNCHANGED in between. This hysteresis stops flicker.
_UNCHANGED = ""


class _Validation(NamedTuple):
    step: int
    loss: float
    train_loss: float
    """The mean since the validation before."""


class Alerts:
    """Watches a run's records. Each warning comes once, and again only after its cause has gone away."""

    def __init__(self, on_gpu: bool) -> None:
        self._device = "GPU" if on_gpu else "model"
        self._losses: deque[tuple[int, float]] = deque(maxlen=_SPIKE_WINDOW)
        self._losses_since_validation: list[float] = []
        self._validations: list[_Validation] = []
        self._waits: deque[float] = deque(maxlen=_DATA_WAIT_RECORDS)
        self._idle_shares: deque[float] = deque(maxlen=_COLLAPSED_RECORDS)
        self._active: set[str] = set()

    def check(self, step: int, values: Mapping[str, float]) -> list[str]:
        """Take in a record, and return the new warnings."""
        checks = {
            "train/loss": self._check_spike,
            "valid/loss": self._check_overfitting,
            "train/data_wait_share": self._check_data_wait,
            "experts/idle_share": self._check_collapse,
        }
        warnings = []
        for name, check in checks.items():
            if not math.isfinite(values.get(name, math.nan)):
                continue
            warning = check(step, values[name])
            if warning is None:
                self._active.discard(name)
            elif warning and name not in self._active:
                self._active.add(name)
                warnings.append(warning)
        return warnings

    def _check_spike(self, step: int, loss: float) -> str | None:
        earlier = list(self._losses)
        self._losses.append((step, loss))
        self._losses_since_validation.append(loss)
        if len(earlier) < _SPIKE_HISTORY:
            return None
        losses = [value for _, value in earlier]
        baseline = statistics.median(losses[-_SPIKE_HISTORY:])
        # Second differences measure the noise and leave out a steady fall.
        noise = statistics.median(abs(losses[i - 2] - 2 * losses[i - 1] + losses[i]) / 2 for i in range(2, len(losses)))
        if loss - baseline <= max(_SPIKE_RISE * baseline, _SPIKE_DEVIATIONS * noise, _SPIKE_MIN_JUMP):
            return None
        return (
            f"the loss jumped from about {baseline:.3f} to {loss:.3f} between steps {earlier[-1][0]} and {step}. "
            "If it stays up, resume from an earlier checkpoint (`iteration`) with `skip_steps` or a lower `lr`."
        )

    def _check_overfitting(self, step: int, loss: float) -> str | None:
        if not self._losses_since_validation:
            return _UNCHANGED
        self._validations.append(_Validation(step, loss, statistics.fmean(self._losses_since_validation)))
        self._losses_since_validation.clear()
        best = min(self._validations, key=lambda validation: validation.loss)
        if best.step == step:
            return None
        threshold = best.loss * (1 + _OVERFIT_RISE)
        recent = self._validations[-2:]
        if not all(other.loss > threshold and other.train_loss < best.train_loss for other in recent):
            return _UNCHANGED
        return (
            f"validation loss has risen from {best.loss:.3f} at step {best.step} to {loss:.3f} "
            "while training loss fell. The model is probably memorising its data: add data, train for fewer steps, "
            "or use an earlier checkpoint."
        )

    def _check_data_wait(self, step: int, share: float) -> str | None:
        self._waits.append(share)
        if len(self._waits) < _DATA_WAIT_RECORDS or min(self._waits) < _DATA_WAIT_SHARE:
            if max(self._waits) < _DATA_WAIT_SHARE / 2:
                return None
            return _UNCHANGED
        return (
            f"the {self._device} waits for data {statistics.fmean(self._waits):.0%} of the time. "
            "Raise `num_workers`, or move the datasets to a faster disk."
        )

    def _check_collapse(self, step: int, share: float) -> str | None:
        self._idle_shares.append(share)
        if len(self._idle_shares) < _COLLAPSED_RECORDS or min(self._idle_shares) < _COLLAPSED_SHARE:
            if max(self._idle_shares) < _COLLAPSED_SHARE / 2:
                return None
            return _UNCHANGED
        return (
            f"routing has collapsed: {share:.0%} of one layer's experts get under {IDLE_LOAD:.0%} of their share of "
            "the tokens. Raise `moe_loss_coeff`, or `moe_bias_update_rate` if a bias balances them."
        )

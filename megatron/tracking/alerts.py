"""Warnings drawn from a run's metrics: a loss spike, overfitting, a slow data loader and MoE routing collapse."""

import math
import statistics
from collections import deque
from collections.abc import Mapping

_SPIKE_WINDOW = 20
_SPIKE_HISTORY = 5
_SPIKE_RISE = 0.1
_SPIKE_DEVIATIONS = 10
_OVERFIT_RISE = 0.01
_STARVED_SHARE = 0.2
_STARVED_RECORDS = 3
IDLE_LOAD = 0.1  # of an expert's even share
_COLLAPSED_SHARE = 0.25
_COLLAPSED_RECORDS = 3


class Alerts:
    """Each warning comes once, and again only after its cause has gone away."""

    def __init__(self, on_gpu: bool) -> None:
        self._device = "GPU" if on_gpu else "model"
        self._losses: deque[tuple[int, float]] = deque(maxlen=_SPIKE_WINDOW)
        self._losses_since_validation: list[float] = []
        # The step, the validation loss, and the mean training loss since the validation before.
        self._validations: list[tuple[int, float, float]] = []
        self._waits: deque[float] = deque(maxlen=_STARVED_RECORDS)
        self._idle_shares: deque[float] = deque(maxlen=_COLLAPSED_RECORDS)
        self._active: set[str] = set()

    def check(self, step: int, values: Mapping[str, float]) -> list[str]:
        rules = {
            "train/loss": self._spike,
            "valid/loss": self._overfitting,
            "train/data_wait_share": self._starvation,
            "experts/idle_share": self._collapse,
        }
        warnings = []
        for name, rule in rules.items():
            if not math.isfinite(values.get(name, math.nan)):
                continue
            warning = rule(step, values[name])
            if warning is None:
                self._active.discard(name)
            elif warning and name not in self._active:
                self._active.add(name)
                warnings.append(warning)
        return warnings

    # A rule returns its warning, None once the cause has gone, or "" in between. This hysteresis stops it flickering.

    def _spike(self, step: int, loss: float) -> str | None:
        earlier = list(self._losses)
        self._losses.append((step, loss))
        self._losses_since_validation.append(loss)
        if len(earlier) < _SPIKE_HISTORY:
            return None
        losses = [value for _, value in earlier]
        usual = statistics.median(losses[-_SPIKE_HISTORY:])
        # Second differences measure the noise and leave out a steady fall.
        noise = statistics.median(abs(losses[i - 2] - 2 * losses[i - 1] + losses[i]) / 2 for i in range(2, len(losses)))
        if loss - usual <= max(_SPIKE_RISE * usual, _SPIKE_DEVIATIONS * noise, 0.05):
            return None
        return (
            f"the loss jumped from about {usual:.3f} to {loss:.3f} between steps {earlier[-1][0]} and {step}. "
            "If it stays up, resume from an earlier checkpoint (`iteration`) with `skip_steps` or a lower `lr`."
        )

    def _overfitting(self, step: int, loss: float) -> str | None:
        if not self._losses_since_validation:
            return ""
        self._validations.append((step, loss, statistics.fmean(self._losses_since_validation)))
        self._losses_since_validation.clear()
        best_step, best, training_then = min(self._validations, key=lambda validation: validation[1])
        if best_step == step:
            return None
        recent = self._validations[-2:]
        if not all(valid > best * (1 + _OVERFIT_RISE) and train < training_then for _, valid, train in recent):
            return ""
        return (
            f"validation loss has risen from {best:.3f} at step {best_step} to {loss:.3f} while training loss fell. "
            "The model is probably memorising its data: add data, train for fewer steps, or use an earlier checkpoint."
        )

    def _starvation(self, step: int, share: float) -> str | None:
        self._waits.append(share)
        if len(self._waits) < _STARVED_RECORDS or min(self._waits) < _STARVED_SHARE:
            if max(self._waits) < _STARVED_SHARE / 2:
                return None
            return ""
        return (
            f"the {self._device} waits for data {statistics.fmean(self._waits):.0%} of the time. "
            "Raise `num_workers`, or move the datasets to a faster disk."
        )

    def _collapse(self, step: int, share: float) -> str | None:
        self._idle_shares.append(share)
        if len(self._idle_shares) < _COLLAPSED_RECORDS or min(self._idle_shares) < _COLLAPSED_SHARE:
            if max(self._idle_shares) < _COLLAPSED_SHARE / 2:
                return None
            return ""
        return (
            f"routing has collapsed: {share:.0%} of one layer's experts get under {IDLE_LOAD:.0%} of their share of "
            "the tokens. Raise `moe_loss_coeff`, or `moe_bias_update_rate` if a bias balances them."
        )

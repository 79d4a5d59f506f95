"""Divergence detection, so that a checkpoint of bad weights never replaces the last healthy one.

Before each save, the current loss is compared with the lowest moving average that the run has had. There are two
levels:

- A *rise* exceeds that average by more than noise explains. It only makes pruning keep one more checkpoint.
- A *collapse* is far larger, and marks the weights as diverged, which fails the run. Harder data must not be taken for
  one, so it is confirmed by evaluating the weights on the very batches that had the lowest loss.

A loss that is not finite, or a cross-entropy far above that of a uniform guess, also counts as diverged.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

import torch
from pydantic import BaseModel
from torch import Tensor

from megatron.checkpoint.format import Progress
from megatron.data.batch import Batch
from megatron.engine.engine import Engine, StepResult
from megatron.messages import UserError
from megatron.objectives.base import Terms

# Diverged weights have this many times the loss of a uniform guess, or of the weights that the run started with.
DIVERGED_FACTOR = 2
# Moving averages, in steps. The short one catches a sudden rise, and the long one a slow rise in a noisy loss.
_SHORT_WINDOW = 10
_LONG_WINDOW = 100
_MIN_NOISE_STEPS = 30  # the noise is estimated from at least this many steps, if the run has them

# A rise must exceed all three of: a fraction of the lowest loss, an absolute amount, and some standard errors.
_RISE_FRACTION = 0.05
_MIN_RISE = 0.02
# The lowest of many means lies about half as many standard errors below the true one.
_RISE_DEVIATIONS = 7

# A collapse must exceed larger margins of the same kinds, and also a fraction of what the run had gained.
_COLLAPSE_FRACTION = 0.5
_COLLAPSE_FRACTION_OF_GAIN = 0.25
_MIN_COLLAPSE = 0.25
# A few samples may have had a low loss by chance, which an ordinary update undoes. The allowance for that is capped,
# because a collapse adds noise of its own.
_COLLAPSE_DEVIATIONS = 5
_MAX_NOISE_ALLOWANCE = 1.5

ReadSteps = Callable[[int, int], list[list[Batch]]]
"""`(end, num_steps)` -> this rank's micro-batches of the `num_steps` steps that end at sample `end`."""


class MeanLoss(BaseModel):
    """The mean loss of some consecutive steps. Checkpoints store these fields by name."""

    loss: float
    steps: int
    end: int
    """The number of samples that the run had consumed after the last of them."""
    noise: float = 0.0
    """The standard deviation of one step's loss at that time."""
    length: int | None = None
    """The sequence length that a curriculum had truncated the samples to."""

    def is_exceeded_by(self, loss: float, steps: int) -> bool:
        """Return whether `loss`, a mean over `steps` steps, is a rise above this one."""
        noise_allowance = _RISE_DEVIATIONS * self.noise / math.sqrt(steps)
        return loss > self.loss + max(_RISE_FRACTION * abs(self.loss), _MIN_RISE, noise_allowance)

    def collapse_bound(self, gain: float, noise: float) -> float:
        """Return the loss above which the run has collapsed. `gain` is how far the loss had fallen to reach this."""
        noise_allowance = min(_COLLAPSE_DEVIATIONS * noise / math.sqrt(self.steps), _MAX_NOISE_ALLOWANCE)
        margin = max(
            _COLLAPSE_FRACTION * abs(self.loss), _COLLAPSE_FRACTION_OF_GAIN * gain, _MIN_COLLAPSE, noise_allowance
        )
        return self.loss + margin


class LossHistory(BaseModel):
    """A summary of the losses so far. Checkpoints store it, so a resumed run decides as an unbroken one does."""

    recent: list[float] = []
    first: MeanLoss | None = None
    lows: dict[int, MeanLoss] = {}
    """The lowest moving average so far, for each window length."""
    cross_entropy: MeanLoss | None = None
    """Under a user's objective, the lowest cross-entropy that a checkpoint has had on its last step's samples."""

    def add(self, loss: float, end: int, length: int | None = None) -> None:
        """Record one step's loss. `end` and `length` are as in `MeanLoss`."""
        self.recent = [*self.recent[1 - _LONG_WINDOW :], loss]
        if self.first is None:
            self.first = MeanLoss(loss=loss, steps=1, end=end, length=length)
        for window in (_SHORT_WINDOW, _LONG_WINDOW):
            if len(self.recent) < window:
                continue
            mean = self.mean(window)
            if window not in self.lows or mean < self.lows[window].loss:
                self.lows[window] = MeanLoss(loss=mean, steps=window, end=end, noise=self._noise(window), length=length)

    def mean(self, window: int) -> float:
        return statistics.fmean(self.recent[-window:])

    def has_risen(self, current: float) -> bool:
        """Return whether the loss has risen. `current` is the latest weights' loss on one step's samples."""
        return any(
            low.is_exceeded_by(self.mean(window), window) or low.is_exceeded_by(current, 1)
            for window, low in self.lows.items()
        )

    def suspected_collapse(self, current: float) -> tuple[MeanLoss, float] | None:
        """If the loss seems to have collapsed, return the lowest loss so far and the bound above it that was passed."""
        if self.first is None:
            return None
        lowest = min(self.first, self.lows.get(_SHORT_WINDOW, self.first), key=lambda low: low.loss)
        bound = lowest.collapse_bound(self.first.loss - lowest.loss, self.noise_at_lowest)
        recent_mean = statistics.fmean([*self.recent[1:][-_SHORT_WINDOW:], current])
        if current > bound and (recent_mean > bound or self.has_risen(current)):
            return lowest, bound
        return None

    @property
    def noise_at_lowest(self) -> float:
        if _SHORT_WINDOW in self.lows:
            return self.lows[_SHORT_WINDOW].noise
        return self._noise(_SHORT_WINDOW)

    def _noise(self, window: int) -> float:
        """Estimate the standard deviation of one step's loss from the recent steps."""
        losses = self.recent[-max(window, _MIN_NOISE_STEPS) :]
        if len(losses) < 3:
            return 0.0
        # Second differences cancel a linear trend. Each has 1 + 4 + 1 = 6 times the variance of one step.
        triples = zip(losses, losses[1:], losses[2:], strict=False)
        return math.sqrt(statistics.fmean((a - 2 * b + c) ** 2 for a, b, c in triples) / 6)


class DivergenceDetector:
    """Follows the training loss, and sets `risen` and `diverged` when asked to check. All ranks make the same calls."""

    def __init__(self, engine: Engine, progress: Progress | None, same_loss: bool, read_steps: ReadSteps) -> None:
        """Restore the state in `progress`. Its losses are dropped unless this start computes the `same_loss`."""
        self._engine = engine
        self._read_steps = read_steps
        self.diverged = bool(progress and progress.diverged)
        self.risen = bool(progress and progress.risen)
        self.history = LossHistory()
        if progress and progress.losses and same_loss:
            self.history = LossHistory.model_validate(progress.losses)
        self._began_diverged = self.diverged
        self._reason = ""
        self._batches: Sequence[Batch] = ()
        self._batches_end = 0
        self._length: int | None = None
        self._needs_check = False
        # Steps that are not in `history` yet, as (result, end, length). Their losses stay on the device until
        # `_flush_pending`, so that no step waits for one.
        self._pending: list[tuple[StepResult, int, int | None]] = []

    def record_step(
        self, batches: Sequence[Batch], result: StepResult, samples_consumed: int, length: int | None
    ) -> None:
        """Record a training step. `length` is the sequence length that a curriculum truncated the batches to."""
        # `check_weights` needs samples with a loss, so a step whose labels are all masked keeps the earlier batches.
        if not self._batches or any(batch.loss_weights.any() for batch in batches):
            self._batches = batches
        self._batches_end = samples_consumed
        self._length = length
        self._needs_check = True
        self._pending.append((result, samples_consumed, length))
        if len(self._pending) == _LONG_WINDOW:
            self._flush_pending()

    def check_weights(self) -> None:
        """Evaluate the weights on the last step's samples, and update `risen` and `diverged`.

        The step's own loss would not do, because it is that of the weights before the update.
        """
        if not self._needs_check:
            return
        self._needs_check = False
        self._flush_pending()
        history = self.history
        loss = self._loss_on([self._batches])
        self._reason = f": their loss is {loss:.4g}"
        self.diverged = not math.isfinite(loss) or loss > self._max_healthy_loss()
        if not self._engine.objective.evaluates_training_loss:
            self._check_by_cross_entropy(loss)
            return
        self.risen = history.has_risen(loss)
        if not math.isfinite(loss):
            return
        suspicion = history.suspected_collapse(loss)
        if suspicion:
            lowest, bound = suspicion
            self._confirm_collapse("loss", lowest, bound)

    def _check_by_cross_entropy(self, cross_entropy: float) -> None:
        """Check an objective that is only ever called to train: a user's class may change with each call.

        The training loss raises the suspicion, and the cross-entropy must confirm it. The cross-entropy alone proves
        nothing, because the objective may aim to raise it.
        """
        history = self.history
        if not history.recent:
            return
        self.risen = history.has_risen(history.recent[-1])
        if not math.isfinite(cross_entropy):
            return
        lowest = history.cross_entropy
        if lowest is None or cross_entropy < lowest.loss:
            if cross_entropy > 0:  # else no label counted
                history.cross_entropy = MeanLoss(
                    loss=cross_entropy, steps=1, end=self._batches_end, length=self._length
                )
        elif history.suspected_collapse(history.recent[-1]):
            self._confirm_collapse("cross-entropy", lowest, lowest.collapse_bound(0.0, history.noise_at_lowest))

    def _confirm_collapse(self, loss_name: str, lowest: MeanLoss, bound: float) -> None:
        """Decide `diverged` from the weights' loss on the samples that had the lowest loss."""
        loss = self._loss_on_samples_of(lowest)
        if not math.isnan(loss):
            self.diverged = loss > bound or loss > self._max_healthy_loss()
            self._reason = f": their {loss_name} is {loss:.4g} on samples where the run's was {lowest.loss:.4g}"

    def describe(self, step: int) -> str:
        return f"the weights of step {step} have diverged{self._reason}."

    def _max_healthy_loss(self) -> float:
        """Return the loss above which weights have diverged. A uniform guess has a cross-entropy of log(vocabulary)."""
        if not self._engine.objective.is_cross_entropy:
            return math.inf
        guess = math.log(self._engine.model.config.vocab_rows)
        if self._began_diverged or self.history.first is None:
            return DIVERGED_FACTOR * guess
        return DIVERGED_FACTOR * max(guess, self.history.first.loss)

    def _flush_pending(self) -> None:
        """Add the pending steps' losses to the history, with one all-reduce for them all."""
        if not self._pending:
            return
        # [2, steps]: the parts of each step's loss, and what it counted.
        parts = torch.stack([result.loss_part.double() for result, *_ in self._pending])
        counts = torch.stack([result.count.double() for result, *_ in self._pending])
        losses, counted = self._engine.mesh.world.all_reduce_(torch.stack([parts, counts])).tolist()
        for loss, count, (_, end, length) in zip(losses, counted, self._pending, strict=True):
            if count and math.isfinite(loss):
                self.history.add(loss, end, length)
        self._pending.clear()

    def _loss_on_samples_of(self, low: MeanLoss) -> float:
        """Return the current weights' loss on the steps of `low`, or NaN if some rank can no longer read them."""
        try:
            steps = self._read_steps(low.end, low.steps)
        except UserError:
            steps = []
        failures = torch.tensor(0.0 if steps else 1.0, device=self._engine.device)
        if self._engine.mesh.world.all_reduce_(failures).item():
            return math.nan
        if low.length:
            steps = [[batch.cut(low.length) for batch in batches] for batches in steps]
        return self._loss_on(steps)

    def _loss_on(self, steps: Iterable[Sequence[Batch]]) -> float:
        """Return the current weights' mean validation loss on these steps' micro-batches, over all ranks."""
        totals = torch.zeros(2, dtype=torch.float64, device=self._engine.device)

        def add(batch: Batch, terms: Terms, weights: Tensor) -> None:
            totals.add_(torch.stack([(terms["loss"] * weights).sum(), weights.sum()]))

        for batches in steps:
            self._engine.eval_step(batches, add)
        loss_sum, counted = self._engine.mesh.world.all_reduce_(totals).tolist()
        return loss_sum / max(counted, 1)

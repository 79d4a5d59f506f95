"""Divergence detection, so that a checkpoint of bad weights never takes the place of a sound one.

The training loss is compared with the lowest that the run has had. A *rise* beyond its noise only keeps one more
checkpoint. A *collapse* fails the run, so it must also show on the very batches that had that lowest loss: a stretch of
harder data is no collapse.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

import torch
from pydantic import BaseModel
from torch import Tensor

from megatron.checkpoint.stored import Progress
from megatron.data.batch import Batch
from megatron.engine.engine import Engine, StepResult
from megatron.messages import UserError
from megatron.objectives.base import Terms

# Diverged weights have this many times the loss of a blind guess, or of the weights that the run started with.
DIVERGED_FACTOR = 2
# Steps in a mean. The short one follows a sudden rise, and the long one shows a slow rise in a noisy loss.
_SHORT_WINDOW = 10
_LONG_WINDOW = 100
_FEWEST_NOISE_STEPS = 30
_RISE_SHARE = 0.05
_LEAST_RISE = 0.02
# The lowest of many means lies about half as many standard errors below the true one.
_RISE_DEVIATIONS = 7
_COLLAPSE_SHARE = 0.5
_COLLAPSE_SHARE_OF_GAIN = 0.25
_LEAST_COLLAPSE = 0.25
# A few samples may have been right by luck, and an ordinary update undoes that. The allowance for it has a limit, since
# a collapse makes noise of its own.
_LUCK_DEVIATIONS = 5
_MOST_LUCK = 1.5

ReadSteps = Callable[[int, int], list[list[Batch]]]
"""This rank's micro-batches of as many steps as the second argument, which end at the position in the first."""


class Low(BaseModel):
    """The mean loss of some steps in a row."""

    loss: float
    steps: int
    end: int
    """The samples that the run had read after them."""
    noise: float = 0.0
    """The standard deviation of one step's loss at that time."""
    length: int | None = None
    """The length that a curriculum had cut the samples to."""

    def is_exceeded_by(self, loss: float, steps: int) -> bool:
        """`loss` is a mean over `steps` steps."""
        chance = _RISE_DEVIATIONS * self.noise / math.sqrt(steps)
        return loss > self.loss + max(_RISE_SHARE * abs(self.loss), _LEAST_RISE, chance)

    def collapse_bound(self, gain: float, noise: float) -> float:
        """`gain` is how far the loss had fallen to here."""
        luck = min(_LUCK_DEVIATIONS * noise / math.sqrt(self.steps), _MOST_LUCK)
        return self.loss + max(_COLLAPSE_SHARE * abs(self.loss), _COLLAPSE_SHARE_OF_GAIN * gain, _LEAST_COLLAPSE, luck)


class LossHistory(BaseModel):
    """Checkpoints hold this, so that a resumed run judges as an unbroken one does."""

    recent: list[float] = []
    first: Low | None = None
    lows: dict[int, Low] = {}
    """By the length of the window."""
    cross_entropy: Low | None = None
    """Under a user's objective, the lowest that a checkpoint's weights have had on their last step's samples."""

    def add(self, loss: float, end: int, length: int | None = None) -> None:
        self.recent = [*self.recent[1 - _LONG_WINDOW :], loss]
        if self.first is None:
            self.first = Low(loss=loss, steps=1, end=end, length=length)
        for window in (_SHORT_WINDOW, _LONG_WINDOW):
            if len(self.recent) < window:
                continue
            mean = self.mean(window)
            if window not in self.lows or mean < self.lows[window].loss:
                self.lows[window] = Low(loss=mean, steps=window, end=end, noise=self._noise(window), length=length)

    def mean(self, window: int) -> float:
        return statistics.fmean(self.recent[-window:])

    def has_risen(self, present: float) -> bool:
        """`present` is the loss of the latest weights on one step's samples."""
        return any(
            low.is_exceeded_by(self.mean(window), window) or low.is_exceeded_by(present, 1)
            for window, low in self.lows.items()
        )

    def suspected_collapse(self, present: float) -> tuple[Low, float] | None:
        """The lowest loss so far, and the bound above it that the loss seems to have passed."""
        if self.first is None:
            return None
        lowest = min(self.first, self.lows.get(_SHORT_WINDOW, self.first), key=lambda low: low.loss)
        bound = lowest.collapse_bound(self.first.loss - lowest.loss, self.noise_at_lowest)
        lately = statistics.fmean([*self.recent[1:][-_SHORT_WINDOW:], present])
        if present > bound and (lately > bound or self.has_risen(present)):
            return lowest, bound
        return None

    @property
    def noise_at_lowest(self) -> float:
        return self.lows[_SHORT_WINDOW].noise if _SHORT_WINDOW in self.lows else self._noise(_SHORT_WINDOW)

    def _noise(self, window: int) -> float:
        losses = self.recent[-max(window, _FEWEST_NOISE_STEPS) :]
        if len(losses) < 3:
            return 0.0
        # Second differences leave out a steady fall. Each has six times the variance of one step.
        triples = zip(losses, losses[1:], losses[2:], strict=False)
        return math.sqrt(statistics.fmean((a - 2 * b + c) ** 2 for a, b, c in triples) / 6)


class DivergenceDetector:
    """All ranks make the same calls."""

    def __init__(self, engine: Engine, progress: Progress | None, remembers: bool, read_steps: ReadSteps) -> None:
        """Unless it `remembers`, the losses before the checkpoint were of something else."""
        self._engine = engine
        self._read_steps = read_steps
        self.diverged = bool(progress and progress.diverged)
        self.risen = bool(progress and progress.risen)
        self.history = LossHistory()
        if progress and progress.losses and remembers:
            self.history = LossHistory.model_validate(progress.losses)
        self._began_diverged = self.diverged
        self._evidence = ""
        self._batches: Sequence[Batch] = ()
        self._batches_end = 0
        self._length: int | None = None
        self._unexamined = False
        # They stay on the device, so that no step waits for its loss.
        self._pending: list[tuple[StepResult, int, int | None]] = []

    def note(self, batches: Sequence[Batch], result: StepResult, samples_consumed: int, length: int | None) -> None:
        """`length` is what a curriculum has cut the batches to."""
        if not self._batches or any(batch.loss_weights.any() for batch in batches):
            self._batches = batches
        self._batches_end = samples_consumed
        self._length = length
        self._unexamined = True
        self._pending.append((result, samples_consumed, length))
        if len(self._pending) == _LONG_WINDOW:
            self._collect()

    def examine(self) -> None:
        """Tries the weights on the last step's samples. A step's own loss is that of the weights before its update."""
        if not self._unexamined:
            return
        self._unexamined = False
        self._collect()
        history = self.history
        loss = self._loss_on([self._batches])
        self._evidence = f": their loss is {loss:.4g}"
        self.diverged = not math.isfinite(loss) or loss > self._ceiling()
        if not self._engine.objective.evaluates_training_loss:
            self._examine_custom(loss)
            return
        self.risen = history.has_risen(loss)
        if math.isfinite(loss) and (suspicion := history.suspected_collapse(loss)):
            self._confirm("loss", *suspicion)

    def _examine_custom(self, cross_entropy: float) -> None:
        """A user's objective is only ever called to train, since it may count its calls or change with them.

        So the cross-entropy must confirm its collapse. That alone says nothing: the objective may aim to raise it.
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
                history.cross_entropy = Low(loss=cross_entropy, steps=1, end=self._batches_end, length=self._length)
        elif history.suspected_collapse(history.recent[-1]):
            self._confirm("cross-entropy", lowest, lowest.collapse_bound(0.0, history.noise_at_lowest))

    def _confirm(self, measure: str, lowest: Low, bound: float) -> None:
        again = self._loss_again(lowest)
        if not math.isnan(again):
            self.diverged = again > bound or again > self._ceiling()
            self._evidence = f": their {measure} is {again:.4g} on samples where the run's was {lowest.loss:.4g}"

    def describe(self, step: int) -> str:
        return f"the weights of step {step} have diverged{self._evidence}."

    def _ceiling(self) -> float:
        """The loss above which weights have diverged. A uniform guess has a cross-entropy of log(vocabulary)."""
        if not self._engine.objective.is_cross_entropy:
            return math.inf
        guess = math.log(self._engine.model.config.vocab_rows)
        if self._began_diverged or self.history.first is None:
            return DIVERGED_FACTOR * guess
        return DIVERGED_FACTOR * max(guess, self.history.first.loss)

    def _collect(self) -> None:
        """Add the pending steps' losses to the history, with one all-reduce for them all."""
        if not self._pending:
            return
        # [2, steps]: the parts of each step's loss, and what it counted.
        parts = torch.stack([result.loss_part.double() for result, *_ in self._pending])
        counts = torch.stack([result.counted.double() for result, *_ in self._pending])
        losses, counted = self._engine.mesh.world.all_reduce_(torch.stack([parts, counts])).tolist()
        for loss, count, (_, end, length) in zip(losses, counted, self._pending, strict=True):
            if count and math.isfinite(loss):
                self.history.add(loss, end, length)
        self._pending.clear()

    def _loss_again(self, low: Low) -> float:
        """NaN if some rank can no longer read those samples."""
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
        totals = torch.zeros(2, dtype=torch.float64, device=self._engine.device)

        def add(batch: Batch, terms: Terms, weights: Tensor) -> None:
            totals.add_(torch.stack([(terms["loss"] * weights).sum(), weights.sum()]))

        for batches in steps:
            self._engine.eval_step(batches, add)
        loss_sum, counted = self._engine.mesh.world.all_reduce_(totals).tolist()
        return loss_sum / max(counted, 1)

"""Tells whether the weights have diverged, so that they never take the place of sound ones."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.data.batch import Batch
from megatron.engine.engine import Engine, StepResult
from megatron.engine.objectives import Terms

# Diverged weights have this many times the loss of a blind guess, or of the weights that the run started with.
DIVERGED_FACTOR = 2


class Health:
    """All ranks make the same calls."""

    def __init__(self, engine: Engine, diverged: bool, predicts_tokens: bool) -> None:
        """Unless the run `predicts_tokens`, its loss may rightly grow, and need only stay finite."""
        self._engine, self._factor = engine, DIVERGED_FACTOR if predicts_tokens else math.inf
        self.diverged = diverged
        self._loss: float | None = None
        self._batch: Batch | None = None
        self._first_loss_part: Tensor | None = torch.zeros((), device=engine.device) if diverged else None

    def note(self, batches: Sequence[Batch], result: StepResult) -> None:
        self._batch = next((batch for batch in batches if batch.loss_weights.any()), self._batch or batches[0])
        if self._first_loss_part is None:
            self._first_loss_part = result.loss_part

    def examine(self) -> None:
        """Tries the weights on a recent micro-batch. A step's own loss is that of the weights before its update."""
        if self._batch is None or self._first_loss_part is None:
            return
        mesh = self._engine.mesh
        totals = torch.zeros(3, dtype=torch.float64, device=self._engine.device)
        totals[2] = self._first_loss_part

        def add(batch: Batch, terms: Terms, weights: Tensor) -> None:
            totals[:2] += torch.stack([(terms["loss"] * weights).sum(), weights.sum()])

        self._engine.eval_step([self._batch], add)
        loss_sum, counted, first_loss = mesh.world.sum_(totals).tolist()
        guess = math.log(self._engine.model.config.vocab_rows)
        self._loss = loss = loss_sum / max(counted, 1)
        self.diverged = not math.isfinite(loss) or loss > self._factor * max(guess, first_loss)

    def describe(self, step: int) -> str:
        evidence = "" if self._loss is None else f": their loss is {self._loss:.4g}"
        return f"the weights of step {step} have diverged{evidence}."

"""A user's own loss, which `train_impl` names as `package.module:Class`. docs/extending.md describes its interface.

`CustomObjective` adapts the class to the engine. `check_custom_objective` tries it on synthetic outputs before
training, because a loss that returns a mean instead of a sum would train wrongly without any error.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config.custom import constructor
from megatron.config.schema.run import RunConfig
from megatron.config.schema.training import OptimizerConfig
from megatron.data.batch import Batch
from megatron.messages import UserError
from megatron.model.language_model import Outputs
from megatron.objectives.base import LOSS, Objective, ObjectiveContext, Sums


class CustomObjective(Objective):
    """Trains with a user's class. It sees whole sequences, so all tensor and context ranks compute the same sum."""

    def __init__(self, context: ObjectiveContext) -> None:
        super().__init__(context)
        self._user_loss = _UserLoss(context.config, context.device)

    def count(self, batch: Batch) -> Tensor:
        count = self._user_loss.count(batch)
        if count is None:
            return super().count(batch)
        return count

    def __call__(self, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        total, metrics = self._user_loss(Outputs(self.model, hidden), batch)
        sums = {}
        if self.is_reporting_rank:
            sums = {LOSS: total, **metrics}
        return total * scale, {name: value.detach() for name, value in sums.items()}


def check_custom_objective(config: RunConfig, device: torch.device, needs_plain_sum: bool) -> None:
    """Refuse a user's loss unless that of two samples together is the sum of their losses apart.

    A mean is always refused. Any other mismatch is refused only under `needs_plain_sum`, which the caller sets when a
    step is split into several micro-batches.
    """
    objective = config.optimizer.objective
    if not objective.is_custom:
        return
    seq_length = config.data.seq_length or 1
    user_loss = _UserLoss(config.optimizer, device)
    batch = _two_random_samples(config, seq_length).to(device)

    def loss_of(*rows: int) -> float:
        outputs = _SyntheticOutputs(rows, seq_length, config.model.hidden_size, config.model.vocab_rows, device)
        total, _ = user_loss(outputs, _select_rows(batch, list(rows)))
        return total.item()

    together = loss_of(0, 1)
    apart = loss_of(0) + loss_of(1)
    if apart and math.isclose(2 * together, apart, rel_tol=0.05):
        raise UserError(
            f"{objective.name} gives a mean over its micro-batch. Return the sum: Deepy divides by the count of the "
            "whole step."
        )
    is_sum = math.isclose(together, apart, rel_tol=1e-3)
    is_random = loss_of(0, 1) != together
    if needs_plain_sum and not (is_sum or is_random or user_loss.compares_samples):
        raise UserError(
            f"{objective.name} is not a plain sum over samples, so its result would depend on the micro-batch size.\n"
            "Return the sum. If it compares samples on purpose, give the class `compares_samples = True`."
        )


class _UserLoss:
    """An instance of the user's class, with a check on everything that it returns."""

    def __init__(self, config: OptimizerConfig, device: torch.device) -> None:
        self._name = config.train_impl
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # every rank must build the same object
            self._instance = constructor(self._name, {}, config.objective_options, "objective_options")()
        if not callable(self._instance):
            raise UserError(f"{self._name} needs the method `__call__(self, outputs, batch)`.")

        # Modules and tensors may be the object itself, or its attributes.
        members = [self._instance, *getattr(self._instance, "__dict__", {}).values()]
        modules = nn.ModuleList(member for member in members if isinstance(member, nn.Module))
        tensors = [member for member in members if isinstance(member, Tensor)]
        if any(tensor.requires_grad for tensor in [*tensors, *modules.parameters()]):
            raise UserError(
                f"{self._name} has weights, and an objective's are never trained or saved. If they are meant to stay "
                "as they are, call `requires_grad_(False)`."
            )
        modules.to(device)
        self.compares_samples = bool(getattr(self._instance, "compares_samples", False))

    def __call__(self, outputs: "Outputs | _SyntheticOutputs", batch: Batch) -> tuple[Tensor, Sums]:
        """Return the micro-batch's summed loss, and the user's extra metrics under their logged names."""
        result = self._instance(outputs, batch)
        if not isinstance(result, tuple):
            result = (result, {})
        total, metrics = result
        if not self._as_scalar("its loss", total, batch).requires_grad:
            raise UserError(f"the loss of {self._name} has no gradient. Compute it from `outputs`, without detaching.")
        sums = {}
        for name, value in metrics.items():
            sums[f"objective/{name}"] = self._as_scalar(f"`{name}`", value, batch)
        return total, sums

    def count(self, batch: Batch) -> Tensor | None:
        """Return the user's count of the micro-batch, or None if the class has no `count` method."""
        count = getattr(self._instance, "count", None)
        if not callable(count):
            return None
        return self._as_scalar("its count", count(batch), batch).double()

    def _as_scalar(self, what: str, value: Any, batch: Batch) -> Tensor:
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.dim() == 0):
            return torch.as_tensor(value, device=batch.tokens.device)
        if isinstance(value, Tensor):
            found = f"a tensor of shape {tuple(value.shape)}"
        else:
            found = repr(value)[:60]
        raise UserError(f"{self._name} must give {what} as one number, the sum over the batch, and gave {found}.")


@dataclass(frozen=True)
class _SyntheticOutputs:
    """Random values in place of `Outputs`. Each row has its own seed, so it does not depend on the other rows."""

    rows: tuple[int, ...]
    seq_length: int
    hidden_size: int
    vocab_size: int
    device: torch.device

    def log_probs(self, labels: Tensor) -> Tensor:
        if labels.shape != (len(self.rows), self.seq_length) or labels.min() < 0:
            raise UserError(
                "`outputs.log_probs` takes a token id for every position, such as `batch.labels`. Those are shifted "
                "already, and `batch.loss_weights` takes the place of -100."
            )
        return -self._random().abs()

    def logits(self) -> Tensor:
        return self._random(self.vocab_size)

    def hidden_states(self) -> Tensor:
        return self._random(self.hidden_size)

    def _random(self, *width: int) -> Tensor:
        values = []
        for row in self.rows:
            generator = torch.Generator(self.device).manual_seed(row)
            values.append(torch.randn(self.seq_length, *width, generator=generator, device=self.device))
        return torch.stack(values).requires_grad_()  # [rows, seq, *width]


def _two_random_samples(config: RunConfig, seq_length: int) -> Batch:
    generator = torch.Generator().manual_seed(0)
    tokens, labels = torch.randint(config.model.vocab_rows, (2, 2, seq_length), generator=generator)  # each [2, seq]
    positions = None
    segment_ids = None
    if config.data.document_masking:
        positions = torch.arange(seq_length).repeat(2, 1)
        segment_ids = torch.zeros_like(tokens, dtype=torch.int32)
    return Batch(
        tokens=tokens,
        labels=labels,
        loss_weights=torch.ones(2, seq_length),
        positions=positions,
        segment_ids=segment_ids,
        sample_ids=torch.arange(2),
        source_ids=torch.zeros(2, dtype=torch.int64),
    )


def _select_rows(batch: Batch, rows: list[int]) -> Batch:
    selected = {}
    for field in fields(batch):
        tensor = getattr(batch, field.name)
        if tensor is not None:
            selected[field.name] = tensor[rows]
    return replace(batch, **selected)

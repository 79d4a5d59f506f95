"""Tests a user's own objective on synthetic outputs. One that returns a mean would silently train wrongly."""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from megatron.config.build import RunConfig
from megatron.config.schema.base import is_import_string
from megatron.data.batch import Batch
from megatron.messages import UserError
from megatron.objectives.base import CustomObjective


def check_custom_objective(config: RunConfig, device: torch.device, needs_plain_sum: bool) -> None:
    """Compare the loss of two samples in one micro-batch with the sum of their losses alone.

    The objective `needs_plain_sum` where a step is divided among several micro-batches.
    """
    name = config.optimizer.train_impl
    length = config.data.seq_length or 1
    if not is_import_string(name):
        return
    objective = CustomObjective(name, config.optimizer.objective_options, device)
    ids = torch.arange(2)
    tokens, labels = torch.randint(config.model.vocab_rows, (2, 2, length), generator=torch.Generator().manual_seed(0))
    batch = Batch(
        tokens, labels, torch.ones(2, length), positions=None, segment_ids=None, sample_ids=ids, source_ids=0 * ids
    )
    if config.data.document_masking:
        batch = replace(batch, positions=torch.arange(length).repeat(2, 1), segment_ids=0 * tokens.int())
    batch = batch.to(device)

    def total(*rows: int) -> float:
        tensors = {field.name: getattr(batch, field.name) for field in fields(batch)}
        part = replace(batch, **{key: value[list(rows)] for key, value in tensors.items() if value is not None})
        outputs = _MadeUpOutputs(rows, length, config.model.hidden_size, config.model.vocab_rows, device)
        return objective.sums(outputs, part)[0].item()

    together = total(0, 1)
    apart = total(0) + total(1)
    if apart and math.isclose(2 * together, apart, rel_tol=0.05):
        raise UserError(
            f"{name} gives a mean over its micro-batch. Return the sum: Deepy divides by the count of the whole step."
        )
    is_sum = math.isclose(together, apart, rel_tol=1e-3)
    is_random = total(0, 1) != together
    if needs_plain_sum and not (is_sum or is_random or objective.compares_samples):
        raise UserError(
            f"{name} is not a plain sum over samples, so its result would depend on the micro-batch size.\n"
            "Return the sum. If it compares samples on purpose, give the class `compares_samples = True`."
        )


@dataclass(frozen=True)
class _MadeUpOutputs:
    """Stands in for the model's outputs. Each row has its own seed, so its values do not depend on the other rows."""

    rows: tuple[int, ...]
    length: int
    hidden_size: int
    vocabulary: int
    device: torch.device

    def log_probs(self, labels: Tensor) -> Tensor:
        if labels.shape != (len(self.rows), self.length) or labels.min() < 0:
            raise UserError(
                "`outputs.log_probs` takes a token id for every position, such as `batch.labels`. Those are shifted "
                "already, and `batch.loss_weights` takes the place of -100."
            )
        return -self._random().abs()

    def logits(self) -> Tensor:
        return self._random(self.vocabulary)

    def hidden_states(self) -> Tensor:
        return self._random(self.hidden_size)

    def _random(self, *width: int) -> Tensor:
        generators = (torch.Generator(self.device).manual_seed(row) for row in self.rows)
        rows = [torch.randn(self.length, *width, generator=generator, device=self.device) for generator in generators]
        return torch.stack(rows).requires_grad_()  # [rows, seq, *width]

"""What training minimises. A step's loss is a sum over all micro-batches and ranks, divided by their whole count."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config.architecture import expert_layers
from megatron.config.custom import constructor
from megatron.data.batch import Batch
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.model.language_model import Outputs

LOSS = "train/loss"
Sums = dict[str, Tensor]
"""By metric name, this rank's part of sums over all ranks. They are reported divided by the count."""
Terms = dict[str, Tensor]
"""By name, values for each token of this context rank, or as [samples, 1] for each sample."""
Passes = Callable[[LanguageModel, Sequence[Batch], Callable[[Tensor, Batch], None]], None]
"""Runs micro-batches through a model without a gradient, and shows the last stage each one's hidden states."""


class Objective:
    metrics: tuple[str, ...] = ("loss",)
    """The names of the terms that `evaluate` gives."""

    def prepare(self, batches: Sequence[Batch], passes: Passes) -> Sequence[Batch]:
        """A step's micro-batches, as the other methods will get them."""
        return batches

    def for_training(self, model: LanguageModel, batch: Batch) -> Batch:
        """A prepared micro-batch, in any form that gives `count` and `__call__` the same results."""
        return batch

    def count(self, batch: Batch) -> Tensor:
        """How many terms the micro-batch adds to the sum: tokens, say, or pairs."""
        return batch.loss_weights.sum(dtype=torch.float64)

    def __call__(self, model: LanguageModel, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        """The micro-batch's sum times `scale`, and what to report, with the unscaled sum under LOSS."""
        raise NotImplementedError

    def evaluate(self, model: LanguageModel, hidden: Tensor, batch: Batch) -> tuple[Terms, Tensor]:
        """What validation averages, and the weights of that mean."""
        losses = model.loss(hidden, batch.labels, batch.loss_weights)[1]
        return {"loss": losses}, model.mesh.context.shard(batch.loss_weights, 1)


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """Next-token cross-entropy, with an optional z-loss."""

    z_loss: float
    final: bool
    """Whether the result will be differentiated as it is, with no factor on it."""

    def for_training(self, model: LanguageModel, batch: Batch) -> Batch:
        if not batch.tokens.is_cpu or batch.segment_ids is not None:
            return batch
        # What follows a row's last label has no bearing on the loss, so it counts as padding. [batch, seq] -> [batch]
        lengths = ((batch.loss_weights != 0) * torch.arange(1, batch.tokens.shape[1] + 1)).amax(1).clamp(min=1)
        if lengths.sum() < 0.9 * batch.tokens.numel():
            return compacted(model, replace(batch, lengths=lengths))
        return batch

    def __call__(self, model: LanguageModel, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        total, losses = model.loss(hidden, batch.labels, batch.loss_weights * scale, self.z_loss, self.final)
        if not model.mesh.tensor.is_first:  # all tensor ranks have the same losses, and one reports them
            return total, {}
        return total, {LOSS: (losses * model.mesh.context.shard(batch.loss_weights, 1)).sum()}


class CustomObjective(Objective):
    """A user's class. It sees whole sequences, so all tensor and context ranks compute the same sum."""

    def __init__(self, name: str, options: Mapping[str, Any], device: torch.device) -> None:
        self._name = name
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # every rank must have the same one
            self._user_objective = constructor(name, {}, options, "objective_options")()
        if not callable(self._user_objective):
            raise UserError(f"{name} needs the method `__call__(self, outputs, batch)`.")

        # Modules and tensors may be the object itself, or its attributes.
        parts = [self._user_objective, *getattr(self._user_objective, "__dict__", {}).values()]
        modules = [part for part in parts if isinstance(part, nn.Module)]
        weights = [part for part in parts if isinstance(part, Tensor)] + list(nn.ModuleList(modules).parameters())
        if any(weight.requires_grad for weight in weights):
            raise UserError(
                f"{name} has weights, and an objective's are never trained or saved. If they are meant to stay as "
                "they are, call `requires_grad_(False)`."
            )
        nn.ModuleList(modules).to(device)
        self.compares_samples = bool(getattr(self._user_objective, "compares_samples", False))

    def count(self, batch: Batch) -> Tensor:
        count = getattr(self._user_objective, "count", None)
        if not callable(count):
            count = super().count
        return self._as_scalar("its count", count(batch), batch).double()

    def __call__(self, model: LanguageModel, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        total, sums = self.sums(Outputs(model, hidden), batch)
        reported = {}
        if model.mesh.tensor.is_first and model.mesh.context.is_first:
            reported = {LOSS: total, **sums}
        return total * scale, {name: value.detach() for name, value in reported.items()}

    def sums(self, outputs: object, batch: Batch) -> tuple[Tensor, Sums]:
        result = self._user_objective(outputs, batch)
        if not isinstance(result, tuple):
            result = (result, {})
        total, metrics = result
        if not self._as_scalar("its loss", total, batch).requires_grad:
            raise UserError(f"the loss of {self._name} has no gradient. Compute it from `outputs`, without detaching.")
        sums = {}
        for name, value in metrics.items():
            sums[f"objective/{name}"] = self._as_scalar(f"`{name}`", value, batch)
        return total, sums

    def _as_scalar(self, what: str, value: Any, batch: Batch) -> Tensor:
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.dim() == 0):
            return torch.as_tensor(value, device=batch.tokens.device)
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)[:60]
        raise UserError(f"{self._name} must give {what} as one number, the sum over the batch, and gave {found}.")


def compacted(model: LanguageModel, batch: Batch) -> Batch:
    """Pack the rows into one sequence without padding, where that is safe."""
    config = model.config
    mesh = model.mesh
    # Here shapes must not change.
    if batch.tokens.is_cuda or model.compute.compile or mesh.pipe.size > 1:
        return batch
    # These layers might treat the packed rows as a single sample.
    if expert_layers(config) or config.custom_code or config.longrope_threshold or "local" in config.attention_config:
        return batch
    return batch.without_padding(mesh.tensor.size * mesh.context.size)

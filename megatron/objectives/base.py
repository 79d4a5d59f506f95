"""The interface between the engine and a loss, and the frozen reference model that a loss may ask for.

An objective returns sums, never means. The engine adds the sums of all micro-batches and ranks, and divides by the
count of the whole step, so the gradient does not depend on how a step is split. In each step, the engine calls:

1. `prepare` on all micro-batches. It may run forward passes of its own, such as those of a reference model.
2. `for_training` and `count` on each micro-batch.
3. `__call__` on each micro-batch's final hidden states, on the last pipeline stage only.

Validation calls `prepare`, and then `evaluate` in place of `__call__`.
"""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.checkpoint.stored import REFERENCE, StoredModel, read_shard
from megatron.config.architecture import expert_layers
from megatron.config.schema.training import OptimizerConfig
from megatron.data.batch import Batch
from megatron.model import LanguageModel
from megatron.model.language_model import TensorSource
from megatron.parallel.layers import ShardSpec

LOSS = "train/loss"

Sums = dict[str, Tensor]
"""This rank's contribution to each training metric. It is summed over all ranks, and divided by the step's count."""
Terms = dict[str, Tensor]
"""Unreduced values by name: [batch, seq / cp] for a loss per token, or [samples, 1] for a loss per sample."""
ForwardOnly = Callable[[LanguageModel, Sequence[Batch], Callable[[Tensor, Batch], None]], None]
"""Runs micro-batches through a model without gradients. The last stage calls back with each one's hidden states."""


@dataclass(frozen=True)
class ObjectiveContext:
    """What the engine builds an objective from."""

    config: OptimizerConfig
    """The section that holds `train_impl` and the objectives' own keys."""
    model: LanguageModel
    """This rank's part of the model that is being trained."""
    frozen_models: Mapping[str, LanguageModel]
    """The models in `ObjectiveSpec.frozen_models` that this run holds, by name."""
    device: torch.device
    loss_is_final: bool
    """Whether the engine differentiates the loss exactly as it is returned, with no further factor."""


def build_objective(context: ObjectiveContext) -> "Objective":
    """Instantiate the class that the row for `train_impl` names."""
    objective_class = pkgutil.resolve_name(context.config.objective.class_path)
    return objective_class(context)


class Objective:
    """A training loss. A subclass must define `__call__`. The other methods' defaults suit a loss per token."""

    metrics: tuple[str, ...] = ("loss",)
    """The names of the terms that `evaluate` returns, with `loss` first. They are logged as `valid/<name>`."""
    higher_is_better: tuple[str, ...] = ()
    """The metrics that `keep_best_checkpoint` maximises. It minimises the others."""
    evaluates_training_loss: bool = False
    """Whether `evaluate` returns the loss that training minimises. By default it returns the cross-entropy."""
    is_cross_entropy: bool = False
    """Whether the training loss is next-token cross-entropy, in nats. Validation then adds bits per byte."""

    def __init__(self, context: ObjectiveContext) -> None:
        self.config = context.config
        self.model = context.model
        self.mesh = context.model.mesh

    @property
    def is_reporting_rank(self) -> bool:
        """Whether this rank reports sums over whole sequences, which all tensor and context ranks compute alike."""
        return self.mesh.tensor.is_first and self.mesh.context.is_first

    def prepare(self, batches: Sequence[Batch], forward_only: ForwardOnly) -> Sequence[Batch]:
        """Return a step's micro-batches as the other methods will get them. Every rank calls this."""
        return batches

    def for_training(self, batch: Batch) -> Batch:
        """Return a prepared micro-batch in any cheaper form for which `count` and `__call__` give the same results."""
        return batch

    def count(self, batch: Batch) -> Tensor:
        """Return the micro-batch's contribution to the loss's denominator, such as its unmasked tokens or its pairs."""
        return batch.loss_weights.sum(dtype=torch.float64)

    def __call__(self, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        """Return the micro-batch's summed loss times `scale`, and the metrics, with the unscaled sum under `LOSS`.

        The metrics are added over all ranks, so of the ranks that compute the same value, only one may report it.
        """
        raise NotImplementedError

    def evaluate(self, hidden: Tensor, batch: Batch) -> tuple[Terms, Tensor]:
        """Return the terms that validation averages, and their weights in that mean, which have the same shape."""
        _, losses = self.model.loss(hidden, batch.labels, batch.loss_weights)
        return {"loss": losses}, self.mesh.context.shard(batch.loss_weights, 1)


@dataclass(frozen=True)
class Reference:
    """Where the weights of the reference model, a frozen copy of the model that the run started from, are read.

    Checkpoints store the reference's value of each weight that has been trained, so a resumed run has the same one.
    """

    initial_weights: TensorSource
    """The weights that the trained model has at this launch. They serve for whatever has never been trained."""
    checkpoint: StoredModel | None = None
    """The checkpoint that the run continues from, if any."""

    def build(self, model: LanguageModel, device: torch.device, dtype: torch.dtype) -> LanguageModel:
        """Build the reference for this rank's part of `model`.

        It shares the model's frozen weights, so under LoRA it takes no memory. ZeRO does not shard its other weights.
        """
        config = model.config.without_adapters().model_copy(update={"freeze": ("*",)})
        parameters = model.canonical_parameters()
        shared = {}
        for name, spec in model.shard_specs().items():
            # A router's bias, which keeps fp32, changes without being trainable.
            may_differ = spec.trainable or self._was_trained(name) or spec.keeps_fp32
            if not may_differ:
                shared[name] = parameters[name]
        reference = LanguageModel(config, model.compute, model.mesh)
        return reference.materialize(self._read, device, dtype, shared=shared).eval()

    def _was_trained(self, name: str) -> bool:
        return self.checkpoint is not None and self.checkpoint.has(name, REFERENCE)

    def _read(self, name: str, spec: ShardSpec) -> Tensor:
        if self.checkpoint is not None and self._was_trained(name):
            return read_shard(self.checkpoint, name, spec, REFERENCE)
        return self.initial_weights(name, spec)


def remove_padding(model: LanguageModel, batch: Batch) -> Batch:
    """Pack the rows into one sequence without padding, or return the batch as it is where that would be unsafe."""
    config = model.config
    mesh = model.mesh
    needs_static_shapes = batch.tokens.is_cuda or model.compute.compile or mesh.pipe.size > 1
    if needs_static_shapes:
        return batch
    # These layers might treat the packed rows as a single sample.
    if expert_layers(config) or config.custom_code or config.longrope_threshold or "local" in config.attention_config:
        return batch
    return batch.without_padding(mesh.tensor.size * mesh.context.size)

"""Next-token cross-entropy, the objective of pretraining and supervised fine-tuning."""

from dataclasses import replace

import torch
from torch import Tensor

from megatron.data.batch import Batch
from megatron.objectives.base import LOSS, Objective, ObjectiveContext, Sums, remove_padding

# Rows are packed only if less than this fraction of a micro-batch's tokens would remain.
_PACKING_THRESHOLD = 0.9


class CrossEntropy(Objective):
    """Next-token cross-entropy, with an optional z-loss that the reported loss leaves out."""

    evaluates_training_loss = True
    is_cross_entropy = True

    def __init__(self, context: ObjectiveContext) -> None:
        super().__init__(context)
        self._loss_is_final = context.loss_is_final

    def for_training(self, batch: Batch) -> Batch:
        """On a CPU, drop the tokens after each row's last unmasked label. They cannot affect the loss."""
        if not batch.tokens.is_cpu or batch.segment_ids is not None:
            return batch
        prefix_lengths = torch.arange(1, batch.tokens.shape[1] + 1)  # [seq]
        lengths = ((batch.loss_weights != 0) * prefix_lengths).amax(1).clamp(min=1)  # [batch]
        if lengths.sum() < _PACKING_THRESHOLD * batch.tokens.numel():
            return remove_padding(self.model, replace(batch, lengths=lengths))
        return batch

    def __call__(self, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Sums]:
        scaled_weights = batch.loss_weights * scale
        total, losses = self.model.loss(hidden, batch.labels, scaled_weights, self.config.z_loss, self._loss_is_final)
        if not self.mesh.tensor.is_first:  # all tensor ranks have the same losses, and one reports them
            return total, {}
        local_weights = self.mesh.context.shard(batch.loss_weights, 1)  # [batch, seq / cp], like `losses`
        return total, {LOSS: (losses * local_weights).sum()}

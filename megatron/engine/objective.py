"""The module that DeepSpeed runs: one micro-batch through this rank's part of the model."""

from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from megatron.data.batch import Batch
from megatron.model import LanguageModel

LossObserver = Callable[[Batch, Tensor], None]
"""Called on the last stage with a micro-batch and the losses of this context rank's tokens."""


class Objective(nn.Module):
    """Every stage reads the batches for itself and takes them in order, so only hidden states cross between stages."""

    def __init__(self, model: LanguageModel, z_loss: float, gradient_divisor: int, final: bool) -> None:
        """DeepSpeed divides gradients by `gradient_divisor`, which is made up for. `final`: and does nothing else."""
        super().__init__()
        self.model, self.z_loss, self.gradient_divisor, self.final = model, z_loss, gradient_divisor, final
        self._queue: deque[Batch] = deque()

    def expect(self, batches: Sequence[Batch], scale: Tensor | float, observer: LossObserver) -> None:
        self._queue, self._scale, self._observer = deque(batches), scale, observer

    def forward(self, incoming: Tensor | None = None) -> Tensor:
        batch, pipe = self._queue.popleft(), self.model.mesh.pipe
        hidden = self.model.hidden_states(
            batch.tokens, batch.positions, batch.segment_ids, incoming=None if pipe.is_first else incoming
        )
        if not pipe.is_last:
            return hidden.contiguous()
        weights = batch.loss_weights * self._scale
        objective, losses = self.model.loss(hidden, batch.labels, weights, self.z_loss, self.final)
        self._observer(batch, losses)
        return objective * self.gradient_divisor

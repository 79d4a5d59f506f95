"""The module that DeepSpeed runs: one micro-batch through this rank's part of the model."""

from collections import deque
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from megatron.data.batch import Batch
from megatron.model import LanguageModel

Finish = Callable[[Tensor, Batch], Tensor]
"""Called on the last stage with a micro-batch's final hidden states. Gives the number to differentiate."""


class Stage(nn.Module):
    """Every stage reads the batches for itself and takes them in order, so only hidden states cross between stages."""

    def __init__(self, model: LanguageModel, gradient_divisor: int) -> None:
        """DeepSpeed divides gradients by `gradient_divisor`, which is made up for."""
        super().__init__()
        self.model, self.gradient_divisor = model, gradient_divisor
        self._queue: deque[Batch] = deque()

    def expect(self, batches: Sequence[Batch], finish: Finish) -> None:
        self._queue, self._finish = deque(batches), finish

    def forward(self, incoming: Tensor | None = None) -> Tensor:
        batch, pipe = self._queue.popleft(), self.model.mesh.pipe
        hidden = self.model.hidden_states(
            batch.tokens, batch.positions, batch.segment_ids, incoming=None if pipe.is_first else incoming
        )
        return self._finish(hidden, batch) * self.gradient_divisor if pipe.is_last else hidden.contiguous()

"""The module that DeepSpeed runs: one micro-batch through this rank's part of the model."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

from megatron.data.batch import Batch
from megatron.model import LanguageModel
from megatron.model.moe import Routing

Finish = Callable[[Tensor, Batch], Tensor]
"""Called on the last stage with a micro-batch's final hidden states. Gives the number to differentiate."""
Route = Callable[[Tensor], Mapping[int, Routing]]
"""Called in training with a micro-batch's loss weights, if the model has experts."""


class Stage(nn.Module):
    """Every stage reads the batches for itself and takes them in order, so only hidden states cross between stages."""

    def __init__(self, model: LanguageModel, gradient_divisor: int) -> None:
        """DeepSpeed divides gradients by `gradient_divisor`, so the loss is multiplied by it first."""
        super().__init__()
        self.model = model
        self.gradient_divisor = gradient_divisor
        self._queue: deque[Batch] = deque()

    def expect(
        self, batches: Sequence[Batch], finish: Finish, route: Route | None = None, model: LanguageModel | None = None
    ) -> None:
        """Queue the next micro-batches. Another `model`, cut into the same stages, runs in place of the trained one."""
        self._queue = deque(batches)
        self._finish = finish
        self._route = route
        self._hidden_states = (model or self.model).hidden_states

    def forward(self, incoming: Tensor | None = None) -> Tensor:
        batch = self._queue.popleft()
        pipe = self.model.mesh.pipe
        hidden = self._hidden_states(
            batch.tokens,
            batch.positions,
            batch.segment_ids,
            incoming=None if pipe.is_first else incoming,
            routing=self._route(batch.loss_weights) if self._route else None,
        )
        if pipe.is_last:
            return self._finish(hidden, batch) * self.gradient_divisor
        return hidden.contiguous()

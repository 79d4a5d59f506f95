"""What the model is given: one micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Tensors are [rows, seq_length] unless said otherwise.

    A sample is one row. Under a preference objective it is two: all first rows come before all second rows.
    """

    tokens: Tensor
    """int64."""
    labels: Tensor
    """int64, already shifted. Always a valid id, also where the weight is 0."""
    loss_weights: Tensor
    """float32, 0 or 1."""
    positions: Tensor | None
    """int64, restarting in each segment. None without document masking."""
    segment_ids: Tensor | None
    """int32, ascending from 0 along a row. None without document masking."""
    sample_ids: Tensor
    """int64 [samples]: the position in the split's stream."""
    source_ids: Tensor
    """int64 [samples]: the member of the blend."""
    lengths: Tensor | None = None
    """int64 [rows]: the tokens before the padding, and at least 1. Only under a preference objective, like the rest."""
    rewards: Tensor | None = None
    """float32 [samples]."""
    reference_log_probs: Tensor | None = None
    """float64 [rows]: the reference's sum over the tokens that count."""

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def cut(self, length: int) -> "Batch":
        return self._map(lambda tensor: tensor[:, :length].contiguous() if tensor.dim() == 2 else tensor)

    def half(self, number: int) -> "Batch":
        """Each sample's first row, or its second."""
        samples = len(self.sample_ids)
        return self._map(lambda tensor: tensor if len(tensor) == samples else tensor.chunk(2)[number])

    def without_padding(self, multiple: int) -> "Batch":
        """The rows end to end as the segments of one, filled up to a multiple. `lengths` still tells them apart."""
        assert self.lengths is not None and self.segment_ids is None
        real = torch.arange(self.tokens.shape[1], device=self.tokens.device) < self.lengths[:, None]
        rows, positions = real.nonzero().unbind(1)
        parts = {name: getattr(self, name)[real] for name in ("tokens", "labels", "loss_weights")}
        filling = (0, -len(rows) % multiple)
        packed: dict[str, Any] = {name: F.pad(part, filling)[None] for name, part in parts.items()}
        segment_ids = F.pad(rows.int(), filling, value=len(self.tokens))[None]
        return replace(self, **packed, positions=F.pad(positions, filling)[None], segment_ids=segment_ids)

    def row_ends(self) -> Tensor:
        """Where each row's last token lies among all of the batch's tokens, with or without padding."""
        assert self.lengths is not None
        if self.segment_ids is not None:
            return self.lengths.cumsum(0) - 1
        return torch.arange(len(self.tokens), device=self.tokens.device) * self.tokens.shape[1] + self.lengths - 1

    def row_sums(self, values: Tensor) -> Tensor:
        """Of a value for each token, which must be 0 in the padding. In float64."""
        totals = values.flatten().cumsum(0, dtype=torch.float64)[self.row_ends()]
        return totals.diff(prepend=totals.new_zeros(1))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in tensors.items() if tensor is not None}
        return replace(self, **changed)

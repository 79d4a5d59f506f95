"""What the model is given: one micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Batch:
    """Tensors are [samples, seq_length] unless said otherwise."""

    tokens: torch.Tensor
    """int64."""
    labels: torch.Tensor
    """int64, already shifted. Always a valid id, also where the weight is 0."""
    loss_weights: torch.Tensor
    """float32, 0 or 1."""
    positions: torch.Tensor | None
    """int64, restarting in each segment. None without document masking."""
    segment_ids: torch.Tensor | None
    """int32, ascending from 0 along a row. None without document masking."""
    sample_ids: torch.Tensor
    """int64 [samples]: the position in the split's stream."""
    source_ids: torch.Tensor
    """int64 [samples]: the member of the blend."""

    def to(self, device: torch.device | str, non_blocking: bool = True) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        return self._map(torch.Tensor.pin_memory)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in tensors.items() if tensor is not None}
        return replace(self, **changed)

"""Keys and values of the tokens seen so far, for generation."""

from torch import Tensor


class KVCache:
    """Holds up to `capacity` tokens per row. `padding[row]` tokens at the start of each row are never attended to."""

    def __init__(self, capacity: int, padding: Tensor | None = None) -> None:
        self.capacity = capacity
        self.padding = padding
        self.length = 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Append [batch, heads, new, width], and return all so far. The model advances `length` afterwards."""
        if layer not in self._layers:
            shape = (*key.shape[:2], self.capacity, key.shape[3])
            self._layers[layer] = key.new_empty(shape), value.new_empty(shape)
        keys, values = self._layers[layer]
        end = self.length + key.shape[2]
        if end > self.capacity:
            raise ValueError(f"{end} tokens do not fit a cache of {self.capacity}")
        keys[:, :, self.length : end] = key
        values[:, :, self.length : end] = value
        return keys[:, :, :end], values[:, :, :end]

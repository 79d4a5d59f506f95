"""What generation keeps of the tokens seen so far: keys and values, and the states of recurrent mixers."""

from torch import Tensor


class KVCache:
    """Holds up to `capacity` tokens per row. `padding[row]` tokens at the start of each row are never attended to."""

    def __init__(self, capacity: int, padding: Tensor | None = None) -> None:
        self.capacity = capacity
        self.padding = padding
        self.length = 0
        self.states: dict[tuple[int, str], Tensor] = {}
        """Recurrent states, by layer and name. Their sizes do not depend on the number of tokens."""
        self._layers: dict[int, list[Tensor]] = {}

    def extend(self, layer: int, *parts: Tensor) -> list[Tensor]:
        """Append each [batch, heads, new, dim], and return all so far. The model advances `length` afterwards."""
        if layer not in self._layers:
            self._layers[layer] = [part.new_empty(*part.shape[:2], self.capacity, part.shape[3]) for part in parts]
        end = self.length + parts[0].shape[2]
        if end > self.capacity:
            raise ValueError(f"{end} tokens do not fit a cache of {self.capacity}")
        for held, part in zip(self._layers[layer], parts, strict=True):
            held[:, :, self.length : end] = part
        return [held[:, :, :end] for held in self._layers[layer]]

    def take_rows(self, joined: "KVCache", real: Tensor) -> None:
        """Unpack a prefill whose one row holds these rows end to end. `real` is [rows, seq], and false in padding."""
        self.length = real.shape[1]
        for layer in list(joined._layers):
            parts = joined._layers.pop(layer)
            self._layers[layer] = [
                part.new_zeros(len(real), part.shape[1], self.capacity, part.shape[3]) for part in parts
            ]
            for held, part in zip(self._layers[layer], parts, strict=True):
                # [1, heads, tokens, dim] -> [tokens, heads, dim], scattered into [rows, seq, heads, dim]
                held[:, :, : self.length].transpose(1, 2)[real.to(part.device)] = part[0].transpose(0, 1)

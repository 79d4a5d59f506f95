"""The KV cache: what generation keeps of each sequence, which is keys and values, or a recurrent mixer's state.

A cache has a fixed number of slots, one for each row of the batch. Each row has its own length, and a slot can be
freed and given to a new sequence while the others go on.

Rows are right-aligned: all end at column `end`, and a shorter one has more padding on its left.

    column   0 1 2 3 4 5 6 7          end = 6, capacity = 8
    slot 0   a a a a a a . .          length 6, padding 0
    slot 1   _ _ _ _ b b . .          length 2, padding 4

A decoding step therefore writes one column for all rows, and the distance between two columns is the distance between
their tokens. Padding is then just a mask, under any attention kernel, sliding window or position bias. The price is
that the rows move whenever a new sequence or `compact` changes the longest length.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


class KVCache:
    """Holds up to `capacity` tokens in each of `num_slots` rows. A layer's memory is allocated when it first writes.

    Every forward pass covers all slots. What it computes for a free slot means nothing, and reaches no other row.
    """

    def __init__(self, num_slots: int, capacity: int) -> None:
        self.num_slots = num_slots
        self.capacity = capacity
        self.end = 0
        """The number of columns in use. The model advances it after each forward pass."""
        self.states: dict[tuple[int, str], Tensor] = {}
        """Recurrent states by layer and name: [slots, ...], whatever the number of tokens."""
        self._buffers: dict[int, list[Tensor]] = {}  # by layer: [slots, heads, capacity, dim]
        self._free = set(range(num_slots))
        self._set_padding([0] * num_slots)

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each slot, which is 0 for a free one."""
        lengths = [max(self.end - padding, 0) for padding in self.padding]
        for slot in self._free:
            lengths[slot] = 0
        return lengths

    @property
    def free_slots(self) -> list[int]:
        return sorted(self._free)

    def padding_on(self, device: torch.device) -> Tensor | None:
        """Return `padding` as a tensor of [slots], or None if no row has any. It is copied to each device once."""
        if not any(self.padding):
            return None
        if device not in self._padding_tensors:
            self._padding_tensors[device] = torch.tensor(self.padding, device=device)
        return self._padding_tensors[device]

    def start_batch(self, padding: Sequence[int]) -> None:
        """Occupy all slots for a batch of prompts, of which row i begins with `padding[i]` padding tokens."""
        if len(padding) != self.num_slots:
            raise ValueError(f"a batch of {len(padding)} rows does not fit a cache of {self.num_slots} slots")
        self._free.clear()
        self._set_padding(padding)

    def extend(self, layer: int, *parts: Tensor) -> list[Tensor]:
        """Append new tokens' keys and values, each [slots, heads, new, dim], and return all of the layer's so far."""
        end = self.end + parts[0].shape[2]
        if end > self.capacity:
            raise ValueError(f"{end} tokens do not fit a cache of {self.capacity}")
        if layer not in self._buffers:
            self._allocate(layer, parts)
        for buffer, part in zip(self._buffers[layer], parts, strict=True):
            buffer[:, :, self.end : end] = part
        return [buffer[:, :, :end] for buffer in self._buffers[layer]]

    def free(self, slot: int) -> None:
        """Release a slot for `insert`. No tensor changes until then."""
        self._free.add(slot)

    def insert(self, slots: Sequence[int], source: "KVCache") -> None:
        """Copy the rows of `source`, a cache that new prompts were prefilled into, to these free slots."""
        if len(set(slots)) != source.num_slots or not self._free.issuperset(slots):
            raise ValueError(f"{source.num_slots} rows cannot go to slots {slots}, when {self.free_slots} are free")
        if source.end > self.capacity:
            raise ValueError(f"{source.end} tokens do not fit a cache of {self.capacity}")
        rows = list(slots)
        self._align(max(source.end, *self.lengths))
        start = self.end - source.end
        for layer, parts in source._buffers.items():
            if layer not in self._buffers:
                self._allocate(layer, parts)
            for buffer, part in zip(self._buffers[layer], parts, strict=True):
                buffer[rows, :, start : self.end] = part[:, :, : source.end]
        for key, state in source.states.items():
            if key not in self.states:
                self.states[key] = state.new_zeros(self.num_slots, *state.shape[1:])
            self.states[key][rows] = state

        padding = list(self.padding)
        for slot, length in zip(slots, source.lengths, strict=True):
            padding[slot] = self.end - length
        self._set_padding(padding)
        self._free.difference_update(slots)

    def compact(self) -> None:
        """Drop the columns that no sequence uses any more, which makes room on the right."""
        self._align(max(self.lengths))

    def truncate(self, end: int) -> None:
        """Forget every column from `end` on. A recurrent state sums up all of its tokens, so it can only start over."""
        if end == 0:
            self.states = {}
        elif self.states and end != self.end:
            raise ValueError("a recurrent state cannot go back to an earlier token")
        self.end = end

    def unpack(self, packed: "KVCache", is_token: Tensor) -> None:
        """Fill this cache from `packed`, whose one row holds all of its rows end to end, without their padding.

        `is_token` is [slots, seq], and false in padding. `packed` is emptied layer by layer, to limit the peak memory.
        """
        self.end = is_token.shape[1]
        for layer in list(packed._buffers):
            parts = packed._buffers.pop(layer)
            self._allocate(layer, parts)
            for buffer, part in zip(self._buffers[layer], parts, strict=True):
                # [1, heads, tokens, dim] -> [tokens, heads, dim], scattered into [slots, seq, heads, dim]
                buffer[:, :, : self.end].transpose(1, 2)[is_token.to(part.device)] = part[0].transpose(0, 1)

    def _allocate(self, layer: int, parts: Sequence[Tensor]) -> None:
        self._buffers[layer] = []
        for part in parts:
            buffer = part.new_empty(self.num_slots, part.shape[1], self.capacity, part.shape[3])
            # A masked value is still multiplied by a probability of 0, so padding must not hold a NaN.
            buffer[:, :, : self.end] = 0
            self._buffers[layer].append(buffer)

    def _align(self, end: int) -> None:
        """Move all rows so that they end at column `end`, and zero the free ones. No row may be longer than that."""
        lengths = self.lengths
        kept = min(end, self.end)
        for buffers in self._buffers.values():
            for buffer in buffers:
                if end != self.end:
                    buffer[:, :, end - kept : end] = buffer[:, :, self.end - kept : self.end].clone()
                    buffer[:, :, : end - kept] = 0
                buffer[self.free_slots, :, :end] = 0
        self.end = end
        self._set_padding([end - length for length in lengths])

    def _set_padding(self, padding: Sequence[int]) -> None:
        self.padding = tuple(padding)
        """The number of columns before each row's first token."""
        self._padding_tensors: dict[torch.device, Tensor] = {}

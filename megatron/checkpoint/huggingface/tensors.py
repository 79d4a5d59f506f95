"""Renames and rearranges one tensor at a time, between Deepy's layout and a family's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.families import Family
from megatron.checkpoint.tensor_names import declared_tensors, group_qkv, parse_name, split_qkv
from megatron.config.model import ModelConfig


class TensorMap:
    """`name` is always Deepy's. One of its tensors is one or three of the family's."""

    def __init__(self, family: Family, config: ModelConfig) -> None:
        self.family, self.config = family, config
        self.specs = declared_tensors(config)

    def names(self, name: str) -> list[str]:
        layer, module, kind = parse_name(name)
        theirs = self.family.modules[module]
        prefix = "" if module == "head" else self.family.base
        prefix += "" if layer is None else f"{self.family.block}.{layer}."
        return [f"{prefix}{part}.{kind}" for part in ([theirs] if isinstance(theirs, str) else theirs)]

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        parts = self.outwards(name, torch.empty(self.specs[name].shape, device="meta"))
        return {theirs: tuple(part.shape) for theirs, part in zip(self.names(name), parts, strict=True)}

    def outwards(self, name: str, tensor: Tensor) -> list[Tensor]:
        parts = [tensor]
        if self._regrouped(name):
            query, key, value = split_qkv(tensor, self.config)
            parts = [self._reorder_pairs(query, outwards=True), self._reorder_pairs(key, outwards=True), value]
            parts = [torch.cat(parts)] if self.family.stacked_qkv else parts
        return [self._transpose(name, part) for part in parts]

    def inwards(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        parts = [self._transpose(name, part) for part in parts]
        if not self._regrouped(name):
            return parts[0].contiguous()
        query, key, value = parts[0].chunk(3) if self.family.stacked_qkv else parts
        query, key = self._reorder_pairs(query, outwards=False), self._reorder_pairs(key, outwards=False)
        return group_qkv(query, key, value, self.config.kv_heads)

    def _regrouped(self, name: str) -> bool:
        return parse_name(name)[1] == "attention.qkv" and (self.family.stacked_qkv or len(self.names(name)) == 3)

    def _transpose(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.t() if self.family.transposed and parse_name(name)[0] is not None else tensor

    def _reorder_pairs(self, rows: Tensor, outwards: bool) -> Tensor:
        """Reorder each head's channels into the other side's rotary pairs. Queries and keys alike, so scores stay."""
        if not self.family.adjacent_rotary_pairs:
            return rows
        turned, width = self.config.rotary_width, self.config.head_width
        halves = torch.tensor([*range(0, turned, 2), *range(1, turned, 2), *range(turned, width)])
        order = halves.argsort() if outwards else halves
        return rows.unflatten(0, (-1, width))[:, order].flatten(0, 1)

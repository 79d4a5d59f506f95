"""Renames and rearranges tensors between Deepy's layout and a family's, as few at a time as belong together.

Makes the tensors that a family needs and a model lacks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from megatron.checkpoint.huggingface.families.base import Content, Family, Join
from megatron.checkpoint.huggingface.portability import SCALED_QUERIES, Fit
from megatron.checkpoint.stored import StoredModel, group_qkv, parse_tensor_name, read_shard, split_qkv, tensor_specs
from megatron.config.schema.layers import ATTENTION
from megatron.config.schema.model import ModelConfig
from megatron.parallel.layers import ShardSpec

Shapes = dict[str, tuple[int, ...]]


@dataclass
class Link:
    """Tensors of Deepy's and of a family's that hold the same numbers. This plain kind joins one to one."""

    ours: dict[str, ShardSpec]
    theirs: list[str]
    transposed: bool = False

    @cached_property
    def shapes(self) -> Shapes:
        parts = self.outwards([torch.empty(spec.shape, device="meta") for spec in self.ours.values()])
        return {name: tuple(part.shape) for name, part in zip(self.theirs, parts, strict=True)}

    def outwards(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self._turned(tensors[0])]

    def inwards(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        [part] = parts
        return self._turned(part).contiguous()

    def _turned(self, tensor: Tensor) -> Tensor:
        return tensor.t() if self.transposed else tensor


@dataclass(kw_only=True)
class _Rearranged(Link):
    join: Join
    config: ModelConfig

    @cached_property
    def shapes(self) -> Shapes:
        rest, step = next(iter(self.ours.values())).shape[1:], -1 if self.transposed else 1
        return {name: (len(rows), *rest)[::step] for name, rows in zip(self.theirs, self._numbers()[1], strict=True)}

    def outwards(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        joined = tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
        return [self._turned(joined[torch.from_numpy(rows)]) for rows in self._numbers()[1]]

    def inwards(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        ours, theirs = self._numbers()
        places = np.concatenate(theirs).argsort()[ours[name]]
        return torch.cat([self._turned(part) for part in parts])[torch.from_numpy(places)]

    def _numbers(self) -> tuple[dict[str, np.ndarray], Sequence[np.ndarray]]:
        ends = np.cumsum([spec.shape[0] for spec in self.ours.values()])
        ours = dict(zip(self.ours, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        return ours, self.join.arrange(self.config, *ours.values())


class _ByExpert(Link):
    @cached_property
    def shapes(self) -> Shapes:
        return dict.fromkeys(self.theirs, next(iter(self.ours.values())).shape[1:])

    def outwards(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(tensors[0].unbind())

    def inwards(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        return torch.stack(list(parts))


class _StackedExperts(Link):
    def outwards(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat(list(tensors), 1)]

    def inwards(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        [part] = parts
        return part.chunk(len(self.ours), 1)[list(self.ours).index(name)].contiguous()


class TensorMap:
    """`stacked_experts` is how `transformers` holds experts in memory. Its files usually have a tensor for each."""

    def __init__(self, family: Family, config: ModelConfig, content: Content, stacked_experts: bool = False) -> None:
        self._family, self._config, self._stacked = family, config, stacked_experts
        self._joins = {module: join for join in (*family.joins, *family.joins_of(content)) for module in join.ours}
        self._specs = tensor_specs(config)
        self.links: list[Link] = []
        self.link_of: dict[str, Link] = {}
        for name in self._specs:
            if name not in self.link_of:
                self.links.append(link := self._link(name))
                self.link_of |= dict.fromkeys(link.ours, link)

    def _link(self, name: str) -> Link:
        family, (layer, module, kind) = self._family, parse_tensor_name(name)
        if module == "score":
            return Link({name: self._specs[name]}, [name])
        prefix = "" if module == "head" else family.base
        prefix += "" if layer is None else f"{family.block}.{layer}."
        transposed, (slot, dot, rest) = family.transposed and layer is not None, module.partition(".")
        if layer is not None:
            spec = self._config.layer(layer)
            module = {"attention": spec.mixer, "mlp": spec.feed_forward}.get(slot, slot) + dot + rest

        def ours(*modules: str) -> dict[str, ShardSpec]:
            names = (f"blocks.{layer}.{slot}.{other.partition('.')[2]}.{kind}" for other in modules)
            return {other: self._specs[other] for other in names}

        if join := self._joins.get(module):
            names = [f"{prefix}{part}.{kind}" for part in join.theirs]
            return _Rearranged(ours(*join.ours), names, transposed, join=join, config=self._config)
        theirs = prefix + (family.modules.get(f"{module}.{kind}") or f"{family.modules[module]}.{kind}")
        if "{}" not in theirs:
            return Link({name: self._specs[name]}, [theirs], transposed)
        if not self._stacked:
            return _ByExpert(ours(module), [theirs.format(number) for number in range(self._specs[name].shape[0])])
        experts = theirs.partition("{}")[0]
        if module == "moe.experts.down":
            return _StackedExperts(ours(module), [f"{experts}down_proj"])
        return _StackedExperts(ours("moe.experts.gate", "moe.experts.up"), [f"{experts}gate_up_proj"])


class FittedWeights:
    """The tensors of `fit.config`, made from those of the stored model."""

    def __init__(self, stored: StoredModel, fit: Fit) -> None:
        self.stored, self.config = stored, fit.config
        self.own = tensor_specs(stored.config)
        self.query_factor = stored.config.query_scale / fit.config.query_scale if SCALED_QUERIES in fit.additions else 1

    def read(self, name: str, spec: ShardSpec) -> Tensor:
        if name not in self.own:
            name = name.replace(".mlp_norm.", ".attention_norm.")
        if name not in self.own:
            return torch.full(spec.shape, float(spec.role == "gain"))
        tensor = read_shard(self.stored, name, self.own[name])
        source = self.stored.config
        if ".attention.query_norm." in name and self.query_factor != 1:
            offset = source.zero_centered_gains and name.endswith(".weight")
            return (tensor.float() + int(offset)) * self.query_factor - int(offset)
        factor = 1 if source.use_qk_layernorm else self.query_factor
        attends = ".attention.qkv." in name and source.layer(parse_tensor_name(name)[0] or 0).mixer == ATTENTION
        if not attends or (self.config.kv_heads == source.kv_heads and factor == 1):
            return tensor
        query, *shared = split_qkv(tensor.float(), source)
        copies = self.config.kv_heads // source.kv_heads
        key, value = (
            part.unflatten(0, (source.kv_heads, -1)).repeat_interleave(copies, 0).flatten(0, 1) for part in shared
        )
        return group_qkv(query * factor, key, value, self.config.kv_heads)

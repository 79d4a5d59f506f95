"""Converts tensors between Deepy's layout and a Hugging Face family's.

`TensorMap` divides a model's tensors into `Link`s: the smallest groups that hold the same numbers on both sides. Each
link converts in both directions, so import and export share one description, and hold one link in memory at a time.

`FittedWeights` supplies the tensors that a family needs and the exported model lacks (see portability.py).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from megatron.checkpoint.huggingface.families.base import ConfigJson, Family, Join, Rows
from megatron.checkpoint.huggingface.files import Shapes
from megatron.checkpoint.huggingface.portability import SCALED_QUERIES, Fit
from megatron.checkpoint.stored import StoredModel, group_qkv, parse_tensor_name, read_shard, split_qkv, tensor_specs
from megatron.config.schema.layers import ATTENTION
from megatron.config.schema.model import ModelConfig
from megatron.parallel.layers import ShardSpec


@dataclass
class Link:
    """Tensors of Deepy's and of a family's that hold the same numbers. This base class maps one tensor to one."""

    specs: dict[str, ShardSpec]
    """Deepy's tensors, by name."""
    hf_names: list[str]
    transposed: bool = False

    @cached_property
    def hf_shapes(self) -> Shapes:
        parts = self.to_hf([torch.empty(spec.shape, device="meta") for spec in self.specs.values()])
        return {name: tuple(part.shape) for name, part in zip(self.hf_names, parts, strict=True)}

    def to_hf(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Convert the tensors of `specs` into those of `hf_names`, both in order."""
        return [self._maybe_transpose(tensors[0])]

    def from_hf(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        """Build Deepy's tensor `name` from the tensors of `hf_names`."""
        [part] = parts
        return self._maybe_transpose(part).contiguous()

    def _maybe_transpose(self, tensor: Tensor) -> Tensor:
        return tensor.t() if self.transposed else tensor

    @property
    def _first_shape(self) -> tuple[int, ...]:
        return next(iter(self.specs.values())).shape


@dataclass(kw_only=True)
class _PermutedLink(Link):
    """Tensors whose rows are fused, split or permuted by a `Join`."""

    join: Join
    config: ModelConfig

    @cached_property
    def hf_shapes(self) -> Shapes:
        _, hf_rows = self._row_indices()
        shapes = {}
        for name, rows in zip(self.hf_names, hf_rows, strict=True):
            shape = (len(rows), *self._first_shape[1:])
            shapes[name] = shape[::-1] if self.transposed else shape
        return shapes

    def to_hf(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        _, hf_rows = self._row_indices()
        if len(tensors) == 1:
            all_rows = tensors[0]
        else:
            all_rows = torch.cat(list(tensors))
        return [self._maybe_transpose(all_rows[torch.from_numpy(rows)]) for rows in hf_rows]

    def from_hf(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        deepy_rows, hf_rows = self._row_indices()
        inverse_permutation = np.concatenate(hf_rows).argsort()
        all_rows = torch.cat([self._maybe_transpose(part) for part in parts])
        return all_rows[torch.from_numpy(inverse_permutation[deepy_rows[name]])]

    def _row_indices(self) -> tuple[dict[str, Rows], Sequence[Rows]]:
        """Number the rows of Deepy's tensors consecutively. Return the numbers in each tensor on either side."""
        deepy_rows = {}
        start = 0
        for name, spec in self.specs.items():
            deepy_rows[name] = np.arange(start, start + spec.shape[0])
            start += spec.shape[0]
        return deepy_rows, self.join.arrange(self.config, *deepy_rows.values())


class _PerExpertLink(Link):
    """Deepy's [experts, out, in] as one [out, in] matrix for each expert."""

    @cached_property
    def hf_shapes(self) -> Shapes:
        return dict.fromkeys(self.hf_names, self._first_shape[1:])

    def to_hf(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(tensors[0].unbind())

    def from_hf(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        return torch.stack(list(parts))


class _StackedExpertsLink(Link):
    """Experts that are stacked on both sides. The family fuses gate and up into [experts, 2 * width, hidden]."""

    def to_hf(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat(list(tensors), 1)]

    def from_hf(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        [fused] = parts
        index = list(self.specs).index(name)
        return fused.chunk(len(self.specs), 1)[index].contiguous()


class TensorMap:
    """All the links between a model and its family.

    `transformers` holds experts stacked in memory, but its files usually have a tensor for each expert.
    `stacked_experts` selects the first of these layouts.
    """

    def __init__(self, family: Family, config: ModelConfig, content: ConfigJson, stacked_experts: bool = False) -> None:
        self._family = family
        self._config = config
        self._stacked_experts = stacked_experts
        self._specs = tensor_specs(config)
        self._join_of: dict[str, Join] = {}
        for join in (*family.joins, *family.joins_for(content)):
            self._join_of |= dict.fromkeys(join.deepy_modules, join)

        self.links: list[Link] = []
        self.link_of: dict[str, Link] = {}
        """By the name of any of Deepy's tensors."""
        for name in self._specs:
            if name not in self.link_of:
                link = self._build_link(name)
                self.links.append(link)
                self.link_of |= dict.fromkeys(link.specs, link)

    @property
    def embedding_weight(self) -> str:
        """The name of the embedding matrix in `transformers`."""
        return self.link_of["embed.weight"].hf_names[0]

    def _build_link(self, name: str) -> Link:
        family = self._family
        layer, module, parameter = parse_tensor_name(name)
        if module == "score":
            return Link({name: self._specs[name]}, [name])

        prefix = "" if module == "head" else family.base_prefix
        transposed = False
        slot, dot, submodule = module.partition(".")
        if layer is not None:
            prefix += f"{family.blocks_name}.{layer}."
            transposed = family.transposed
            # The tables name a block's two slots by what fills them: `attention.out` may be `mamba.out`.
            layer_spec = self._config.layer(layer)
            slot_kinds = {"attention": layer_spec.mixer, "mlp": layer_spec.feed_forward}
            module = slot_kinds.get(slot, slot) + dot + submodule

        def specs_of(*table_modules: str) -> dict[str, ShardSpec]:
            specs = {}
            for table_module in table_modules:
                full_name = f"blocks.{layer}.{slot}.{table_module.partition('.')[2]}.{parameter}"
                specs[full_name] = self._specs[full_name]
            return specs

        join = self._join_of.get(module)
        if join:
            hf_names = [f"{prefix}{hf_module}.{parameter}" for hf_module in join.hf_modules]
            return _PermutedLink(specs_of(*join.deepy_modules), hf_names, transposed, join=join, config=self._config)

        # An entry for the single parameter takes precedence over one for its module.
        hf_name = prefix + (family.modules.get(f"{module}.{parameter}") or f"{family.modules[module]}.{parameter}")
        if "{}" not in hf_name:
            return Link({name: self._specs[name]}, [hf_name], transposed)
        if not self._stacked_experts:
            num_experts = self._specs[name].shape[0]
            return _PerExpertLink(specs_of(module), [hf_name.format(expert) for expert in range(num_experts)])
        experts_prefix = hf_name.partition("{}")[0]
        if module == "moe.experts.down":
            return _StackedExpertsLink(specs_of(module), [f"{experts_prefix}down_proj"])
        return _StackedExpertsLink(specs_of("moe.experts.gate", "moe.experts.up"), [f"{experts_prefix}gate_up_proj"])


class FittedWeights:
    """The tensors of `fit.config`, in Deepy's layout, made from a stored model without changing its function."""

    def __init__(self, stored: StoredModel, fit: Fit) -> None:
        self._stored = stored
        self._config = fit.config
        self._stored_specs = tensor_specs(stored.config)
        # A softmax scale that the family cannot express is folded into the queries.
        self._query_scale: float = 1
        if SCALED_QUERIES in fit.additions:
            self._query_scale = stored.config.query_scale / fit.config.query_scale

    def read(self, name: str, spec: ShardSpec) -> Tensor:
        if name not in self._stored_specs:
            name = name.replace(".mlp_norm.", ".attention_norm.")  # under `gpt_j_tied`, one norm serves both
        if name not in self._stored_specs:
            if spec.role == "gain":
                return torch.ones(spec.shape)
            return torch.zeros(spec.shape)

        tensor = read_shard(self._stored, name, self._stored_specs[name])
        source = self._stored.config
        if ".attention.query_norm." in name and self._query_scale != 1:
            # A zero-centred norm multiplies by 1 + weight.
            offset = 1 if source.zero_centered_gains and name.endswith(".weight") else 0
            return (tensor.float() + offset) * self._query_scale - offset
        if ".attention.qkv." in name and source.layer(parse_tensor_name(name)[0] or 0).mixer == ATTENTION:
            return self._fit_qkv(tensor)
        return tensor

    def _fit_qkv(self, qkv: Tensor) -> Tensor:
        """Scale the queries, and repeat the KV heads for a family without grouped-query attention (GQA)."""
        source = self._stored.config
        # QK norm would cancel a scale that is applied here, so its own weight takes the scale instead.
        query_scale = 1 if source.use_qk_layernorm else self._query_scale
        if self._config.kv_heads == source.kv_heads and query_scale == 1:
            return qkv
        kv_repeats = self._config.kv_heads // source.kv_heads

        def repeat_heads(part: Tensor) -> Tensor:
            # [kv_heads * head_dim, ...] -> [kv_heads * kv_repeats * head_dim, ...]
            return part.unflatten(0, (source.kv_heads, -1)).repeat_interleave(kv_repeats, 0).flatten(0, 1)

        query, key, value = split_qkv(qkv.float(), source)
        return group_qkv(query * query_scale, repeat_heads(key), repeat_heads(value), self._config.kv_heads)

"""Parameter-efficient fine-tuning: LoRA adapters, trainable rows for a few tokens, and frozen weights.

An adapter is a submodule of the layer that it adapts, which adds the adapter's output to its own. The base weight never
changes. The config's patterns (`lora_targets`, `freeze`, `unfreeze`) match the canonical names.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.schema.model import ModelConfig, matches_any
from megatron.messages import UserError
from megatron.model.attention import Attention
from megatron.parallel.layers import ShardedModule, ShardSpec, SplitLinear
from megatron.parallel.mesh import Axis
from megatron.parallel.randomness import derive_seed

WHOLE = "lora"
"""The name of the one part of a matrix that is adapted as a whole."""
_QKV_PARTS = ("query", "key", "value")


class LoRAAdapter(ShardedModule):
    """LoRA: adds `scale * B @ A` to a matrix, where A is [rank, inputs] and B is [outputs, rank].

    The matrix's rows repeat a group of `parts`, as those of `qkv` do. Each of `adapted` has an A and a B of its own.
    """

    def __init__(
        self,
        name: str,
        weight: ShardSpec,
        parts: Mapping[str, int],
        adapted: list[str],
        config: ModelConfig,
        tensor: Axis,
    ) -> None:
        super().__init__()
        assert config.lora_rank is not None
        self.name = name
        self.parts = parts
        self.adapted = adapted
        self.rank = config.lora_rank
        self.scale = config.lora_scale
        self.dropout = config.lora_dropout
        rows, inputs = weight.shape
        partial_gradient = weight.dim is not None or weight.partial_gradient

        def factor_spec(shape: tuple[int, int], dim: int) -> ShardSpec:
            # Tensor ranks shard the factor that lies along the matrix's split, and all add to the other's gradient.
            if weight.dim == dim:
                return ShardSpec.split(shape, "other", dim, tensor)
            return ShardSpec(shape, "other", partial_gradient=partial_gradient)

        for part in adapted:
            part_rows = rows * parts[part] // sum(parts.values())
            self.declare(f"{part}_a", factor_spec((self.rank, inputs), dim=1))
            self.declare(f"{part}_b", factor_spec((part_rows, self.rank), dim=0))

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        a, b = self.factors({name: getattr(self, name) for name in self.shard_specs})
        low_rank = F.linear(F.dropout(inputs, self.dropout, self.training), a)
        return torch.addmm(outputs.flatten(0, -2), low_rank.flatten(0, -2), b.T, alpha=self.scale).view_as(outputs)

    def factors(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Join all parts' factors into one A and one B.

        The As are stacked, and a part's rows of B are zero outside the columns of its own A.
        """
        if len(self.parts) == 1:
            return tensors[f"{WHOLE}_a"], tensors[f"{WHOLE}_b"]
        first_b = tensors[f"{self.adapted[0]}_b"]
        total_rank = self.rank * len(self.adapted)
        groups = len(first_b) // self.parts[self.adapted[0]]

        def rows_of(part: str) -> Tensor:
            """[groups, the part's rows in a group, total_rank]"""
            if part not in self.adapted:
                return first_b.new_zeros(groups, self.parts[part], total_rank)
            before = self.rank * self.adapted.index(part)
            after = total_rank - before - self.rank
            return F.pad(tensors[f"{part}_b"], (before, after)).view(groups, -1, total_rank)

        a = torch.cat([tensors[f"{part}_a"] for part in self.adapted])
        b = torch.cat([rows_of(part) for part in self.parts], 1).flatten(0, 1)
        return a, b

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        """As in LoRA's paper, B is zero, so the update starts at zero."""
        values = torch.zeros(self.shard_specs[attribute].shape)
        if attribute.endswith("_a"):
            bound = values.shape[1] ** -0.5
            generator = torch.Generator().manual_seed(derive_seed(seed, self.name, attribute))
            values.uniform_(-bound, bound, generator=generator)
        return values


class _TokenRows(ShardedModule):
    """Offsets to some rows of an embedding or a head. The matrix stays as it is, so a reference model can share it.

    Every tensor rank holds all the offsets, and uses those of the rows that it has.
    """

    rows: nn.Parameter

    def __init__(self, ids: Sequence[int], matrix: ShardSpec) -> None:
        super().__init__()
        shape = (len(ids), matrix.shape[1])
        self.declare("rows", ShardSpec(shape, "embedding", partial_gradient=matrix.dim is not None))

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        return torch.zeros(self.shard_specs[attribute].shape)


class EmbeddingRows(_TokenRows):
    """Trainable offsets to the embeddings of the tokens `ids`, which must be sorted."""

    ids: Tensor

    def __init__(self, ids: Sequence[int], matrix: ShardSpec) -> None:
        super().__init__(ids, matrix)
        self.register_buffer("ids", torch.tensor(ids), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return each token's offset, which is zero for most: [batch, seq] -> [batch, seq, hidden]."""
        places = torch.searchsorted(self.ids, tokens.contiguous()).clamp(max=len(self.ids) - 1)
        return F.embedding(places, self.rows) * (self.ids[places] == tokens).unsqueeze(-1)


class HeadRows(_TokenRows):
    """Trainable offsets to the head's rows for the tokens `ids`, which must be sorted."""

    columns: Tensor
    """Those of this rank's logits that have an offset."""

    def __init__(self, ids: Sequence[int], matrix: ShardSpec) -> None:
        super().__init__(ids, matrix)
        self.held = slice(bisect_left(ids, matrix.start), bisect_left(ids, matrix.start + matrix.local_shape[0]))
        self.register_buffer("columns", torch.tensor(ids)[self.held] - matrix.start, persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        """Return what the offsets add to the logits in `columns`: [..., hidden] -> [..., columns]."""
        # A copy, since a view would keep the memory that ZeRO-3 lets go of.
        return F.linear(hidden, self.rows[self.held].clone())


def add_adapters(model: nn.Module, config: ModelConfig, tensor: Axis) -> None:
    """Give an adapter to each matrix that `lora_targets` matches. A pattern may also name a part of the fused `qkv`."""
    for name, layer in _linear_layers(model).items():
        parts = {WHOLE: 1}
        adapted = []
        if matches_any(name, config.lora_targets):
            adapted = [WHOLE]
        owner_name = name.rpartition(".")[0]
        owner = model.get_submodule(owner_name)
        if name.endswith(".qkv") and isinstance(owner, Attention):
            named_parts = [part for part in _QKV_PARTS if matches_any(f"{owner_name}.{part}", config.lora_targets)]
            # One adapter for all of `qkv` where the family stores it as one matrix, or where a pattern asks for that.
            asked = any(pattern.endswith("qkv") and matches_any(name, [pattern]) for pattern in config.lora_targets)
            as_whole = bool(adapted) and (asked or not config.gated)
            if named_parts and not as_whole:
                sizes = (owner.queries_per_kv_head * owner.qk_head_dim, owner.qk_head_dim, owner.qk_head_dim)
                parts = dict(zip(_QKV_PARTS, sizes, strict=True))
                adapted = named_parts
        if adapted:
            layer.adapter = LoRAAdapter(name, layer.shard_specs["weight"], parts, adapted, config, tensor)


def find_adapters(model: nn.Module) -> dict[str, LoRAAdapter]:
    """Return the LoRA adapters, by the name of the weight that each adapts."""
    return {f"{module.name}.weight": module for module in model.modules() if isinstance(module, LoRAAdapter)}


def freeze_parameters(declarations: Iterable[tuple[str, ShardedModule, str]], config: ModelConfig) -> None:
    """Mark the frozen parameters as not trainable. A declaration is (canonical name, module, attribute)."""
    for name, module, attribute in declarations:
        if config.freezes(name):
            module.declare(attribute, replace(module.shard_specs[attribute], trainable=False))


def validate_patterns(whole: nn.Module, weights: Collection[str], config: ModelConfig) -> None:
    """Refuse a pattern that matches nothing. `whole` is a model that is not divided among pipeline stages."""
    matrices = list(_linear_layers(whole))
    matrices += [name.removesuffix("qkv") + part for name in matrices if name.endswith(".qkv") for part in _QKV_PARTS]
    candidates = {}
    if config.lora_rank:
        candidates["lora_targets"] = matrices
    candidates["freeze"] = list(weights)
    candidates["unfreeze"] = list(weights)
    for key, names in candidates.items():
        for pattern in getattr(config, key):
            if not any(matches_any(name, [pattern]) for name in names):
                what = "weight"
                if key == "lora_targets":
                    what = "matrix that can have an adapter"
                raise UserError(
                    f"`{key}`: the pattern {pattern!r} matches no {what}.\n{_describe_names(names, config)}"
                )


def _describe_names(names: Iterable[str], config: ModelConfig) -> str:
    modules = (name.removesuffix(".weight").removesuffix(".bias") for name in names if ".adapter." not in name)
    shown = dict.fromkeys(name for name in modules if name.startswith("blocks.0.") or not name.startswith("blocks."))
    tied = ""
    if "embed" in shown and config.ties_head:
        tied = " The head is tied, so it is called embed."
    return f"The names are {', '.join(shown)}, and so on for each block.{tied}"


def _linear_layers(model: nn.Module) -> dict[str, SplitLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, SplitLinear)}

"""What is trained and added to a frozen matrix: LoRA's product of two thin ones, or the rows of a few tokens."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.parallel.mesh import Axis
from megatron.parallel.randomness import derive_seed
from megatron.parallel.shard import ShardedModule, ShardSpec

WHOLE = "lora"
"""The name of the one part of a matrix that is adapted as a whole."""


class Adapter(ShardedModule):
    """A matrix's rows repeat a group of `parts`, as those of `qkv` do. Each of `adapted` has factors of its own."""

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
        self.name, self.parts, self.adapted = name, parts, adapted
        self.rank, self.scale, self.dropout = config.lora_rank, config.lora_scale, config.lora_dropout
        (rows, inputs), partial = weight.shape, weight.dim is not None or weight.partial_gradient
        for part in adapted:
            shapes = {"a": (self.rank, inputs), "b": (rows * parts[part] // sum(parts.values()), self.rank)}
            for (factor, shape), dim in zip(shapes.items(), (1, 0), strict=True):
                # Tensor ranks divide the factor that lies along the matrix's split, and all feed the other.
                spec = ShardSpec(shape, "other", partial_gradient=partial)
                self.declare(
                    f"{part}_{factor}", ShardSpec.split(shape, "other", dim, tensor) if weight.dim == dim else spec
                )

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        a, b = self.factors({name: getattr(self, name) for name in self.shard_specs})
        thin = F.linear(F.dropout(inputs, self.dropout, self.training), a)
        return torch.addmm(outputs.flatten(0, -2), thin.flatten(0, -2), b.T, alpha=self.scale).view_as(outputs)

    def factors(self, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """All parts' factors as one pair. The matrix gains `scale` times the second times the first."""
        if len(self.parts) == 1:
            return tensors[f"{WHOLE}_a"], tensors[f"{WHOLE}_b"]
        first, width = tensors[f"{self.adapted[0]}_b"], self.rank * len(self.adapted)
        groups = len(first) // self.parts[self.adapted[0]]

        def rows_of(part: str) -> Tensor:
            if part not in self.adapted:
                return first.new_zeros(groups, self.parts[part], width)
            before = self.rank * self.adapted.index(part)
            return F.pad(tensors[f"{part}_b"], (before, width - before - self.rank)).view(groups, -1, width)

        a = torch.cat([tensors[f"{part}_a"] for part in self.adapted])
        return a, torch.cat([rows_of(part) for part in self.parts], 1).flatten(0, 1)

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        """As in LoRA's paper, the product starts at zero."""
        values = torch.zeros(self.shard_specs[attribute].shape)
        if attribute.endswith("_a"):
            bound, generator = (
                values.shape[1] ** -0.5,
                torch.Generator().manual_seed(derive_seed(seed, self.name, attribute)),
            )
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
    ids: Tensor

    def __init__(self, ids: Sequence[int], matrix: ShardSpec) -> None:
        super().__init__(ids, matrix)
        self.register_buffer("ids", torch.tensor(ids), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """[batch, sequence, hidden]: each token's offset, which is zero for most."""
        places = torch.searchsorted(self.ids, tokens.contiguous()).clamp(max=len(self.ids) - 1)
        return F.embedding(places, self.rows) * (self.ids[places] == tokens).unsqueeze(-1)


class HeadRows(_TokenRows):
    columns: Tensor
    """Those of this rank's logits that have an offset."""

    def __init__(self, ids: Sequence[int], matrix: ShardSpec) -> None:
        super().__init__(ids, matrix)
        self.held = slice(bisect_left(ids, matrix.start), bisect_left(ids, matrix.start + matrix.local_shape[0]))
        self.register_buffer("columns", torch.tensor(ids)[self.held] - matrix.start, persistent=False)

    def forward(self, hidden: Tensor) -> Tensor:
        """[..., columns]: what the offsets add to those logits."""
        # A copy, since a view would keep the memory that ZeRO-3 lets go of.
        return F.linear(hidden, self.rows[self.held].clone())


def adapters_of(model: nn.Module) -> dict[str, Adapter]:
    """By the name of the weight that each adapts."""
    return {f"{module.name}.weight": module for module in model.modules() if isinstance(module, Adapter)}

"""LoRA: a product of two thin matrices, added to a frozen one."""

from collections.abc import Mapping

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


def adapters_of(model: nn.Module) -> dict[str, Adapter]:
    """By the name of the weight that each adapts."""
    return {f"{module.name}.weight": module for module in model.modules() if isinstance(module, Adapter)}

"""One declaration per parameter: its full shape, this rank's slice of it, and what it is for."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from megatron.parallel.mesh import Axis

Role = Literal["embedding", "input_projection", "output_projection", "bias", "gain", "other"]


@dataclass(frozen=True)
class ShardSpec:
    """Drives initialisation, weight decay, saving, loading and the gradient's sum and norm."""

    shape: tuple[int, ...]
    role: Role
    dim: int | None = None
    """The dimension that tensor ranks split. None where each holds the whole tensor."""
    start: int = 0
    stop: int = 0
    partial_gradient: bool = False
    """Tensor ranks hold the same tensor but feed it different inputs, so the engine must add up their gradients."""

    @classmethod
    def split(cls, shape: tuple[int, ...], role: Role, dim: int, axis: Axis) -> "ShardSpec":
        return cls(shape, role) if axis.size == 1 else cls(shape, role, dim, *axis.bounds(shape[dim]))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(self.stop - self.start if dim == self.dim else size for dim, size in enumerate(self.shape))

    @property
    def local_size(self) -> int:
        return math.prod(self.local_shape)

    def slice(self, full: Tensor) -> Tensor:
        return full if self.dim is None else full.narrow(self.dim, self.start, self.stop - self.start)


class ShardedModule(nn.Module):
    """A module whose parameters are declared by ShardSpec. They start on the meta device, with no storage."""

    def __init__(self) -> None:
        super().__init__()
        self.shard_specs: dict[str, ShardSpec] = {}

    def declare(self, name: str, spec: ShardSpec | None) -> None:
        """Add a parameter, or an attribute that is None where the model has no such parameter.

        A dotted name is that of a parameter inside a plain module.
        """
        if spec is None:
            self.register_parameter(name, None)
            return
        self.shard_specs[name] = spec
        self.assign(name, nn.Parameter(torch.empty(spec.local_shape, device="meta")))

    def assign(self, name: str, parameter: nn.Parameter) -> None:
        path, _, attribute = name.rpartition(".")
        setattr(self.get_submodule(path), attribute, parameter)

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        """The whole tensor, for a parameter that does not start as its role says."""
        return None

"""One declaration per parameter: its full shape, this rank's slice of it, and what it is for.

Tensor-parallel layers, as in Megatron-LM.

The caller enters and leaves the tensor region, so that parallel branches can share those collectives.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from megatron.parallel.mesh import Axis, Mesh

Role = Literal["embedding", "input_projection", "output_projection", "bias", "gain", "other"]
"""A gain is a norm weight, or a scale like one. Biases and gains take no weight decay."""


@dataclass(frozen=True)
class ShardSpec:
    """Drives initialisation, weight decay, saving, loading and the gradient's sum and norm."""

    shape: tuple[int, ...]
    role: Role
    dim: int | None = None
    """The dimension that is split. None where each rank holds the whole tensor."""
    start: int = 0
    stop: int = 0
    partial_gradient: bool = False
    """Tensor ranks hold the same tensor but feed it different inputs, so the engine must add up their gradients."""
    axis: Literal["tensor", "expert"] = "tensor"
    """Who splits `dim`: the tensor ranks, or the expert ranks too."""
    trainable: bool = True
    """Otherwise it has no gradient, master copy or optimizer state. It is still saved and loaded."""
    keeps_fp32: bool = False
    """In any precision. Only for a parameter that is not trainable."""

    @classmethod
    def split(cls, shape: tuple[int, ...], role: Role, dim: int, axis: Axis) -> "ShardSpec":
        if axis.size == 1:
            return cls(shape, role)
        start, stop = axis.bounds(shape[dim])
        return cls(shape, role, dim, start, stop)

    @classmethod
    def split_experts(cls, shape: tuple[int, ...], role: Role, mesh: Mesh) -> "ShardSpec":
        """Shard [experts, ...] by expert: first over the tensor ranks, then each of those over the expert ranks."""
        holders = Axis(mesh.tensor.size * mesh.expert.size, mesh.tensor.rank * mesh.expert.size + mesh.expert.rank)
        return cls(shape, role, 0, *holders.bounds(shape[0]), axis="expert")

    def replicas(self, mesh: Mesh) -> Axis:
        """The ranks that hold this slice, and over which its gradient is summed and its optimizer state sharded."""
        return mesh.expert_replicas if self.axis == "expert" else mesh.replicas

    @property
    def is_stack(self) -> bool:
        """Whether it is [experts, rows, columns], one matrix for each expert."""
        return len(self.shape) == 3 and self.role.endswith("projection")

    def held_matrices(self) -> tuple[range, "ShardSpec"]:
        """Of a stack: the experts in this slice, and the slice of each."""
        if self.dim == 0:
            return range(self.start, self.stop), ShardSpec(self.shape[1:], self.role)
        matrix_dim = None if self.dim is None else self.dim - 1
        return range(self.shape[0]), replace(self, shape=self.shape[1:], dim=matrix_dim)

    @property
    def local_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        if self.dim is not None:
            shape[self.dim] = self.stop - self.start
        return tuple(shape)

    @property
    def local_size(self) -> int:
        return math.prod(self.local_shape)

    def slice(self, full: Tensor) -> Tensor:
        if self.dim is None:
            return full
        return full.narrow(self.dim, self.start, self.stop - self.start)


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
        self.assign(name, nn.Parameter(torch.empty(spec.local_shape, device="meta"), spec.trainable))

    def assign(self, name: str, parameter: nn.Parameter) -> None:
        path, _, attribute = name.rpartition(".")
        setattr(self.get_submodule(path), attribute, parameter)

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        """The whole tensor, for a parameter that does not start as its role says."""
        return None


LinearKernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class SplitLinear(ShardedModule):
    weight: nn.Parameter
    bias: nn.Parameter | None
    adapter: nn.Module | None

    def __init__(self, kernel: LinearKernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.adapter = None

    def _matmul(self, inputs: Tensor, addend: Tensor | None) -> Tensor:
        outputs = self.kernel(inputs, self.weight, addend)
        if self.adapter is None:
            return outputs
        return self.adapter(inputs, outputs)


class ColumnLinear(SplitLinear):
    """Column-parallel: [..., inputs] -> [..., outputs / tp]."""

    def __init__(self, inputs: int, outputs: int, bias: bool, mesh: Mesh, kernel: LinearKernel) -> None:
        super().__init__(kernel)
        self.declare("weight", ShardSpec.split((outputs, inputs), "input_projection", 0, mesh.tensor))
        self.declare("bias", ShardSpec.split((outputs,), "bias", 0, mesh.tensor) if bias else None)

    def forward(self, inputs: Tensor, detach_bias: bool = False) -> Tensor:
        """`detach_bias` is for a caller whose next kernel gives the bias its gradient."""
        if detach_bias and self.bias is not None:
            return self._matmul(inputs, self.bias.detach())
        return self._matmul(inputs, self.bias)


class RowLinear(SplitLinear):
    """Row-parallel: [..., inputs / tp] -> a partial sum of [..., outputs]. The caller reduces it, then adds `bias`."""

    def __init__(self, inputs: int, outputs: int, bias: bool, mesh: Mesh, kernel: LinearKernel) -> None:
        super().__init__(kernel)
        self.declare("weight", ShardSpec.split((outputs, inputs), "output_projection", 1, mesh.tensor))
        self.declare("bias", ShardSpec((outputs,), "bias", partial_gradient=mesh.sequence_parallel) if bias else None)

    def forward(self, inputs: Tensor, onto: Tensor | None = None) -> Tensor:
        """`onto` is another partial sum, which the matmul adds to."""
        return self._matmul(inputs, onto)


class VocabEmbedding(ShardedModule):
    """Vocab-parallel: each tensor rank holds a range of ids and gives zeros for the others, so a partial sum."""

    weight: nn.Parameter
    adapter: nn.Module | None

    def __init__(self, rows: int, width: int, mesh: Mesh, lookup: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.lookup = lookup
        self.adapter = None
        self.declare("weight", ShardSpec.split((rows, width), "embedding", 0, mesh.tensor))

    def forward(self, tokens: Tensor) -> Tensor:
        spec = self.shard_specs["weight"]
        if spec.dim is None:
            return self._embed(tokens, tokens)
        in_shard = (tokens >= spec.start) & (tokens < spec.stop)  # [batch, seq]
        # Other ranks' tokens look up row 0, and the mask then zeroes them.
        return self._embed(tokens, (tokens - spec.start) * in_shard) * in_shard.unsqueeze(-1)

    def _embed(self, tokens: Tensor, local_ids: Tensor) -> Tensor:
        rows = self.lookup(local_ids, self.weight)
        if self.adapter is None:
            return rows
        return rows + self.adapter(tokens)

"""Sharded parameters, and the tensor-parallel layers of Megatron-LM that are built from them.

A `ShardedModule` declares each parameter with a `ShardSpec`: its full shape, this rank's slice of it, and its role.
The layers run no collectives. Their caller enters and leaves the tensor region, so that parallel branches can share
those collectives.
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
LinearKernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Computes `inputs @ weight.T`, plus an addend if there is one."""


@dataclass(frozen=True)
class ShardSpec:
    """Describes one parameter on this rank: the range [start, stop) of `dim`, out of a tensor of the full `shape`.

    Initialisation, weight decay, saving, loading, gradient reduction and the gradient norm all follow from it.
    """

    shape: tuple[int, ...]
    role: Role
    dim: int | None = None
    """The dimension that is split. None where each rank holds the whole tensor."""
    start: int = 0
    stop: int = 0
    partial_gradient: bool = False
    """Tensor ranks hold the same tensor but feed it different inputs, so the engine must add up their gradients."""
    axis: Literal["tensor", "expert"] = "tensor"
    """Whether the tensor ranks alone split `dim`, or the expert ranks too."""
    trainable: bool = True
    """A frozen parameter has no gradient, master copy or optimizer state. It is still saved and loaded."""
    keeps_fp32: bool = False
    """Whether it stays in fp32 in any precision. Only for a frozen parameter."""

    @classmethod
    def split(cls, shape: tuple[int, ...], role: Role, dim: int, axis: Axis) -> "ShardSpec":
        """Shard `dim` over the ranks of `axis`."""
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
        """Return the ranks that hold this same slice. They sum its gradient and shard its optimizer state."""
        return mesh.expert_replicas if self.axis == "expert" else mesh.replicas

    @property
    def is_stack(self) -> bool:
        """Whether it is [experts, rows, columns], one matrix for each expert."""
        return len(self.shape) == 3 and self.role.endswith("projection")

    def held_matrices(self) -> tuple[range, "ShardSpec"]:
        """For stacked experts, return the experts in this slice, and the spec of one expert's matrix."""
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
        """Return a view of this rank's slice of the full tensor."""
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
        """Set the parameter with this name, which may be dotted."""
        path, _, attribute = name.rpartition(".")
        setattr(self.get_submodule(path), attribute, parameter)

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        """Return the full initial tensor of a parameter with a special init, or None if its role decides the init."""
        return None


class SplitLinear(ShardedModule):
    """What column- and row-parallel layers share: a matmul kernel, and an optional LoRA adapter."""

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
        """Apply the layer. Set `detach_bias` if the caller's next kernel computes the bias's gradient."""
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
        """Return this rank's partial sum. The matmul adds it to `onto`, another partial sum, if that is given."""
        return self._matmul(inputs, onto)


class VocabEmbedding(ShardedModule):
    """Vocab-parallel: each tensor rank holds a range of ids and returns zeros for the others. The caller sums them."""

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

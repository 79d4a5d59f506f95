"""Matrices split over the tensor ranks. The caller enters and leaves the tensor region, so branches can share that."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.parallel.collectives import sum_gradient
from megatron.parallel.mesh import Axis, Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec

LinearKernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def sequence_axis(mesh: Mesh) -> Axis:
    """The ranks that see different tokens of the residual stream while holding the same norms and biases."""
    return mesh.tensor if mesh.sequence_parallel else Axis()


class ColumnLinear(ShardedModule):
    """Each tensor rank computes a slice of the outputs."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, inputs: int, outputs: int, bias: bool, mesh: Mesh, kernel: LinearKernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.declare("weight", ShardSpec.split((outputs, inputs), "input_projection", 0, mesh.tensor))
        self.declare("bias", ShardSpec.split((outputs,), "bias", 0, mesh.tensor) if bias else None)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.kernel(inputs, self.weight, self.bias)


class RowLinear(ShardedModule):
    """Each tensor rank takes a slice of the inputs and gives a partial sum. `add_bias` follows the reduction."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, inputs: int, outputs: int, bias: bool, mesh: Mesh, kernel: LinearKernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.bias_axis = sequence_axis(mesh)
        self.declare("weight", ShardSpec.split((outputs, inputs), "output_projection", 1, mesh.tensor))
        self.declare("bias", ShardSpec((outputs,), "bias") if bias else None)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.kernel(inputs, self.weight, None)

    def add_bias(self, reduced: Tensor) -> Tensor:
        return reduced if self.bias is None else reduced + sum_gradient(self.bias, self.bias_axis)


class VocabEmbedding(ShardedModule):
    """Each tensor rank holds a range of the vocabulary, and gives zeros for other tokens: a partial sum."""

    weight: nn.Parameter

    def __init__(self, rows: int, width: int, mesh: Mesh) -> None:
        super().__init__()
        self.declare("weight", ShardSpec.split((rows, width), "embedding", 0, mesh.tensor))

    def forward(self, tokens: Tensor) -> Tensor:
        spec = self.shard_specs["weight"]
        if spec.dim is None:
            return F.embedding(tokens, self.weight)
        held = (tokens >= spec.start) & (tokens < spec.stop)
        return F.embedding((tokens - spec.start) * held, self.weight) * held.unsqueeze(-1)

"""Matrices split over the tensor ranks. The caller enters and leaves the tensor region, so branches can share that."""

from collections.abc import Callable

from torch import Tensor, nn

from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec

LinearKernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class SplitLinear(ShardedModule):
    weight: nn.Parameter
    bias: nn.Parameter | None
    adapter: nn.Module | None

    def __init__(self, kernel: LinearKernel) -> None:
        super().__init__()
        self.kernel, self.adapter = kernel, None

    def _product(self, inputs: Tensor, addend: Tensor | None) -> Tensor:
        outputs = self.kernel(inputs, self.weight, addend)
        return outputs if self.adapter is None else self.adapter(inputs, outputs)


class ColumnLinear(SplitLinear):
    """Each tensor rank computes a slice of the outputs."""

    def __init__(self, inputs: int, outputs: int, bias: bool, mesh: Mesh, kernel: LinearKernel) -> None:
        super().__init__(kernel)
        self.declare("weight", ShardSpec.split((outputs, inputs), "input_projection", 0, mesh.tensor))
        self.declare("bias", ShardSpec.split((outputs,), "bias", 0, mesh.tensor) if bias else None)

    def forward(self, inputs: Tensor, detach_bias: bool = False) -> Tensor:
        """`detach_bias` is for a caller whose next kernel gives the bias its gradient."""
        return self._product(inputs, self.bias.detach() if detach_bias and self.bias is not None else self.bias)


class RowLinear(SplitLinear):
    """Each tensor rank takes a slice of the inputs and gives a partial sum, to whose reduction `bias` belongs."""

    def __init__(self, inputs: int, outputs: int, bias: bool, mesh: Mesh, kernel: LinearKernel) -> None:
        super().__init__(kernel)
        self.declare("weight", ShardSpec.split((outputs, inputs), "output_projection", 1, mesh.tensor))
        self.declare("bias", ShardSpec((outputs,), "bias", partial_gradient=mesh.sequence_parallel) if bias else None)

    def forward(self, inputs: Tensor, onto: Tensor | None = None) -> Tensor:
        """`onto` is another partial sum, which the product adds to."""
        return self._product(inputs, onto)


class VocabEmbedding(ShardedModule):
    """Each tensor rank holds a range of the vocabulary, and gives zeros for other tokens: a partial sum."""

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
            return self._rows(tokens, tokens)
        held = (tokens >= spec.start) & (tokens < spec.stop)
        return self._rows(tokens, (tokens - spec.start) * held) * held.unsqueeze(-1)

    def _rows(self, tokens: Tensor, places: Tensor) -> Tensor:
        rows = self.lookup(places, self.weight)
        return rows if self.adapter is None else rows + self.adapter(tokens)

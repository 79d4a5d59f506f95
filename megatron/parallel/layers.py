"""Tensor-parallel layers, as in Megatron-LM.

The caller enters and leaves the tensor region, so that parallel branches can share those collectives.
"""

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

"""Mamba, version 1 (Gu and Dao, arXiv 2312.00752). Tensor ranks divide the inner channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.config.recurrent import MambaSizes, mamba_sizes
from megatron.model.branch import Mixer, SequenceContext, linear_kernel
from megatron.model.recurrent.history import Recurrence, depths_of
from megatron.model.recurrent.parts import Convolution, Weights, initial_step_bias, summed_for_all, uniform, unstored
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardSpec


class Mamba(Mixer):
    """A selective state-space model. The step size dt and the vectors B and C depend on the token:

    state = exp(dt * A) * state + dt * B * x
    y = C . state + D * x
    """

    A_log: nn.Parameter
    D: nn.Parameter

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.sizes = mamba_sizes(config)
        self.mesh = mesh
        kernel = linear_kernel(compute)
        hidden = config.hidden_size
        bias = config.mamba_use_bias_in_linears
        inner = self.sizes.inner
        self.up = ColumnLinear(hidden, inner, bias, mesh, kernel)
        self.gate = ColumnLinear(hidden, inner, bias, mesh, kernel)
        self.conv = Convolution(inner, self.sizes.kernel, config.mamba_use_bias_in_conv, compute, layer, mesh)

        # Row-parallel. It gives dt at a low rank, B and C.
        x_proj_size = self.sizes.rank + 2 * self.sizes.state
        x_proj_bias = None
        if self.sizes.x_proj_bias:
            x_proj_bias = ShardSpec((x_proj_size,), "bias", partial_gradient=mesh.tensor.size > 1)
        self.x_proj = Weights(ShardSpec.split((x_proj_size, inner), "other", 1, mesh.tensor), x_proj_bias)
        self.dt_proj = _StepWeights(self.sizes, layer, mesh)
        # These roles have no weight decay.
        self.declare("A_log", ShardSpec.split((inner, self.sizes.state), "bias", 0, mesh.tensor))
        self.declare("D", ShardSpec.split((inner,), "gain", 0, mesh.tensor))
        self.out = RowLinear(inner, hidden, bias, mesh, kernel)
        self.recurrence = Recurrence("selective_scan", compute, layer)

    @property
    def output_bias(self) -> Tensor | None:
        return self.out.bias

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        if attribute != "A_log":
            return None
        return torch.arange(1.0, self.sizes.state + 1).log().repeat(self.sizes.inner, 1)

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        inputs = self.conv(self.up(hidden), context)  # [batch, seq, inner / tp]
        projected = summed_for_all(F.linear(inputs, self.x_proj.weight), self.mesh)
        if self.x_proj.bias is not None:
            projected = projected + self.x_proj.bias
        dt, b, c = projected.split([self.sizes.rank, self.sizes.state, self.sizes.state], -1)

        # [batch, seq, 1]: true at a document's first token, where the state is reset.
        depths = depths_of(context)
        resets = torch.zeros_like(dt[..., :1], dtype=torch.bool) if depths is None else depths == 0

        assert self.dt_proj.bias is not None
        a = -self.A_log.float().exp().T.contiguous()  # [state, inner / tp]
        weights = (a, self.dt_proj.bias.float())
        scanned = self.recurrence((inputs, F.linear(dt, self.dt_proj.weight), b, c, resets), weights, context)
        return self.out(unstored(_skip_and_gate, scanned, inputs, self.D, self.gate(hidden)), onto)


class _StepWeights(Weights):
    def __init__(self, sizes: MambaSizes, layer: int, mesh: Mesh) -> None:
        weight = ShardSpec.split((sizes.inner, sizes.rank), "other", 0, mesh.tensor)
        super().__init__(weight, ShardSpec.split((sizes.inner,), "bias", 0, mesh.tensor))
        self.sizes = sizes
        self.layer = layer

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        if attribute == "bias":
            return initial_step_bias(self.sizes.inner, seed, self.layer)
        bound = self.sizes.rank**-0.5
        return uniform((self.sizes.inner, self.sizes.rank), -bound, bound, seed, self.layer, "dt_proj")


def _skip_and_gate(scanned: Tensor, inputs: Tensor, skip: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(scanned, inputs, skip) * F.silu(gate)

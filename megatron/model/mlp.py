"""The dense feed-forward: `down(act(up(x)))`, or `down(act(gate(x)) * up(x))` for SwiGLU and the other GLUs."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.kernels.linear import fused_gelu
from megatron.model.branch import FeedForward, SequenceContext, linear_kernel
from megatron.model.recompute import checkpoint_elementwise
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh

Activation = Callable[[Tensor], Tensor]

_TANH_GELU = partial(F.gelu, approximate="tanh")
# For a GLU, the function that is applied to the gate.
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "softsign": F.softsign,
    "swish": F.silu,
    "silu": F.silu,
    "mish": F.mish,
    "geglu": F.gelu,
    "geglu_tanh": _TANH_GELU,
    "reglu": F.relu,
    "swiglu": F.silu,
    "glu": torch.sigmoid,
    "bilinear": torch.positive,
}


def resolve_activation(config: ModelConfig) -> Activation:
    """Return the activation of the model's MLPs and experts. `bias_gelu_fusion` selects GELU's tanh approximation."""
    if config.activation == "gelu" and config.bias_gelu_fusion:
        return _TANH_GELU
    return _ACTIVATIONS[config.activation]


class MLP(FeedForward):
    """`gate` and `up` are column-parallel and `down` is row-parallel, so nothing is communicated between them."""

    tiles = True

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        kernel = linear_kernel(compute)
        hidden_size = config.hidden_size
        ffn_size = config.mlp_width
        bias = config.use_bias_in_mlp
        self.gate: ColumnLinear | None = None
        if config.gated:
            self.gate = ColumnLinear(hidden_size, ffn_size, bias, mesh, kernel)
        self.up = ColumnLinear(hidden_size, ffn_size, bias, mesh, kernel)
        self.down = RowLinear(ffn_size, hidden_size, bias, mesh, kernel)
        self.activation = resolve_activation(config)
        self.tanh_gelu = self.activation is _TANH_GELU  # for the fused kernel
        # Under FP8, Inductor does better with GELU, because it takes the amax in the same pass.
        self.fused = bool(compute.fused_kernels) and not compute.fp8 and config.activation == "gelu"

    @property
    def output_bias(self) -> Tensor | None:
        return self.down.bias

    def forward(self, hidden: Tensor, context: SequenceContext, onto: Tensor | None = None) -> Tensor:
        # [..., hidden] -> [..., ffn_size / tp] -> [..., hidden]
        if self.gate is not None:
            inner = checkpoint_elementwise(self._glu, self.gate(hidden), self.up(hidden))
        elif self.fused and self.training and self.up.bias is not None:
            inner = fused_gelu(self.up(hidden, detach_bias=True), self.up.bias, self.tanh_gelu)
        else:
            inner = self.activation(self.up(hidden))
        return self.down(inner, onto)

    def _glu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate) * up

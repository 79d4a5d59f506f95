"""The usual feed-forward of a block."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels import cpu_pointwise, fused
from megatron.model.branch import FeedForward, SequenceContext, linear_kernel
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "softsign": F.softsign,
    "swish": F.silu,
    "silu": F.silu,
    "mish": F.mish,
    "geglu": F.gelu,
    "geglu_tanh": partial(F.gelu, approximate="tanh"),
    "reglu": F.relu,
    "swiglu": F.silu,
    "glu": torch.sigmoid,
    "bilinear": torch.positive,
}


class MLP(FeedForward):
    tiles = True

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        kernel = linear_kernel(compute)
        hidden, width, bias = config.hidden_size, config.mlp_width, config.use_bias_in_mlp
        self.gate = ColumnLinear(hidden, width, bias, mesh, kernel) if config.gated else None
        self.up = ColumnLinear(hidden, width, bias, mesh, kernel)
        self.down = RowLinear(width, hidden, bias, mesh, kernel)
        self.tanh_gelu = config.activation == "gelu" and config.bias_gelu_fusion
        self.activation = partial(F.gelu, approximate="tanh") if self.tanh_gelu else ACTIVATIONS[config.activation]
        # Under FP8, Inductor does better with GELU, because it takes the largest value in the same pass.
        self.fused = bool(compute.fused_kernels) and not compute.fp8 and config.activation == "gelu"
        self.fast_swiglu = compute.fast_products and config.activation == "swiglu"

    @property
    def output_bias(self) -> Tensor | None:
        return self.down.bias

    def forward(self, hidden: Tensor, context: SequenceContext, onto: Tensor | None = None) -> Tensor:
        if self.gate is not None:
            inner = self._gated(self.gate(hidden), self.up(hidden))
        elif self.fused and self.training and self.up.bias is not None:
            inner = fused.gelu(self.up(hidden, detach_bias=True), self.up.bias, self.tanh_gelu)
        else:
            inner = self.activation(self.up(hidden))
        return self.down(inner, onto)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        def product(gate: Tensor, up: Tensor) -> Tensor:
            return self.activation(gate) * up

        if self.fast_swiglu and cpu_pointwise.suits(gate):
            return cpu_pointwise.swiglu(gate, up)
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.is_grad_enabled():
            return product(gate, up)
        # The activation is cheaper to work out again than to store, as the compiler finds too.
        return checkpoint(product, gate, up, use_reentrant=False, preserve_rng_state=False)

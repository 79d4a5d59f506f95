"""The dense feed-forward: `down(act(up(x)))`, or `down(act(gate(x)) * up(x))` for SwiGLU and the other GLUs."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.kernels.gelu import fused_gelu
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
        self.activation = ACTIVATIONS[config.activation]
        self.tanh_gelu = config.activation == "gelu" and config.bias_gelu_fusion
        if self.tanh_gelu:
            self.activation = partial(F.gelu, approximate="tanh")
        # Under FP8, Inductor does better with GELU, because it takes the amax in the same pass.
        self.fused = bool(compute.fused_kernels) and not compute.fp8 and config.activation == "gelu"

    @property
    def output_bias(self) -> Tensor | None:
        return self.down.bias

    def forward(self, hidden: Tensor, context: SequenceContext, onto: Tensor | None = None) -> Tensor:
        # [..., hidden] -> [..., ffn_size / tp] -> [..., hidden]
        if self.gate is not None:
            inner = self._gated(self.gate(hidden), self.up(hidden))
        elif self.fused and self.training and self.up.bias is not None:
            inner = fused_gelu(self.up(hidden, detach_bias=True), self.up.bias, self.tanh_gelu)
        else:
            inner = self.activation(self.up(hidden))
        return self.down(inner, onto)

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        def glu(gate: Tensor, up: Tensor) -> Tensor:
            return self.activation(gate) * up

        if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.is_grad_enabled():
            return glu(gate, up)
        # The activation is cheaper to recompute than to store, as the compiler finds too.
        return checkpoint(glu, gate, up, use_reentrant=False, preserve_rng_state=False)

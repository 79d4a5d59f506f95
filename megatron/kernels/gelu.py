"""GELU with its backward pass on a Triton kernel, since Inductor's moves far more bytes than needed.

It follows a matmul that has already added its bias, detached. It takes that bias only to give it its gradient, a sum
over tokens that comes almost free in the same kernel. The reference implementation is `F.gelu`. Triton is imported
late, since a machine may lack it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def fused_gelu(inputs: Tensor, bias: Tensor, tanh: bool) -> Tensor:
    """Apply GELU to `inputs`, which already include `bias`. `tanh` selects the tanh approximation."""
    return _Gelu.apply(inputs, bias, tanh)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor, tanh: bool) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.tanh = tanh
        return F.gelu(inputs, approximate="tanh" if tanh else "none")

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        gradient, grad_bias = _gelu_gradients(grads[0], *ctx.saved_tensors, ctx.tanh)
        return gradient, grad_bias.to(gradient.dtype), None


@torch.library.custom_op("deepy::gelu_gradients", mutates_args=())
def _gelu_gradients(incoming: Tensor, inputs: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    from megatron.kernels.triton_gelu import gelu_gradients

    return gelu_gradients(incoming, inputs, tanh)


@_gelu_gradients.register_fake
def _(incoming: Tensor, inputs: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape[-1], dtype=torch.float32)

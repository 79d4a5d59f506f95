"""RoPE and GELU's backward pass on our own Triton kernels, since Inductor's move far more bytes than needed.

Both follow a matmul that has already added its bias, detached. They take that bias only to give it its gradient, a
sum over tokens that comes almost free while they write their own. The reference implementations are
`rotary.apply_rope` and `F.gelu`. Triton is imported late, since a machine may lack it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.rotary import split_heads


def rotated_heads(grouped: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`rotary.split_heads`, with RoPE applied to the query and the key."""
    return _RotatedHeads.apply(grouped, bias, cos, sin)


def gelu(inputs: Tensor, bias: Tensor, tanh: bool) -> Tensor:
    return _Gelu.apply(inputs, bias, tanh)


class _RotatedHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grouped: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        if grouped.shape[3] > 3:
            return _split_turned(grouped, cos, sin)  # GQA's queries must be copied out in any case
        rotated = grouped.clone()  # Inductor drops this copy
        _turn(rotated, cos, sin)
        return split_heads(rotated)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        grouped, grad_bias = _join_gradients(*grads, *ctx.saved_tensors)
        return grouped, grad_bias.to(grouped.dtype) if ctx.needs_input_grad[1] else None, None, None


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


@torch.library.custom_op("deepy::turn", mutates_args=["grouped"])
def _turn(grouped: Tensor, cos: Tensor, sin: Tensor) -> None:
    from megatron.kernels.triton_rotary import turn_

    turn_(grouped, cos, sin)


@torch.library.custom_op("deepy::split_turned", mutates_args=())
def _split_turned(grouped: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from megatron.kernels.triton_rotary import split_turned

    return split_turned(grouped, cos, sin)


_split_turned.register_fake(lambda grouped, *_: tuple(grouped.new_empty(part.shape) for part in split_heads(grouped)))


@torch.library.custom_op("deepy::join_gradients", mutates_args=())
def _join_gradients(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    from megatron.kernels.triton_rotary import join_gradients

    return join_gradients(query, key, value, cos, sin)


@_join_gradients.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    grouped = key.new_empty(*key.shape[:3], query.shape[2] // key.shape[2] + 2, key.shape[3])
    return grouped, key.new_empty(grouped.shape[2:].numel(), dtype=torch.float32)


@torch.library.custom_op("deepy::gelu_gradients", mutates_args=())
def _gelu_gradients(incoming: Tensor, inputs: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    from megatron.kernels.triton_gelu import gelu_gradients

    return gelu_gradients(incoming, inputs, tanh)


@_gelu_gradients.register_fake
def _(incoming: Tensor, inputs: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape[-1], dtype=torch.float32)

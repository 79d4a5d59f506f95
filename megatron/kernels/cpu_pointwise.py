"""RMSNorm, rotary positions and SwiGLU in few passes over memory, for a CPU, where no compiler fuses torch's many."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def suits(values: Tensor) -> bool:
    eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    return eager and values.is_cpu and values.dtype == torch.float32


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if torch.is_grad_enabled():
        return _RmsNorm.apply(hidden, weight, epsilon)
    return (hidden * _inverse_size(hidden, epsilon)).mul_(weight)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rotation.apply(heads, cos, sin) if torch.is_grad_enabled() else _turned(heads, cos, sin, 1)


def swiglu(gate: Tensor, up: Tensor, scales: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, with each row times its one of `scales`. It stores only its arguments."""
    return _Swiglu.apply(gate, up, scales) if torch.is_grad_enabled() else _gated(gate, up, scales)


def _inverse_size(hidden: Tensor, epsilon: float) -> Tensor:
    sizes = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return torch.full_like(sizes, epsilon).addcmul_(sizes, sizes, value=1 / hidden.shape[-1]).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        hidden = hidden.contiguous()
        scale = _inverse_size(hidden, epsilon)
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (hidden, weight, scale), grad = ctx.saved_tensors, grads[0].contiguous()
        # LayerNorm's fused kernel, told of a mean of zero, is right but for the term that the mean would add.
        of_hidden, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad,
            hidden,
            weight.shape,
            torch.zeros_like(scale),
            scale,
            weight,
            None,
            [True, ctx.needs_input_grad[1], False],
        )
        return of_hidden.add_((grad @ weight).unsqueeze(-1).mul_(scale), alpha=1 / len(weight)), of_weight, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.tables = cos, sin
        return _turned(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.tables
        return _turned(grads[0], cos, sin, -1), None, None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, scales: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, scales)
        return _gated(gate, up, scales)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        (gate, up, scales), grad, of_scales = ctx.saved_tensors, grads[0], None
        of_up = F.silu(gate).mul_(grad)
        if scales is None:
            of_gate = grad * up
        else:
            room = of_up * up
            of_scales = room.sum(-1, keepdim=True)
            of_gate = torch.mul(grad, up, out=room).mul_(scales)
            of_up.mul_(scales)
        return torch.ops.aten.silu_backward.grad_input(of_gate, gate, grad_input=of_gate), of_up, of_scales


def _gated(gate: Tensor, up: Tensor, scales: Tensor | None) -> Tensor:
    gated = F.silu(gate).mul_(up)
    return gated if scales is None else gated.mul_(scales)


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    sizes, result = [cos.shape[-1], cos.shape[-1], heads.shape[-1] - 2 * cos.shape[-1]], heads.new_empty(heads.shape)
    (first, second, rest), places = heads.split_with_sizes(sizes, -1), result.split_with_sizes(sizes, -1)
    torch.mul(first, cos, out=places[0]).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=places[1]).addcmul_(first, sin, value=direction)
    if sizes[2]:
        places[2].copy_(rest)
    return result

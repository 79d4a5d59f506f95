"""Linear layers and lookups that add a weight's gradient straight to its fp32 sum, where the engine keeps one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.products import add_product, product


def attach_gradient_sum(weight: Tensor, total: Tensor) -> None:
    """From now on, a kernel may add to `total` and leave `weight.grad` as None."""
    # The same memory as a storage of its own. Views of one buffer would look to the compiler as if they overlapped.
    weight.gradient_sum = torch.from_dlpack(total)  # type: ignore[attr-defined]


def gradient_sum(weight: Tensor) -> Tensor | None:
    return getattr(weight, "gradient_sum", None)


def plain_linear(inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    """`addend` is a bias, or has the shape of the result."""
    return (
        F.linear(inputs, weight, addend) if addend is None or addend.dim() == 1 else F.linear(inputs, weight) + addend
    )


def linear(inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    if torch.jit.is_tracing():
        return plain_linear(inputs, weight, addend)
    if addend is not None and addend.dim() > 1:
        addend = addend.flatten(0, -2)
    return _Linear.apply(inputs.flatten(0, -2), weight, addend, gradient_sum(weight)).unflatten(0, inputs.shape[:-1])


def lookup(ids: Tensor, weight: Tensor) -> Tensor:
    """`F.embedding`, whose gradient would be a whole table that is nearly all zeros."""
    total = gradient_sum(weight)
    return F.embedding(ids, weight) if total is None or torch.jit.is_tracing() else _Lookup.apply(ids, weight, total)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, addend: Tensor | None, total: Tensor | None) -> Tensor:
        # The weight itself and no view of it, so that ZeRO-3 can let go of its memory until the backward pass.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.total, ctx.addend_dims = total, 0 if addend is None else addend.dim()
        if addend is None or addend.dim() == 1:
            return product(inputs, weight.T, addend)
        if not torch.compiler.is_compiling():
            return product(inputs, weight.T).add_(addend)
        # Inductor drops both copies. Without the second, torch 2.11 would give a zero gradient.
        outputs = addend.clone()
        add_product(outputs, inputs, weight.T)
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (grad,) = ctx.saved_tensors, grads
        grad_inputs, grad_weight, grad_addend = product(grad, weight) if ctx.needs_input_grad[0] else None, None, None
        if ctx.total is not None:
            add_product(ctx.total, grad.T, inputs)
        elif ctx.needs_input_grad[1]:
            grad_weight = product(grad.T, inputs)
        if ctx.needs_input_grad[2]:
            grad_addend = grad.sum(0) if ctx.addend_dims == 1 else grad
        return grad_inputs, grad_weight, grad_addend, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.ids, ctx.total = ids, total
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        ids, rows = ctx.ids.flatten(), grads[0].flatten(0, -2).float()
        # On each device, the one of the two that adds a repeated id's rows in a fixed order.
        if rows.is_cuda:
            ctx.total.index_put_((ids,), rows, accumulate=True)
        else:
            ctx.total.index_add_(0, ids, rows)
        return None, None, None

"""Linear layers and embedding lookups with fused gradient accumulation, and the fused bias-GELU.

Where the engine keeps an fp32 sum of a weight's gradient (Megatron's `main_grad`), the backward pass adds straight to
it. That saves allocating a weight-sized gradient for each micro-batch, and a pass to add it.

`PackedLinear` is for generation on a CPU, which has a few rows, a large matrix and no gradients.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.matmul import add_matmul, matmul

_PACKING_MIN_ROWS = 4  # for fewer rows, the BLAS library does not repack the weight


def attach_gradient_sum(weight: Tensor, total: Tensor) -> None:
    """From now on, a kernel may add to `total` and leave `weight.grad` as None."""
    # The same memory as a storage of its own. Views of one buffer would look to the compiler as if they overlapped.
    weight.gradient_sum = torch.from_dlpack(total)  # type: ignore[attr-defined]


def gradient_sum(weight: Tensor) -> Tensor | None:
    """The fp32 sum attached to `weight`, if any."""
    return getattr(weight, "gradient_sum", None)


def plain_linear(inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    """Reference implementation. `addend` is a bias, or has the shape of the result, as a residual does."""
    if addend is None or addend.dim() == 1:
        return F.linear(inputs, weight, addend)
    return F.linear(inputs, weight) + addend


def linear(inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    """As `plain_linear`: [..., in] -> [..., out]."""
    if torch.jit.is_tracing():
        return plain_linear(inputs, weight, addend)
    if addend is not None and addend.dim() > 1:
        addend = addend.flatten(0, -2)
    return _Linear.apply(inputs.flatten(0, -2), weight, addend, gradient_sum(weight)).unflatten(0, inputs.shape[:-1])


def lookup(ids: Tensor, weight: Tensor) -> Tensor:
    """`F.embedding` without its dense gradient, a whole table that is nearly all zeros."""
    total = gradient_sum(weight)
    if total is None or torch.jit.is_tracing():
        return F.embedding(ids, weight)
    return _Lookup.apply(ids, weight, total)


def fused_gelu(inputs: Tensor, bias: Tensor, tanh: bool) -> Tensor:
    """Apply GELU to a linear layer's output, with the backward pass on a Triton kernel. The reference is `F.gelu`.

    Inductor's own kernel moves far more bytes than needed. `inputs` already include `bias`, detached. It is passed here
    only to get its gradient, a sum over tokens that comes almost free in the same kernel. `tanh` selects the tanh
    approximation.
    """
    return _Gelu.apply(inputs, bias, tanh)


def gains_from_packing(weight: Tensor, rows: int) -> bool:
    """Return whether `PackedLinear` is faster for matmuls of this many rows."""
    return (
        rows >= _PACKING_MIN_ROWS
        and weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
    )


class PackedLinear:
    """A replacement for `plain_linear` with its own prepacked copy of the weight.

    A BLAS library repacks the weight into its own layout for every matmul, which for few rows costs more than the
    matmul. Here oneDNN packs it once.
    """

    def __init__(self, weight: Tensor, rows: int) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)

    def __call__(self, inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
        if addend is None or addend.dim() == 1:
            return torch.ops.mkldnn._linear_pointwise.default(inputs, self._packed, addend, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(inputs, addend, self._packed, None, "add")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, addend: Tensor | None, total: Tensor | None) -> Tensor:
        # Save the weight itself and no view of it, so that ZeRO-3 can free its memory until the backward pass.
        # Only the weight's gradient needs the inputs, so a frozen layer does not save them.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.total = total
        ctx.addend_dims = 0 if addend is None else addend.dim()
        if addend is None or addend.dim() == 1:
            return matmul(inputs, weight.T, addend)
        if not torch.compiler.is_compiling():
            return matmul(inputs, weight.T).add_(addend)
        # Inductor drops both copies. Without the second, torch 2.11 would give a zero gradient.
        outputs = addend.clone()
        add_matmul(outputs, inputs, weight.T)
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        (grad,) = grads
        grad_inputs = None
        grad_weight = None
        grad_addend = None
        if ctx.needs_input_grad[0]:
            grad_inputs = matmul(grad, weight)
        if ctx.total is not None:
            add_matmul(ctx.total, grad.T, inputs)
        elif ctx.needs_input_grad[1]:
            grad_weight = matmul(grad.T, inputs)
        if ctx.needs_input_grad[2]:
            grad_addend = grad.sum(0) if ctx.addend_dims == 1 else grad
        return grad_inputs, grad_weight, grad_addend, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.ids = ids
        ctx.total = total
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        ids = ctx.ids.flatten()  # [tokens]
        rows = grads[0].flatten(0, -2).float()  # [tokens, hidden]
        # Each device takes the operation that is deterministic on it when an id repeats.
        if rows.is_cuda:
            ctx.total.index_put_((ids,), rows, accumulate=True)
        else:
            ctx.total.index_add_(0, ids, rows)
        return None, None, None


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
    from megatron.kernels.triton_pointwise import gelu_gradients  # imported late, since a machine may lack Triton

    return gelu_gradients(incoming, inputs, tanh)


@_gelu_gradients.register_fake
def _(incoming: Tensor, inputs: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.shape), inputs.new_empty(inputs.shape[-1], dtype=torch.float32)

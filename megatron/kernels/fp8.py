"""A linear layer whose three matmuls (output, input gradient and weight gradient) run in FP8.

Scaling is per tensor and dynamic: each tensor is scaled by its own amax at the moment of use. There is no amax history,
so checkpoints are the same with FP8 on or off. Weights and inputs are e4m3; gradients need the range of e5m2.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.kernels.linear import plain_linear
from megatron.messages import UserError


def require_fp8(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
        return
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    raise UserError(
        f"fp8 needs a GPU of compute capability 8.9 or later (Ada, Hopper, Blackwell), and this is {name}. "
        "Set fp8: false; checkpoints are the same either way."
    )


class _Fp8Matrix(NamedTuple):
    """A matrix in FP8, in both layouts: cuBLAS wants a row-major left operand and a column-major right one."""

    row_major: Tensor
    column_major: Tensor
    scale: Tensor
    """An fp32 scalar: the original is about the FP8 values times this."""


def fp8_linear(inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    """`addend` is a bias, or has the shape of the result."""
    if not torch.is_grad_enabled():
        # Validation measures the model as it is exported.
        return plain_linear(inputs, weight, addend)
    bias = None
    if addend is not None and addend.dim() == 1:
        bias = addend
    outputs = _Fp8Linear.apply(inputs.flatten(0, -2), weight, bias, *getattr(weight, "fp8", ()))
    outputs = outputs.unflatten(0, inputs.shape[:-1])
    if addend is bias:  # nothing to add, or the matmul has added it
        return outputs
    return outputs + addend


@contextmanager
def cast_once(weights: Sequence[Tensor], compiled: bool) -> Iterator[None]:
    """Cache the weights' FP8 casts for one step, whose micro-batches would otherwise each cast them again."""
    for weight in weights:
        cast = _compiled_cast() if compiled else _cast
        weight.fp8 = tuple(cast(weight.detach()))  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for weight in weights:
            del weight.fp8  # type: ignore[attr-defined]


def _cast(matrix: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, amax: Tensor | None = None) -> _Fp8Matrix:
    """Scale `matrix` so that its amax becomes the format's largest value, and round it to FP8."""
    fp8_max = torch.finfo(dtype).max
    if amax is None:
        amax = matrix.abs().amax()
    scale = amax.float().clamp(min=1e-12) / fp8_max
    row_major = (matrix.float() * scale.reciprocal()).clamp(-fp8_max, fp8_max).to(dtype).contiguous()
    return _Fp8Matrix(row_major, row_major.T.contiguous().T, scale)


@cache
def _compiled_cast() -> Any:
    return torch.compile(_cast, dynamic=False)


@torch.library.custom_op("deepy::after", mutates_args=())
def _after(scale: Tensor, wanted: Tensor) -> Tensor:
    """A scheduling barrier: `scale`, but only once `wanted` exists.

    The compiler would otherwise put off computing `wanted`, and read its source a second time.
    """
    return scale.clone()


_after.register_fake(lambda scale, wanted: torch.empty_like(scale))


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, *cast: Tensor) -> Tensor:
        """[tokens, in] x [out, in] -> [tokens, out]. `cast` is the weight's `_Fp8Matrix` from `cast_once`, if any."""
        left = _cast(inputs)
        right = _Fp8Matrix(*cast) if cast else _cast(weight)
        # Without a cached cast, the backward pass casts the weight again, so that ZeRO-3 can free it meanwhile.
        ctx.save_for_backward(left.column_major, left.scale, weight, *cast)
        scale = _after(left.scale, left.column_major)
        return torch._scaled_mm(
            left.row_major, right.row_major.T, scale, right.scale, bias, out_dtype=inputs.dtype, use_fast_accum=True
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, inputs_scale, weight, *cast = ctx.saved_tensors
        (grad,) = grads
        # The amax reduces over tokens first, as the bias's gradient does, so that both come from one pass.
        left = _cast(grad, torch.float8_e5m2, grad.abs().amax(0).amax())
        right = _Fp8Matrix(*cast) if cast else _cast(weight)
        # [tokens, out] x [out, in] -> [tokens, in]
        grad_inputs = torch._scaled_mm(
            left.row_major, right.column_major, left.scale, right.scale, out_dtype=grad.dtype
        )
        grad_weight = None
        if ctx.needs_input_grad[1]:
            # [out, tokens] x [tokens, in] -> [out, in]
            grad_weight = torch._scaled_mm(left.column_major.T, inputs, left.scale, inputs_scale, out_dtype=grad.dtype)
        grad_bias = None
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0)
        return grad_inputs, grad_weight, grad_bias, *[None] * len(cast)

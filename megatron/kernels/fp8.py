"""A linear layer whose three matrix products run in FP8.

Each tensor is scaled by its own largest value at the moment of use. Nothing carries over between steps, so
checkpoints are the same with FP8 on or off. Weights and inputs are e4m3; gradients need the range of e5m2.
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


class _Cast(NamedTuple):
    """A matrix in FP8, in both layouts: cuBLAS wants a left factor by rows, and a right one by columns."""

    rows: Tensor
    columns: Tensor
    scale: Tensor


def fp8_linear(inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    """`addend` is a bias, or has the shape of the result."""
    if not torch.is_grad_enabled():
        # Validation measures the model as it is exported.
        return plain_linear(inputs, weight, addend)
    bias = addend if addend is not None and addend.dim() == 1 else None
    outputs = _Fp8Product.apply(inputs.flatten(0, -2), weight, bias, *getattr(weight, "fp8", ()))
    outputs = outputs.unflatten(0, inputs.shape[:-1])
    return outputs if addend is bias else outputs + addend


@contextmanager
def cast_once(weights: Sequence[Tensor], compiled: bool) -> Iterator[None]:
    """For the micro-batches of one step, which would otherwise each cast the weights anew."""
    for weight in weights:
        weight.fp8 = tuple((_compiled_cast() if compiled else _cast)(weight.detach()))  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for weight in weights:
            del weight.fp8  # type: ignore[attr-defined]


def _cast(matrix: Tensor, dtype: torch.dtype = torch.float8_e4m3fn, peak: Tensor | None = None) -> _Cast:
    largest = torch.finfo(dtype).max
    scale = (matrix.abs().amax() if peak is None else peak).float().clamp(min=1e-12) / largest
    rows = (matrix.float() * scale.reciprocal()).clamp(-largest, largest).to(dtype).contiguous()
    return _Cast(rows, rows.T.contiguous().T, scale)


@cache
def _compiled_cast() -> Any:
    return torch.compile(_cast, dynamic=False)


@torch.library.custom_op("deepy::after", mutates_args=())
def _after(scale: Tensor, wanted: Tensor) -> Tensor:
    """`scale`, but only once `wanted` exists. The compiler would put that off, and read its source a second time."""
    return scale.clone()


_after.register_fake(lambda scale, wanted: torch.empty_like(scale))


class _Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, *cast: Tensor) -> Tensor:
        left, right = _cast(inputs), _Cast(*cast) if cast else _cast(weight)
        # Without a cast for the step, the weight itself, so that ZeRO-3 can let go of its memory.
        ctx.save_for_backward(left.columns, left.scale, weight, *cast)
        scale = _after(left.scale, left.columns)
        return torch._scaled_mm(
            left.rows, right.rows.T, scale, right.scale, bias, out_dtype=inputs.dtype, use_fast_accum=True
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, inputs_scale, weight, *cast), (grad,) = ctx.saved_tensors, grads
        # By column first, as the bias's sum goes, so that both come from one pass.
        left = _cast(grad, torch.float8_e5m2, grad.abs().amax(0).amax())
        right = _Cast(*cast) if cast else _cast(weight)
        return (
            torch._scaled_mm(left.rows, right.columns, left.scale, right.scale, out_dtype=grad.dtype),
            torch._scaled_mm(left.columns.T, inputs, left.scale, inputs_scale, out_dtype=grad.dtype)
            if ctx.needs_input_grad[1]
            else None,
            grad.sum(0) if ctx.needs_input_grad[2] else None,
            *[None] * len(cast),
        )

"""A linear layer whose three matrix products run in FP8.

Each tensor is scaled by its own largest value at the moment of use. Nothing carries over between steps, so
checkpoints are the same with FP8 on or off. Weights and inputs are e4m3; gradients need the range of e5m2.
"""

from typing import Any

import torch
from torch import Tensor

from megatron.messages import UserError

ALIGNMENT = 16


def require_fp8(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9):
        return
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    raise UserError(
        f"fp8 needs a GPU of compute capability 8.9 or later (Ada, Hopper, Blackwell), and this is {name}. "
        "Set fp8: false; checkpoints are the same either way."
    )


def fp8_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        # Validation measures the model as it is exported.
        return torch.nn.functional.linear(inputs, weight, bias)
    outputs = _Fp8Product.apply(inputs.flatten(0, -2), weight).unflatten(0, inputs.shape[:-1])
    return outputs if bias is None else outputs + bias


def _quantise(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The FP8 values, and the scale that restores them."""
    largest = torch.finfo(dtype).max
    scale = tensor.abs().amax().float().clamp(min=1e-12) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(dtype), scale


def _product(left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, dtype: torch.dtype) -> Tensor:
    # cuBLAS wants the left matrix row-major and the right one column-major.
    return torch._scaled_mm(left.contiguous(), right.T.contiguous().T, left_scale, right_scale, out_dtype=dtype)


class _Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        inputs8, inputs_scale = _quantise(inputs, torch.float8_e4m3fn)
        weight8, weight_scale = _quantise(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(inputs8, inputs_scale, weight8, weight_scale)
        return _product(inputs8, inputs_scale, weight8.T, weight_scale, inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        inputs8, inputs_scale, weight8, weight_scale = ctx.saved_tensors
        grad8, grad_scale = _quantise(grads[0], torch.float8_e5m2)
        return (
            _product(grad8, grad_scale, weight8, weight_scale, grads[0].dtype),
            _product(grad8.T, grad_scale, inputs8, inputs_scale, grads[0].dtype),
        )

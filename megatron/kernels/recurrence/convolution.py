"""A short depthwise causal conv1d followed by SiLU, which never reaches into an earlier document.

`inputs` is [batch, tokens, channels], and `weight` [channels, 1, taps] with the newest token last. `positions`
[batch, tokens, 1] is each token's position in its document, or None where each row is one document. A token sees the
one `lag` places before it only if its position is at least `lag`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.recurrence.rule import sum_over_tokens


def plain_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None) -> Tensor:
    """Reference implementation."""
    tokens = inputs.shape[1]
    taps = weight.shape[2]
    padded = F.pad(inputs.float(), (0, 0, taps - 1, 0))
    total = 0.0 if bias is None else bias.float()
    for tap in range(taps):
        term = padded[:, tap : tap + tokens] * weight[:, 0, tap]
        if positions is not None:
            term = term * (positions >= taps - 1 - tap)
        total = total + term
    assert isinstance(total, Tensor)
    return F.silu(total).to(inputs.dtype)


def convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None) -> Tensor:
    """As `plain_convolution`, but saves only its inputs for the backward pass, as torch.compile does by itself."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return plain_convolution(inputs, weight, bias, positions)
    return _Convolution.apply(inputs, weight, bias, positions)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight, bias, positions)
        return F.silu(_pre_activation(inputs, _by_lag(weight), bias, positions), inplace=True).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        inputs, weight, bias, positions = ctx.saved_tensors
        lag_weights = _by_lag(weight)
        scratch = _pre_activation(inputs, lag_weights, bias, positions)  # its memory is reused below
        grad_sums = torch.ops.aten.silu_backward(grads[0].float(), scratch)
        grad_inputs = grad_sums * lag_weights[0]
        grad_lag_weights = torch.zeros_like(lag_weights)
        grad_bias = None
        if bias is not None:
            grad_bias = sum_over_tokens(grad_sums)
        grad_lag_weights[0] = sum_over_tokens(torch.mul(grad_sums, inputs, out=scratch))
        for lag in range(1, min(len(lag_weights), inputs.shape[1])):
            later = grad_sums[:, lag:]
            if positions is not None:
                # In place is safe: a token that is masked at this lag is masked at all greater ones.
                later.mul_(positions[:, lag:] >= lag)
            grad_inputs[:, :-lag].addcmul_(later, lag_weights[lag])
            torch.mul(later, inputs[:, :-lag], out=scratch[:, lag:])
            scratch[:, lag - 1] = 0  # left over from the previous lag
            grad_lag_weights[lag] = sum_over_tokens(scratch)
        return grad_inputs, grad_lag_weights.flip(0).T.unsqueeze(1), grad_bias, None


def _by_lag(weight: Tensor) -> Tensor:
    """[channels, 1, taps] -> fp32 [taps, channels], with the current token's weight first."""
    return weight[:, 0].T.flip(0).float().contiguous()


def _pre_activation(inputs: Tensor, lag_weights: Tensor, bias: Tensor | None, positions: Tensor | None) -> Tensor:
    sums = inputs * lag_weights[0] if bias is None else torch.addcmul(bias, inputs, lag_weights[0])
    for lag in range(1, min(len(lag_weights), inputs.shape[1])):
        earlier = inputs[:, :-lag]
        if positions is not None:
            earlier = earlier * (positions[:, lag:] >= lag)
        sums[:, lag:].addcmul_(earlier, lag_weights[lag])
    return sums

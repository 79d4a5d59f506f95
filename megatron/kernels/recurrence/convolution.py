"""The short causal convolution of each channel, followed by SiLU, which never reaches into an earlier document.

`inputs` is [batch, tokens, channels], and `weight` [channels, 1, taps] with the newest token last. `depths`
[batch, tokens, 1] counts the earlier tokens of each token's document, or is None where each row is one document.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.recurrence.rule import over_tokens


def plain_convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, depths: Tensor | None) -> Tensor:
    tokens, taps = inputs.shape[1], weight.shape[2]
    padded, total = F.pad(inputs.float(), (0, 0, taps - 1, 0)), 0.0 if bias is None else bias.float()
    for tap in range(taps):
        term = padded[:, tap : tap + tokens] * weight[:, 0, tap]
        total = total + (term if depths is None else term * (depths >= taps - 1 - tap))
    assert isinstance(total, Tensor)
    return F.silu(total).to(inputs.dtype)


def convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, depths: Tensor | None) -> Tensor:
    """Stores only its inputs. A compiler makes as much of the plain twin."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return plain_convolution(inputs, weight, bias, depths)
    return _Convolution.apply(inputs, weight, bias, depths)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, depths: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight, bias, depths)
        return F.silu(_sums(inputs, _by_lag(weight), bias, depths), inplace=True).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        inputs, weight, bias, depths = ctx.saved_tensors
        factors = _by_lag(weight)
        room = _sums(inputs, factors, bias, depths)
        of_sums = torch.ops.aten.silu_backward(grads[0].float(), room)
        of_inputs, of_factors = of_sums * factors[0], torch.zeros_like(factors)
        of_bias = None if bias is None else over_tokens(of_sums)
        of_factors[0] = over_tokens(torch.mul(of_sums, inputs, out=room))
        for lag in range(1, min(len(factors), inputs.shape[1])):
            later = of_sums[:, lag:] if depths is None else of_sums[:, lag:].mul_(depths[:, lag:] >= lag)
            of_inputs[:, :-lag].addcmul_(later, factors[lag])
            torch.mul(later, inputs[:, :-lag], out=room[:, lag:])
            room[:, lag - 1] = 0
            of_factors[lag] = over_tokens(room)
        return of_inputs, of_factors.flip(0).T.unsqueeze(1), of_bias, None


def _by_lag(weight: Tensor) -> Tensor:
    return weight[:, 0].T.flip(0).float().contiguous()


def _sums(inputs: Tensor, factors: Tensor, bias: Tensor | None, depths: Tensor | None) -> Tensor:
    sums = inputs * factors[0] if bias is None else torch.addcmul(bias, inputs, factors[0])
    for lag in range(1, min(len(factors), inputs.shape[1])):
        earlier = inputs[:, :-lag] if depths is None else inputs[:, :-lag] * (depths[:, lag:] >= lag)
        sums[:, lag:].addcmul_(earlier, factors[lag])
    return sums

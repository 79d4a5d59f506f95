"""Auxiliary losses, which arise inside a block. Only hidden states leave a pipeline stage, so these ride on them."""

from typing import Any

import torch
from torch import Tensor


def with_loss(values: Tensor, loss: Tensor) -> Tensor:
    """`values` unchanged. A backward pass through them also differentiates `loss`, once and with a factor of 1."""
    return _WithLoss.apply(values, loss)


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, loss: Tensor) -> Tensor:
        ctx.dtype = loss.dtype
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], grads[0].new_ones((), dtype=ctx.dtype)

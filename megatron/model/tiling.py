"""Tiled MLP: runs a per-token function a tile at a time, so that its wide activations never exist for all tokens.

The forward pass stores only the input. The backward pass recomputes each tile and differentiates it at once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_Function = Callable[[Tensor], Tensor]


def in_tiles(function: _Function, parameters: Sequence[Tensor], inputs: Tensor, tile_tokens: int) -> Tensor:
    """`function` keeps the width of its input, and `parameters` are those that it uses."""
    rows = inputs.flatten(0, 1)  # [batch, seq, hidden] -> [tokens, hidden]
    # The input is saved first and the result filled in afterwards. Recomputing a block stops at the last thing
    # that was saved, and so before this loop.
    outputs = _Tiled.apply(function, tile_tokens, rows, *parameters)
    # These hooks discard whatever the function saves for a backward pass.
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: torch.empty(0)):
        for tile, result in zip(rows.split(tile_tokens), outputs.detach().split(tile_tokens), strict=True):
            result.copy_(function(_leaf(tile)).detach())
    return outputs.unflatten(0, inputs.shape[:2])


def _leaf(tile: Tensor) -> Tensor:
    """Both passes give the function such an input, so that one compiled graph serves them."""
    return tile.detach().requires_grad_(torch.is_grad_enabled())


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: _Function, tile_tokens: int, rows: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.function = function
        ctx.tile_tokens = tile_tokens
        ctx.parameters = parameters
        return torch.empty_like(rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        grad_rows = torch.empty_like(rows)
        totals: list[Tensor | None] = [None] * len(ctx.parameters)
        size = ctx.tile_tokens
        tiles = zip(rows.split(size), grads[0].split(size), grad_rows.split(size), strict=True)
        for tile, grad_output, grad_input in tiles:
            with torch.enable_grad():
                leaf = _leaf(tile)
                grad_tile, *grad_parameters = torch.autograd.grad(
                    ctx.function(leaf), [leaf, *ctx.parameters], grad_output, allow_unused=True
                )
            grad_input.copy_(grad_tile)
            totals = [
                grad if total is None else total.add_(grad) for total, grad in zip(totals, grad_parameters, strict=True)
            ]
        return None, None, grad_rows, *totals

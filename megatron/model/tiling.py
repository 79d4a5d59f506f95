"""Runs a function of single tokens a tile at a time, so that its wide inner tensors never exist for all tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_Function = Callable[[Tensor], Tensor]


def in_tiles(function: _Function, parameters: Sequence[Tensor], inputs: Tensor, tile_tokens: int) -> Tensor:
    """`function` keeps the width of its input, and `parameters` are those that it uses."""
    rows = inputs.flatten(0, 1)
    # The input is saved first and the result filled in afterwards. Recomputing a block stops at the last thing
    # that was saved, and so before this loop.
    outputs = _Tiled.apply(function, tile_tokens, rows, *parameters)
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
        ctx.function, ctx.tile_tokens, ctx.parameters = function, tile_tokens, parameters
        return torch.empty_like(rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        of_rows = torch.empty_like(rows)
        totals: list[Tensor | None] = [None] * len(ctx.parameters)
        for tile, incoming, outgoing in zip(
            *(x.split(ctx.tile_tokens) for x in (rows, grads[0], of_rows)), strict=True
        ):
            with torch.enable_grad():
                leaf = _leaf(tile)
                of_tile, *parts = torch.autograd.grad(
                    ctx.function(leaf), [leaf, *ctx.parameters], incoming, allow_unused=True
                )
            outgoing.copy_(of_tile)
            totals = [part if total is None else total.add_(part) for total, part in zip(totals, parts, strict=True)]
        return None, None, of_rows, *totals

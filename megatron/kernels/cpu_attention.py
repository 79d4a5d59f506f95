"""Causal attention on a CPU, in tiles.

torch's kernel takes 512 keys at a time and masks afterwards, so at such lengths it computes the whole square. Here it
gets each tile of queries twice: against its own keys, causally, and against all earlier keys, with no mask.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

TILE = 128
_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def gains_from_tiles(query: Tensor) -> bool:
    """At greater lengths the kernel's own skipping leaves little to gain."""
    eager_training = query.is_cpu and query.requires_grad and not torch.compiler.is_compiling()
    return eager_training and query.shape[2] % TILE == 0 and TILE < query.shape[2] <= 8 * TILE


def causal_in_tiles(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _CausalInTiles.apply(query, key, value)


class _CausalInTiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own = _forward(*map(_stacked, (query, key, value)), is_causal=True)
        own_mixed, own_sums = (_unstacked(part, len(query)) for part in own)
        mixed_tiles, sum_tiles = [own_mixed[:, :, :TILE]], [own_sums[:, :, :TILE]]
        for rows, earlier in _tiles(query):
            other, other_sums = _forward(query[:, :, rows], key[:, :, earlier], value[:, :, earlier])
            share = (other_sums - own_sums[:, :, rows]).sigmoid().unsqueeze(-1)
            mixed_tiles.append(own_mixed[:, :, rows].float().lerp(other.float(), share).to(query.dtype))
            sum_tiles.append(own_sums[:, :, rows].logaddexp(other_sums))
        mixed, log_sums = _joined(mixed_tiles), _joined(sum_tiles)
        ctx.save_for_backward(query, key, value, mixed, log_sums)
        return mixed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Given each whole row's result and log-sum, the kernel's gradients for parts of the row simply add up.
        incoming, (query, key, value, mixed, log_sums) = grads[0], ctx.saved_tensors
        own = _backward(*map(_stacked, (incoming, query, key, value, mixed, log_sums)), 0.0, True)
        of_query, of_key, of_value = (_unstacked(part, len(query)) for part in own)
        for rows, earlier in _tiles(query):
            inputs = query[:, :, rows], key[:, :, earlier], value[:, :, earlier]
            parts = _backward(incoming[:, :, rows], *inputs, mixed[:, :, rows], log_sums[:, :, rows], 0.0, False)
            torch._foreach_add_([of_query[:, :, rows], of_key[:, :, earlier], of_value[:, :, earlier]], parts)
        return of_query, of_key, of_value


def _tiles(query: Tensor) -> Iterator[tuple[slice, slice]]:
    return ((slice(start, start + TILE), slice(start)) for start in range(TILE, query.shape[2], TILE))


def _stacked(heads: Tensor) -> Tensor:
    """[batch, heads, sequence, ...] with each tile as a sample of its own."""
    return heads.transpose(1, 2).unflatten(1, (-1, TILE)).flatten(0, 1).transpose(1, 2)


def _unstacked(tiles: Tensor, batch: int) -> Tensor:
    return tiles.transpose(1, 2).unflatten(0, (batch, -1)).flatten(1, 2).transpose(1, 2)


def _joined(tiles: list[Tensor]) -> Tensor:
    """Laid out by token, as the kernel's own results are."""
    return torch.cat([tile.transpose(1, 2) for tile in tiles], 1).transpose(1, 2)

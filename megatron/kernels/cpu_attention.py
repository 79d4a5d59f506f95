"""Causal attention on a CPU, in tiles.

torch's flash kernel takes 512 keys at a time and masks afterwards, so at such lengths it computes all [seq, seq]
scores. Here it gets each tile of queries twice: against its own keys, causally, and against all earlier keys, with no
mask. The two partial outputs are merged by their logsumexps (`lse`), as in ring attention.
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
        # All tiles on the diagonal, in one call.
        diagonal = _forward(*map(_tiles_to_batch, (query, key, value)), is_causal=True)
        diagonal_output, diagonal_lse = (_batch_to_tiles(part, len(query)) for part in diagonal)
        output_tiles = [diagonal_output[:, :, :TILE]]
        lse_tiles = [diagonal_lse[:, :, :TILE]]
        for rows, earlier in _tiles(query):
            earlier_output, earlier_lse = _forward(query[:, :, rows], key[:, :, earlier], value[:, :, earlier])
            # The earlier keys' part of the softmax: exp(a) / (exp(a) + exp(b)) = sigmoid(a - b).
            earlier_weight = (earlier_lse - diagonal_lse[:, :, rows]).sigmoid().unsqueeze(-1)
            output_tiles.append(
                diagonal_output[:, :, rows].float().lerp(earlier_output.float(), earlier_weight).to(query.dtype)
            )
            lse_tiles.append(diagonal_lse[:, :, rows].logaddexp(earlier_lse))
        output = _concat_tiles(output_tiles)
        lse = _concat_tiles(lse_tiles)
        ctx.save_for_backward(query, key, value, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Given each whole row's output and logsumexp, the kernel's gradients for parts of the row simply add up.
        grad_output = grads[0]
        query, key, value, output, lse = ctx.saved_tensors
        diagonal = _backward(*map(_tiles_to_batch, (grad_output, query, key, value, output, lse)), 0.0, True)
        grad_query, grad_key, grad_value = (_batch_to_tiles(part, len(query)) for part in diagonal)
        for rows, earlier in _tiles(query):
            inputs = query[:, :, rows], key[:, :, earlier], value[:, :, earlier]
            parts = _backward(grad_output[:, :, rows], *inputs, output[:, :, rows], lse[:, :, rows], 0.0, False)
            torch._foreach_add_([grad_query[:, :, rows], grad_key[:, :, earlier], grad_value[:, :, earlier]], parts)
        return grad_query, grad_key, grad_value


def _tiles(query: Tensor) -> Iterator[tuple[slice, slice]]:
    """For each tile but the first: its queries, and the keys before it."""
    return ((slice(start, start + TILE), slice(start)) for start in range(TILE, query.shape[2], TILE))


def _tiles_to_batch(heads: Tensor) -> Tensor:
    """[batch, heads, seq, ...] -> [batch * tiles, heads, TILE, ...]."""
    return heads.transpose(1, 2).unflatten(1, (-1, TILE)).flatten(0, 1).transpose(1, 2)


def _batch_to_tiles(tiles: Tensor, batch: int) -> Tensor:
    """[batch * tiles, heads, TILE, ...] -> [batch, heads, seq, ...]."""
    return tiles.transpose(1, 2).unflatten(0, (batch, -1)).flatten(1, 2).transpose(1, 2)


def _concat_tiles(tiles: list[Tensor]) -> Tensor:
    """Concatenate along the sequence, stored as [batch, seq, heads, ...] like the kernel's own results."""
    return torch.cat([tile.transpose(1, 2) for tile in tiles], 1).transpose(1, 2)

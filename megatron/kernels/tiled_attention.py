"""Attention with any mask on any device, in memory linear in the sequence length.

Queries are split into tiles, and each tile attends to only the range of keys that it can see. A tile holds whole rows
of scores, so no online softmax is needed. Only the inputs are saved: the backward pass recomputes each tile and
differentiates it with autograd. Dropout is replayed by seeding the generator alike in both passes.

The loops over tiles are custom operators. torch.compile would break its graph at them, or keep all tiles alive.
Tensors are [batch, heads, seq, head_dim], and `AttentionPlan` describes the mask's arguments.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.config.schema.compute import QUERY_TILE
from megatron.kernels.dropout import seeded
from megatron.kernels.masks import attention_probs, is_grouped, repeat_heads, score_bias


def first_keys_of(first_visible: Tensor | None) -> Tensor | None:
    """The first key of each tile, on the host. This synchronises with the device, so all layers share one result."""
    if first_visible is None or first_visible.shape[1] <= QUERY_TILE:
        return None
    return first_visible[:, ::QUERY_TILE].amin(0).cpu()


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    by_distance: Tensor | None,
    first_visible: Tensor | None,
    first_keys: Tensor | None,
    slopes: Tensor | None,
    cap: float | None,
    dropout: float,
    seed: Tensor | None,
) -> Tensor:
    saves_scores = query.requires_grad and (by_distance is not None or cap is not None)
    if query.shape[2] <= QUERY_TILE and not (dropout or saves_scores):
        # One tile's mask is cheap to save for the backward pass. All tiles' masks would be quadratic again.
        return _attend_tile(0, first_visible, slopes, cap, 0.0, query, key, value, by_distance)
    return _forward(query, key, value, by_distance, first_visible, first_keys, slopes, cap, dropout, seed)


@torch.library.custom_op("deepy::tiled_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    by_distance: Tensor | None,
    first_visible: Tensor | None,
    first_keys: Tensor | None,
    slopes: Tensor | None,
    cap: float | None,
    dropout: float,
    seed: Tensor | None,
) -> Tensor:
    output = _empty_seq_major(query)
    with _dropout_rng(seed, query.device):
        for queries, keys, attend in _tiles(query, key, first_visible, first_keys, slopes, cap, dropout):
            output[:, :, queries] = attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], by_distance)
    return output


@torch.library.custom_op("deepy::tiled_gradients", mutates_args=())
def _backward(
    incoming: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    by_distance: Tensor | None,
    first_visible: Tensor | None,
    first_keys: Tensor | None,
    slopes: Tensor | None,
    cap: float | None,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of query, key, value and `by_distance`, given the output's gradient `incoming`."""
    grad_query = _empty_seq_major(query)
    # A query is in one tile, but a key in many, so the gradients of keys and values accumulate.
    grad_key = _empty_seq_major(key).zero_()
    grad_value = _empty_seq_major(value).zero_()
    grad_table = _zeros_like_table(by_distance, query)
    # A custom operator runs with autograd's dispatch key excluded, which `enable_grad` alone does not undo.
    allow_autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    # What a tile saves is freed at once, so it is hidden from the caller's saved-tensor hooks.
    hide_from_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with _dropout_rng(seed, query.device), allow_autograd, hide_from_hooks, torch.enable_grad():
        for queries, keys, attend in _tiles(query, key, first_visible, first_keys, slopes, cap, dropout):
            parts = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            leaves = [part.detach().requires_grad_() for part in (*parts, by_distance) if part is not None]
            gradients = torch.autograd.grad(attend(*leaves), leaves, incoming[:, :, queries])
            grad_query[:, :, queries] = gradients[0]
            grad_key[:, :, keys].add_(gradients[1])
            grad_value[:, :, keys].add_(gradients[2])
            if by_distance is not None:
                grad_table += gradients[3]
    return grad_query, grad_key, grad_value, grad_table


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])  # query, key, value, by_distance
    ctx.constants = inputs[4:]


def _gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    grad_query, grad_key, grad_value, grad_table = _backward(grad_output, *ctx.saved_tensors, *ctx.constants)
    if not ctx.needs_input_grad[3]:
        grad_table = None
    return grad_query, grad_key, grad_value, grad_table, *[None] * len(ctx.constants)


def _zeros_like_table(by_distance: Tensor | None, query: Tensor) -> Tensor:
    """A zero gradient for `by_distance`. Without one it is empty, since a custom operator cannot return None."""
    if by_distance is None:
        return query.new_zeros(0)
    return by_distance.new_zeros(by_distance.shape)


_forward.register_fake(lambda query, *_: _empty_seq_major(query))
_backward.register_fake(
    lambda incoming, *inputs: (*map(_empty_seq_major, inputs[:3]), _zeros_like_table(inputs[3], incoming))
)
_forward.register_autograd(_gradients, setup_context=_setup_context)


def _tiles(
    query: Tensor,
    key: Tensor,
    first_visible: Tensor | None,
    first_keys: Tensor | None,
    slopes: Tensor | None,
    cap: float | None,
    dropout: float,
) -> Iterator[tuple[slice, slice, Callable[..., Tensor]]]:
    """Each tile's queries and keys, and the attention between them."""
    length = query.shape[2]
    for tile, start in enumerate(range(0, length, QUERY_TILE)):
        queries = slice(start, min(start + QUERY_TILE, length))
        first_key = 0
        if first_keys is not None:
            first_key = int(first_keys[tile])
        visible = None
        if first_visible is not None:
            visible = first_visible[:, queries]
        # Causality ends the range at the tile's last query. Cached keys come before the first query.
        keys = slice(first_key, key.shape[2] - length + queries.stop)
        yield queries, keys, partial(_attend_tile, first_key, visible, slopes, cap, dropout)


def _attend_tile(
    first_key: int,
    first_visible: Tensor | None,
    slopes: Tensor | None,
    cap: float | None,
    dropout: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    by_distance: Tensor | None = None,
) -> Tensor:
    bias = score_bias(query, first_key, first_key + key.shape[2], first_visible, slopes)
    if by_distance is not None or cap is not None:  # torch's kernels have no cap, and not all differentiate a bias
        probs = F.dropout(attention_probs(query, key, bias, by_distance, cap), dropout)
        return probs.to(value.dtype) @ repeat_heads(value, query)
    bias = bias.to(query.dtype)
    if not query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, bias, dropout, enable_gqa=is_grouped(key, query))
    # Not cuDNN, because every tile has another shape. The memory-efficient kernel does not support GQA.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        key, value = repeat_heads(key, query), repeat_heads(value, query)
        return F.scaled_dot_product_attention(query, key, value, bias, dropout)


def _empty_seq_major(heads: Tensor) -> Tensor:
    """An empty tensor of this shape, stored as [batch, seq, heads, head_dim] for the projections around attention."""
    return heads.new_empty(heads.transpose(1, 2).shape).transpose(1, 2)


def _dropout_rng(seed: Tensor | None, device: torch.device) -> AbstractContextManager[None]:
    if seed is None:
        return nullcontext()
    return seeded(seed, device)

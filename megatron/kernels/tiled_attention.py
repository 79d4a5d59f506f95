"""Any mask on any device, in memory linear in length: a tile of queries against only the keys that it can see.

The loops over tiles are operators of their own. A compiler would break its graph at them, or keep all tiles alive.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.config.compute import QUERY_TILE
from megatron.kernels.dropout import seeded
from megatron.kernels.masks import attention_shares, is_grouped, repeat_heads, score_bias


def first_keys_of(first_visible: Tensor | None) -> Tensor | None:
    """The earliest key of each tile, on the host. This waits for the device, so all layers share one result."""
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
    keeps_scores = query.requires_grad and (by_distance is not None or cap is not None)
    if query.shape[2] <= QUERY_TILE and not (dropout or keeps_scores):
        # One mask is cheap to keep for the backward pass. All of them together would be the square again.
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
    mixed = _by_token(query)
    with _drawing_from(seed, query.device):
        for queries, keys, attend in _tiles(query, key, first_visible, first_keys, slopes, cap, dropout):
            mixed[:, :, queries] = attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], by_distance)
    return mixed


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
    of_query, of_key, of_value = _by_token(query), _by_token(key).zero_(), _by_token(value).zero_()
    of_table = _zeros_like_table(by_distance, query)
    # An operator's body runs with autograd shut out, which `enable_grad` alone does not undo.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    # What a tile saves is gone again at once, and is nothing for a caller's hooks.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with _drawing_from(seed, query.device), autograd, unseen, torch.enable_grad():
        for queries, keys, attend in _tiles(query, key, first_visible, first_keys, slopes, cap, dropout):
            parts = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            leaves = [part.detach().requires_grad_() for part in (*parts, by_distance) if part is not None]
            gradients = torch.autograd.grad(attend(*leaves), leaves, incoming[:, :, queries])
            of_query[:, :, queries] = gradients[0]
            of_key[:, :, keys].add_(gradients[1])
            of_value[:, :, keys].add_(gradients[2])
            if by_distance is not None:
                of_table += gradients[3]
    return of_query, of_key, of_value, of_table


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.mask = inputs[4:]


def _gradients(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
    *of_heads, of_table = _backward(incoming, *ctx.saved_tensors, *ctx.mask)
    return *of_heads, of_table if ctx.needs_input_grad[3] else None, *[None] * len(ctx.mask)


def _zeros_like_table(by_distance: Tensor | None, query: Tensor) -> Tensor:
    """An operator cannot return None."""
    return query.new_zeros(0) if by_distance is None else by_distance.new_zeros(by_distance.shape)


_forward.register_fake(lambda query, *_: _by_token(query))
_backward.register_fake(lambda incoming, *inputs: (*map(_by_token, inputs[:3]), _zeros_like_table(inputs[3], incoming)))
_forward.register_autograd(_gradients, setup_context=_keep_inputs)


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
    for number, start in enumerate(range(0, length, QUERY_TILE)):
        queries = slice(start, min(start + QUERY_TILE, length))
        first_key = 0 if first_keys is None else int(first_keys[number])
        visible = None if first_visible is None else first_visible[:, queries]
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
        shares = F.dropout(attention_shares(query, key, bias, by_distance, cap), dropout)
        return shares.to(value.dtype) @ repeat_heads(value, query)
    bias = bias.to(query.dtype)
    if not query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, bias, dropout, enable_gqa=is_grouped(key, query))
    # Not cuDNN, because every tile has another shape. This kernel does not take grouped heads.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        key, value = repeat_heads(key, query), repeat_heads(value, query)
        return F.scaled_dot_product_attention(query, key, value, bias, dropout)


def _by_token(heads: Tensor) -> Tensor:
    """Room for such a tensor, laid out as the products around attention want it."""
    return heads.new_empty(heads.transpose(1, 2).shape).transpose(1, 2)


def _drawing_from(seed: Tensor | None, device: torch.device) -> AbstractContextManager[None]:
    return nullcontext() if seed is None else seeded(seed, device)

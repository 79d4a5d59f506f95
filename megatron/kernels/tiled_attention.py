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
from megatron.kernels.masks import is_grouped, repeat_heads, score_bias


def first_keys_of(first_visible: Tensor | None) -> Tensor | None:
    """The earliest key of each tile, on the host. This waits for the device, so all layers share one result."""
    if first_visible is None or first_visible.shape[1] <= QUERY_TILE:
        return None
    return first_visible[:, ::QUERY_TILE].amin(0).cpu()


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_visible: Tensor | None,
    first_keys: Tensor | None,
    slopes: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> Tensor:
    if query.shape[2] <= QUERY_TILE and not dropout:
        # One mask is cheap to keep for the backward pass. All of them together would be the square again.
        return _attend_tile(0, first_visible, slopes, 0.0, query, key, value)
    return _forward(query, key, value, first_visible, first_keys, slopes, dropout, seed)


@torch.library.custom_op("deepy::tiled_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_visible: Tensor | None,
    first_keys: Tensor | None,
    slopes: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> Tensor:
    mixed = _by_token(query)
    with _drawing_from(seed, query.device):
        for queries, keys, attend in _tiles(query, key, first_visible, first_keys, slopes, dropout):
            mixed[:, :, queries] = attend(query[:, :, queries], key[:, :, keys], value[:, :, keys])
    return mixed


@torch.library.custom_op("deepy::tiled_gradients", mutates_args=())
def _backward(
    incoming: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_visible: Tensor | None,
    first_keys: Tensor | None,
    slopes: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    of_query, of_key, of_value = _by_token(query), _by_token(key).zero_(), _by_token(value).zero_()
    # An operator's body runs with autograd shut out, which `enable_grad` alone does not undo.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    # What a tile saves is gone again at once, and is nothing for a caller's hooks.
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with _drawing_from(seed, query.device), autograd, unseen, torch.enable_grad():
        for queries, keys, attend in _tiles(query, key, first_visible, first_keys, slopes, dropout):
            parts = query[:, :, queries], key[:, :, keys], value[:, :, keys]
            leaves = [part.detach().requires_grad_() for part in parts]
            gradients = torch.autograd.grad(attend(*leaves), leaves, incoming[:, :, queries])
            of_query[:, :, queries] = gradients[0]
            of_key[:, :, keys].add_(gradients[1])
            of_value[:, :, keys].add_(gradients[2])
    return of_query, of_key, of_value


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.mask = inputs[3:]


_forward.register_fake(lambda query, *_: _by_token(query))
_backward.register_fake(lambda incoming, *inputs: tuple(map(_by_token, inputs[:3])))
_forward.register_autograd(
    lambda ctx, incoming: (*_backward(incoming, *ctx.saved_tensors, *ctx.mask), *[None] * len(ctx.mask)),
    setup_context=_keep_inputs,
)


def _tiles(
    query: Tensor,
    key: Tensor,
    first_visible: Tensor | None,
    first_keys: Tensor | None,
    slopes: Tensor | None,
    dropout: float,
) -> Iterator[tuple[slice, slice, Callable[..., Tensor]]]:
    """Each tile's queries and keys, and the attention between them."""
    length = query.shape[2]
    for number, start in enumerate(range(0, length, QUERY_TILE)):
        queries = slice(start, min(start + QUERY_TILE, length))
        first_key = 0 if first_keys is None else int(first_keys[number])
        visible = None if first_visible is None else first_visible[:, queries]
        keys = slice(first_key, key.shape[2] - length + queries.stop)
        yield queries, keys, partial(_attend_tile, first_key, visible, slopes, dropout)


def _attend_tile(
    first_key: int,
    first_visible: Tensor | None,
    slopes: Tensor | None,
    dropout: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    bias = score_bias(query, first_key, first_key + key.shape[2], first_visible, slopes).to(query.dtype)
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

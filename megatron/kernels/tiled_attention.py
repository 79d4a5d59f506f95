"""Attention over tiles of queries. Tensors are [batch, heads, seq, head_dim].

`tiled_attention` takes any mask on any device, in memory linear in the sequence length. `AttentionPlan` describes the
mask's arguments. Each tile attends to only the range of keys that it can see, and holds whole rows of scores, so no
online softmax is needed. Only the inputs are saved: the backward pass recomputes each tile and differentiates it with
autograd. Dropout is replayed by seeding the generator alike in both passes. The loops over tiles are custom operators,
because torch.compile would break its graph at them, or keep all tiles alive.

The reference implementation is one tile of all queries, so it shares `score_bias` and `attention_probs`.

`tiled_cpu_flash` is for the causal mask alone, and makes torch's flash kernel for CPUs skip the scores that are hidden.
"""

import math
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

_CPU_TILE = 128
_cpu_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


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
    """Compute attention a tile of queries at a time. `seed` is for dropout."""
    saves_scores = query.requires_grad and (by_distance is not None or cap is not None)
    if query.shape[2] <= QUERY_TILE and not (dropout or saves_scores):
        # One tile's mask is cheap to save for the backward pass. All tiles' masks would be quadratic again.
        return _attend_tile(0, first_visible, slopes, cap, 0.0, query, key, value, by_distance)
    return _forward(query, key, value, by_distance, first_visible, first_keys, slopes, cap, dropout, seed)


def first_key_per_tile(first_visible: Tensor | None) -> Tensor | None:
    """Return each tile's first key, on the host. This synchronises with the device, so all layers share one result."""
    if first_visible is None or first_visible.shape[1] <= QUERY_TILE:
        return None
    return first_visible[:, ::QUERY_TILE].amin(0).cpu()


def tiled_cpu_flash(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Compute causal attention with torch's flash kernel for CPUs, called tile by tile.

    That kernel takes 512 keys at a time and masks afterwards, so at such lengths it computes all [seq, seq] scores.
    Here it gets each tile of queries twice: against its own keys, causally, and against all earlier keys, with no mask.
    The two partial outputs are merged by their logsumexps (`lse`), as in ring attention.
    """
    return _TiledCpuFlash.apply(query, key, value)


def use_tiled_cpu_flash(query: Tensor) -> bool:
    """Return whether `tiled_cpu_flash` applies. Beyond 8 tiles, the kernel's own skipping leaves little to gain."""
    eager_training = query.is_cpu and query.requires_grad and not torch.compiler.is_compiling()
    return eager_training and query.shape[2] % _CPU_TILE == 0 and _CPU_TILE < query.shape[2] <= 8 * _CPU_TILE


def score_bias(query: Tensor, first_key: int, end: int, first_visible: Tensor | None, slopes: Tensor | None) -> Tensor:
    """Return the additive mask for keys `first_key` to `end`, of which the queries are the last positions.

    It is [batch or 1, heads or 1, queries, keys]: 0 or ALiBi's penalty where a key is visible, and -inf elsewhere.
    """
    keys = torch.arange(first_key, end, device=query.device)
    queries = torch.arange(end - query.shape[2], end, device=query.device).view(1, 1, -1, 1)
    visible = keys <= queries
    if first_visible is not None:
        visible = visible & (keys >= first_visible[:, None, :, None])
    penalty: Tensor | float = 0.0
    if slopes is not None:
        penalty = slopes.view(1, -1, 1, 1) * (keys - queries)
    return torch.where(visible, penalty, -math.inf)


def attention_probs(query: Tensor, key: Tensor, bias: Tensor, by_distance: Tensor | None, cap: float | None) -> Tensor:
    """Return the probabilities in fp32: [batch, heads, queries, keys]. The queries are the last key positions."""
    scores = query.float() @ repeat_kv(key, query).float().mT / math.sqrt(query.shape[-1])
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    if by_distance is not None:
        # Relative position bias: [heads, distances] looked up at [queries, keys] -> [heads, queries, keys]
        positions = torch.arange(key.shape[2], device=key.device)
        distances = (positions[-query.shape[2] :, None] - positions).clamp(0, by_distance.shape[1] - 1)
        scores = scores + by_distance.index_select(1, distances.flatten()).unflatten(1, distances.shape)
    return (scores + bias).softmax(-1)


def is_gqa(key: Tensor, query: Tensor) -> bool:
    """Whether several query heads share a KV head (GQA)."""
    return bool(key.shape[1] != query.shape[1])  # sizes are tensors while TensorBoard traces the graph


def repeat_kv(tensor: Tensor, query: Tensor) -> Tensor:
    """For GQA: [batch, kv_heads, seq, head_dim] -> [batch, heads, seq, head_dim]."""
    queries_per_kv_head = query.shape[1] // tensor.shape[1]
    if queries_per_kv_head == 1:
        return tensor
    return tensor.repeat_interleave(queries_per_kv_head, 1)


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
        return probs.to(value.dtype) @ repeat_kv(value, query)
    bias = bias.to(query.dtype)
    if not query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, bias, dropout, enable_gqa=is_gqa(key, query))
    # Not cuDNN, because every tile has another shape. The memory-efficient kernel does not support GQA.
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        key = repeat_kv(key, query)
        value = repeat_kv(value, query)
        return F.scaled_dot_product_attention(query, key, value, bias, dropout)


def _empty_seq_major(heads: Tensor) -> Tensor:
    """An empty tensor of this shape, stored as [batch, seq, heads, head_dim] for the projections around attention."""
    return heads.new_empty(heads.transpose(1, 2).shape).transpose(1, 2)


def _dropout_rng(seed: Tensor | None, device: torch.device) -> AbstractContextManager[None]:
    if seed is None:
        return nullcontext()
    return seeded(seed, device)


class _TiledCpuFlash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # All tiles on the diagonal, in one call.
        diagonal = _cpu_flash_forward(*map(_tiles_to_batch, (query, key, value)), is_causal=True)
        diagonal_output, diagonal_lse = (_batch_to_tiles(part, len(query)) for part in diagonal)
        output_tiles = [diagonal_output[:, :, :_CPU_TILE]]
        lse_tiles = [diagonal_lse[:, :, :_CPU_TILE]]
        for rows, earlier in _off_diagonal_tiles(query):
            earlier_output, earlier_lse = _cpu_flash_forward(
                query[:, :, rows], key[:, :, earlier], value[:, :, earlier]
            )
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
        diagonal = _cpu_flash_backward(*map(_tiles_to_batch, (grad_output, query, key, value, output, lse)), 0.0, True)
        grad_query, grad_key, grad_value = (_batch_to_tiles(part, len(query)) for part in diagonal)
        for rows, earlier in _off_diagonal_tiles(query):
            inputs = query[:, :, rows], key[:, :, earlier], value[:, :, earlier]
            parts = _cpu_flash_backward(
                grad_output[:, :, rows], *inputs, output[:, :, rows], lse[:, :, rows], 0.0, False
            )
            torch._foreach_add_([grad_query[:, :, rows], grad_key[:, :, earlier], grad_value[:, :, earlier]], parts)
        return grad_query, grad_key, grad_value


def _off_diagonal_tiles(query: Tensor) -> Iterator[tuple[slice, slice]]:
    """For each tile but the first: its queries, and the keys before it."""
    return ((slice(start, start + _CPU_TILE), slice(start)) for start in range(_CPU_TILE, query.shape[2], _CPU_TILE))


def _tiles_to_batch(heads: Tensor) -> Tensor:
    """[batch, heads, seq, ...] -> [batch * tiles, heads, TILE, ...]."""
    return heads.transpose(1, 2).unflatten(1, (-1, _CPU_TILE)).flatten(0, 1).transpose(1, 2)


def _batch_to_tiles(tiles: Tensor, batch: int) -> Tensor:
    """[batch * tiles, heads, TILE, ...] -> [batch, heads, seq, ...]."""
    return tiles.transpose(1, 2).unflatten(0, (batch, -1)).flatten(1, 2).transpose(1, 2)


def _concat_tiles(tiles: list[Tensor]) -> Tensor:
    """Concatenate along the sequence, stored as [batch, seq, heads, ...] like the kernel's own results."""
    return torch.cat([tile.transpose(1, 2) for tile in tiles], 1).transpose(1, 2)

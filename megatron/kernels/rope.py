"""Rotary position embeddings (RoPE): the reference implementation, and a fused one on Triton kernels.

Inductor's own kernels for RoPE move far more bytes than needed. The fused form follows the QKV matmul, which has
already added its bias, detached. It takes that bias only to give it its gradient, a sum over tokens that comes almost
free in the backward kernel. Triton is imported late, since a machine may lack it.
"""

from typing import Any

import torch
from torch import Tensor


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first 2 * pairs channels of [batch, seq, heads, head_dim], and pass the rest through.

    Channel i pairs with channel i + pairs: GPT-NeoX's "rotate half" layout.
    """
    pairs = cos.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], -1)
    rotated = [(first * cos - second * sin).to(heads.dtype), (second * cos + first * sin).to(heads.dtype)]
    if rest.shape[-1]:
        rotated.append(rest)
    return torch.cat(rotated, -1)


def split_heads(grouped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split the QKV projection's output into query, key and value, each [batch, seq, its heads, head_dim].

    `grouped` is [batch, seq, kv_heads, queries_per_kv_head + 2, head_dim]: each KV head's queries, key and value.
    """
    query, key, value = (part.flatten(2, 3) for part in grouped.split([grouped.shape[3] - 2, 1, 1], 3))
    return query, key, value


def fused_rope(grouped: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split like `split_heads`, with RoPE applied to the query and the key."""
    return _FusedRope.apply(grouped, bias, cos, sin)


class _FusedRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grouped: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        if grouped.shape[3] > 3:
            return _split_with_rope(grouped, cos, sin)  # GQA's queries must be copied out in any case
        rotated = grouped.clone()  # Inductor drops this copy
        _rope_in_place(rotated, cos, sin)
        return split_heads(rotated)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        grouped, grad_bias = _join_gradients(*grads, *ctx.saved_tensors)
        return grouped, grad_bias.to(grouped.dtype) if ctx.needs_input_grad[1] else None, None, None


@torch.library.custom_op("deepy::rope_in_place", mutates_args=["grouped"])
def _rope_in_place(grouped: Tensor, cos: Tensor, sin: Tensor) -> None:
    from megatron.kernels.triton_pointwise import apply_rope_

    apply_rope_(grouped, cos, sin)


@torch.library.custom_op("deepy::split_with_rope", mutates_args=())
def _split_with_rope(grouped: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from megatron.kernels.triton_pointwise import split_with_rope

    return split_with_rope(grouped, cos, sin)


_split_with_rope.register_fake(
    lambda grouped, *_: tuple(grouped.new_empty(part.shape) for part in split_heads(grouped))
)


@torch.library.custom_op("deepy::join_gradients", mutates_args=())
def _join_gradients(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    from megatron.kernels.triton_pointwise import join_gradients

    return join_gradients(query, key, value, cos, sin)


@_join_gradients.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    grouped = key.new_empty(*key.shape[:3], query.shape[2] // key.shape[2] + 2, key.shape[3])
    return grouped, key.new_empty(grouped.shape[2:].numel(), dtype=torch.float32)

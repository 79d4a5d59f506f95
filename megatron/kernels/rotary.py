"""Rotary position embeddings (RoPE): the reference implementation."""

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

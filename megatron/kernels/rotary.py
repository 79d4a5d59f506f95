"""Rotary positions in torch's operations: the definition."""

import torch
from torch import Tensor


def apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the first channels of [batch, sequence, heads, width]. Channel i pairs with channel i + pairs."""
    pairs = cos.shape[-1]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], -1)
    turned = [(first * cos - second * sin).to(heads.dtype), (second * cos + first * sin).to(heads.dtype)]
    return torch.cat([*turned, rest] if rest.shape[-1] else turned, -1)


def split_heads(grouped: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Query, key and value as [batch, sequence, heads, width], from qkv's output grouped by KV head."""
    query, key, value = (part.flatten(2, 3) for part in grouped.split([grouped.shape[3] - 2, 1, 1], 3))
    return query, key, value

"""Attention masks, score biases and GQA helpers that the attention backends share."""

import math

import torch
from torch import Tensor


def score_bias(query: Tensor, first_key: int, end: int, first_visible: Tensor | None, slopes: Tensor | None) -> Tensor:
    """The additive mask for keys `first_key` to `end`, of which the queries are the last positions.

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
    """Attention probabilities in fp32: [batch, heads, queries, keys]. The queries are the last key positions."""
    scores = query.float() @ repeat_heads(key, query).float().mT / math.sqrt(query.shape[-1])
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    if by_distance is not None:
        # Relative position bias: [heads, distances] looked up at [queries, keys] -> [heads, queries, keys]
        positions = torch.arange(key.shape[2], device=key.device)
        distances = (positions[-query.shape[2] :, None] - positions).clamp(0, by_distance.shape[1] - 1)
        scores = scores + by_distance.index_select(1, distances.flatten()).unflatten(1, distances.shape)
    return (scores + bias).softmax(-1)


def is_grouped(key: Tensor, query: Tensor) -> bool:
    """Whether several query heads share a KV head (GQA)."""
    return bool(key.shape[1] != query.shape[1])  # sizes are tensors while TensorBoard traces the graph


def repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """For GQA: [batch, kv_heads, seq, head_dim] -> [batch, heads, seq, head_dim]."""
    queries_per_kv_head = query.shape[1] // tensor.shape[1]
    if queries_per_kv_head == 1:
        return tensor
    return tensor.repeat_interleave(queries_per_kv_head, 1)

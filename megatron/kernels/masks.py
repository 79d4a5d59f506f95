"""What each query may see and what its scores become, in the forms that the attention kernels take."""

import math

import torch
from torch import Tensor


def score_bias(query: Tensor, first_key: int, end: int, first_visible: Tensor | None, slopes: Tensor | None) -> Tensor:
    """[batch or 1, heads or 1, queries, keys]: 0 or ALiBi's penalty where a key is visible, and -inf elsewhere."""
    keys = torch.arange(first_key, end, device=query.device)
    queries = torch.arange(end - query.shape[2], end, device=query.device).view(1, 1, -1, 1)
    visible = keys <= queries
    if first_visible is not None:
        visible = visible & (keys >= first_visible[:, None, :, None])
    penalty = 0.0 if slopes is None else slopes.view(1, -1, 1, 1) * (keys - queries)
    return torch.where(visible, penalty, -math.inf)


def attention_shares(query: Tensor, key: Tensor, bias: Tensor, by_distance: Tensor | None, cap: float | None) -> Tensor:
    """[batch, heads, queries, keys] in fp32, from every score. The queries are the last positions of the keys."""
    scores = query.float() @ repeat_heads(key, query).float().mT / math.sqrt(query.shape[-1])
    if cap is not None:
        scores = (scores / cap).tanh() * cap
    if by_distance is not None:
        places = torch.arange(key.shape[2], device=key.device)
        distances = (places[-query.shape[2] :, None] - places).clamp(0, by_distance.shape[1] - 1)
        scores = scores + by_distance.index_select(1, distances.flatten()).unflatten(1, distances.shape)
    return (scores + bias).softmax(-1)


def is_grouped(key: Tensor, query: Tensor) -> bool:
    return bool(key.shape[1] != query.shape[1])  # sizes are tensors while TensorBoard traces the graph


def repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // tensor.shape[1]
    return tensor if group == 1 else tensor.repeat_interleave(group, 1)

"""What each query may see, in the forms that the attention kernels take."""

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


def is_grouped(key: Tensor, query: Tensor) -> bool:
    return bool(key.shape[1] != query.shape[1])  # sizes are tensors while TensorBoard traces the graph


def repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // tensor.shape[1]
    return tensor if group == 1 else tensor.repeat_interleave(group, 1)

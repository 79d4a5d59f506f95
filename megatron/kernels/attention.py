"""Causal attention. Tensors are [batch, heads, sequence, width], and the queries are the last positions of the keys."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

from megatron.kernels.flex import block_mask_of, flex
from megatron.messages import UserError

QUERY_TILE = 512
FUSED_BACKENDS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
}


@dataclass(frozen=True)
class AttentionPlan:
    """What all layers of one forward pass share: the kernel, and what each query may see."""

    backend: str
    first_visible: Tensor | None = None
    """[batch or 1, queries]: the earliest key of each query. Windows, documents and padding all come down to this."""
    slopes: Tensor | None = None
    """[heads]: ALiBi's penalty per step of distance."""
    block_mask: BlockMask | None = None


def choose_backend(
    requested: str,
    device: torch.device,
    dtype: torch.dtype,
    head_width: int,
    masked: bool,
    dropout: float,
    fixed_shapes: bool = True,
) -> str:
    """The kernel for this device. `masked` means anything beyond the causal rule, ALiBi included."""
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    half_on_ampere = generation >= 8 and dtype != torch.float32 and head_width % 8 == 0 and head_width <= 256
    usable = {
        "cudnn": half_on_ampere and not masked,
        # On a CPU, dropout sends torch to a kernel that holds the square of scores.
        "flash": not masked and (half_on_ampere or (device.type == "cpu" and dropout == 0)),
        "efficient": generation > 0 and not masked and head_width % 8 == 0,
        "flex": generation >= 8 and dropout == 0 and 16 <= head_width <= 256,
        "tiled": True,
        "plain": True,
    }
    if requested == "auto":
        # cuDNN and FlexAttention build a kernel for each shape that they meet.
        order = ["cudnn"] * (generation >= 9 and fixed_shapes) + ["flash", "efficient"]
        order += ["flex"] * fixed_shapes + ["tiled"]
        return next(name for name in order if usable[name])
    if not usable[requested]:
        raise UserError(
            f"attention_backend: {requested} cannot run this model's attention on {device.type} in {dtype}. "
            "Leave the key out, and a kernel that can is chosen."
        )
    return requested


def plan_attention(backend: str, length: int, first_visible: Tensor | None, slopes: Tensor | None) -> AttentionPlan:
    if backend != "flex":
        return AttentionPlan(backend, first_visible, slopes)
    if first_visible is None:
        first_visible = torch.zeros(1, length, dtype=torch.int64, device="cuda" if slopes is None else slopes.device)
    return AttentionPlan(backend, first_visible, slopes, block_mask_of(first_visible))


def attend(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, dropout: float = 0.0) -> Tensor:
    if plan.backend == "plain":
        return plain_attention(query, key, value, plan, dropout)
    if plan.backend == "tiled":
        return tiled_attention(query, key, value, plan, dropout)
    if plan.block_mask is not None:
        return flex(query, key, value, plan.block_mask, plan.slopes)
    if plan.backend == "efficient":
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    # The choice is made inside the compiled region, so that it is part of the compiler's cache key.
    with sdpa_kernel(FUSED_BACKENDS[plan.backend], set_priority=True):
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, enable_gqa=_grouped(key, query)
        )


def plain_attention(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, dropout: float = 0.0) -> Tensor:
    """The definition, with the whole square of scores."""
    scores = query.float() @ _repeat_heads(key, query).float().mT / math.sqrt(query.shape[-1])
    scores = scores + _score_bias(query, 0, key.shape[2], plan.first_visible, plan.slopes)
    return F.dropout(scores.softmax(-1), dropout).to(value.dtype) @ _repeat_heads(value, query)


@torch.compiler.disable
def tiled_attention(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, dropout: float = 0.0) -> Tensor:
    """Any mask on any device, in memory linear in length: a tile of queries against only the keys that it can see."""
    queries = query.shape[2]
    starts = range(0, queries, QUERY_TILE)
    first_keys = [0] * len(starts)
    if plan.first_visible is not None and len(starts) > 1:
        first_keys = plan.first_visible[:, ::QUERY_TILE].amin(0).tolist()
    # One mask is cheap to keep for the backward pass. All of them together would be the square again.
    recompute = len(starts) > 1 and torch.is_grad_enabled()
    run = partial(checkpoint, _attend_tile, use_reentrant=False) if recompute else _attend_tile
    tiles = []
    for start, first_key, tile in zip(starts, first_keys, query.split(QUERY_TILE, 2), strict=True):
        stop = start + tile.shape[2]
        keys = slice(first_key, key.shape[2] - queries + stop)
        first_visible = None if plan.first_visible is None else plan.first_visible[:, start:stop]
        tiles.append(run(tile, key[:, :, keys], value[:, :, keys], first_key, first_visible, plan.slopes, dropout))
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles, 2)


def _attend_tile(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_key: int,
    first_visible: Tensor | None,
    slopes: Tensor | None,
    dropout: float,
) -> Tensor:
    bias = _score_bias(query, first_key, first_key + key.shape[2], first_visible, slopes).to(query.dtype)
    if not query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, bias, dropout, enable_gqa=_grouped(key, query))
    # Not cuDNN, because every tile has another shape. This kernel does not take grouped heads.
    with sdpa_kernel(FUSED_BACKENDS["efficient"]):
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
        return F.scaled_dot_product_attention(query, key, value, bias, dropout)


def _score_bias(query: Tensor, first_key: int, end: int, first_visible: Tensor | None, slopes: Tensor | None) -> Tensor:
    """[batch or 1, heads or 1, queries, keys]: 0 or ALiBi's penalty where a key is visible, and -inf elsewhere."""
    keys = torch.arange(first_key, end, device=query.device)
    queries = torch.arange(end - query.shape[2], end, device=query.device).view(1, 1, -1, 1)
    visible = keys <= queries
    if first_visible is not None:
        visible = visible & (keys >= first_visible[:, None, :, None])
    penalty = 0.0 if slopes is None else slopes.view(1, -1, 1, 1) * (keys - queries)
    return torch.where(visible, penalty, -math.inf)


def _grouped(key: Tensor, query: Tensor) -> bool:
    return bool(key.shape[1] != query.shape[1])  # sizes are tensors while TensorBoard traces the graph


def _repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // tensor.shape[1]
    return tensor if group == 1 else tensor.repeat_interleave(group, 1)

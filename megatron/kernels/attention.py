"""Causal attention. Tensors are [batch, heads, sequence, width], and the queries are the last positions of the keys."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask

from megatron.kernels.cpu_attention import causal_in_tiles, gains_from_tiles
from megatron.kernels.dropout import dropout as seeded_dropout
from megatron.kernels.flex import block_mask_of, flex
from megatron.kernels.masks import attention_shares, is_grouped, repeat_heads, score_bias
from megatron.kernels.tiled_attention import first_keys_of, tiled_attention
from megatron.messages import UserError

# Each kernel, and those that stand in for it in inference, where a shape may come that it does not take.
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
    by_distance: Tensor | None = None
    """[heads, distances]: learned additions to the scores. The last stands for all greater distances."""
    cap: float | None = None
    """A score s becomes cap * tanh(s / cap), before anything is added to it."""
    block_mask: BlockMask | None = None
    first_keys: Tensor | None = None
    pieces: list[int] | None = None
    """The lengths of the documents of a lone row, which a causal kernel then takes one by one."""
    bias: Tensor | None = None
    """For a lone query on a CPU: its `score_bias`, which all layers then share."""


def usable_backends(
    device: torch.device, dtype: torch.dtype, qk_head_dim: int, masked: bool, dropout: float, learned_bias: bool = False
) -> list[str]:
    """The kernels that can run here, the fastest first.

    `masked` means anything beyond the causal rule: ALiBi, a cap and a `learned_bias` too.
    """
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    half_on_ampere = generation >= 8 and dtype != torch.float32 and qk_head_dim % 8 == 0 and qk_head_dim <= 256
    usable = {
        "cudnn": half_on_ampere and not masked,
        # On a CPU, dropout sends torch to a kernel that holds the square of scores.
        "flash": not masked and (half_on_ampere or (device.type == "cpu" and dropout == 0)),
        "efficient": generation >= (8 if dtype == torch.bfloat16 else 1) and not masked and qk_head_dim % 8 == 0,
        "flex": generation >= 8 and dropout == 0 and 16 <= qk_head_dim <= 256 and not learned_bias,
        "tiled": True,
        "plain": True,
    }
    names = [name for name, can in usable.items() if can]
    if usable["cudnn"] and generation < 9:  # before Hopper, FlashAttention is the faster
        names[:2] = "flash", "cudnn"
    return names


def choose_backend(
    requested: str,
    device: torch.device,
    dtype: torch.dtype,
    qk_head_dim: int,
    masked: bool,
    dropout: float,
    fixed_shapes: bool = True,
    learned_bias: bool = False,
) -> str:
    usable = usable_backends(device, dtype, qk_head_dim, masked, dropout, learned_bias)
    if requested == "auto":
        # cuDNN and FlexAttention build a kernel for each shape that they meet.
        return next(name for name in usable if fixed_shapes or name not in ("cudnn", "flex"))
    if requested not in usable:
        raise UserError(
            f"attention_backend: {requested} cannot run this model's attention on {device.type} in {dtype}. "
            "Leave the key out, and a kernel that can is chosen."
        )
    return requested


def plan_attention(
    backend: str,
    first_visible: Tensor | None,
    slopes: Tensor | None = None,
    by_distance: Tensor | None = None,
    cap: float | None = None,
) -> AttentionPlan:
    plan = AttentionPlan(backend, first_visible, slopes, by_distance, cap)
    if backend == "tiled":
        return replace(plan, first_keys=first_keys_of(first_visible))
    if backend != "flex":
        return plan
    assert first_visible is not None
    return replace(plan, block_mask=block_mask_of(first_visible))


def attend(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, dropout: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """torch's fused kernels take no `seed` for their dropout, but draw from the device's generator."""
    if plan.bias is not None:
        # The queries of one KV head go in as that head's sequence, so its keys are read once.
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        return F.scaled_dot_product_attention(grouped, key, value, plan.bias).reshape(*query.shape[:3], -1)
    if plan.pieces is not None:
        documents = zip(*(part.split(plan.pieces, 2) for part in (query, key, value)), strict=True)
        results = [attend(q, k, v, replace(plan, pieces=None)).transpose(1, 2) for q, k, v in documents]
        return torch.cat(results, 1).transpose(1, 2)
    if plan.backend == "plain":
        return plain_attention(query, key, value, plan, dropout, seed)
    if plan.backend == "tiled":
        mask = plan.first_visible, plan.first_keys, plan.slopes
        return tiled_attention(query, key, value, plan.by_distance, *mask, plan.cap, dropout, seed)
    if plan.block_mask is not None:
        return flex(query, key, value, plan.block_mask, plan.slopes, plan.cap)
    if plan.backend == "flash" and gains_from_tiles(query):
        return causal_in_tiles(query, key, value)
    if plan.backend == "efficient":
        key, value = repeat_heads(key, query), repeat_heads(value, query)
    # Training runs the kernel that it names, or fails.
    kernels = FUSED_BACKENDS[plan.backend][: 1 if query.requires_grad else None]
    # The choice is made inside the compiled region, so that it is part of the compiler's cache key.
    with sdpa_kernel(kernels, set_priority=True):
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, enable_gqa=is_grouped(key, query)
        )


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, dropout: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """The definition, with the whole square of scores."""
    bias = score_bias(query, 0, key.shape[2], plan.first_visible, plan.slopes)
    shares = attention_shares(query, key, bias, plan.by_distance, plan.cap)
    if seed is not None:
        shares = seeded_dropout(shares, dropout, seed)
    return shares.to(value.dtype) @ repeat_heads(value, query)

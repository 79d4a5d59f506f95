"""Causal attention: the choice of a backend, the dispatch to it, and the reference implementation.

Tensors are [batch, heads, seq, head_dim]. With GQA, keys and values have fewer heads than queries. With a KV cache
there are fewer queries than keys, and the queries are the last positions. The backends are:

- cudnn, flash, efficient: the kernels of torch's `scaled_dot_product_attention` (SDPA), for the causal mask alone.
- flex: FlexAttention, on a GPU, for any mask, ALiBi and soft-capping. It skips the blocks that a mask hides.
- tiled: a loop over tiles of queries, for everything, on any device.
- plain: the reference implementation.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from megatron.config.schema.compute import ATTENTION_BACKENDS
from megatron.kernels.dropout import dropout as seeded_dropout
from megatron.kernels.tiled_attention import (
    attention_probs,
    first_key_per_tile,
    is_gqa,
    repeat_kv,
    score_bias,
    tiled_attention,
    tiled_cpu_flash,
    use_tiled_cpu_flash,
)
from megatron.messages import UserError

FLEX_BLOCK = 128  # the side of a block of FlexAttention's mask


# Each SDPA kernel, then its fallbacks for inference, where a shape may come that it does not support.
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
    """[batch or 1, queries]: the first key that each query sees. Encodes sliding windows, documents and padding."""
    slopes: Tensor | None = None
    """[heads]: ALiBi's penalty per step of distance."""
    by_distance: Tensor | None = None
    """[heads, distances]: a learned relative position bias. The last entry stands for all greater distances."""
    cap: float | None = None
    """Soft-capping: a score s becomes cap * tanh(s / cap), before anything is added to it."""
    block_mask: BlockMask | None = None
    """For the flex backend."""
    first_keys: Tensor | None = None
    """[tiles], for the tiled backend: the first key that any query of each tile sees."""
    document_lengths: list[int] | None = None
    """For a batch of one packed row. A causal kernel then runs once per document."""
    bias: Tensor | None = None
    """For decoding one token on a CPU: its `score_bias`, which all layers then share."""


def usable_backends(
    device: torch.device, dtype: torch.dtype, qk_head_dim: int, masked: bool, dropout: float, learned_bias: bool = False
) -> list[str]:
    """Return the kernels that can run here, the fastest first.

    `masked` means anything beyond the causal rule: ALiBi, a cap and a `learned_bias` too.
    """
    major = 0  # of the compute capability: 8 is Ampere, 9 is Hopper
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
    efficient_min_major = 8 if dtype == torch.bfloat16 else 1
    half_on_ampere = major >= 8 and dtype != torch.float32 and qk_head_dim % 8 == 0 and qk_head_dim <= 256
    runs_on_device = {
        "cudnn": half_on_ampere,
        # On a CPU, dropout sends torch to a kernel that materialises the [seq, seq] scores.
        "flash": half_on_ampere or (device.type == "cpu" and dropout == 0),
        "efficient": major >= efficient_min_major and qk_head_dim % 8 == 0,
        "flex": major >= 8 and 16 <= qk_head_dim <= 256,
        "tiled": True,
        "plain": True,
    }
    names = [
        name
        for name, backend in ATTENTION_BACKENDS.items()
        if runs_on_device[name] and backend.supports(masked, dropout, learned_bias)
    ]
    if "cudnn" in names and major < 9:  # before Hopper, FlashAttention is the faster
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
    """Resolve "auto" to the fastest usable backend, or check that the requested one can run."""
    usable = usable_backends(device, dtype, qk_head_dim, masked, dropout, learned_bias)
    if requested == "auto":
        return next(name for name in usable if fixed_shapes or ATTENTION_BACKENDS[name].dynamic_shapes)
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
    """Precompute the backend's form of the mask, once for all layers."""
    plan = AttentionPlan(backend, first_visible, slopes, by_distance, cap)
    if backend == "tiled":
        return replace(plan, first_keys=first_key_per_tile(first_visible))
    if backend != "flex":
        return plan
    assert first_visible is not None
    return replace(plan, block_mask=build_block_mask(first_visible))


def attend(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, dropout: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """Attention by the plan's backend. SDPA's kernels ignore `seed`: their dropout uses the device's generator."""
    if plan.bias is not None:
        # GQA decoding: the queries of one KV head go in as that head's sequence, so its keys are read once.
        # [batch, heads, 1, head_dim] -> [batch, kv_heads, queries_per_kv_head, head_dim]
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        return F.scaled_dot_product_attention(grouped, key, value, plan.bias).reshape(*query.shape[:3], -1)
    if plan.document_lengths is not None:
        documents = zip(*(part.split(plan.document_lengths, 2) for part in (query, key, value)), strict=True)
        results = [attend(q, k, v, replace(plan, document_lengths=None)).transpose(1, 2) for q, k, v in documents]
        return torch.cat(results, 1).transpose(1, 2)
    if plan.backend == "plain":
        return plain_attention(query, key, value, plan, dropout, seed)
    if plan.backend == "tiled":
        mask = plan.first_visible, plan.first_keys, plan.slopes
        return tiled_attention(query, key, value, plan.by_distance, *mask, plan.cap, dropout, seed)
    if plan.block_mask is not None:
        return _flex_attention(query, key, value, plan.block_mask, plan.slopes, plan.cap)
    if plan.backend == "flash" and use_tiled_cpu_flash(query):
        return tiled_cpu_flash(query, key, value)
    if plan.backend == "efficient":
        # The memory-efficient kernel does not support GQA.
        key = repeat_kv(key, query)
        value = repeat_kv(value, query)
    kernels = list(FUSED_BACKENDS[plan.backend])
    if query.requires_grad:
        kernels = kernels[:1]  # training runs the kernel that it names, or fails
    # The choice is made inside the compiled region, so that it is part of the compiler's cache key.
    with sdpa_kernel(kernels, set_priority=True):
        return F.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, enable_gqa=is_gqa(key, query)
        )


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan, dropout: float = 0.0, seed: Tensor | None = None
) -> Tensor:
    """Reference implementation, which materialises the [batch, heads, queries, keys] scores."""
    bias = score_bias(query, 0, key.shape[2], plan.first_visible, plan.slopes)
    probs = attention_probs(query, key, bias, plan.by_distance, plan.cap)
    if seed is not None:
        probs = seeded_dropout(probs, dropout, seed)
    return probs.to(value.dtype) @ repeat_kv(value, query)


def build_block_mask(first_visible: Tensor) -> BlockMask:
    """Build the mask for `first_visible`, [batch or 1, seq]. torch's builder would evaluate every query-key pair."""
    rows, length = first_visible.shape
    num_blocks = -(-length // FLEX_BLOCK)
    # The kernel asks about the queries that pad the last block, too.
    padded = torch.cat([first_visible, first_visible[:, -1:].expand(-1, num_blocks * FLEX_BLOCK - length)], 1).int()
    earliest, latest = padded.view(rows, 1, num_blocks, FLEX_BLOCK).aminmax(dim=-1, keepdim=True)
    key_block = torch.arange(num_blocks, device=padded.device)
    query_block = key_block.view(-1, 1)
    # [batch or 1, 1, query blocks, key blocks]. The kernel evaluates `visible` only in blocks that are partly visible.
    any_visible = (key_block <= query_block) & ((key_block + 1) * FLEX_BLOCK > earliest)
    all_visible = (key_block < query_block) & (key_block * FLEX_BLOCK >= latest)

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= padded[row % rows, query])

    return BlockMask.from_kv_blocks(
        *_to_block_lists(any_visible & ~all_visible),
        *_to_block_lists(all_visible),
        BLOCK_SIZE=FLEX_BLOCK,
        mask_mod=visible,
        seq_lengths=(length, length),
    )


def _to_block_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """BlockMask's format: how many key blocks each query block has, and rows that start with their indices."""
    marks = blocks.int()
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True, stable=True).int()


def _flex_attention(
    query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask, slopes: Tensor | None, cap: float | None
) -> Tensor:
    def cap_and_alibi(score: Tensor, row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        if cap is not None:
            score = (score / cap).tanh() * cap
        return score if slopes is None else score + slopes[head] * (key_index - query_index)

    # Uncompiled, FlexAttention materialises the [seq, seq] scores.
    kernel: Callable[..., object] = flex_attention
    if query.is_cuda and not torch.compiler.is_compiling():
        kernel = _compiled_flex_attention()
    score_mod = None if slopes is None and cap is None else cap_and_alibi
    result = kernel(query, key, value, score_mod, block_mask, enable_gqa=key.shape[1] != query.shape[1])
    assert isinstance(result, Tensor)
    return result


@cache
def _compiled_flex_attention() -> Callable[..., Tensor]:
    return torch.compile(flex_attention, dynamic=False)

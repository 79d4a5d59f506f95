"""Masked attention on a GPU, through FlexAttention, which skips the blocks that a mask hides."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

BLOCK = 128


def block_mask_of(first_visible: Tensor) -> BlockMask:
    """The block mask for `first_visible`, [batch or 1, seq]. torch's builder would evaluate every query-key pair."""
    rows, length = first_visible.shape
    num_blocks = -(-length // BLOCK)
    # The kernel asks about the queries that pad the last block, too.
    padded = torch.cat([first_visible, first_visible[:, -1:].expand(-1, num_blocks * BLOCK - length)], 1).int()
    earliest, latest = padded.view(rows, 1, num_blocks, BLOCK).aminmax(dim=-1, keepdim=True)
    key_block = torch.arange(num_blocks, device=padded.device)
    query_block = key_block.view(-1, 1)
    # [batch or 1, 1, query blocks, key blocks]. The kernel evaluates `visible` only in blocks that are partly visible.
    any_visible = (key_block <= query_block) & ((key_block + 1) * BLOCK > earliest)
    all_visible = (key_block < query_block) & (key_block * BLOCK >= latest)

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= padded[row % rows, query])

    return BlockMask.from_kv_blocks(
        *_listed(any_visible & ~all_visible),
        *_listed(all_visible),
        BLOCK_SIZE=BLOCK,
        mask_mod=visible,
        seq_lengths=(length, length),
    )


def flex(
    query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask, slopes: Tensor | None, cap: float | None
) -> Tensor:
    def cap_and_alibi(score: Tensor, row: Tensor, head: Tensor, query_index: Tensor, key_index: Tensor) -> Tensor:
        if cap is not None:
            score = (score / cap).tanh() * cap
        return score if slopes is None else score + slopes[head] * (key_index - query_index)

    # Uncompiled, FlexAttention materialises the [seq, seq] scores.
    kernel: Callable[..., object] = flex_attention
    if query.is_cuda and not torch.compiler.is_compiling():
        kernel = _compiled()
    score_mod = None if slopes is None and cap is None else cap_and_alibi
    result = kernel(query, key, value, score_mod, block_mask, enable_gqa=key.shape[1] != query.shape[1])
    assert isinstance(result, Tensor)
    return result


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(flex_attention, dynamic=False)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """BlockMask's format: how many key blocks each query block has, and rows that start with their indices."""
    marks = blocks.int()
    return marks.sum(-1, dtype=torch.int32), marks.argsort(dim=-1, descending=True, stable=True).int()

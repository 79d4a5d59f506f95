# mypy: allow-untyped-defs
"""Triton kernels for the pointwise operations that follow a matmul: RoPE, and the backward pass of GELU.

Each backward kernel also sums its result over tokens, which is the gradient of that matmul's bias.

RoPE works on the QKV projection's output, `grouped`: [batch, seq, kv_heads, queries_per_kv_head + 2, head_dim]. In its
kernels, HEADS counts KV heads and WIDTH is head_dim. Each KV head has SLOTS vectors: its queries, its key and its
value. Channel i rotates with channel i + PAIRS.

Triton reads annotations, so the kernels' arguments carry only Triton's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

ROPE_TILE = 4096
GELU_TILE_TOKENS = 16
GELU_TILE_CHANNELS = 128
TOKENS_PER_SUM = 256  # each program of a backward kernel writes one partial sum over this many tokens


@triton.jit
def rope_kernel(
    grouped,
    cos,
    sin,
    tokens,
    table_rows,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """RoPE in place. A program takes ROWS query or key vectors."""
    rotated_heads: tl.constexpr = HEADS * (SLOTS - 1)
    index = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = index // rotated_heads, index % rotated_heads
    pair = tl.arange(0, COLUMNS)[None, :]
    mask = (token < tokens) & (pair < PAIRS)
    # `head` counts only queries and keys, so head // (SLOTS - 1) skips the values before it.
    place = grouped + (token * HEADS * SLOTS + head + head // (SLOTS - 1)) * WIDTH + pair
    angle = token % table_rows * PAIRS + pair
    cosine, sine = tl.load(cos + angle, mask), tl.load(sin + angle, mask)
    first, second = tl.load(place, mask).to(tl.float32), tl.load(place + PAIRS, mask).to(tl.float32)
    tl.store(place, (first * cosine - second * sine).to(grouped.dtype.element_ty), mask)
    tl.store(place + PAIRS, (second * cosine + first * sine).to(grouped.dtype.element_ty), mask)


@triton.jit
def regroup_kernel(
    query,
    key,
    value,
    cos,
    sin,
    grouped,
    sums,
    tokens,
    table_rows,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    JOIN: tl.constexpr,
):
    """Copies heads out of `grouped` and applies RoPE.

    With JOIN it is the backward pass: it rotates the gradients by the opposite angle, writes them to `grouped`, and
    sums each SPAN of tokens for the bias's gradient.
    """
    # Neighbouring programs take the heads of the same tokens, which lie side by side and share their angles.
    span, head = tl.program_id(0).to(tl.int64) // (HEADS * SLOTS), tl.program_id(0) % (HEADS * SLOTS)
    group, slot = head // SLOTS, head % SLOTS
    if slot < SLOTS - 2:
        part, part_heads, part_head = query, HEADS * (SLOTS - 2), group * (SLOTS - 2) + slot
    elif slot == SLOTS - 2:
        part, part_heads, part_head = key, HEADS, group
    else:
        part, part_heads, part_head = value, HEADS, group
    channel = tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SPAN, ROWS):
        token = span * SPAN + start + tl.arange(0, ROWS)[:, None]
        mask = (token < tokens) & (channel < WIDTH)
        rotated = mask & (channel < tl.where(slot < SLOTS - 1, 2 * PAIRS, 0))
        split_pointer = part + (token * part_heads + part_head) * WIDTH
        grouped_pointer = grouped + (token * HEADS * SLOTS + head) * WIDTH
        source, target = (split_pointer, grouped_pointer) if JOIN else (grouped_pointer, split_pointer)
        # Channels that do not rotate load cos = 1 and sin = 0, and so are copied.
        angle = token % table_rows * PAIRS + channel % PAIRS
        own = tl.load(source + channel, mask, 0.0).to(tl.float32)
        partner = tl.load(source + (channel + PAIRS) % (2 * PAIRS), rotated, 0.0).to(tl.float32)
        sine = tl.load(sin + angle, rotated, 0.0) * (1 if JOIN else -1)
        result = own * tl.load(cos + angle, rotated, 1.0) + partner * tl.where(channel < PAIRS, sine, -sine)
        tl.store(target + channel, result.to(grouped.dtype.element_ty), mask)
        total += result
    if JOIN:
        place = sums + (span * HEADS * SLOTS + head) * WIDTH + channel
        tl.store(place, tl.sum(total, 0, keep_dims=True), channel < WIDTH)


def apply_rope_(grouped: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Apply RoPE to queries and keys in place. Channels that do not rotate are not even read."""
    if not grouped.is_contiguous():
        raise ValueError("the kernel overwrites its input, which must be contiguous")
    batch, length, heads, slots, width = grouped.shape
    pairs = cos.shape[-1]
    columns = triton.next_power_of_2(pairs)
    rows = max(ROPE_TILE // 4 // columns, 1)
    rope_kernel[(triton.cdiv(batch * length * heads * (slots - 1), rows),)](
        grouped,
        *(cos.contiguous(), sin.contiguous(), batch * length, cos.numel() // pairs),
        *(heads, slots, width, pairs, rows, columns),
    )


def split_with_rope(grouped: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copies of query, key and value, as [batch, seq, heads, head_dim], with RoPE applied to the first two."""
    batch, length, heads, slots, width = grouped.shape
    query, key, value = (grouped.new_empty(batch, length, heads * count, width) for count in (slots - 2, 1, 1))
    _regroup((query, key, value), cos, sin, grouped.contiguous(), None)
    return query, key, value


def join_gradients(query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The backward pass of `split_with_rope`: the gradient of `grouped`, and its fp32 sum over tokens."""
    batch, length, heads, width = key.shape
    grouped = key.new_empty(batch, length, heads, query.shape[2] // heads + 2, width)
    sums = key.new_empty(triton.cdiv(batch * length, TOKENS_PER_SUM), grouped.shape[2:].numel(), dtype=torch.float32)
    _regroup((query.contiguous(), key.contiguous(), value.contiguous()), cos, sin, grouped, sums)
    return grouped, sums.sum(0)


def _regroup(parts: tuple[Tensor, ...], cos: Tensor, sin: Tensor, grouped: Tensor, sums: Tensor | None) -> None:
    batch, length, heads, slots, width = grouped.shape
    pairs, columns = cos.shape[-1], triton.next_power_of_2(width)
    rows = min(max(ROPE_TILE // 2 // columns, 1), TOKENS_PER_SUM)
    span = rows if sums is None else TOKENS_PER_SUM
    regroup_kernel[(triton.cdiv(batch * length, span) * heads * slots,)](
        *(*parts, cos.contiguous(), sin.contiguous(), grouped, sums, batch * length, cos.numel() // pairs),
        *(heads, slots, width, pairs, rows, columns, span, sums is not None),
        num_warps=8,
    )


@triton.jit
def gelu_backward_kernel(
    grad_output,
    inputs,
    grad_input,
    sums,
    tokens,
    WIDTH: tl.constexpr,
    TANH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
):
    """A program takes SPAN tokens of COLUMNS channels, and writes their partial sum to `sums`, [spans, WIDTH]."""
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    span = tl.program_id(0).to(tl.int64) // tiles
    channel = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SPAN, ROWS):
        token = span * SPAN + start + tl.arange(0, ROWS)[:, None]
        mask, offsets = (token < tokens) & (channel < WIDTH), token * WIDTH + channel
        x = tl.load(inputs + offsets, mask, 0.0).to(tl.float32)
        # GELU is x * gate(x), so its derivative is gate + x * slope. 0.5 * (1 + tanh(u)) is sigmoid(2 * u).
        # The constants are 2 * sqrt(2 / pi), 1 / sqrt(2) and 1 / sqrt(2 * pi).
        if TANH:
            gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
            slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
        else:
            gate = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
            slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        gradient = tl.load(grad_output + offsets, mask, 0.0).to(tl.float32) * (gate + x * slope)
        tl.store(grad_input + offsets, gradient.to(grad_input.dtype.element_ty), mask)
        total += gradient
    tl.store(sums + span * WIDTH + channel, tl.sum(total, 0, keep_dims=True), channel < WIDTH)


def gelu_gradients(grad_output: Tensor, inputs: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    """The gradient of `inputs`, [..., width], and its fp32 sum over tokens, [width]."""
    tokens, width = inputs.shape[:-1].numel(), inputs.shape[-1]
    spans = triton.cdiv(tokens, TOKENS_PER_SUM)
    grad_input, sums = inputs.new_empty(inputs.shape), inputs.new_empty(spans, width, dtype=torch.float32)
    gelu_backward_kernel[(spans * triton.cdiv(width, GELU_TILE_CHANNELS),)](
        *(grad_output.contiguous(), inputs.contiguous(), grad_input, sums, tokens),
        *(width, tanh, GELU_TILE_TOKENS, GELU_TILE_CHANNELS, TOKENS_PER_SUM),
        num_warps=8,
    )
    return grad_input, sums.sum(0)

# mypy: allow-untyped-defs
"""GELU's backward pass, fused with the bias's gradient, which is its sum over tokens.

Triton reads annotations, so the kernel has only Triton's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS_PER_SUM = 256
TILE_TOKENS, TILE_CHANNELS = 16, 128


@triton.jit
def gradient_kernel(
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
    gradient_kernel[(spans * triton.cdiv(width, TILE_CHANNELS),)](
        *(grad_output.contiguous(), inputs.contiguous(), grad_input, sums, tokens),
        *(width, tanh, TILE_TOKENS, TILE_CHANNELS, TOKENS_PER_SUM),
        num_warps=8,
    )
    return grad_input, sums.sum(0)

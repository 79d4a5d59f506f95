# mypy: allow-untyped-defs
"""GELU's gradient and its sum over tokens, in one pass. Triton reads annotations, so the kernel has only Triton's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS_PER_SUM = 256
TILE_TOKENS, TILE_CHANNELS = 16, 128


@triton.jit
def gradient_kernel(
    incoming,
    inputs,
    outgoing,
    sums,
    tokens,
    WIDTH: tl.constexpr,
    TANH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
):
    tiles: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    span = tl.program_id(0).to(tl.int64) // tiles
    channel = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SPAN, ROWS):
        token = span * SPAN + start + tl.arange(0, ROWS)[:, None]
        inside, place = (token < tokens) & (channel < WIDTH), token * WIDTH + channel
        x = tl.load(inputs + place, inside, 0.0).to(tl.float32)
        # GELU is x * gate(x).
        if TANH:
            gate = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
            slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
        else:
            gate = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
            slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        gradient = tl.load(incoming + place, inside, 0.0).to(tl.float32) * (gate + x * slope)
        tl.store(outgoing + place, gradient.to(outgoing.dtype.element_ty), inside)
        total += gradient
    tl.store(sums + span * WIDTH + channel, tl.sum(total, 0, keep_dims=True), channel < WIDTH)


def gelu_gradients(incoming: Tensor, inputs: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    tokens, width = inputs.shape[:-1].numel(), inputs.shape[-1]
    spans = triton.cdiv(tokens, TOKENS_PER_SUM)
    outgoing, sums = inputs.new_empty(inputs.shape), inputs.new_empty(spans, width, dtype=torch.float32)
    gradient_kernel[(spans * triton.cdiv(width, TILE_CHANNELS),)](
        *(incoming.contiguous(), inputs.contiguous(), outgoing, sums, tokens),
        *(width, tanh, TILE_TOKENS, TILE_CHANNELS, TOKENS_PER_SUM),
        num_warps=8,
    )
    return outgoing, sums.sum(0)

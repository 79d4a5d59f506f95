"""How many tokens a recurrence works on at once. The kernels follow this, and so does the memory estimate.

What the recurrent mixers cost. It follows megatron.model.recurrent term by term.

A recurrence counts as the FLOPs of its token-by-token form, whatever the chunked algorithm adds.
"""

import math

from megatron.config.architecture import channel_mix_width, delta_sizes, mamba_sizes, rwkv_sizes
from megatron.config.schema.layers import (
    CHANNEL_MIX,
    DELTA_NET,
    MAMBA,
    RWKV,
    RWKV_DECAY_RANK,
    RWKV_MIX_RANK,
    RWKV_MIXES,
    LayerSpec,
)
from megatron.cost.layers import FP32, Cost, CostFunction, MicroBatch, element_bytes

# The fp32 numbers that a span's backward pass may hold. Longer spans need fewer launches, which cost a GPU the most.
GPU_SPAN_NUMBERS, CPU_SPAN_NUMBERS = 2**28, 2**24
FEWEST_SPAN_TOKENS, WKV_CHUNK = 32, 32
GPU_DELTA_CHUNK, CPU_DELTA_CHUNK = 64, 32
PLAIN_SPAN = 64


def span_tokens(most_numbers: int, numbers_per_token: float) -> int:
    """A power of two, so that it holds whole chunks."""
    return max(FEWEST_SPAN_TOKENS, 1 << max(int(most_numbers / numbers_per_token).bit_length() - 1, 0))


def scan_numbers(state_size: int) -> float:
    """What the backward pass holds for one token of one of Mamba's channels."""
    return 4 * state_size + 8


def delta_numbers(key_width: int, v_head_dim: int, chunk: int) -> float:
    """The same for a value head of the gated delta net: vectors, rows of scores, and a share of the chunk's state."""
    return 7 * v_head_dim + 11 * key_width + 9 * chunk + 2 * key_width * v_head_dim / chunk


def wkv_numbers(width: int) -> float:
    """The same for a head of RWKV."""
    return 20 * width + 2 * WKV_CHUNK + 2 * width * width / WKV_CHUNK


_REFERENCE_STATES = 3  # the states that autograd saves for each token in the reference implementation


def mamba_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model = batch.model
    hidden = model.hidden_size
    sizes = mamba_sizes(model)
    x_proj_width = sizes.rank + 2 * sizes.state  # the low-rank dt, B and C
    # For each inner channel: the up, gate and output projections, the convolution, x_proj and dt_proj.
    matmul_weights = 3 * hidden + sizes.kernel + x_proj_width + sizes.rank

    per_channel = matmul_weights + sizes.state + 2  # A_log, D and dt's bias
    replicated = 0
    if model.mamba_use_bias_in_linears:
        per_channel += 2
        replicated += hidden
    if model.mamba_use_bias_in_conv:
        per_channel += 1
    if sizes.x_proj_bias:
        replicated += x_proj_width

    states, scratch = span_bytes(batch, sizes.inner, sizes.state, scan_numbers(sizes.state))
    return Cost(
        parameters=math.ceil(sizes.inner / batch.tensor) * per_channel + replicated,
        flops=6 * sizes.inner * (matmul_weights + 2 * sizes.state),
        # The convolution's input and output, dt, the scan's output, the gate, and the gated output.
        stored=batch.split(6 * sizes.inner) + _replicated(batch, x_proj_width) + states,
        gradients=batch.split(sizes.inner) + max(_in_fp32(batch, 3 * sizes.inner), scratch),
    )


def delta_net_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Gated DeltaNet, whose state is [key_width, v_head_dim] for each value head."""
    hidden = batch.model.hidden_size
    sizes = delta_sizes(batch.model)
    # The QKV projection and its convolution, the gate and output projections, and each head's decay and beta.
    matmul_weights = sizes.channels * (hidden + sizes.kernel) + 2 * hidden * (sizes.values + sizes.value_heads)
    numbers = delta_numbers(sizes.qk_head_dim, sizes.v_head_dim, GPU_DELTA_CHUNK)
    states, scratch = span_bytes(batch, sizes.value_heads, sizes.qk_head_dim * sizes.v_head_dim, numbers)
    return Cost(
        parameters=(matmul_weights + 2 * sizes.value_heads) // batch.tensor + sizes.v_head_dim,
        flops=6 * (matmul_weights + 3 * sizes.qk_head_dim * sizes.values),
        stored=batch.split(2 * sizes.channels + 3 * sizes.values) + _in_fp32(batch, 4 * sizes.value_heads) + states,
        gradients=max(batch.split(7 * sizes.values), batch.split(sizes.channels - 2 * sizes.values) + scratch),
    )


def time_mix_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """RWKV's time mixing, whose state is [qk_head_dim, qk_head_dim] for each head."""
    hidden = batch.model.hidden_size
    sizes = rwkv_sizes(batch.model)
    mix_width = RWKV_MIXES * RWKV_MIX_RANK
    # On every tensor rank: the token shift's low-rank matrices, and the decay's down-projection.
    replicated = hidden * (2 * mix_width + RWKV_DECAY_RANK)
    # Receptance, key, value, gate and output, and the decay's up-projection.
    per_channel = 5 * hidden + RWKV_DECAY_RANK
    states, scratch = span_bytes(batch, sizes.heads, sizes.qk_head_dim**2, wkv_numbers(sizes.qk_head_dim))
    token_shift = _replicated(batch, (RWKV_MIXES + 2) * hidden + mix_width + RWKV_DECAY_RANK)
    return Cost(
        parameters=replicated + (RWKV_MIXES + 1) * hidden + sizes.inner // batch.tensor * (per_channel + 4),
        flops=6 * (replicated + sizes.inner * (per_channel + 2 * sizes.qk_head_dim)),
        stored=token_shift + batch.split(6 * sizes.inner) + _in_fp32(batch, sizes.inner) + states,
        gradients=max(batch.split(8 * sizes.inner), batch.split(5 * sizes.inner) + scratch),
    )


def channel_mix_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """RWKV's feed-forward."""
    hidden = batch.model.hidden_size
    width = channel_mix_width(batch.model)
    return Cost(
        parameters=hidden * (2 * math.ceil(width / batch.tensor) + math.ceil(hidden / batch.tensor) + 2),
        flops=6 * hidden * (2 * width + hidden),
        stored=5 * batch.whole + batch.split(2 * width),
        gradients=batch.split(3 * width),
    )


def span_bytes(batch: MicroBatch, units: int, state_size: int, numbers: float) -> tuple[float, float]:
    """Bytes of the states saved between spans, and of the scratch space of one span's backward pass.

    `units` counts heads or channels. `numbers` is the scratch space for one token of one unit, in fp32 elements.
    """
    local_units = batch.samples * units / batch.tensor
    span = batch.compute.recurrence_span_tokens
    if not batch.compute.chunked_recurrence:
        span = span or PLAIN_SPAN
        numbers = _REFERENCE_STATES * state_size
    span = span or span_tokens(GPU_SPAN_NUMBERS, local_units * numbers)
    boundaries = max(batch.seq_length - 1, 0) // span
    states = FP32 * local_units * state_size * boundaries
    scratch = FP32 * local_units * numbers * min(span, batch.seq_length)
    return states, scratch


def _replicated(batch: MicroBatch, width: int) -> float:
    """The bytes of an activation that every tensor rank holds in full."""
    return batch.split(width) * batch.tensor


def _in_fp32(batch: MicroBatch, width: int) -> float:
    return batch.split(width) * FP32 / element_bytes(batch.compute)


MIXERS: dict[str, CostFunction] = {MAMBA: mamba_cost, DELTA_NET: delta_net_cost, RWKV: time_mix_cost}
FEED_FORWARDS: dict[str, CostFunction] = {CHANNEL_MIX: channel_mix_cost}

"""What the recurrent mixers cost: Mamba, Gated DeltaNet and RWKV. It follows `megatron.model` term by term.

A recurrence runs over the sequence in spans. It saves only the states between spans, and its backward pass needs
scratch space for one span. The kernels take their span lengths from here, so the memory estimate agrees with them.

FLOPs are those of the token-by-token form, without what the chunked algorithm adds.
"""

import math

from megatron.config.architecture import channel_mix_width, delta_sizes, mamba_sizes, rwkv_sizes
from megatron.config.schema.layers import RWKV_DECAY_RANK, RWKV_MIX_RANK, RWKV_MIXES, LayerSpec
from megatron.cost.layers import FP32, Cost, MicroBatch, element_bytes

# The budget for one span's scratch space, in fp32 elements. Longer spans need fewer kernel launches, which cost a GPU
# the most.
GPU_SPAN_ELEMENTS = 2**28
CPU_SPAN_ELEMENTS = 2**24
MIN_SPAN_TOKENS = 32
REFERENCE_SPAN_TOKENS = 64

# Tokens per chunk in the chunked algorithms.
WKV_CHUNK = 32
GPU_DELTA_CHUNK = 64
CPU_DELTA_CHUNK = 32

_REFERENCE_STATES = 3  # the states that autograd saves for each token in the reference implementation


def span_tokens(max_elements: int, elements_per_token: float) -> int:
    """Return the longest span whose scratch space fits the budget. It is a power of two, so it holds whole chunks."""
    fitting_tokens = int(max_elements / elements_per_token)
    exponent = max(fitting_tokens.bit_length() - 1, 0)
    return max(MIN_SPAN_TOKENS, 1 << exponent)


def scan_scratch_elements(state_size: int) -> float:
    """Return the scratch space for one token of one Mamba channel."""
    return 4 * state_size + 8


def delta_scratch_elements(qk_head_dim: int, v_head_dim: int, chunk: int) -> float:
    """Return the scratch space for one token of one Gated DeltaNet value head."""
    # Vectors, rows of scores, and a share of the chunk's state.
    return 7 * v_head_dim + 11 * qk_head_dim + 9 * chunk + 2 * qk_head_dim * v_head_dim / chunk


def wkv_scratch_elements(head_dim: int) -> float:
    """Return the scratch space for one token of one RWKV head."""
    return 20 * head_dim + 2 * WKV_CHUNK + 2 * head_dim * head_dim / WKV_CHUNK


def mamba_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of a Mamba mixer."""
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

    states, scratch = _span_bytes(batch, sizes.inner, sizes.state, scan_scratch_elements(sizes.state))
    return Cost(
        parameters=math.ceil(sizes.inner / batch.tensor_size) * per_channel + replicated,
        flops=6 * sizes.inner * (matmul_weights + 2 * sizes.state),
        # The convolution's input and output, dt, the scan's output, the gate, and the gated output.
        stored=batch.sharded_bytes(6 * sizes.inner) + _replicated_bytes(batch, x_proj_width) + states,
        gradients=batch.sharded_bytes(sizes.inner) + max(_fp32_bytes(batch, 3 * sizes.inner), scratch),
    )


def delta_net_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of Gated DeltaNet, whose state is [qk_head_dim, v_head_dim] for each value head."""
    hidden = batch.model.hidden_size
    sizes = delta_sizes(batch.model)
    # The QKV projection and its convolution, the gate and output projections, and each head's decay and beta.
    matmul_weights = sizes.channels * (hidden + sizes.kernel) + 2 * hidden * (sizes.values + sizes.value_heads)
    scratch_elements = delta_scratch_elements(sizes.qk_head_dim, sizes.v_head_dim, GPU_DELTA_CHUNK)
    states, scratch = _span_bytes(batch, sizes.value_heads, sizes.qk_head_dim * sizes.v_head_dim, scratch_elements)
    return Cost(
        parameters=(matmul_weights + 2 * sizes.value_heads) // batch.tensor_size + sizes.v_head_dim,
        flops=6 * (matmul_weights + 3 * sizes.qk_head_dim * sizes.values),
        stored=batch.sharded_bytes(2 * sizes.channels + 3 * sizes.values)
        + _fp32_bytes(batch, 4 * sizes.value_heads)
        + states,
        gradients=max(
            batch.sharded_bytes(7 * sizes.values), batch.sharded_bytes(sizes.channels - 2 * sizes.values) + scratch
        ),
    )


def time_mix_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of RWKV's time mixing, whose state is [head_dim, head_dim] for each head."""
    hidden = batch.model.hidden_size
    sizes = rwkv_sizes(batch.model)
    mix_width = RWKV_MIXES * RWKV_MIX_RANK
    # On every tensor rank: the token shift's low-rank matrices, and the decay's down-projection.
    replicated = hidden * (2 * mix_width + RWKV_DECAY_RANK)
    # Receptance, key, value, gate and output, and the decay's up-projection.
    per_channel = 5 * hidden + RWKV_DECAY_RANK
    states, scratch = _span_bytes(batch, sizes.heads, sizes.qk_head_dim**2, wkv_scratch_elements(sizes.qk_head_dim))
    token_shift = _replicated_bytes(batch, (RWKV_MIXES + 2) * hidden + mix_width + RWKV_DECAY_RANK)
    return Cost(
        parameters=replicated + (RWKV_MIXES + 1) * hidden + sizes.inner // batch.tensor_size * (per_channel + 4),
        flops=6 * (replicated + sizes.inner * (per_channel + 2 * sizes.qk_head_dim)),
        stored=token_shift + batch.sharded_bytes(6 * sizes.inner) + _fp32_bytes(batch, sizes.inner) + states,
        gradients=max(batch.sharded_bytes(8 * sizes.inner), batch.sharded_bytes(5 * sizes.inner) + scratch),
    )


def channel_mix_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    """Return the cost of RWKV's channel mixing, which is its feed-forward."""
    hidden = batch.model.hidden_size
    width = channel_mix_width(batch.model)
    return Cost(
        parameters=hidden * (2 * math.ceil(width / batch.tensor_size) + math.ceil(hidden / batch.tensor_size) + 2),
        flops=6 * hidden * (2 * width + hidden),
        stored=5 * batch.hidden_bytes + batch.sharded_bytes(2 * width),
        gradients=batch.sharded_bytes(3 * width),
    )


def _span_bytes(batch: MicroBatch, units: int, state_size: int, scratch_elements: float) -> tuple[float, float]:
    """Return the bytes of the states saved between spans, and of the scratch space of one span's backward pass.

    `units` counts heads or channels. `scratch_elements` is for one token of one unit.
    """
    local_units = batch.samples * units / batch.tensor_size
    span = batch.compute.recurrence_span_tokens
    if not batch.compute.chunked_recurrence:
        span = span or REFERENCE_SPAN_TOKENS
        scratch_elements = _REFERENCE_STATES * state_size
    span = span or span_tokens(GPU_SPAN_ELEMENTS, local_units * scratch_elements)
    boundaries = max(batch.seq_length - 1, 0) // span
    states = FP32 * local_units * state_size * boundaries
    scratch = FP32 * local_units * scratch_elements * min(span, batch.seq_length)
    return states, scratch


def _replicated_bytes(batch: MicroBatch, width: int) -> float:
    """Return the bytes of a [tokens, width] activation that every tensor rank holds in full."""
    return batch.sharded_bytes(width) * batch.tensor_size


def _fp32_bytes(batch: MicroBatch, width: int) -> float:
    """Return `batch.sharded_bytes(width)` for an activation that is always in fp32."""
    return batch.sharded_bytes(width) * FP32 / element_bytes(batch.compute)

"""What the recurrent mixers cost. It follows megatron.model.recurrent term by term.

The mixing counts as the products with the state that token by token would take, whatever the chunks add.
"""

import math

from megatron.config import spans
from megatron.config.cost.terms import FP32, Cost, CostOf, MicroBatch, element_bytes
from megatron.config.layers import LayerSpec
from megatron.config.recurrent import (
    CHANNEL_MIX,
    DELTA_NET,
    MAMBA,
    RWKV,
    RWKV_DECAY_RANK,
    RWKV_MIX_RANK,
    RWKV_MIXES,
    channel_mix_width,
    delta_sizes,
    mamba_sizes,
    rwkv_sizes,
)

_PLAIN_STATES = 3  # that autograd keeps for each token


def mamba_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    model, hidden, sizes = batch.model, batch.model.hidden_size, mamba_sizes(batch.model)
    selected, bias = sizes.rank + 2 * sizes.state, model.mamba_use_bias_in_linears
    in_products = 3 * hidden + sizes.kernel + selected + sizes.rank
    per_channel = in_products + 2 * bias + model.mamba_use_bias_in_conv + sizes.state + 2
    states, scratch = span_bytes(batch, sizes.inner, sizes.state, spans.scan_numbers(sizes.state))
    return Cost(
        parameters=math.ceil(sizes.inner / batch.tensor) * per_channel + hidden * bias + selected * sizes.x_proj_bias,
        flops=6 * sizes.inner * (in_products + 2 * sizes.state),
        # Both sides of the convolution, the steps, the scan's output, the gate, and what it lets through.
        stored=batch.split(6 * sizes.inner) + _whole(batch, selected) + states,
        gradients=batch.split(sizes.inner) + max(_in_fp32(batch, 3 * sizes.inner), scratch),
    )


def delta_net_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    hidden, sizes = batch.model.hidden_size, delta_sizes(batch.model)
    in_products = sizes.channels * (hidden + sizes.kernel) + 2 * hidden * (sizes.values + sizes.value_heads)
    numbers = spans.delta_numbers(sizes.key_width, sizes.v_head_dim, spans.GPU_DELTA_CHUNK)
    states, scratch = span_bytes(batch, sizes.value_heads, sizes.key_width * sizes.v_head_dim, numbers)
    return Cost(
        parameters=(in_products + 2 * sizes.value_heads) // batch.tensor + sizes.v_head_dim,
        flops=6 * (in_products + 3 * sizes.key_width * sizes.values),
        stored=batch.split(2 * sizes.channels + 3 * sizes.values) + _in_fp32(batch, 4 * sizes.value_heads) + states,
        gradients=max(batch.split(7 * sizes.values), batch.split(sizes.channels - 2 * sizes.values) + scratch),
    )


def time_mix_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    hidden, sizes = batch.model.hidden_size, rwkv_sizes(batch.model)
    codes = RWKV_MIXES * RWKV_MIX_RANK
    repeated, per_channel = hidden * (2 * codes + RWKV_DECAY_RANK), 5 * hidden + RWKV_DECAY_RANK
    states, scratch = span_bytes(batch, sizes.heads, sizes.qk_head_dim**2, spans.wkv_numbers(sizes.qk_head_dim))
    blends = _whole(batch, (RWKV_MIXES + 2) * hidden + codes + RWKV_DECAY_RANK)
    return Cost(
        parameters=repeated + (RWKV_MIXES + 1) * hidden + sizes.inner // batch.tensor * (per_channel + 4),
        flops=6 * (repeated + sizes.inner * (per_channel + 2 * sizes.qk_head_dim)),
        stored=blends + batch.split(6 * sizes.inner) + _in_fp32(batch, sizes.inner) + states,
        gradients=max(batch.split(8 * sizes.inner), batch.split(5 * sizes.inner) + scratch),
    )


def channel_mix_cost(spec: LayerSpec, batch: MicroBatch) -> Cost:
    hidden, width = batch.model.hidden_size, channel_mix_width(batch.model)
    return Cost(
        parameters=hidden * (2 * math.ceil(width / batch.tensor) + math.ceil(hidden / batch.tensor) + 2),
        flops=6 * hidden * (2 * width + hidden),
        stored=5 * batch.whole + batch.split(2 * width),
        gradients=batch.split(3 * width),
    )


def span_bytes(batch: MicroBatch, units: int, state_size: int, numbers: float) -> tuple[float, float]:
    """The states between spans, and the scratch space of one span's backward pass, for that many heads or channels."""
    held, span = batch.samples * units / batch.tensor, batch.compute.recurrence_span_tokens
    if not batch.compute.chunked_recurrence:
        span, numbers = span or spans.PLAIN_SPAN, _PLAIN_STATES * state_size
    span = span or spans.span_tokens(spans.GPU_SPAN_NUMBERS, held * numbers)
    borders = max(batch.seq_length - 1, 0) // span
    return FP32 * held * state_size * borders, FP32 * held * numbers * min(span, batch.seq_length)


def _whole(batch: MicroBatch, width: int) -> float:
    return batch.split(width) * batch.tensor


def _in_fp32(batch: MicroBatch, width: int) -> float:
    return batch.split(width) * FP32 / element_bytes(batch.compute)


MIXERS: dict[str, CostOf] = {MAMBA: mamba_cost, DELTA_NET: delta_net_cost, RWKV: time_mix_cost}
FEED_FORWARDS: dict[str, CostOf] = {CHANNEL_MIX: channel_mix_cost}

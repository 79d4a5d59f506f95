"""Recurrent mixers, which carry a state of constant size along the sequence: Mamba, the gated delta net and RWKV-6.

Each projects its input, runs a `Recurrence` over the sequence, gates the result and projects it back. The state and
the short history of a convolution or a token shift are reset at each document's first token. In generation both live
in `KVCache.states`, with the batch as their first dimension, so that the cache can replace one row's.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.architecture import MambaSizes, channel_mix_width, delta_sizes, mamba_sizes, rwkv_sizes
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.layers import RWKV_DECAY_RANK, RWKV_MIX_RANK, RWKV_MIXES
from megatron.config.schema.model import ModelConfig
from megatron.kernels.recurrence.convolution import convolution, plain_convolution
from megatron.kernels.recurrence.rule import Tensors
from megatron.kernels.recurrence.spans import continue_from, recur
from megatron.model.branch import FeedForward, Mixer, SequenceContext, linear_kernel
from megatron.model.recompute import checkpoint_elementwise
from megatron.parallel.collectives import enter_tensor_region, leave_tensor_region
from megatron.parallel.layers import ColumnLinear, RowLinear, ShardedModule, ShardSpec
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import derive_seed

_DT_INIT_RANGE = (0.001, 0.1)  # the step size of Mamba and the gated delta net
_A_INIT_RANGE = (0.01, 16.0)  # the decay rate of the gated delta net
_RWKV_NORM_EPSILON = 6.4e-4
_RWKV_MAX_DECAY = 5.0  # exp(-exp(5)) is 0 in fp32 already, and an infinite exp would give a NaN gradient


class Recurrence:
    """Runs one of `kernels.recurrence.spans.RULES` for a layer: in chunks, or as its token-by-token reference."""

    def __init__(self, rule: str, compute: ComputeConfig, layer: int) -> None:
        self.reference_rule = f"plain {rule}"
        self.rule = self.reference_rule
        if compute.chunked_recurrence:
            self.rule = rule
        self.cache_key = (layer, "state")
        self.span = compute.recurrence_span_tokens

    def __call__(self, sequences: Tensors, weights: Tensors, context: SequenceContext) -> Tensor:
        if context.cache is None:
            return recur(self.rule, sequences, weights, self.span)
        states = context.cache.states
        rule = self.rule
        if sequences[0].shape[1] == 1 or torch.is_grad_enabled():
            rule = self.reference_rule
        outputs, state = continue_from(states.get(self.cache_key), rule, sequences, weights, self.span)
        states[self.cache_key] = state
        return outputs


class Weights(ShardedModule):
    """A weight and perhaps a bias, for the mixer to use as it likes. They never run in FP8."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, weight: ShardSpec, bias: ShardSpec | None = None) -> None:
        super().__init__()
        self.declare("weight", weight)
        self.declare("bias", bias)


class ShortConvolution(Weights):
    """A short causal depthwise convolution, followed by SiLU."""

    def __init__(self, channels: int, taps: int, bias: bool, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        weight = ShardSpec.split((channels, 1, taps), "other", 0, mesh.tensor)
        bias_spec = None
        if bias:
            bias_spec = ShardSpec.split((channels,), "bias", 0, mesh.tensor)
        super().__init__(weight, bias_spec)
        self.layer = layer
        self.taps = taps
        self.kernel = convolution if compute.chunked_recurrence else plain_convolution

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        if attribute != "weight":
            return None
        bound = self.taps**-0.5
        return _uniform(self.shard_specs[attribute].shape, -bound, bound, seed, self.layer, "conv")

    def forward(self, inputs: Tensor, context: SequenceContext) -> Tensor:
        """[batch, seq, channels], in and out."""
        positions = _document_positions(context)
        if context.cache is None:
            return self.kernel(inputs, self.weight, self.bias, positions)
        # In generation, the last `taps - 1` inputs come from the cache, and their outputs are dropped.
        history = self.taps - 1
        joined = _prepend_cached(inputs, history, context, (self.layer, "convolution"))
        if positions is not None:
            positions = F.pad(positions, (0, 0, history, 0))
        return self.kernel(joined, self.weight, self.bias, positions)[:, history:]


class Mamba(Mixer):
    """Mamba, version 1 (Gu and Dao, arXiv 2312.00752): a selective state-space model.

        state = exp(dt * A) * state + dt * B * x
        y = C . state + D * x

    The step size dt and the vectors B and C depend on the token. Tensor ranks divide the inner channels.
    """

    A_log: nn.Parameter
    D: nn.Parameter

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.sizes = mamba_sizes(config)
        self.mesh = mesh
        kernel = linear_kernel(compute)
        hidden = config.hidden_size
        bias = config.mamba_use_bias_in_linears
        inner = self.sizes.inner
        self.up = ColumnLinear(hidden, inner, bias, mesh, kernel)
        self.gate = ColumnLinear(hidden, inner, bias, mesh, kernel)
        self.conv = ShortConvolution(inner, self.sizes.kernel, config.mamba_use_bias_in_conv, compute, layer, mesh)

        # Row-parallel. It gives dt at a low rank, B and C.
        x_proj_size = self.sizes.rank + 2 * self.sizes.state
        x_proj_bias = None
        if self.sizes.x_proj_bias:
            x_proj_bias = ShardSpec((x_proj_size,), "bias", partial_gradient=mesh.tensor.size > 1)
        self.x_proj = Weights(ShardSpec.split((x_proj_size, inner), "other", 1, mesh.tensor), x_proj_bias)
        self.dt_proj = _DtProjection(self.sizes, layer, mesh)
        # These roles have no weight decay.
        self.declare("A_log", ShardSpec.split((inner, self.sizes.state), "bias", 0, mesh.tensor))
        self.declare("D", ShardSpec.split((inner,), "gain", 0, mesh.tensor))
        self.out = RowLinear(inner, hidden, bias, mesh, kernel)
        self.recurrence = Recurrence("selective_scan", compute, layer)

    @property
    def output_bias(self) -> Tensor | None:
        return self.out.bias

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        if attribute != "A_log":
            return None
        return torch.arange(1.0, self.sizes.state + 1).log().repeat(self.sizes.inner, 1)

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        inputs = self.conv(self.up(hidden), context)  # [batch, seq, inner / tp]
        projected = _all_reduce_both_ways(F.linear(inputs, self.x_proj.weight), self.mesh)
        if self.x_proj.bias is not None:
            projected = projected + self.x_proj.bias
        dt, b, c = projected.split([self.sizes.rank, self.sizes.state, self.sizes.state], -1)

        # [batch, seq, 1]: true at a document's first token, where the state is reset.
        positions = _document_positions(context)
        if positions is None:
            resets = torch.zeros_like(dt[..., :1], dtype=torch.bool)
        else:
            resets = positions == 0

        assert self.dt_proj.bias is not None
        a = -self.A_log.float().exp().T.contiguous()  # [state, inner / tp]
        weights = (a, self.dt_proj.bias.float())
        scanned = self.recurrence((inputs, F.linear(dt, self.dt_proj.weight), b, c, resets), weights, context)
        return self.out(checkpoint_elementwise(_skip_and_gate, scanned, inputs, self.D, self.gate(hidden)), onto)


class _DtProjection(Weights):
    """Mamba's projection from the low-rank dt to one step size for each channel."""

    def __init__(self, sizes: MambaSizes, layer: int, mesh: Mesh) -> None:
        weight = ShardSpec.split((sizes.inner, sizes.rank), "other", 0, mesh.tensor)
        super().__init__(weight, ShardSpec.split((sizes.inner,), "bias", 0, mesh.tensor))
        self.sizes = sizes
        self.layer = layer

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        if attribute == "bias":
            return _initial_dt_bias(self.sizes.inner, seed, self.layer)
        bound = self.sizes.rank**-0.5
        return _uniform((self.sizes.inner, self.sizes.rank), -bound, bound, seed, self.layer, "dt_proj")


def _skip_and_gate(scanned: Tensor, inputs: Tensor, skip: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(scanned, inputs, skip) * F.silu(gate)


class GatedDeltaNet(Mixer):
    """The gated delta net (Yang et al., arXiv 2412.06464), as Qwen3.5 has it: a form of linear attention.

    The state decays by alpha, and then what it holds under the key moves towards the value by beta. `decay` gives
    alpha, and `strength` gives beta.

    Tensor ranks divide the key heads, so the channels of `qkv` and `conv` are grouped by key head (its query, its key,
    its values).
    """

    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        sizes = delta_sizes(config)
        kernel = linear_kernel(compute)
        hidden = config.hidden_size
        self.sizes = sizes
        self.layer = layer
        self.epsilon = config.norm_epsilon
        self.values_per_key_head = sizes.value_heads // sizes.key_heads
        self.qkv = ColumnLinear(hidden, sizes.channels, False, mesh, kernel)
        self.conv = ShortConvolution(sizes.channels, sizes.kernel, False, compute, layer, mesh)
        self.gate = ColumnLinear(hidden, sizes.values, False, mesh, kernel)
        self.strength = Weights(ShardSpec.split((sizes.value_heads, hidden), "other", 0, mesh.tensor))
        self.decay = Weights(ShardSpec.split((sizes.value_heads, hidden), "other", 0, mesh.tensor))
        for name in ("A_log", "dt_bias"):  # the role has no weight decay
            self.declare(name, ShardSpec.split((sizes.value_heads,), "bias", 0, mesh.tensor))
        self.norm = Weights(ShardSpec((sizes.v_head_dim,), "gain", partial_gradient=mesh.tensor.size > 1))
        self.out = RowLinear(sizes.values, hidden, False, mesh, kernel)
        self.recurrence = Recurrence("delta_rule", compute, layer)

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        if attribute == "dt_bias":
            return _initial_dt_bias(self.sizes.value_heads, seed, self.layer)
        return _uniform((self.sizes.value_heads,), *_A_INIT_RANGE, seed, self.layer, "A_log").log()

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        group = self.values_per_key_head
        widths = [self.sizes.qk_head_dim, self.sizes.qk_head_dim, group * self.sizes.v_head_dim]
        # [batch, seq, channels] -> [batch, seq, key_heads, width] for each of `widths`
        queries, keys, values = self.conv(self.qkv(hidden), context).unflatten(2, (-1, sum(widths))).split(widths, -1)

        # Both are [batch, seq, value_heads].
        beta = F.linear(hidden, self.strength.weight).float().sigmoid()
        log_alpha = -self.A_log.float().exp() * F.softplus(F.linear(hidden, self.decay.weight).float() + self.dt_bias)
        positions = _document_positions(context)
        if positions is not None:  # an alpha of 0 resets the state at a document's first token
            log_alpha = log_alpha.masked_fill(positions == 0, -math.inf)

        sequences = (
            values.unflatten(3, (group, -1)),  # [batch, seq, key_heads, group, v_head_dim]
            queries.unsqueeze(3),  # [batch, seq, key_heads, 1, key_width]
            keys.unsqueeze(3),
            beta.unflatten(2, (-1, group, 1)),  # [batch, seq, key_heads, group, 1]
            log_alpha.unflatten(2, (-1, group, 1)),
        )
        output = self.recurrence(sequences, (), context)
        gated = checkpoint_elementwise(self._gated_norm, output, self.norm.weight, self.gate(hidden).view_as(output))
        return self.out(gated.flatten(2), onto)

    def _gated_norm(self, output: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
        return F.rms_norm(output, weight.shape, weight, self.epsilon) * F.silu(gate)


class TimeMix(Mixer):
    """The mixer of RWKV-6, or Finch (Peng et al., arXiv 2404.05892).

    Decay, key, value, receptance and gate, in that order, each read a blend of a token and the one before. That is
    the token shift. Its blends and the decay depend on the token, through low-rank pairs (`*_down`, `*_up`).
    The receptance is the query, and `bonus` is the paper's u, the weight that a token gives its own value.

    Tensor ranks divide the heads, and each repeats the small token shift. Only the five large matrices have weight
    decay. All else has the role of a bias or a norm weight.
    """

    first_blend: nn.Parameter
    blend: nn.Parameter
    blend_down: nn.Parameter
    blend_up: nn.Parameter
    decay: nn.Parameter
    decay_down: nn.Parameter
    decay_up: nn.Parameter
    bonus: nn.Parameter
    norm_gain: nn.Parameter
    norm_bias: nn.Parameter

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.config = config
        self.sizes = rwkv_sizes(config)
        self.layer = layer
        kernel = linear_kernel(compute)
        hidden = config.hidden_size
        inner = self.sizes.inner
        replicated = {
            "first_blend": (hidden,),
            "blend": (RWKV_MIXES, hidden),
            "blend_down": (RWKV_MIXES * RWKV_MIX_RANK, hidden),
            "blend_up": (RWKV_MIXES, RWKV_MIX_RANK, hidden),
            "decay_down": (RWKV_DECAY_RANK, hidden),
        }
        for name, shape in replicated.items():
            self.declare(name, ShardSpec(shape, "bias", partial_gradient=mesh.tensor.size > 1))
        self.declare("decay_up", ShardSpec.split((inner, RWKV_DECAY_RANK), "bias", 0, mesh.tensor))
        self.declare("decay", ShardSpec.split((inner,), "bias", 0, mesh.tensor))
        self.declare("bonus", ShardSpec.split((inner,), "bias", 0, mesh.tensor))
        self.declare("norm_gain", ShardSpec.split((inner,), "gain", 0, mesh.tensor))
        self.declare("norm_bias", ShardSpec.split((inner,), "bias", 0, mesh.tensor))
        self.key = ColumnLinear(hidden, inner, False, mesh, kernel)
        self.value = ColumnLinear(hidden, inner, False, mesh, kernel)
        self.receptance = ColumnLinear(hidden, inner, False, mesh, kernel)
        self.gate = ColumnLinear(hidden, inner, False, mesh, kernel)
        self.out = RowLinear(inner, hidden, False, mesh, kernel)
        self.recurrence = Recurrence("wkv", compute, layer)

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        if attribute in ("blend_up", "decay_up"):  # their partners start as zeros
            return _uniform(self.shard_specs[attribute].shape, -0.01, 0.01, seed, self.layer, attribute)
        layers = self.config.num_layers
        channel = torch.arange(self.sizes.inner)
        depth = self.layer / max(layers - 1, 1)  # from 0 in the first layer to 1 in the last
        ramp = channel / max(self.sizes.inner - 1, 1)  # likewise over the channels
        blend = _initial_blend(self.config, self.layer, 1.0)
        weaker_blend = _initial_blend(self.config, self.layer, 0.5)
        return {
            "first_blend": blend,
            "blend": torch.stack([blend, blend, blend - 0.3 * depth, weaker_blend, weaker_blend]),
            "decay": 5 * ramp ** (0.7 + 1.3 * depth) - 6,
            "bonus": depth * (1 - ramp) + 0.1 * ((channel + 1) % 3 - 1),
            "norm_gain": torch.full_like(ramp, ((1 + self.layer) / layers) ** 0.7),
        }.get(attribute)

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        change = _token_shift(hidden, context, (self.layer, "time mix")) - hidden
        # [batch, seq, RWKV_MIXES * RWKV_MIX_RANK]
        low_rank = F.linear(torch.addcmul(hidden, change, self.first_blend), self.blend_down).tanh()
        for_decay, for_key, for_value, for_receptance, for_gate = (
            checkpoint_elementwise(_ddlerp, hidden, change, *parts)
            for parts in zip(low_rank.chunk(RWKV_MIXES, -1), self.blend_up.unbind(), self.blend.unbind(), strict=True)
        )

        # All are [batch, seq, inner / tp].
        decays = checkpoint_elementwise(_decays, F.linear(for_decay, self.decay_down).tanh(), self.decay_up, self.decay)
        values = self.value(for_value)
        receptances = self.receptance(for_receptance)
        keys = self.key(for_key)
        queries = receptances
        positions = _document_positions(context)
        if positions is not None:  # a document's first token neither reads the state nor keeps it
            queries = receptances * (positions > 0)
            decays = decays * (positions > 0)

        wkv = self.recurrence([self._heads(part) for part in (values, queries, keys, decays)], (), context)
        bonus_inputs = (receptances, keys, values, self.bonus)
        gated = checkpoint_elementwise(
            self._gated, wkv, *bonus_inputs, self.norm_gain, self.norm_bias, self.gate(for_gate)
        )
        return self.out(gated, onto)

    def _heads(self, channels: Tensor) -> Tensor:
        """[batch, seq, heads * dim] -> [batch, seq, heads, dim]"""
        return channels.unflatten(-1, (-1, self.sizes.qk_head_dim))

    def _gated(self, wkv: Tensor, *parts: Tensor) -> Tensor:
        """Adds the bonus, which each token reads of itself, then normalises each head (GroupNorm) and gates it."""
        receptances, keys, values, bonus, norm_weight, norm_bias, gate = parts
        # In fp32: this sum is all that a first token reads, and the norm magnifies its error where it is near 0.
        self_score = self._heads(receptances * bonus.float() * keys).sum(-1, keepdim=True)
        wkv = torch.addcmul(wkv, self_score.to(wkv.dtype), self._heads(values))
        normed = F.layer_norm(wkv, (self.sizes.qk_head_dim,), eps=_RWKV_NORM_EPSILON).flatten(2)
        return torch.addcmul(norm_bias, normed, norm_weight) * F.silu(gate)


class ChannelMix(FeedForward):
    """RWKV-6's feed-forward: a squared-ReLU MLP, gated by the sigmoid of the receptance. Tensor ranks divide its width.

    `blend` says how much of the token before goes into the key and into the receptance.
    """

    blend: nn.Parameter

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.config = config
        self.layer = layer
        self.mesh = mesh
        kernel = linear_kernel(compute)
        hidden = config.hidden_size
        width = channel_mix_width(config)
        self.declare("blend", ShardSpec((2, hidden), "bias", partial_gradient=mesh.tensor.size > 1))
        self.key = ColumnLinear(hidden, width, False, mesh, kernel)
        self.receptance = ColumnLinear(hidden, hidden, False, mesh, kernel)
        self.value = RowLinear(width, hidden, False, mesh, kernel)

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        return _initial_blend(self.config, self.layer, 1.0).repeat(2, 1)

    def forward(self, hidden: Tensor, context: SequenceContext, onto: Tensor | None = None) -> Tensor:
        change = _token_shift(hidden, context, (self.layer, "channel mix")) - hidden
        for_key, for_receptance = (torch.addcmul(hidden, change, blend) for blend in self.blend.unbind())
        gate = self.receptance(for_receptance)
        if self.mesh.tensor.size > 1:  # each rank's partial sum needs all of the gate
            start, stop = self.mesh.tensor.bounds(self.config.hidden_size)
            gate = _all_reduce_both_ways(F.pad(gate, (start, self.config.hidden_size - stop)), self.mesh)
        output = gate.sigmoid() * self.value(self.key(for_key).relu().square())
        if onto is None:
            return output
        return onto + output


def _initial_blend(config: ModelConfig, layer: int, power: float) -> Tensor:
    """Return the previous token's share: 1 in the first channel, near 0 in the last, and less in later layers."""
    return 1 - (torch.arange(config.hidden_size) / config.hidden_size) ** (power * (1 - layer / config.num_layers))


def _ddlerp(hidden: Tensor, change: Tensor, low_rank: Tensor, up: Tensor, blend: Tensor) -> Tensor:
    """Move each token towards the one before, by `blend` plus a term that depends on the data."""
    return torch.addcmul(hidden, change, F.linear(low_rank, up.T, blend))


def _decays(low_rank: Tensor, up: Tensor, base: Tensor) -> Tensor:
    """exp(-exp(w)), in fp32, since 16 bits would round a slow decay to none."""
    return (F.linear(low_rank, up).float() + base).clamp(max=_RWKV_MAX_DECAY).exp().neg().exp()


def _document_positions(context: SequenceContext) -> Tensor | None:
    """Return each token's position in its document, [batch, seq, 1], or None if each row is one document."""
    assert context.starts is not None
    if not context.restarts:
        return None
    cached_tokens = context.cache.end if context.cache else 0
    index = torch.arange(cached_tokens, cached_tokens + context.starts.shape[1], device=context.starts.device)
    return (index - context.starts).unsqueeze(2)


def _token_shift(hidden: Tensor, context: SequenceContext, key: tuple[int, str]) -> Tensor:
    """Return each token's predecessor, or zeros for the first token of a document."""
    if context.cache is None:
        joined = F.pad(hidden, (0, 0, 1, 0))
    else:
        joined = _prepend_cached(hidden, 1, context, key)
    positions = _document_positions(context)
    if positions is None:
        return joined[:, :-1]
    return joined[:, :-1] * (positions > 0)


def _prepend_cached(inputs: Tensor, count: int, context: SequenceContext, key: tuple[int, str]) -> Tensor:
    """Prepend the `count` tokens before `inputs`, at first zeros, and cache the last `count` for next time."""
    assert context.cache is not None
    earlier = context.cache.states.get(key)
    # [batch, seq, channels] -> [batch, count + seq, channels]
    if earlier is None:
        joined = F.pad(inputs, (0, 0, count, 0))
    else:
        joined = torch.cat([earlier, inputs], 1)
    context.cache.states[key] = joined[:, inputs.shape[1] :].clone()
    return joined


def _initial_dt_bias(count: int, seed: int, layer: int) -> Tensor:
    """Draw the bias of the step size dt. Its softplus is log-uniform, which gives memories of many lengths."""
    low, high = map(math.log, _DT_INIT_RANGE)
    # log(expm1(x)) is the inverse of softplus.
    return _uniform((count,), low, high, seed, layer, "step").exp().expm1().log()


def _uniform(shape: tuple[int, ...], low: float, high: float, *seed: int | str) -> Tensor:
    generator = torch.Generator().manual_seed(derive_seed(*seed))
    return torch.empty(shape).uniform_(low, high, generator=generator)


def _all_reduce_both_ways(partial_sum: Tensor, mesh: Mesh) -> Tensor:
    """Sum over the tensor ranks. Each rank uses the sum in its own way, so the gradient is summed too."""
    return enter_tensor_region(leave_tensor_region(partial_sum, mesh), mesh)

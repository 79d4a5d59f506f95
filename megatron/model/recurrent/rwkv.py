"""RWKV-6, or Finch (Peng et al., arXiv 2404.05892): its time mix and its channel mix.

Tensor ranks divide the heads and the channel mix's width. Each repeats the small token shifts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.config.recurrent import RWKV_DECAY_RANK, RWKV_MIX_RANK, RWKV_MIXES, channel_mix_width, rwkv_sizes
from megatron.model.branch import FeedForward, Mixer, SequenceContext, linear_kernel
from megatron.model.recurrent.history import Recurrence, depths_of, previous_tokens
from megatron.model.recurrent.parts import summed_for_all, uniform, unstored
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardSpec

_NORM_EPSILON = 6.4e-4
_STRONGEST_DECAY = 5.0  # exp(-exp(5)) is 0 in fp32 already, and an infinite exp would give a NaN gradient


class TimeMix(Mixer):
    """Decay, key, value, receptance and gate each read a blend of a token and the one before, in that order.

    That is the token shift. Its blends and the decay depend on the token, through low-rank pairs (`*_down`, `*_up`).
    The receptance is the query, and `bonus` is the paper's u, the weight that a token gives its own value.

    Only the five large matrices have weight decay. All else has the role of a bias or a norm weight.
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
            return uniform(self.shard_specs[attribute].shape, -0.01, 0.01, seed, self.layer, attribute)
        layers = self.config.num_layers
        channel = torch.arange(self.sizes.inner)
        height = self.layer / max(layers - 1, 1)  # from 0 in the first layer to 1 in the last
        ramp = channel / max(self.sizes.inner - 1, 1)  # likewise over the channels
        usual = _initial_blend(self.config, self.layer, 1.0)
        gentle = _initial_blend(self.config, self.layer, 0.5)
        return {
            "first_blend": usual,
            "blend": torch.stack([usual, usual, usual - 0.3 * height, gentle, gentle]),
            "decay": 5 * ramp ** (0.7 + 1.3 * height) - 6,
            "bonus": height * (1 - ramp) + 0.1 * ((channel + 1) % 3 - 1),
            "norm_gain": torch.full_like(ramp, ((1 + self.layer) / layers) ** 0.7),
        }.get(attribute)

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        change = previous_tokens(hidden, context, (self.layer, "time mix")) - hidden
        # [batch, seq, RWKV_MIXES * RWKV_MIX_RANK]
        low_rank = F.linear(torch.addcmul(hidden, change, self.first_blend), self.blend_down).tanh()
        for_decay, for_key, for_value, for_receptance, for_gate = (
            unstored(_blended, hidden, change, *parts)
            for parts in zip(low_rank.chunk(RWKV_MIXES, -1), self.blend_up.unbind(), self.blend.unbind(), strict=True)
        )

        # All are [batch, seq, inner / tp].
        decays = unstored(_decays, F.linear(for_decay, self.decay_down).tanh(), self.decay_up, self.decay)
        values = self.value(for_value)
        receptances = self.receptance(for_receptance)
        keys = self.key(for_key)
        queries = receptances
        depths = depths_of(context)
        if depths is not None:  # a document's first token neither reads the state nor keeps it
            queries = receptances * (depths > 0)
            decays = decays * (depths > 0)

        wkv = self.recurrence([self._heads(part) for part in (values, queries, keys, decays)], (), context)
        bonus_inputs = (receptances, keys, values, self.bonus)
        gated = unstored(self._gated, wkv, *bonus_inputs, self.norm_gain, self.norm_bias, self.gate(for_gate))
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
        normed = F.layer_norm(wkv, (self.sizes.qk_head_dim,), eps=_NORM_EPSILON).flatten(2)
        return torch.addcmul(norm_bias, normed, norm_weight) * F.silu(gate)


class ChannelMix(FeedForward):
    """A squared-ReLU MLP, gated by the sigmoid of the receptance.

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
        change = previous_tokens(hidden, context, (self.layer, "channel mix")) - hidden
        for_key, for_receptance = (torch.addcmul(hidden, change, blend) for blend in self.blend.unbind())
        gate = self.receptance(for_receptance)
        if self.mesh.tensor.size > 1:  # each rank's partial sum needs all of the gate
            start, stop = self.mesh.tensor.bounds(self.config.hidden_size)
            gate = summed_for_all(F.pad(gate, (start, self.config.hidden_size - stop)), self.mesh)
        output = gate.sigmoid() * self.value(self.key(for_key).relu().square())
        if onto is None:
            return output
        return onto + output


def _initial_blend(config: ModelConfig, layer: int, power: float) -> Tensor:
    """From all of the token before in the first channel to none of it, and less in later layers."""
    return 1 - (torch.arange(config.hidden_size) / config.hidden_size) ** (power * (1 - layer / config.num_layers))


def _blended(hidden: Tensor, change: Tensor, low_rank: Tensor, up: Tensor, blend: Tensor) -> Tensor:
    """The paper's ddlerp: moves each token towards the one before, by `blend` plus a term that depends on the data."""
    return torch.addcmul(hidden, change, F.linear(low_rank, up.T, blend))


def _decays(low_rank: Tensor, up: Tensor, base: Tensor) -> Tensor:
    """exp(-exp(w)), in fp32, since 16 bits would round a slow decay to none."""
    return (F.linear(low_rank, up).float() + base).clamp(max=_STRONGEST_DECAY).exp().neg().exp()

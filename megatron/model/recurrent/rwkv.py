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

    Only the five large matrices have weight decay. All else has the role of a bias or a gain.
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
        self.config, self.sizes, self.layer = config, rwkv_sizes(config), layer
        kernel, hidden, inner = linear_kernel(compute), config.hidden_size, self.sizes.inner
        repeated = {
            "first_blend": (hidden,),
            "blend": (RWKV_MIXES, hidden),
            "blend_down": (RWKV_MIXES * RWKV_MIX_RANK, hidden),
            "blend_up": (RWKV_MIXES, RWKV_MIX_RANK, hidden),
            "decay_down": (RWKV_DECAY_RANK, hidden),
        }
        for name, shape in repeated.items():
            self.declare(name, ShardSpec(shape, "bias", partial_gradient=mesh.tensor.size > 1))
        self.declare("decay_up", ShardSpec.split((inner, RWKV_DECAY_RANK), "bias", 0, mesh.tensor))
        for name in ("decay", "bonus", "norm_gain", "norm_bias"):
            self.declare(name, ShardSpec.split((inner,), "gain" if name == "norm_gain" else "bias", 0, mesh.tensor))
        self.key, self.value, self.receptance, self.gate = (
            ColumnLinear(hidden, inner, False, mesh, kernel) for _ in range(4)
        )
        self.out = RowLinear(inner, hidden, False, mesh, kernel)
        self.recurrence = Recurrence("wkv", compute, layer)

    def initial_value(self, attribute: str, seed: int) -> Tensor | None:
        if attribute in ("blend_up", "decay_up"):  # their partners start as zeros
            return uniform(self.shard_specs[attribute].shape, -0.01, 0.01, seed, self.layer, attribute)
        layers, channel = self.config.num_layers, torch.arange(self.sizes.inner)
        height, ramp = self.layer / max(layers - 1, 1), channel / max(self.sizes.inner - 1, 1)
        usual, gentle = (_initial_blend(self.config, self.layer, power) for power in (1.0, 0.5))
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
        codes = F.linear(torch.addcmul(hidden, change, self.first_blend), self.blend_down).tanh()
        for_decay, for_key, for_value, for_receptance, for_gate = (
            unstored(_blended, hidden, change, *parts)
            for parts in zip(codes.chunk(RWKV_MIXES, -1), self.blend_up.unbind(), self.blend.unbind(), strict=True)
        )
        decays = unstored(_decays, F.linear(for_decay, self.decay_down).tanh(), self.decay_up, self.decay)
        values, receptances, keys = self.value(for_value), self.receptance(for_receptance), self.key(for_key)
        readers = receptances
        if (depths := depths_of(context)) is not None:  # a document's first token neither reads the state nor keeps it
            readers, decays = receptances * (depths > 0), decays * (depths > 0)
        mixed = self.recurrence([self._heads(part) for part in (values, readers, keys, decays)], (), context)
        own = receptances, keys, values, self.bonus
        return self.out(unstored(self._gated, mixed, *own, self.norm_gain, self.norm_bias, self.gate(for_gate)), onto)

    def _heads(self, channels: Tensor) -> Tensor:
        return channels.unflatten(-1, (-1, self.sizes.qk_head_dim))

    def _gated(self, mixed: Tensor, *parts: Tensor) -> Tensor:
        """Adds what each token reads of itself, then normalises each head and applies the gate."""
        receptances, keys, values, bonus, gain, bias, gate = parts
        # In fp32: this sum is all that a first token reads, and the norm magnifies its error where it is near 0.
        own = self._heads(receptances * bonus.float() * keys).sum(-1, keepdim=True)
        mixed = torch.addcmul(mixed, own.to(mixed.dtype), self._heads(values))
        normed = F.layer_norm(mixed, (self.sizes.qk_head_dim,), eps=_NORM_EPSILON).flatten(2)
        return torch.addcmul(bias, normed, gain) * F.silu(gate)


class ChannelMix(FeedForward):
    """`blend` says how much of the token before goes into the key and into the receptance."""

    blend: nn.Parameter

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.config, self.layer, self.mesh = config, layer, mesh
        kernel, hidden, width = linear_kernel(compute), config.hidden_size, channel_mix_width(config)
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
        fed = gate.sigmoid() * self.value(self.key(for_key).relu().square())
        return fed if onto is None else onto + fed


def _initial_blend(config: ModelConfig, layer: int, power: float) -> Tensor:
    """From all of the token before in the first channel to none of it, and less in later layers."""
    return 1 - (torch.arange(config.hidden_size) / config.hidden_size) ** (power * (1 - layer / config.num_layers))


def _blended(hidden: Tensor, change: Tensor, code: Tensor, up: Tensor, blend: Tensor) -> Tensor:
    return torch.addcmul(hidden, change, F.linear(code, up.T, blend))


def _decays(code: Tensor, up: Tensor, base: Tensor) -> Tensor:
    """In fp32, since 16 bits would round a slow decay to none."""
    return (F.linear(code, up).float() + base).clamp(max=_STRONGEST_DECAY).exp().neg().exp()

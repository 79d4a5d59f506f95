"""Rotary, ALiBi and learned positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig, RopeScaling
from megatron.parallel.mesh import Axis, Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec


class Rotary:
    """Not a module, so that casting the model cannot round its fp32 frequencies."""

    def __init__(self, config: ModelConfig) -> None:
        width, scaling = config.rotary_width, config.rope_scaling
        self.frequencies = 1.0 / config.rotary_emb_base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        self.gain = 1.0
        if scaling is None:
            return
        original = scaling.original_max_position_embeddings or config.max_position_embeddings
        if scaling.rope_type == "linear":
            stretch = torch.ones_like(self.frequencies)
        elif scaling.rope_type == "llama3":
            turns = original * self.frequencies / (2 * math.pi)
            stretch = (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
        else:
            stretch = _yarn_ramp(scaling, width, config.rotary_emb_base, original)
            self.gain = scaling.attention_factor or 1 + 0.1 * math.log(max(scaling.factor, 1))
        stretch = stretch.clamp(0, 1)
        self.frequencies = self.frequencies / scaling.factor * stretch + self.frequencies * (1 - stretch)

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosine and sine, [batch, sequence, 1, pairs], in fp32."""
        self.frequencies = self.frequencies.to(positions.device)
        angles = positions[:, :, None, None].float() * self.frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain


def _yarn_ramp(scaling: RopeScaling, width: int, base: float, original: int) -> Tensor:
    """Rises from 0, at the last channel that is left alone, to 1, at the first that is stretched in full."""
    low, high = (
        width * math.log(original / (2 * math.pi * turns)) / (2 * math.log(base))
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return (torch.arange(width // 2, dtype=torch.float32) - low) / (high - low or 0.001)


def alibi_slopes(heads: int) -> Tensor:
    """A geometric series for the largest power of two of heads, then every other term of the series twice as fine."""
    power = 1 << (heads.bit_length() - 1)
    exponents = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return 2 ** (-4 * torch.tensor(exponents) / power)


class LearnedPositions(ShardedModule):
    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.sequence_axis = mesh.tensor if mesh.sequence_parallel else Axis()
        shape = config.max_position_embeddings, config.hidden_size
        self.declare("weight", ShardSpec(shape, "embedding", partial_gradient=mesh.sequence_parallel))

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(self.sequence_axis.share(positions, 1), self.weight)

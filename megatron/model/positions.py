"""The ways in which positions enter: turned into queries and keys, added to scores, or added to embeddings."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.config.rope import RopeScaling
from megatron.parallel.mesh import Axis, Mesh
from megatron.parallel.randomness import derive_seed
from megatron.parallel.shard import ShardedModule, ShardSpec


class Rotary:
    """Not a module, so that casting the model cannot round its fp32 frequencies."""

    def __init__(self, config: ModelConfig, sliding: bool = False) -> None:
        width, scaling = config.rotary_dim, None if sliding else config.rope_scaling
        self.frequencies = _frequencies((sliding and config.sliding_rotary_emb_base) or config.rotary_emb_base, width)
        self.gain, self.long_frequencies = 1.0, None
        if scaling is None:
            return
        self.original = original = scaling.original_max_position_embeddings or config.max_position_embeddings
        if scaling.rope_type == "longrope":
            self.long_frequencies = self.frequencies / torch.tensor(scaling.long_factor)
            self.frequencies = self.frequencies / torch.tensor(scaling.short_factor)
            self.gain = scaling.attention_factor or math.sqrt(1 + math.log(scaling.factor, original))
            return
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

    def tables(self, positions: Tensor, whole_rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cosine and sine, [batch, sequence, 1, pairs], in fp32. `positions` may be a share of `whole_rows`."""
        frequencies = self.frequencies = self.frequencies.to(positions.device)
        if self.long_frequencies is not None:
            self.long_frequencies = self.long_frequencies.to(positions.device)
            # Row by row, so that no result depends on the rest of the batch.
            last = (positions if whole_rows is None else whole_rows).amax(1).view(-1, 1, 1, 1)
            frequencies = torch.where(last >= self.original, self.long_frequencies, frequencies)
        angles = positions[:, :, None, None].float() * frequencies
        return angles.cos() * self.gain, angles.sin() * self.gain


def _frequencies(base: float, width: int, device: torch.device | None = None) -> Tensor:
    return 1.0 / base ** (torch.arange(0, width, 2, dtype=torch.float32, device=device) / width)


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


class RelativePositions(ShardedModule):
    """T5's table, which all blocks share: a score for each head and range of distances."""

    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.context_axis, self.gain = mesh.context, math.sqrt(config.qk_head_dim)  # the factor is GPT-NeoX's
        count, exact, furthest = config.rpe_num_buckets, config.rpe_num_buckets // 2, config.rpe_max_distance
        distances = torch.arange(furthest + 1)
        beyond = (distances.clamp(min=exact).float() / exact).log() / math.log(furthest / exact) * (count - exact)
        self.buckets = distances.minimum(torch.tensor(exact)).add(beyond.long()).clamp(max=count - 1)
        self.declare("weight", ShardSpec.split((count, config.num_attention_heads), "embedding", 1, mesh.tensor))

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(seed, "relative positions"))
        return nn.init.xavier_normal_(torch.empty(self.shard_specs[attribute].shape), generator=generator)

    def forward(self) -> Tensor:
        """[this rank's heads, distances], in fp32. The last distance stands for all greater ones."""
        self.buckets = self.buckets.to(self.weight.device)
        return self.context_axis.shard(self.weight.float(), 1).T[:, self.buckets] * self.gain


def added_positions(config: ModelConfig, mesh: Mesh) -> nn.Module | None:
    """What turns [batch, sequence] positions into vectors that are added to the embeddings."""
    kinds = {"learned": LearnedPositions, "sinusoidal": SinusoidalPositions}
    return kinds[config.pos_emb](config, mesh) if config.pos_emb in kinds else None


class SinusoidalPositions(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.sequence_axis, self.width = mesh.tensor if mesh.sequence_parallel else Axis(), config.hidden_size

    def forward(self, positions: Tensor) -> Tensor:
        angles = self.sequence_axis.shard(positions, 1)[..., None] * _frequencies(1e4, self.width, positions.device)
        return torch.cat([angles.sin(), angles.cos()], -1)


class LearnedPositions(ShardedModule):
    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.sequence_axis = mesh.tensor if mesh.sequence_parallel else Axis()
        shape = config.max_position_embeddings, config.hidden_size
        self.declare("weight", ShardSpec(shape, "embedding", partial_gradient=mesh.sequence_parallel))

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(self.sequence_axis.shard(positions, 1), self.weight)

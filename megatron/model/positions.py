"""Position encodings.

RoPE rotates queries and keys. ALiBi and T5's relative positions add a bias to the attention scores. Learned and
sinusoidal positions are added to the embeddings.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.schema.layers import RopeScaling
from megatron.config.schema.model import ModelConfig
from megatron.parallel.layers import ShardedModule, ShardSpec
from megatron.parallel.mesh import Axis, Mesh
from megatron.parallel.randomness import derive_seed


class Rotary:
    """RoPE's frequencies, with the scalings that extend the context.

    Linear, Llama 3 and YaRN scaling interpolate each frequency f between f and f / factor, and differ in the ramp that
    says how far. LongRoPE divides by a list of factors, and has a second list for rows beyond the original context.

    Not a module, so that casting the model cannot round its fp32 frequencies.
    """

    def __init__(self, config: ModelConfig, sliding: bool = False) -> None:
        """`sliding` is for sliding-window layers that have their own base, and no scaling."""
        base = config.rotary_emb_base
        scaling = config.rope_scaling
        if sliding:
            base = config.sliding_rotary_emb_base or base
            scaling = None
        self.frequencies = _frequencies(base, config.rotary_dim)
        self.long_frequencies: Tensor | None = None
        self.attention_factor = 1.0
        if scaling is None:
            return

        self.original_length = scaling.original_max_position_embeddings or config.max_position_embeddings
        if scaling.rope_type == "longrope":
            self.long_frequencies = self.frequencies / torch.tensor(scaling.long_factor)
            self.frequencies = self.frequencies / torch.tensor(scaling.short_factor)
            self.attention_factor = scaling.attention_factor or math.sqrt(
                1 + math.log(scaling.factor, self.original_length)
            )
            return

        if scaling.rope_type == "linear":
            ramp = torch.ones_like(self.frequencies)
        elif scaling.rope_type == "llama3":
            rotations = self.original_length * self.frequencies / (2 * math.pi)  # within the original context
            ramp = (scaling.high_freq_factor - rotations) / (scaling.high_freq_factor - scaling.low_freq_factor)
        else:
            ramp = _yarn_ramp(scaling, config.rotary_dim, config.rotary_emb_base, self.original_length)
            self.attention_factor = scaling.attention_factor or 1 + 0.1 * math.log(max(scaling.factor, 1))
        ramp = ramp.clamp(0, 1)
        self.frequencies = self.frequencies / scaling.factor * ramp + self.frequencies * (1 - ramp)

    def tables(self, positions: Tensor, whole_rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return cosine and sine in fp32, [batch, seq, 1, rotary_dim / 2].

        Under context parallelism, `positions` is a shard of `whole_rows`.
        """
        self.frequencies = self.frequencies.to(positions.device)
        frequencies = self.frequencies
        if self.long_frequencies is not None:
            self.long_frequencies = self.long_frequencies.to(positions.device)
            if whole_rows is None:
                whole_rows = positions
            # LongRoPE switches row by row, so that no result depends on the rest of the batch.
            last_position = whole_rows.amax(1).view(-1, 1, 1, 1)
            frequencies = torch.where(last_position >= self.original_length, self.long_frequencies, frequencies)
        angles = positions[:, :, None, None].float() * frequencies
        return angles.cos() * self.attention_factor, angles.sin() * self.attention_factor


def _frequencies(base: float, dim: int, device: torch.device | None = None) -> Tensor:
    """[dim / 2]: the radians per position of each pair of channels."""
    return 1.0 / base ** (torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim)


def _yarn_ramp(scaling: RopeScaling, dim: int, base: float, original_length: int) -> Tensor:
    """Rises from 0, at the last pair of channels that is left alone, to 1, at the first that is scaled in full."""

    def pair_with(rotations: float) -> float:
        """The index of the pair that makes this many rotations within the original context."""
        return dim * math.log(original_length / (2 * math.pi * rotations)) / (2 * math.log(base))

    low = pair_with(scaling.beta_fast)
    high = pair_with(scaling.beta_slow)
    if scaling.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, dim - 1)
    return (torch.arange(dim // 2, dtype=torch.float32) - low) / (high - low or 0.001)


def alibi_slopes(heads: int) -> Tensor:
    """Return ALiBi's slope for each head.

    The largest power of two of the heads get a geometric series. The rest get the terms half-way between its terms.
    """
    power_of_two = 1 << (heads.bit_length() - 1)
    exponents = [*range(2, 2 * power_of_two + 1, 2), *range(1, 2 * (heads - power_of_two), 2)]
    return 2 ** (-4 * torch.tensor(exponents) / power_of_two)


class RelativePositions(ShardedModule):
    """T5's relative position bias, which all blocks share: a learned score for each head and bucket of distances.

    Half of the buckets hold one distance each. The others grow logarithmically, up to `rpe_max_distance`.
    """

    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.context_axis = mesh.context
        self.scale = math.sqrt(config.qk_head_dim)  # the factor is GPT-NeoX's
        num_buckets = config.rpe_num_buckets
        num_exact = num_buckets // 2
        distances = torch.arange(config.rpe_max_distance + 1)
        log_distances = (distances.clamp(min=num_exact).float() / num_exact).log()
        beyond_exact = log_distances / math.log(config.rpe_max_distance / num_exact) * (num_buckets - num_exact)
        self.buckets = distances.minimum(torch.tensor(num_exact)).add(beyond_exact.long()).clamp(max=num_buckets - 1)
        self.declare("weight", ShardSpec.split((num_buckets, config.num_attention_heads), "embedding", 1, mesh.tensor))

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(derive_seed(seed, "relative positions"))
        return nn.init.xavier_normal_(torch.empty(self.shard_specs[attribute].shape), generator=generator)

    def forward(self) -> Tensor:
        """[this rank's heads, distances], in fp32. The last distance stands for all greater ones."""
        self.buckets = self.buckets.to(self.weight.device)
        return self.context_axis.shard(self.weight.float(), 1).T[:, self.buckets] * self.scale


def build_position_embedding(config: ModelConfig, mesh: Mesh) -> nn.Module | None:
    """Build the absolute position embedding, if the model has one: [batch, seq] -> [batch, seq, hidden]."""
    if config.pos_emb == "learned":
        return LearnedPositions(config, mesh)
    if config.pos_emb == "sinusoidal":
        return SinusoidalPositions(config, mesh)
    return None


class SinusoidalPositions(nn.Module):
    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.sequence_axis = mesh.tensor if mesh.sequence_parallel else Axis()
        self.hidden_size = config.hidden_size

    def forward(self, positions: Tensor) -> Tensor:
        positions = self.sequence_axis.shard(positions, 1)
        angles = positions[..., None] * _frequencies(1e4, self.hidden_size, positions.device)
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

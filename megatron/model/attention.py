"""Self-attention: the mixer of a block."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.kernels.attention import AttentionPlan, attend
from megatron.model.kv_cache import KVCache
from megatron.model.norms import Norm
from megatron.model.positions import rotate
from megatron.parallel.collectives import exchange
from megatron.parallel.layers import ColumnLinear, LinearKernel, RowLinear
from megatron.parallel.mesh import Mesh
from megatron.parallel.randomness import own_stream


@dataclass(frozen=True)
class SequenceContext:
    """What every block needs to know about the sequences of one forward pass."""

    plan: AttentionPlan
    rotary: tuple[Tensor, Tensor] | None = None
    cache: KVCache | None = None


class Attention(nn.Module):
    """`qkv`'s rows are grouped by KV head (its queries, its key, its value), so any tensor split is one slice."""

    def __init__(self, config: ModelConfig, layer: int, mesh: Mesh, kernel: LinearKernel) -> None:
        super().__init__()
        self.layer, self.mesh, self.dropout = layer, mesh, config.attention_dropout
        self.width = config.head_width
        self.group = config.num_attention_heads // config.kv_heads
        rows = config.kv_heads * (self.group + 2) * self.width
        self.qkv = ColumnLinear(config.hidden_size, rows, config.use_bias_in_attn_linear, mesh, kernel)
        self.out = RowLinear(
            config.num_attention_heads * self.width, config.hidden_size, config.attention_output_bias, mesh, kernel
        )
        self.query_norm = Norm(config, self.width, mesh.tensor) if config.use_qk_layernorm else None
        self.key_norm = Norm(config, self.width, mesh.tensor) if config.use_qk_layernorm else None
        # Context ranks divide the KV heads among them. Where there are too few, each is repeated until they divide.
        self.kv_copies = mesh.context.size // math.gcd(config.kv_heads // mesh.tensor.size, mesh.context.size)

    def forward(self, hidden: Tensor, context: SequenceContext) -> Tensor:
        """This tensor rank's partial sum, without `out`'s bias."""
        grouped = self.qkv(hidden).unflatten(-1, (-1, self.group + 2, self.width))
        query, key, value = (part.flatten(2, 3) for part in grouped.split([self.group, 1, 1], 3))
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if context.rotary is not None:
            query, key = rotate(query, *context.rotary), rotate(key, *context.rotary)
        if self.kv_copies > 1:
            key, value = key.repeat_interleave(self.kv_copies, 2), value.repeat_interleave(self.kv_copies, 2)
        query, key, value = (exchange(part, self.mesh.context, 2, 1).transpose(1, 2) for part in (query, key, value))
        if context.cache is not None:
            key, value = context.cache.extend(self.layer, key, value)
        mixed = self._attend(query, key, value, context.plan).transpose(1, 2)
        return self.out(exchange(mixed, self.mesh.context, 1, 2).flatten(2))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if dropout and self.mesh.tensor.size > 1:
            with own_stream(self.mesh.tensor, query.device):
                return attend(query, key, value, plan, dropout)
        return attend(query, key, value, plan, dropout)

"""Self-attention: the usual mixer of a block."""

import math

from torch import Tensor

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels.attention import attend
from megatron.kernels.fused import rotated_heads
from megatron.kernels.rotary import rotate, split_heads
from megatron.model.branch import Mixer, SequenceContext, linear_kernel
from megatron.model.norms import Norm
from megatron.parallel.collectives import exchange
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh


class Attention(Mixer):
    """`qkv`'s rows are grouped by KV head (its queries, its key, its value), so any tensor split is one slice."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        kernel = linear_kernel(compute)
        self.layer, self.mesh, self.dropout = layer, mesh, config.attention_dropout
        self.width = config.head_width
        self.group = config.num_attention_heads // config.kv_heads
        rows = config.kv_heads * (self.group + 2) * self.width
        self.qkv = ColumnLinear(config.hidden_size, rows, config.use_bias_in_attn_linear, mesh, kernel)
        self.out = RowLinear(
            config.num_attention_heads * self.width, config.hidden_size, config.attention_output_bias, mesh, kernel
        )
        self.query_norm = Norm(config, self.width, mesh.tensor.size > 1) if config.use_qk_layernorm else None
        self.key_norm = Norm(config, self.width, mesh.tensor.size > 1) if config.use_qk_layernorm else None
        self.fused = bool(compute.fused_kernels) and not config.use_qk_layernorm
        # Context ranks divide the KV heads among them. Where there are too few, each is repeated until they divide.
        self.kv_copies = mesh.context.size // math.gcd(config.kv_heads // mesh.tensor.size, mesh.context.size)

    @property
    def output_bias(self) -> Tensor | None:
        return self.out.bias

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        assert context.plan is not None
        query, key, value = self._heads(hidden, context.rotary)
        if self.kv_copies > 1:
            key, value = key.repeat_interleave(self.kv_copies, 2), value.repeat_interleave(self.kv_copies, 2)
        query, key, value = (exchange(part, self.mesh.context, 2, 1).transpose(1, 2) for part in (query, key, value))
        if context.cache is not None:
            key, value = context.cache.extend(self.layer, key, value)
        dropout = self.dropout if self.training else 0.0
        mixed = attend(query, key, value, context.plan, dropout, dropout_seed if dropout else None).transpose(1, 2)
        return self.out(exchange(mixed, self.mesh.context, 1, 2).flatten(2), onto)

    def _heads(self, hidden: Tensor, rotary: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value, as [batch, sequence, heads, width]."""
        groups = (-1, self.group + 2, self.width)
        if self.fused and self.training and rotary is not None:
            return rotated_heads(self.qkv(hidden, detach_bias=True).unflatten(-1, groups), self.qkv.bias, *rotary)
        query, key, value = split_heads(self.qkv(hidden).unflatten(-1, groups))
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if rotary is None:
            return query, key, value
        # As a view, the value would keep the unturned queries and keys alive until the backward pass.
        return rotate(query, *rotary), rotate(key, *rotary), value.contiguous()

"""Self-attention: the usual mixer of a block."""

import math

from torch import Tensor

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels import cpu_pointwise
from megatron.kernels.attention import attend
from megatron.kernels.fused import rotated_heads
from megatron.kernels.rotary import apply_rope, split_heads
from megatron.model.branch import Mixer, SequenceContext, linear_kernel
from megatron.model.norms import Norm, NormAcrossHeads
from megatron.parallel.collectives import all_to_all
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh


class AttendingMixer(Mixer):
    """What comes after queries, keys and values, however those are made."""

    out: RowLinear

    def __init__(self, config: ModelConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.layer, self.mesh, self.dropout = layer, mesh, config.attention_dropout
        self.width, self.query_gain = config.qk_head_dim, config.query_gain
        # Context ranks divide the KV heads among them. Where there are too few, each is repeated until they divide.
        self.kv_repeats = mesh.context.size // math.gcd(config.kv_heads // mesh.tensor.size, mesh.context.size)

    @property
    def output_bias(self) -> Tensor | None:
        return self.out.bias

    def mix(self, query: Tensor, key: Tensor, value: Tensor, context: SequenceContext, seed: Tensor | None) -> Tensor:
        """All are [batch, sequence, heads, width]."""
        assert context.plan is not None
        if self.query_gain != 1:
            query = query * self.query_gain
        if self.kv_repeats > 1:
            key, value = key.repeat_interleave(self.kv_repeats, 2), value.repeat_interleave(self.kv_repeats, 2)
        query, key, value = (all_to_all(part, self.mesh.context, 2, 1).transpose(1, 2) for part in (query, key, value))
        if context.cache is not None:
            key, value = context.cache.extend(self.layer, key, value)
        dropout = self.dropout if self.training else 0.0
        mixed = attend(query, key, value, context.plan, dropout, seed if dropout else None).transpose(1, 2)
        return all_to_all(mixed, self.mesh.context, 1, 2)


class Attention(AttendingMixer):
    """`qkv`'s rows are grouped by KV head (its queries, its key, its value), so any tensor split is one slice."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__(config, layer, mesh)
        kernel, hidden, heads = linear_kernel(compute), config.hidden_size, config.num_attention_heads
        self.group, self.clip, bias = heads // config.kv_heads, config.clip_qkv, config.use_bias_in_attn_linear
        self.qkv = ColumnLinear(hidden, config.kv_heads * (self.group + 2) * self.width, bias, mesh, kernel)
        gated = config.attention_output_gate
        self.gate = ColumnLinear(hidden, heads * self.width, bias, mesh, kernel) if gated else None
        self.out = RowLinear(heads * self.width, hidden, config.attention_output_bias, mesh, kernel)
        self.query_norm, self.key_norm = (_head_norm(config, count, mesh) for count in (heads, config.kv_heads))
        self.fused = bool(compute.fused_kernels) and not (config.use_qk_layernorm or self.clip)
        self.fast = compute.fast_products

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        mixed = self.mix(*self._heads(hidden, context.rotary), context, dropout_seed).flatten(2)
        return self.out(mixed if self.gate is None else mixed * self.gate(hidden).sigmoid(), onto)

    def _heads(self, hidden: Tensor, rotary: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        """Query, key and value, as [batch, sequence, heads, width]."""
        groups = (-1, self.group + 2, self.width)
        if self.fused and self.training and rotary is not None:
            return rotated_heads(self.qkv(hidden, detach_bias=True).unflatten(-1, groups), self.qkv.bias, *rotary)
        query, key, value = split_heads(self.qkv(hidden).unflatten(-1, groups))
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if self.clip:
            query, key, value = (part.clamp(-self.clip, self.clip) for part in (query, key, value))
        if rotary is None:
            return query, key, value
        # As a view, the value would keep the unturned queries and keys alive until the backward pass.
        turn = cpu_pointwise.rotate if self.fast and cpu_pointwise.suits(query) else apply_rope
        return turn(query, *rotary), turn(key, *rotary), value.contiguous()


def _head_norm(config: ModelConfig, heads: int, mesh: Mesh) -> Norm | NormAcrossHeads | None:
    if not config.use_qk_layernorm:
        return None
    if config.qk_norm_across_heads:
        return NormAcrossHeads(config, heads, mesh)
    return Norm(config, config.qk_head_dim, mesh.tensor.size > 1)

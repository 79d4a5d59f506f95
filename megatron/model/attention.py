"""Causal self-attention with RoPE and QK norm: multi-head, grouped-query (GQA) and multi-head latent (MLA).

Tensor parallelism splits the heads, so `heads` in a shape counts this tensor rank's. Context parallelism is Ulysses:
the projections see a shard of the sequence, and an all-to-all trades it for a shard of the heads around the kernel.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.kernels.attention import attend
from megatron.kernels.rope import apply_rope, fused_rope, split_heads
from megatron.model.branch import Mixer, SequenceContext, linear_kernel
from megatron.model.norms import Norm, NormAcrossHeads
from megatron.parallel.collectives import all_to_all
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh

# MLA's latents have this norm, whatever the model's other norms are.
_LATENT_NORM = {"norm": "rmsnorm", "rms_norm_epsilon": 1e-6, "zero_centered_gains": False}


class AttentionBase(Mixer):
    """What GQA and MLA share once they have queries, keys and values: Ulysses, the KV cache and the kernel."""

    out: RowLinear

    def __init__(self, config: ModelConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        self.layer = layer
        self.mesh = mesh
        self.dropout = config.attention_dropout
        self.qk_head_dim = config.qk_head_dim
        self.query_scale = config.query_scale
        # Context ranks divide the KV heads among them. Where there are too few, each is repeated until they divide.
        local_kv_heads = config.kv_heads // mesh.tensor.size
        self.kv_repeats = mesh.context.size // math.gcd(local_kv_heads, mesh.context.size)

    @property
    def output_bias(self) -> Tensor | None:
        return self.out.bias

    def mix(self, query: Tensor, key: Tensor, value: Tensor, context: SequenceContext, seed: Tensor | None) -> Tensor:
        """Scaled dot-product attention. The inputs and the result are [batch, seq / cp, heads, dim]."""
        assert context.plan is not None
        if self.query_scale != 1:  # turns the kernels' 1 / sqrt(dim) into `attention_scale`
            query = query * self.query_scale
        if self.kv_repeats > 1:
            key = key.repeat_interleave(self.kv_repeats, 2)
            value = value.repeat_interleave(self.kv_repeats, 2)
        query = self._gather_sequence(query)
        key = self._gather_sequence(key)
        value = self._gather_sequence(value)
        if context.cache is not None:
            key, value = context.cache.extend(self.layer, key, value)

        dropout = self.dropout if self.training else 0.0
        attn_out = attend(query, key, value, context.plan, dropout, seed if dropout else None)
        # [batch, heads / cp, seq, dim] -> [batch, seq / cp, heads, dim]
        return all_to_all(attn_out.transpose(1, 2), self.mesh.context, split_dim=1, concat_dim=2)

    def _gather_sequence(self, heads: Tensor) -> Tensor:
        # [batch, seq / cp, heads, dim] -> [batch, heads / cp, seq, dim]
        return all_to_all(heads, self.mesh.context, split_dim=2, concat_dim=1).transpose(1, 2)


class Attention(AttentionBase):
    """GQA, of which multi-head attention is the case with one query head for each KV head.

    The rows of `qkv` are grouped by KV head (its queries, its key, its value), so any tensor-parallel shard is one
    slice.
    """

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__(config, layer, mesh)
        kernel = linear_kernel(compute)
        hidden_size = config.hidden_size
        heads = config.num_attention_heads
        bias = config.use_bias_in_attn_linear
        self.queries_per_kv_head = heads // config.kv_heads
        self.clip = config.clip_qkv

        qkv_size = config.kv_heads * (self.queries_per_kv_head + 2) * self.qk_head_dim
        query_size = heads * self.qk_head_dim
        self.qkv = ColumnLinear(hidden_size, qkv_size, bias, mesh, kernel)
        self.gate: ColumnLinear | None = None
        if config.attention_output_gate:
            self.gate = ColumnLinear(hidden_size, query_size, bias, mesh, kernel)
        self.out = RowLinear(query_size, hidden_size, config.attention_output_bias, mesh, kernel)
        self.query_norm = _build_qk_norm(config, heads, mesh)
        self.key_norm = _build_qk_norm(config, config.kv_heads, mesh)
        # The fused kernel goes from the projection straight to RoPE, with no place for a norm or a clamp.
        self.fused = bool(compute.fused_kernels) and not (config.use_qk_layernorm or self.clip)

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        # [batch, seq, hidden] -> [batch, seq, heads * dim]
        attn_out = self.mix(*self._project_qkv(hidden, context.rotary), context, dropout_seed).flatten(2)
        if self.gate is not None:
            attn_out = attn_out * self.gate(hidden).sigmoid()
        return self.out(attn_out, onto)

    def _project_qkv(self, hidden: Tensor, rotary: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the query as [batch, seq, heads, dim], and the key and value as [batch, seq, kv_heads, dim]."""
        by_kv_head = (-1, self.queries_per_kv_head + 2, self.qk_head_dim)
        if self.fused and self.training and rotary is not None:
            return fused_rope(self.qkv(hidden, detach_bias=True).unflatten(-1, by_kv_head), self.qkv.bias, *rotary)

        query, key, value = split_heads(self.qkv(hidden).unflatten(-1, by_kv_head))
        if self.query_norm is not None and self.key_norm is not None:
            query = self.query_norm(query)
            key = self.key_norm(key)
        if self.clip:
            query = query.clamp(-self.clip, self.clip)
            key = key.clamp(-self.clip, self.clip)
            value = value.clamp(-self.clip, self.clip)
        if rotary is None:
            return query, key, value

        # As a view, the value would keep the queries and keys from before RoPE alive until the backward pass.
        return apply_rope(query, *rotary), apply_rope(key, *rotary), value.contiguous()


class MultiHeadLatentAttention(AttentionBase):
    """DeepSeek's MLA: all keys and values of a token come from one low-rank latent.

    A key is a RoPE part that all heads share, followed by a part without positions (NoPE) of the head's own.
    `kv_down` gives the latent, and then the RoPE part. From the latent, `kv` gives each head's NoPE part and value.
    With `latent_query_rank`, the queries come from a latent too.
    """

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__(config, layer, mesh)
        assert config.latent_kv_rank is not None
        kernel = linear_kernel(compute)
        hidden_size = config.hidden_size
        heads = config.num_attention_heads
        query_rank = config.latent_query_rank
        self.kv_rank = config.latent_kv_rank
        self.rotary_dim = config.rotary_dim
        self.nope_dim = self.qk_head_dim - self.rotary_dim
        self.v_head_dim = config.v_head_dim
        norm_config = config.model_copy(update=_LATENT_NORM)
        partial_gradient = mesh.tensor.size > 1

        def down_projection(outputs: int) -> ColumnLinear:
            """Replicated: each tensor rank computes all of it, for heads of its own."""
            linear = ColumnLinear(hidden_size, outputs, config.use_bias_in_attn_linear, Mesh.single(), kernel)
            linear.shard_specs = {
                name: replace(spec, partial_gradient=partial_gradient) for name, spec in linear.shard_specs.items()
            }
            return linear

        self.query_down: ColumnLinear | None = None
        self.query_norm: Norm | None = None
        if query_rank:
            self.query_down = down_projection(query_rank)
            self.query_norm = Norm(norm_config, query_rank, partial_gradient)
        self.query = ColumnLinear(query_rank or hidden_size, heads * self.qk_head_dim, False, mesh, kernel)
        self.kv_down = down_projection(self.kv_rank + self.rotary_dim)
        self.kv_norm = Norm(norm_config, self.kv_rank, partial_gradient)
        self.kv = ColumnLinear(self.kv_rank, heads * (self.nope_dim + self.v_head_dim), False, mesh, kernel)
        self.out = RowLinear(heads * self.v_head_dim, hidden_size, config.attention_output_bias, mesh, kernel)

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        query_input = hidden
        if self.query_down is not None and self.query_norm is not None:
            query_input = self.query_norm(self.query_down(hidden))
        query = self.query(query_input).unflatten(-1, (-1, self.qk_head_dim))  # [batch, seq, heads, qk_head_dim]

        latent, rope_key = self.kv_down(hidden).split([self.kv_rank, self.rotary_dim], -1)
        # [batch, seq, kv_rank] -> [batch, seq, heads, nope_dim + v_head_dim]
        kv = self.kv(self.kv_norm(latent)).unflatten(-1, (query.shape[2], -1))
        key, value = kv.split([self.nope_dim, self.v_head_dim], -1)
        rope_key = rope_key.unsqueeze(2)  # [batch, seq, 1, rotary_dim]
        if context.rotary is not None:
            query = apply_rope(query, *context.rotary)
            rope_key = apply_rope(rope_key, *context.rotary)
        key = torch.cat([rope_key.expand(-1, -1, key.shape[2], -1), key], -1)  # [batch, seq, heads, qk_head_dim]

        # The fused kernels want values as wide as keys.
        padding = (0, self.qk_head_dim - self.v_head_dim)
        attn_out = self.mix(query, key, F.pad(value, padding), context, dropout_seed)
        return self.out(attn_out[..., : self.v_head_dim].flatten(2), onto)


def _build_qk_norm(config: ModelConfig, heads: int, mesh: Mesh) -> Norm | NormAcrossHeads | None:
    if not config.use_qk_layernorm:
        return None
    if config.qk_norm_across_heads:
        return NormAcrossHeads(config, heads, mesh)
    # All heads share the weight, so each tensor rank has only its own heads' part of the gradient.
    return Norm(config, config.qk_head_dim, partial_gradient=mesh.tensor.size > 1)

"""DeepSeek's multi-head latent attention (MLA): all keys and values of a token come from one low-rank latent."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels.rope import apply_rope
from megatron.model.attention import AttendingMixer
from megatron.model.branch import SequenceContext, linear_kernel
from megatron.model.norms import Norm
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh

_LATENT_NORM = {"norm": "rmsnorm", "rms_norm_epsilon": 1e-6, "zero_centered_gains": False}


class MultiHeadLatentAttention(AttendingMixer):
    """A key is a RoPE part that all heads share, followed by a part without positions (NoPE) of the head's own.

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

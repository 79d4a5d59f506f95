"""DeepSeek's attention, whose keys and values all come from one narrow vector for each token."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels.rotary import apply_rope
from megatron.model.attention import AttendingMixer
from megatron.model.branch import SequenceContext, linear_kernel
from megatron.model.norms import Norm
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh

_LATENT_NORM = {"norm": "rmsnorm", "rms_norm_epsilon": 1e-6, "zero_centered_gains": False}


class MultiHeadLatentAttention(AttendingMixer):
    """`kv_down` gives the latent vector, and then the rotary channels that come first in every head's key.

    `kv` gives, head by head, the rest of the key and the value.
    """

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__(config, layer, mesh)
        assert config.latent_kv_rank is not None
        kernel, hidden, heads = linear_kernel(compute), config.hidden_size, config.num_attention_heads
        self.rank, self.turned, self.v_head_dim = config.latent_kv_rank, config.rotary_dim, config.v_head_dim
        self.unturned, shared = self.width - self.turned, mesh.tensor.size > 1
        norms, query_rank = config.model_copy(update=_LATENT_NORM), config.latent_query_rank

        def down(outputs: int) -> ColumnLinear:
            """Each tensor rank computes all of it, for heads of its own."""
            whole = ColumnLinear(hidden, outputs, config.use_bias_in_attn_linear, Mesh.single(), kernel)
            whole.shard_specs = {key: replace(spec, partial_gradient=shared) for key, spec in whole.shard_specs.items()}
            return whole

        self.query_down = down(query_rank) if query_rank else None
        self.query_norm = Norm(norms, query_rank, shared) if query_rank else None
        self.query = ColumnLinear(query_rank or hidden, heads * self.width, False, mesh, kernel)
        self.kv_down = down(self.rank + self.turned)
        self.kv_norm = Norm(norms, self.rank, shared)
        self.kv = ColumnLinear(self.rank, heads * (self.unturned + self.v_head_dim), False, mesh, kernel)
        self.out = RowLinear(heads * self.v_head_dim, hidden, config.attention_output_bias, mesh, kernel)

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        source = hidden
        if self.query_down is not None and self.query_norm is not None:
            source = self.query_norm(self.query_down(hidden))
        query = self.query(source).unflatten(-1, (-1, self.width))
        latent, shared_key = self.kv_down(hidden).split([self.rank, self.turned], -1)
        by_head = self.kv(self.kv_norm(latent)).unflatten(-1, (query.shape[2], -1))
        key, value = by_head.split([self.unturned, self.v_head_dim], -1)
        shared_key = shared_key.unsqueeze(2)
        if context.rotary is not None:
            query, shared_key = apply_rope(query, *context.rotary), apply_rope(shared_key, *context.rotary)
        key = torch.cat([shared_key.expand(-1, -1, key.shape[2], -1), key], -1)
        # The fused kernels want values as wide as keys.
        mixed = self.mix(query, key, F.pad(value, (0, self.width - self.v_head_dim)), context, dropout_seed)
        return self.out(mixed[..., : self.v_head_dim].flatten(2), onto)

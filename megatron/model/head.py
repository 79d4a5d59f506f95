"""The output head, with the loss."""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels.cross_entropy import kernel_for
from megatron.kernels.head_loss import (
    LossOptions,
    capped,
    default_chunk_tokens,
    fused_head_loss,
    fused_log_probs,
    plain_head_loss,
    plain_log_probs,
    shifted,
)
from megatron.model.adapters import HeadRows
from megatron.parallel.collectives import enter_tensor_region, join_shares
from megatron.parallel.layers import LinearKernel
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec


class Head(ShardedModule):
    weight: nn.Parameter
    bias: nn.Parameter | None
    adapter: HeadRows | None

    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.compute, self.rows = mesh, compute, config.vocab_rows
        self.cap = config.logit_softcap
        self.kernel: LinearKernel = F.linear
        self.adapter = None
        self.declare("weight", ShardSpec.split((self.rows, config.hidden_size), "embedding", 0, mesh.tensor))
        self.declare("bias", ShardSpec.split((self.rows,), "bias", 0, mesh.tensor) if config.use_bias_in_head else None)

    def forward(
        self,
        hidden: Tensor,
        labels: Tensor | None = None,
        loss_weights: Tensor | None = None,
        z_loss: float = 0.0,
        final: bool = False,
        wanted: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Logits; with labels, their log-probabilities; with weights too, the loss.

        All go through this one call, where ZeRO-3 gathers the weight. Tokens that are not `wanted` may be given 0.
        """
        hidden = enter_tensor_region(hidden, self.mesh)
        if labels is None:
            logits = self.kernel(hidden, self.weight, self.bias)
            if self.adapter is not None:
                logits = shifted(logits, self.adapter.columns, self.adapter(hidden))
            return join_shares(capped(logits, self.cap), self.mesh.tensor, -1, self.rows)
        # A GPU would have to be waited for, to learn how many there are.
        wanted = wanted if wanted is not None and wanted.is_cpu and not wanted.all() else None

        def taken(values: Tensor) -> Tensor:
            return values.flatten(0, labels.dim() - 1) if wanted is None else values[wanted]

        def in_place(values: Tensor) -> Tensor:
            return (
                values.view_as(labels)
                if wanted is None
                else values.new_zeros(labels.shape).index_put((wanted,), values)
            )

        arguments, options = (
            (taken(hidden), self.weight, self.bias, taken(labels)),
            self._options(hidden, z_loss, final),
        )
        shifts = None if self.adapter is None else self.adapter(arguments[0])
        if loss_weights is None:
            log_probs = fused_log_probs if self.compute.fused_loss else plain_log_probs
            return in_place(log_probs(*arguments, options, shifts))
        head_loss = fused_head_loss if self.compute.fused_loss else plain_head_loss
        objective, losses = head_loss(*arguments, taken(loss_weights), options, shifts)
        return objective, in_place(losses)

    def _options(self, hidden: Tensor, z_loss: float, final: bool) -> LossOptions:
        sharded = self.mesh.tensor.size > 1
        # From the whole vocabulary, since shards may differ by a row and all ranks must cut alike.
        chunk = self.compute.loss_chunk_tokens or default_chunk_tokens(self.rows // self.mesh.tensor.size, hidden)
        return LossOptions(
            z_loss=z_loss,
            cap=self.cap,
            chunk_tokens=chunk,
            vocab_start=self.shard_specs["weight"].start,
            vocab_group=self.mesh.tensor.group if sharded else None,
            kernel=kernel_for(hidden.device, self.compute.fused_kernels),
            fast_products=self.compute.fast_products,
            spaced_logits=self.compute.fast_products and not self.compute.fused_kernels,
            final=final,
            shifted_columns=None if self.adapter is None else self.adapter.columns,
        )

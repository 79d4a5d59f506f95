"""The output head, with the loss."""

from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.kernels.cross_entropy import kernel_for
from megatron.kernels.head_loss import (
    LossOptions,
    default_chunk_tokens,
    fused_head_loss,
    fused_log_probs,
    plain_head_loss,
    plain_log_probs,
    plain_logits,
)
from megatron.parallel.collectives import enter_tensor_region, join_shares
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec


class Head(ShardedModule):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.compute, self.rows = mesh, compute, config.vocab_rows
        self.cap = config.logit_softcap
        self.declare("weight", ShardSpec.split((self.rows, config.hidden_size), "embedding", 0, mesh.tensor))
        self.declare("bias", ShardSpec.split((self.rows,), "bias", 0, mesh.tensor) if config.use_bias_in_head else None)

    def forward(
        self,
        hidden: Tensor,
        labels: Tensor | None = None,
        loss_weights: Tensor | None = None,
        z_loss: float = 0.0,
        final: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Logits; with labels, their log-probabilities; with weights too, the loss.

        All go through this one call, where ZeRO-3 gathers the weight.
        """
        hidden = enter_tensor_region(hidden, self.mesh)
        if labels is None:
            logits = plain_logits(hidden, self.weight, self.bias, self.cap)
            return join_shares(logits, self.mesh.tensor, -1, self.rows)
        sharded = self.mesh.tensor.size > 1
        # From the whole vocabulary, since shards may differ by a row and all ranks must cut alike.
        chunk = self.compute.loss_chunk_tokens or default_chunk_tokens(self.rows // self.mesh.tensor.size, hidden)
        options = LossOptions(
            z_loss=z_loss,
            cap=self.cap,
            chunk_tokens=chunk,
            vocab_start=self.shard_specs["weight"].start,
            vocab_group=self.mesh.tensor.group if sharded else None,
            kernel=kernel_for(hidden.device, self.compute.fused_kernels),
            fast_products=self.compute.fast_products,
            final=final,
        )
        arguments = hidden.flatten(0, -2), self.weight, self.bias, labels.flatten()
        if loss_weights is None:
            log_probs = fused_log_probs if self.compute.fused_loss else plain_log_probs
            return log_probs(*arguments, options).view_as(labels)
        head_loss = fused_head_loss if self.compute.fused_loss else plain_head_loss
        objective, losses = head_loss(*arguments, loss_weights.flatten(), options)
        return objective, losses.view_as(labels)

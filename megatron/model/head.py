"""The output layers: the LM head, and a reward model's scalar head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.model import ModelConfig
from megatron.kernels.cross_entropy import (
    LossOptions,
    capped,
    choose_kernel,
    default_chunk_tokens,
    fused_head_loss,
    fused_log_probs,
    plain_head_loss,
    plain_log_probs,
    shifted,
)
from megatron.model.lora import HeadRows
from megatron.parallel.collectives import all_gather_uneven, enter_tensor_region
from megatron.parallel.layers import LinearKernel, ShardedModule, ShardSpec
from megatron.parallel.mesh import Mesh


class Head(ShardedModule):
    """The LM head with its cross-entropy. Tensor ranks split the vocabulary, and the loss never gathers the logits."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    adapter: HeadRows | None

    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.compute = compute
        self.rows = config.vocab_rows
        self.softcap = config.logit_softcap
        self.kernel: LinearKernel = F.linear
        self.adapter = None
        self.declare("weight", ShardSpec.split((self.rows, config.hidden_size), "embedding", 0, mesh.tensor))
        bias = None
        if config.use_bias_in_head:
            bias = ShardSpec.split((self.rows,), "bias", 0, mesh.tensor)
        self.declare("bias", bias)

    def forward(
        self,
        hidden: Tensor,
        labels: Tensor | None = None,
        loss_weights: Tensor | None = None,
        z_loss: float = 0.0,
        final: bool = False,
        wanted: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits. With `labels`, return their log-probabilities, and with `loss_weights` too, the loss.

        All go through this one call, where ZeRO-3 gathers the weight. Tokens that are not `wanted` may be given 0.
        """
        hidden = enter_tensor_region(hidden, self.mesh)
        if labels is None:
            logits = self.kernel(hidden, self.weight, self.bias)
            if self.adapter is not None:
                logits = shifted(logits, self.adapter.columns, self.adapter(hidden))
            # [batch, seq, vocab / tp] -> [batch, seq, vocab]
            return all_gather_uneven(capped(logits, self.softcap), self.mesh.tensor, -1, self.rows)

        # Only a CPU skips unwanted tokens. On a GPU, learning how many there are would take a host sync.
        if wanted is not None and (not wanted.is_cpu or wanted.all()):
            wanted = None

        def select(values: Tensor) -> Tensor:
            """[batch, seq, ...] -> [tokens, ...]"""
            if wanted is None:
                return values.flatten(0, labels.dim() - 1)
            return values[wanted]

        def restore(values: Tensor) -> Tensor:
            """[tokens] -> [batch, seq]"""
            if wanted is None:
                return values.view_as(labels)
            return values.new_zeros(labels.shape).index_put((wanted,), values)

        token_hidden = select(hidden)
        arguments = (token_hidden, self.weight, self.bias, select(labels))
        options = self._options(hidden, z_loss, final)
        shifts = None
        if self.adapter is not None:
            shifts = self.adapter(token_hidden)

        # The fused forms work in chunks of tokens. The plain ones are their reference implementations.
        if loss_weights is None:
            log_probs = fused_log_probs if self.compute.fused_loss else plain_log_probs
            return restore(log_probs(*arguments, options, shifts))
        head_loss = fused_head_loss if self.compute.fused_loss else plain_head_loss
        objective, losses = head_loss(*arguments, select(loss_weights), options, shifts)
        return objective, restore(losses)

    def _options(self, hidden: Tensor, z_loss: float, final: bool) -> LossOptions:
        vocab_group = None
        if self.mesh.tensor.size > 1:
            vocab_group = self.mesh.tensor.group
        # From the whole vocabulary, since shards may differ by a row and all ranks must cut the same chunks.
        chunk = self.compute.loss_chunk_tokens or default_chunk_tokens(self.rows // self.mesh.tensor.size, hidden)
        return LossOptions(
            z_loss=z_loss,
            cap=self.softcap,
            chunk_tokens=chunk,
            vocab_start=self.shard_specs["weight"].start,
            vocab_group=vocab_group,
            kernel=choose_kernel(hidden.device, self.compute.fused_kernels),
            fast_products=self.compute.fast_products,
            padded_logits=self.compute.fast_products and not self.compute.fused_kernels,
            final=final,
            shifted_columns=None if self.adapter is None else self.adapter.columns,
        )


class RewardHead(ShardedModule):
    """What a reward model has in place of the LM head: one score for each token."""

    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.declare("weight", ShardSpec((1, config.hidden_size), "other", partial_gradient=mesh.sequence_parallel))

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the scores in fp32: [batch, this context rank's tokens, 1]."""
        scores = F.linear(hidden.float(), self.weight.float())
        if not self.mesh.sequence_parallel:
            return scores
        return all_gather_uneven(scores, self.mesh.tensor, 1, scores.shape[1] * self.mesh.tensor.size)


def reward_positions(config: ModelConfig, tokens: Tensor, ends: Tensor, lengths: Tensor) -> Tensor:
    """Return where each row's reward is read: at its last token that is not padding.

    The result and `ends`, both [rows], index the flattened `tokens`.
    """
    if config.reward_pad_token_id is None:
        return ends
    index = torch.arange(tokens.numel(), device=tokens.device)
    # For each token, the last one up to it that is not padding.
    last_real = index.masked_fill(tokens.flatten() == config.reward_pad_token_id, 0).cummax(0).values
    return last_real[ends].maximum(ends - lengths + 1)  # a row of nothing but padding is read at its start

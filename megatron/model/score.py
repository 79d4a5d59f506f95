"""What a reward model has in place of the head: one number for each token."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.parallel.collectives import join_shares
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec


def scored_positions(config: ModelConfig, tokens: Tensor, ends: Tensor, lengths: Tensor) -> Tensor:
    """Where each row's reward is read. That and `ends`, [rows], count through all of `tokens`, flattened."""
    if config.reward_pad_token_id is None:
        return ends
    index = torch.arange(tokens.numel(), device=tokens.device)
    # For each token, the last one up to it that is not padding.
    last_real = index.masked_fill(tokens.flatten() == config.reward_pad_token_id, 0).cummax(0).values
    return last_real[ends].maximum(ends - lengths + 1)  # a row of nothing but padding is read at its start


class Score(ShardedModule):
    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.declare("weight", ShardSpec((1, config.hidden_size), "other", partial_gradient=mesh.sequence_parallel))

    def forward(self, hidden: Tensor) -> Tensor:
        """[batch, this context rank's tokens, 1], in fp32."""
        scores = F.linear(hidden.float(), self.weight.float())
        if not self.mesh.sequence_parallel:
            return scores
        return join_shares(scores, self.mesh.tensor, 1, scores.shape[1] * self.mesh.tensor.size)

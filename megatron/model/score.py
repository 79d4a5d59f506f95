"""What a reward model has in place of the head: one number for each token."""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.parallel.collectives import join_shares
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardedModule, ShardSpec


class Score(ShardedModule):
    weight: nn.Parameter

    def __init__(self, config: ModelConfig, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.declare("weight", ShardSpec((1, config.hidden_size), "other", partial_gradient=mesh.sequence_parallel))

    def forward(self, hidden: Tensor) -> Tensor:
        """[batch, this context rank's tokens, 1], in fp32."""
        scores, tensor = F.linear(hidden.float(), self.weight.float()), self.mesh.tensor
        return join_shares(scores, tensor, 1, scores.shape[1] * tensor.size) if self.mesh.sequence_parallel else scores

"""The four normalisations."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.parallel.shard import ShardedModule, ShardSpec


class Norm(ShardedModule):
    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, width: int, partial_gradient: bool) -> None:
        super().__init__()
        self.kind, self.epsilon, self.width = config.norm, config.norm_epsilon, width
        gains = {"layernorm": width, "rmsnorm": width, "scalenorm": 1}.get(self.kind)
        spec = partial(ShardSpec, partial_gradient=partial_gradient)
        self.declare("weight", spec((gains,), "gain") if gains else None)
        self.declare("bias", spec((width,), "bias") if self.kind == "layernorm" else None)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.kind == "rmsnorm":
            return F.rms_norm(hidden, (self.width,), self.weight, self.epsilon)
        if self.kind == "scalenorm" and self.weight is not None:
            return (F.normalize(hidden.float(), dim=-1, eps=self.epsilon) * self.weight).to(hidden.dtype)
        return F.layer_norm(hidden, (self.width,), self.weight, self.bias, self.epsilon)

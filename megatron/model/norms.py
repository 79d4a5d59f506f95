"""The four normalisations."""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.parallel.collectives import sum_gradient
from megatron.parallel.mesh import Axis
from megatron.parallel.shard import ShardedModule, ShardSpec


class Norm(ShardedModule):
    """`input_axis` names the ranks that hold this same norm but feed it different inputs."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, width: int, input_axis: Axis) -> None:
        super().__init__()
        self.kind, self.epsilon, self.width, self.input_axis = config.norm, config.norm_epsilon, width, input_axis
        gains = {"layernorm": width, "rmsnorm": width, "scalenorm": 1}.get(self.kind)
        self.declare("weight", ShardSpec((gains,), "gain") if gains else None)
        self.declare("bias", ShardSpec((width,), "bias") if self.kind == "layernorm" else None)

    def forward(self, hidden: Tensor) -> Tensor:
        weight = None if self.weight is None else sum_gradient(self.weight, self.input_axis)
        bias = None if self.bias is None else sum_gradient(self.bias, self.input_axis)
        if self.kind == "rmsnorm":
            return F.rms_norm(hidden, (self.width,), weight, self.epsilon)
        if self.kind == "scalenorm" and weight is not None:
            return (F.normalize(hidden.float(), dim=-1, eps=self.epsilon) * weight).to(hidden.dtype)
        return F.layer_norm(hidden, (self.width,), weight, bias, self.epsilon)

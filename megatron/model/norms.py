"""LayerNorm with or without parameters, RMSNorm and ScaleNorm, and a QK norm that spans all tensor ranks' heads."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.schema.model import ModelConfig
from megatron.parallel.collectives import enter_tensor_region, leave_tensor_region
from megatron.parallel.layers import Role, ShardedModule, ShardSpec
from megatron.parallel.mesh import Mesh


class Norm(ShardedModule):
    """Normalises the last dimension. A zero-centered weight is stored as its difference from 1."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, width: int, partial_gradient: bool) -> None:
        super().__init__()
        self.kind = config.norm
        self.epsilon = config.norm_epsilon
        self.width = width
        self.zero_centered = config.zero_centered_gains
        spec = partial(ShardSpec, partial_gradient=partial_gradient)
        weight = None
        bias = None
        if self.kind in ("layernorm", "rmsnorm"):
            weight = spec((width,), _weight_role(config))
        elif self.kind == "scalenorm":
            weight = spec((1,), _weight_role(config))
        if self.kind == "layernorm":
            bias = spec((width,), "bias")
        self.declare("weight", weight)
        self.declare("bias", bias)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.zero_centered and self.weight is not None:  # in 16 bits, the sum would round a small weight away
            return F.rms_norm(hidden.float(), (self.width,), 1 + self.weight.float(), self.epsilon).to(hidden.dtype)
        if self.kind == "rmsnorm":
            return F.rms_norm(hidden, (self.width,), self.weight, self.epsilon)
        if self.kind == "scalenorm" and self.weight is not None:
            return (F.normalize(hidden.float(), dim=-1, eps=self.epsilon) * self.weight).to(hidden.dtype)
        return F.layer_norm(hidden, (self.width,), self.weight, self.bias, self.epsilon)


class NormAcrossHeads(ShardedModule):
    """RMSNorm over the last two dimensions of [batch, seq, heads, dim], with the heads split among tensor ranks."""

    weight: nn.Parameter

    def __init__(self, config: ModelConfig, heads: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self.epsilon = config.norm_epsilon
        self.width = heads * config.qk_head_dim
        self.offset = 1.0 if config.zero_centered_gains else 0.0
        self.declare("weight", ShardSpec.split((self.width,), _weight_role(config), 0, mesh.tensor))

    def forward(self, heads: Tensor) -> Tensor:
        values = heads.flatten(2).float()  # [batch, seq, width / tp]
        # Leaving and entering again sums over the ranks in the forward and in the backward pass.
        sum_of_squares = leave_tensor_region(values.square().sum(-1, keepdim=True), self.mesh)
        inverse_rms = (enter_tensor_region(sum_of_squares, self.mesh) / self.width + self.epsilon).rsqrt()
        return (values * inverse_rms * (self.weight.float() + self.offset)).to(heads.dtype).view_as(heads)


def _weight_role(config: ModelConfig) -> Role:
    if config.zero_centered_gains:
        return "bias"  # a bias starts at zero, and has no weight decay either
    return "gain"

"""The four normalisations, and one that spans the heads of all tensor ranks."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.model import ModelConfig
from megatron.kernels import cpu_pointwise
from megatron.parallel.collectives import enter_tensor_region, leave_tensor_region
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import Role, ShardedModule, ShardSpec


class Norm(ShardedModule):
    weight: nn.Parameter | None
    bias: nn.Parameter | None
    fast = False
    """Whether it may take a fast path."""

    def __init__(self, config: ModelConfig, width: int, partial_gradient: bool) -> None:
        super().__init__()
        self.kind, self.epsilon, self.width = config.norm, config.norm_epsilon, width
        self.zero_centered = config.zero_centered_gains
        gains = {"layernorm": width, "rmsnorm": width, "scalenorm": 1}.get(self.kind)
        spec = partial(ShardSpec, partial_gradient=partial_gradient)
        self.declare("weight", spec((gains,), _gain_role(config)) if gains else None)
        self.declare("bias", spec((width,), "bias") if self.kind == "layernorm" else None)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.fast and self.kind == "rmsnorm" and self.weight is not None and cpu_pointwise.suits(hidden):
            return cpu_pointwise.rms_norm(hidden, 1 + self.weight if self.zero_centered else self.weight, self.epsilon)
        if self.zero_centered and self.weight is not None:  # in 16 bits, the sum would round a small weight away
            return F.rms_norm(hidden.float(), (self.width,), 1 + self.weight.float(), self.epsilon).to(hidden.dtype)
        if self.kind == "rmsnorm":
            return F.rms_norm(hidden, (self.width,), self.weight, self.epsilon)
        if self.kind == "scalenorm" and self.weight is not None:
            return (F.normalize(hidden.float(), dim=-1, eps=self.epsilon) * self.weight).to(hidden.dtype)
        return F.layer_norm(hidden, (self.width,), self.weight, self.bias, self.epsilon)


class NormAcrossHeads(ShardedModule):
    """RMSNorm over the last two dimensions of [batch, sequence, heads, width], with heads split among tensor ranks."""

    weight: nn.Parameter

    def __init__(self, config: ModelConfig, heads: int, mesh: Mesh) -> None:
        super().__init__()
        self.mesh, self.epsilon, self.width = mesh, config.norm_epsilon, heads * config.qk_head_dim
        self.offset = float(config.zero_centered_gains)
        self.declare("weight", ShardSpec.split((self.width,), _gain_role(config), 0, mesh.tensor))

    def forward(self, heads: Tensor) -> Tensor:
        values = heads.flatten(2).float()
        # Leaving and entering again sums over the ranks in both directions.
        squares = leave_tensor_region(values.square().sum(-1, keepdim=True), self.mesh)
        scale = (enter_tensor_region(squares, self.mesh) / self.width + self.epsilon).rsqrt()
        return (values * scale * (self.weight.float() + self.offset)).to(heads.dtype).view_as(heads)


def _gain_role(config: ModelConfig) -> Role:
    return "bias" if config.zero_centered_gains else "gain"  # a bias starts at zero, and has no weight decay either

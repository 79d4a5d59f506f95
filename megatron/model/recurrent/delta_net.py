"""The gated delta net (Yang et al., arXiv 2412.06464), as Qwen3.5 has it. Tensor ranks divide the key heads."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config.compute import ComputeConfig
from megatron.config.model import ModelConfig
from megatron.config.recurrent import delta_sizes
from megatron.model.branch import Mixer, SequenceContext, linear_kernel
from megatron.model.recurrent.history import Recurrence, depths_of
from megatron.model.recurrent.parts import Convolution, Weights, initial_step_bias, uniform, unstored
from megatron.parallel.layers import ColumnLinear, RowLinear
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import ShardSpec

_RATE_RANGE = (0.01, 16.0)


class GatedDeltaNet(Mixer):
    """Linear attention. The state decays by alpha, then what it holds under the key moves towards the value by beta.

    `decay` gives alpha, and `strength` gives beta. The channels of `qkv` and `conv` are grouped by key head (its query,
    its key, its values).
    """

    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def __init__(self, config: ModelConfig, compute: ComputeConfig, layer: int, mesh: Mesh) -> None:
        super().__init__()
        sizes = delta_sizes(config)
        kernel = linear_kernel(compute)
        hidden = config.hidden_size
        self.sizes = sizes
        self.layer = layer
        self.epsilon = config.norm_epsilon
        self.values_per_key_head = sizes.value_heads // sizes.key_heads
        self.qkv = ColumnLinear(hidden, sizes.channels, False, mesh, kernel)
        self.conv = Convolution(sizes.channels, sizes.kernel, False, compute, layer, mesh)
        self.gate = ColumnLinear(hidden, sizes.values, False, mesh, kernel)
        self.strength = Weights(ShardSpec.split((sizes.value_heads, hidden), "other", 0, mesh.tensor))
        self.decay = Weights(ShardSpec.split((sizes.value_heads, hidden), "other", 0, mesh.tensor))
        for name in ("A_log", "dt_bias"):  # the role has no weight decay
            self.declare(name, ShardSpec.split((sizes.value_heads,), "bias", 0, mesh.tensor))
        self.norm = Weights(ShardSpec((sizes.v_head_dim,), "gain", partial_gradient=mesh.tensor.size > 1))
        self.out = RowLinear(sizes.values, hidden, False, mesh, kernel)
        self.recurrence = Recurrence("delta_rule", compute, layer)

    def initial_value(self, attribute: str, seed: int) -> Tensor:
        if attribute == "dt_bias":
            return initial_step_bias(self.sizes.value_heads, seed, self.layer)
        return uniform((self.sizes.value_heads,), *_RATE_RANGE, seed, self.layer, "A_log").log()

    def forward(
        self, hidden: Tensor, context: SequenceContext, dropout_seed: Tensor | None = None, onto: Tensor | None = None
    ) -> Tensor:
        group = self.values_per_key_head
        widths = [self.sizes.key_width, self.sizes.key_width, group * self.sizes.v_head_dim]
        # [batch, seq, channels] -> [batch, seq, key_heads, width] for each of `widths`
        queries, keys, values = self.conv(self.qkv(hidden), context).unflatten(2, (-1, sum(widths))).split(widths, -1)

        # Both are [batch, seq, value_heads].
        beta = F.linear(hidden, self.strength.weight).float().sigmoid()
        log_alpha = -self.A_log.float().exp() * F.softplus(F.linear(hidden, self.decay.weight).float() + self.dt_bias)
        depths = depths_of(context)
        if depths is not None:  # an alpha of 0 resets the state at a document's first token
            log_alpha = log_alpha.masked_fill(depths == 0, -math.inf)

        sequences = (
            values.unflatten(3, (group, -1)),  # [batch, seq, key_heads, group, v_head_dim]
            queries.unsqueeze(3),  # [batch, seq, key_heads, 1, key_width]
            keys.unsqueeze(3),
            beta.unflatten(2, (-1, group, 1)),  # [batch, seq, key_heads, group, 1]
            log_alpha.unflatten(2, (-1, group, 1)),
        )
        output = self.recurrence(sequences, (), context)
        gated = unstored(self._gated_norm, output, self.norm.weight, self.gate(hidden).view_as(output))
        return self.out(gated.flatten(2), onto)

    def _gated_norm(self, output: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
        return F.rms_norm(output, weight.shape, weight, self.epsilon) * F.silu(gate)

"""A layer's experts. Each of their matrices is a stack, so that an expert without tokens still gets a gradient."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatron.config.compute import ComputeConfig
from megatron.config.experts import expert_width
from megatron.config.model import ModelConfig
from megatron.kernels import cpu_pointwise
from megatron.kernels.grouped import collect, sort_by_expert, spread
from megatron.model.mlp import ACTIVATIONS
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import Role, ShardedModule, ShardSpec


class Stack(ShardedModule):
    """One linear layer of every expert.

    Tensor ranks split each expert's width. Under expert parallelism, they and the expert ranks hold whole experts.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, down: bool, mesh: Mesh) -> None:
        super().__init__()
        sizes = (config.hidden_size, expert_width(config))
        shape = (config.moe_num_experts, *(sizes if down else sizes[::-1]))
        role: Role = "output_projection" if down else "input_projection"
        if mesh.expert.size > 1:
            weight = ShardSpec.split_experts(shape, role, mesh)
            bias = replace(weight, shape=shape[:2], role="bias")
        else:
            weight = ShardSpec.split(shape, role, 2 if down else 1, mesh.tensor)
            whole = ShardSpec(shape[:2], "bias", partial_gradient=mesh.tensor.size > 1)
            bias = whole if down else ShardSpec.split(shape[:2], "bias", 1, mesh.tensor)
        self.declare("weight", weight)
        self.declare("bias", bias if config.moe_use_bias else None)


class Experts(nn.Module):
    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.gate = Stack(config, False, mesh) if config.gated else None
        self.up, self.down = Stack(config, False, mesh), Stack(config, True, mesh)
        self.count = self.up.shard_specs["weight"].local_shape[0]
        self.grouped, self.triton = compute.grouped_products, bool(compute.fused_kernels)
        tanh_gelu = config.activation == "gelu" and config.bias_gelu_fusion
        self.activation = partial(F.gelu, approximate="tanh") if tanh_gelu else ACTIVATIONS[config.activation]
        self.fast_swiglu = compute.fast_products and config.activation == "swiglu"
        self.bias_holders = mesh.tensor.size if mesh.expert.size == 1 else 1

    def forward(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        """For [tokens, hidden size], the sum of score x expert over [tokens, choices] of this rank's experts."""
        scores = scores.to(tokens.dtype)
        grouped = self.grouped and not torch.jit.is_tracing()
        fed = (self._together if grouped else self._one_by_one)(tokens, choices, scores)
        if self.down.bias is None:
            return fed
        by_expert = scores.new_zeros(len(tokens), self.count).scatter(1, choices, scores)
        return fed + by_expert @ self.down.bias / self.bias_holders

    @property
    def _inputs(self) -> list[Stack]:
        return [self.up] if self.gate is None else [self.up, self.gate]

    def _together(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        routes, order = sort_by_expert(choices, self.count)
        parts = spread(tokens, routes, self.triton, *(stack.weight for stack in self._inputs))
        for index, stack in enumerate(self._inputs):
            if stack.bias is not None:
                parts[index] = parts[index] + F.embedding(choices.flatten()[order], stack.bias)
        scores = scores.flatten().gather(0, order)
        if self.fast_swiglu and cpu_pointwise.suits(tokens):
            up, gate = parts
            inner = cpu_pointwise.swiglu(gate, up, scores.unsqueeze(1))
        elif torch.compiler.is_compiling() or not torch.is_grad_enabled():
            inner = self._inner(scores, *parts)
        else:  # cheaper to work out again than to store, as the compiler finds too
            inner = checkpoint(self._inner, scores, *parts, use_reentrant=False, preserve_rng_state=False)
        return collect(inner, routes, self.triton, self.down.weight)

    def _one_by_one(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        sums = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
        # Indexed expert by expert, a stack would get a whole gradient from each.
        matrices = {stack: stack.weight.unbind() for stack in (*self._inputs, self.down)}
        for expert in range(self.count):
            token, choice = torch.where(choices == expert)
            parts = [
                F.linear(tokens[token], matrices[stack][expert], None if stack.bias is None else stack.bias[expert])
                for stack in self._inputs
            ]
            results = F.linear(self._inner(scores[token, choice], *parts), matrices[self.down][expert])
            sums = sums.index_add(0, token, results.to(sums.dtype))
        return sums.to(tokens.dtype)

    def _inner(self, scores: Tensor, up: Tensor, gate: Tensor | None = None) -> Tensor:
        """Scored before the last product, whose wider result then need not be stored."""
        return (self.activation(up) if gate is None else self.activation(gate) * up) * scores.unsqueeze(1)

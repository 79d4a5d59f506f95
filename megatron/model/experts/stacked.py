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
from megatron.kernels.grouped_matmul import combine, dispatch, sort_by_expert
from megatron.model.mlp import ACTIVATIONS
from megatron.parallel.mesh import Mesh
from megatron.parallel.shard import Role, ShardedModule, ShardSpec


class Stack(ShardedModule):
    """One linear layer of every expert: a weight of [experts, outputs, inputs].

    Tensor ranks split each expert's width. Under expert parallelism, they and the expert ranks hold whole experts.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, config: ModelConfig, down: bool, mesh: Mesh) -> None:
        super().__init__()
        role: Role
        if down:
            shape = (config.moe_num_experts, config.hidden_size, expert_width(config))
            role = "output_projection"
        else:
            shape = (config.moe_num_experts, expert_width(config), config.hidden_size)
            role = "input_projection"

        if mesh.expert.size > 1:
            weight = ShardSpec.split_experts(shape, role, mesh)
            bias = replace(weight, shape=shape[:2], role="bias")
        elif down:  # row-parallel
            weight = ShardSpec.split(shape, role, 2, mesh.tensor)
            bias = ShardSpec(shape[:2], "bias", partial_gradient=mesh.tensor.size > 1)
        else:  # column-parallel
            weight = ShardSpec.split(shape, role, 1, mesh.tensor)
            bias = ShardSpec.split(shape[:2], "bias", 1, mesh.tensor)
        self.declare("weight", weight)
        self.declare("bias", bias if config.moe_use_bias else None)


class Experts(nn.Module):
    """This rank's experts, run as grouped matmuls. A loop over them is the reference implementation."""

    def __init__(self, config: ModelConfig, compute: ComputeConfig, mesh: Mesh) -> None:
        super().__init__()
        self.gate: Stack | None = None
        if config.gated:
            self.gate = Stack(config, down=False, mesh=mesh)
        self.up = Stack(config, down=False, mesh=mesh)
        self.down = Stack(config, down=True, mesh=mesh)
        self.count = self.up.shard_specs["weight"].local_shape[0]
        self.grouped = compute.grouped_products
        self.triton = bool(compute.fused_kernels)
        self.activation = ACTIVATIONS[config.activation]
        if config.activation == "gelu" and config.bias_gelu_fusion:
            self.activation = partial(F.gelu, approximate="tanh")
        # The tensor ranks that hold the same bias of `down`. Their outputs are summed, so each adds a fraction of it.
        self.bias_replicas = 1
        if mesh.expert.size == 1:
            self.bias_replicas = mesh.tensor.size

    def forward(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        """Each token's sum of score x expert. `tokens` is [tokens, hidden], and the others are [tokens, top_k]."""
        scores = scores.to(tokens.dtype)
        if self.grouped and not torch.jit.is_tracing():
            output = self._run_grouped(tokens, choices, scores)
        else:
            output = self._run_loop(tokens, choices, scores)
        if self.down.bias is None:
            return output
        dense_scores = scores.new_zeros(len(tokens), self.count).scatter(1, choices, scores)  # [tokens, experts]
        return output + dense_scores @ self.down.bias / self.bias_replicas

    @property
    def _input_stacks(self) -> list[Stack]:
        if self.gate is None:
            return [self.up]
        return [self.up, self.gate]

    def _run_grouped(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        routes, order = sort_by_expert(choices, self.count)
        # Dispatch: [tokens, hidden] -> [tokens * top_k, width] for each stack, sorted by expert.
        projections = dispatch(tokens, routes, self.triton, *(stack.weight for stack in self._input_stacks))
        for index, stack in enumerate(self._input_stacks):
            if stack.bias is not None:
                projections[index] = projections[index] + F.embedding(choices.flatten()[order], stack.bias)
        scores = scores.flatten().gather(0, order)

        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            inner = self._activate(scores, *projections)
        else:  # cheaper to recompute than to store, as the compiler finds too
            inner = checkpoint(self._activate, scores, *projections, use_reentrant=False, preserve_rng_state=False)
        # Combine: [tokens * top_k, width] -> [tokens, hidden].
        return combine(inner, routes, self.triton, self.down.weight)

    def _run_loop(self, tokens: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
        sums = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
        # Unbound once: indexed expert by expert, a stack would get a whole gradient from each.
        matrices = {stack: stack.weight.unbind() for stack in (*self._input_stacks, self.down)}
        for expert in range(self.count):
            token, choice = torch.where(choices == expert)
            projections = [
                F.linear(tokens[token], matrices[stack][expert], None if stack.bias is None else stack.bias[expert])
                for stack in self._input_stacks
            ]
            results = F.linear(self._activate(scores[token, choice], *projections), matrices[self.down][expert])
            sums = sums.index_add(0, token, results.to(sums.dtype))
        return sums.to(tokens.dtype)

    def _activate(self, scores: Tensor, up: Tensor, gate: Tensor | None = None) -> Tensor:
        """The router's scores are applied before the last matmul, whose wider result then need not be stored."""
        if gate is None:
            return self.activation(up) * scores.unsqueeze(1)
        return self.activation(gate) * up * scores.unsqueeze(1)

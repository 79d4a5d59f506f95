"""The reference implementation of any rule: one token after another, with autograd's own backward pass."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from megatron.kernels.recurrence.rule import Rule, Tensors


def token_by_token(rule: Rule) -> Rule:
    return replace(rule, forward=partial(_forward, rule), backward=partial(_backward, rule))


def _forward(rule: Rule, state: Tensor, sequences: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    outputs = []
    for token in zip(*(sequence.float().unbind(1) for sequence in sequences), strict=True):
        output, state = rule.step(state, token, weights)
        outputs.append(output)
    return torch.stack(outputs, 1), state


def _backward(
    rule: Rule, state: Tensor, sequences: Tensors, weights: Tensors, grad_outputs: Tensor, grad_last_state: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    # A custom operator runs with autograd's dispatch key excluded, which `enable_grad` alone does not undo.
    allow_autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    # What the recomputation saves is hidden from the caller's saved-tensor hooks.
    hide_from_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with allow_autograd, hide_from_hooks, torch.enable_grad():
        state = _leaf(state)
        sequences = list(map(_leaf, sequences))
        weights = list(map(_leaf, weights))
        differentiable = [sequence for sequence in sequences if sequence.requires_grad]
        results = _forward(rule, state, sequences, weights)
        grad_state, *gradients = torch.autograd.grad(
            results, [state, *differentiable, *weights], (grad_outputs.float(), grad_last_state)
        )
    return grad_state, gradients[: len(differentiable)], gradients[len(differentiable) :]


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())

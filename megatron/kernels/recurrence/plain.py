"""The plain twin of any rule: one token after another, with autograd's own backward pass."""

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
    rule: Rule, state: Tensor, sequences: Tensors, weights: Tensors, of_outputs: Tensor, of_last: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    # An operator's body runs with autograd shut out, which `enable_grad` alone does not undo.
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    unseen = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)  # by a caller's hooks
    with autograd, unseen, torch.enable_grad():
        state, sequences, weights = _leaf(state), list(map(_leaf, sequences)), list(map(_leaf, weights))
        wanted = [sequence for sequence in sequences if sequence.requires_grad]
        results = _forward(rule, state, sequences, weights)
        of_state, *others = torch.autograd.grad(results, [state, *wanted, *weights], (of_outputs.float(), of_last))
    return of_state, others[: len(wanted)], others[len(wanted) :]


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())

"""What the recurrences share: their interface, a parallel scan, chunking, and the reference implementation.

The reference implementation of any rule takes one token after another, with autograd's own backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = Sequence[Tensor]
# Smaller products of decays are flushed to zero. They are far below rounding error, and denormals slow a CPU down.
_MIN_DECAY = 1e-18


@dataclass(frozen=True)
class Rule:
    """A recurrence over sequences that are each [batch, tokens, ...]. The output has the first sequence's shape.

    The state and the weights are fp32, and the functions compute in fp32. They change none of their arguments.
    """

    step: Callable[[Tensor, Tensors, Tensors], tuple[Tensor, Tensor]]
    """Reference implementation: (state, one token of each sequence, weights) -> (output, next state)."""
    forward: Callable[[Tensor, Tensors, Tensors], tuple[Tensor, Tensor]]
    """The same for a span of tokens."""
    backward: Callable[[Tensor, Tensors, Tensors, Tensor, Tensor], tuple[Tensor, Tensors, Tensors]]
    """(`forward`'s arguments, gradients of its outputs and last state) -> gradients of (state, sequences, weights)."""
    state_shape: Callable[[Tensors], tuple[int, ...]]
    numbers_per_token: Callable[[Tensors], float]
    """The fp32 numbers that `backward` holds per position, for the whole batch. It sets the length of a span."""


def scan_(decays: Tensor, values: Tensor) -> None:
    """In-place parallel scan along dim 0: `values[i] += decays[i] * values[i - 1]` for i = 1, 2, ...

    This is the work-efficient (Brent-Kung) scan, in O(log n) steps. Decays are only multiplied, never divided by, so
    none is too strong.
    """
    paired = len(values) // 2 * 2
    if paired == 0:
        return
    # Fold each even position into the odd one after it. The odd ones then form a recurrence of half the length.
    values[1::2].addcmul_(decays[1::2], values[:paired:2])
    if paired > 2:
        scan_(decays[1::2] * decays[:paired:2], values[1::2])
    # The odd positions are final, and each even one is one step on from them.
    values[2::2].addcmul_(decays[2::2], values[1:-1:2])


def scan_back_(decays: Tensor, values: Tensor) -> None:
    """The transpose of `scan_`, and so its backward pass: `values[i - 1] += decays[i] * values[i]`, from the end."""
    paired = len(values) // 2 * 2
    if paired == 0:
        return
    values[1:-1:2].addcmul_(decays[2::2], values[2::2])
    if paired > 2:
        scan_back_(decays[1::2] * decays[:paired:2], values[1::2])
    values[:paired:2].addcmul_(decays[1::2], values[1::2])


def flush_to_zero_(decays: Tensor) -> Tensor:
    """Flush negligible decays to zero, in place."""
    return torch.threshold_(decays, _MIN_DECAY, 0.0)


def into_chunks(sequence: Tensor, size: int, fill: float = 0.0) -> Tensor:
    """An fp32 copy of [batch, tokens, ..., width] as [chunks, batch, ..., size, width], with the last chunk padded."""
    padding = -sequence.shape[1] % size
    if padding:
        sequence = F.pad(sequence, (0, 0) * (sequence.dim() - 2) + (0, padding), value=fill)
    chunks = sequence.unflatten(1, (-1, size)).movedim((1, 2), (0, -2))
    return chunks.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def out_of_chunks(chunks: Tensor, tokens: int) -> Tensor:
    """[chunks, batch, ..., size, width] -> [batch, tokens, ..., width], without the padding."""
    return chunks.movedim((0, -2), (1, 2)).flatten(1, 2)[:, :tokens]


def sum_over_tokens(terms: Tensor) -> Tensor:
    """The sum over the first two dimensions. As a matmul with ones, a CPU does it several times faster."""
    rows = terms.flatten(0, 1).flatten(1)
    return (rows.new_ones(len(rows)) @ rows).view(terms.shape[2:])


def add_matmul_(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> Tensor:
    """`total += alpha * left @ right` for a contiguous `total`, with the same leading dimensions in all three."""
    total.view(-1, *total.shape[-2:]).baddbmm_(left.flatten(0, -3), right.flatten(0, -3), alpha=alpha)
    return total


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

"""Runs a recurrence along a sequence, one span of tokens after another.

This is activation checkpointing along time: only the inputs and the states between spans are saved, and the backward
pass recomputes each span, last to first. The loops are custom operators, because torch.compile would unroll them and
keep all spans alive.
"""

from typing import Any

import torch
from torch import Tensor

from megatron.cost.recurrent import CPU_SPAN_ELEMENTS, GPU_SPAN_ELEMENTS, REFERENCE_SPAN_TOKENS, span_tokens
from megatron.kernels.recurrence.delta_rule import DELTA_RULE
from megatron.kernels.recurrence.rule import Tensors, token_by_token
from megatron.kernels.recurrence.selective_scan import SELECTIVE_SCAN
from megatron.kernels.recurrence.wkv import WKV

_CHUNKED = {"selective_scan": SELECTIVE_SCAN, "delta_rule": DELTA_RULE, "wkv": WKV}
RULES = _CHUNKED | {f"plain {name}": token_by_token(rule) for name, rule in _CHUNKED.items()}


def recur(name: str, sequences: Tensors, weights: Tensors, span: int | None = None) -> Tensor:
    """The differentiable outputs of one of RULES, from a zero state. `span` overrides the default length."""
    return _forward(name, list(sequences), list(weights), span or 0)[0]


def continue_from(
    state: Tensor | None, name: str, sequences: Tensors, weights: Tensors, span: int | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, for generation. Only a plain rule is differentiable here."""
    if state is None:
        state = _zero_state(name, sequences)
    outputs = _empty_contiguous(sequences[0])
    for tokens in _spans(name, sequences, span):
        outputs[:, tokens], state = RULES[name].forward(state, [part[:, tokens] for part in sequences], weights)
    return outputs, state


@torch.library.custom_op("deepy::recurrence", mutates_args=())
def _forward(name: str, sequences: list[Tensor], weights: list[Tensor], span: int) -> tuple[Tensor, Tensor]:
    """The outputs, and the state after each span but the last."""
    outputs, states = _empty_results(name, sequences, weights, span)
    state = _zero_state(name, sequences)
    for index, tokens in enumerate(_spans(name, sequences, span)):
        if index > 0:
            states[index - 1] = state
        outputs[:, tokens], state = RULES[name].forward(state, [part[:, tokens] for part in sequences], weights)
    return outputs, states


@torch.library.custom_op("deepy::recurrence_gradients", mutates_args=())
def _backward(
    name: str, sequences: list[Tensor], weights: list[Tensor], span: int, states: Tensor, of_outputs: Tensor
) -> list[Tensor]:
    """The gradients of the floating-point sequences, then of the weights. `of_outputs` is the outputs' gradient."""
    grad_sequences = [_empty_contiguous(sequence) for sequence in sequences if sequence.is_floating_point()]
    grad_weights = [_empty_contiguous(weight).zero_() for weight in weights]
    zeros = _zero_state(name, sequences)
    grad_state = zeros  # nothing depends on the last state
    for index, tokens in reversed(list(enumerate(_spans(name, sequences, span)))):
        state = states[index - 1] if index > 0 else zeros
        parts = [part[:, tokens] for part in sequences]
        grad_state, grad_parts, span_grad_weights = RULES[name].backward(
            state, parts, weights, of_outputs[:, tokens], grad_state
        )
        for gradient, part in zip(grad_sequences, grad_parts, strict=True):
            gradient[:, tokens] = part
        for gradient, span_gradient in zip(grad_weights, span_grad_weights, strict=True):
            gradient += span_gradient
    return grad_sequences + grad_weights


def _spans(name: str, sequences: Tensors, span: int | None) -> list[slice]:
    """Each span's tokens. Unless `span` gives the length, a chunked rule's follows from a memory budget."""
    if not span:
        span = REFERENCE_SPAN_TOKENS
        if name in _CHUNKED:
            budget = GPU_SPAN_ELEMENTS if sequences[0].is_cuda else CPU_SPAN_ELEMENTS
            span = span_tokens(budget, RULES[name].numbers_per_token(sequences))
    return [slice(start, start + span) for start in range(0, sequences[0].shape[1], span)]


def _zero_state(name: str, sequences: Tensors) -> Tensor:
    return sequences[0].new_zeros(RULES[name].state_shape(sequences), dtype=torch.float32)


def _empty_contiguous(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _empty_results(name: str, sequences: Tensors, weights: Tensors, span: int) -> tuple[Tensor, Tensor]:
    shape = len(_spans(name, sequences, span)) - 1, *RULES[name].state_shape(sequences)
    return _empty_contiguous(sequences[0]), sequences[0].new_empty(shape, dtype=torch.float32)


def _empty_gradients(name: str, sequences: Tensors, weights: Tensors, *others: object) -> list[Tensor]:
    return [_empty_contiguous(tensor) for tensor in (*sequences, *weights) if tensor.is_floating_point()]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rule, sequences, weights, ctx.span = inputs
    ctx.sequence_count = len(sequences)
    ctx.save_for_backward(output[1], *sequences, *weights)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_outputs: Tensor, grad_states: None) -> tuple[Any, ...]:
    states, *saved = ctx.saved_tensors
    sequences = saved[: ctx.sequence_count]
    weights = saved[ctx.sequence_count :]
    gradients = iter(_backward(ctx.rule, sequences, weights, ctx.span, states, grad_outputs))
    # The operator returns one flat list, with no entry for a mask.
    grad_sequences = [next(gradients) if part.is_floating_point() else None for part in sequences]
    grad_weights = list(gradients)
    return None, grad_sequences, grad_weights, None


_forward.register_fake(_empty_results)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_differentiate, setup_context=_setup_context)

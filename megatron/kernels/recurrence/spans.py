"""Runs a recurrence along a sequence, one span of tokens after another.

Only the state between spans is stored, and the backward pass works each span out again. The loops are operators of
their own: a compiler would unroll them, and keep all spans alive.
"""

from typing import Any

import torch
from torch import Tensor

from megatron.config.spans import CPU_SPAN_NUMBERS, GPU_SPAN_NUMBERS, PLAIN_SPAN, span_tokens
from megatron.kernels.recurrence.delta_rule import DELTA_RULE
from megatron.kernels.recurrence.plain import token_by_token
from megatron.kernels.recurrence.rule import Tensors
from megatron.kernels.recurrence.selective_scan import SELECTIVE_SCAN
from megatron.kernels.recurrence.wkv import WKV

_CHUNKED = {"selective_scan": SELECTIVE_SCAN, "delta_rule": DELTA_RULE, "wkv": WKV}
RULES = _CHUNKED | {f"plain {name}": token_by_token(rule) for name, rule in _CHUNKED.items()}


def recur(name: str, sequences: Tensors, weights: Tensors, span: int | None = None) -> Tensor:
    """The differentiable outputs of one of RULES, from an empty state."""
    return _forward(name, list(sequences), list(weights), span or 0)[0]


def continue_from(
    state: Tensor | None, name: str, sequences: Tensors, weights: Tensors, span: int | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, for generation. Only a plain rule lets gradients through."""
    state, outputs = _empty_state(name, sequences) if state is None else state, _room_for(sequences[0])
    for tokens in _spans(name, sequences, span):
        outputs[:, tokens], state = RULES[name].forward(state, [part[:, tokens] for part in sequences], weights)
    return outputs, state


@torch.library.custom_op("deepy::recurrence", mutates_args=())
def _forward(name: str, sequences: list[Tensor], weights: list[Tensor], span: int) -> tuple[Tensor, Tensor]:
    """The outputs, and the state after each span but the last."""
    (outputs, states), state = _room_for_results(name, sequences, weights, span), _empty_state(name, sequences)
    for number, tokens in enumerate(_spans(name, sequences, span)):
        if number:
            states[number - 1] = state
        outputs[:, tokens], state = RULES[name].forward(state, [part[:, tokens] for part in sequences], weights)
    return outputs, states


@torch.library.custom_op("deepy::recurrence_gradients", mutates_args=())
def _backward(
    name: str, sequences: list[Tensor], weights: list[Tensor], span: int, states: Tensor, of_outputs: Tensor
) -> list[Tensor]:
    """The gradients of the sequences that are no masks, and then of the weights."""
    of_sequences = [_room_for(sequence) for sequence in sequences if sequence.is_floating_point()]
    of_weights = [_room_for(weight).zero_() for weight in weights]
    of_state = empty = _empty_state(name, sequences)
    for number, tokens in reversed(list(enumerate(_spans(name, sequences, span)))):
        state, parts = states[number - 1] if number else empty, [part[:, tokens] for part in sequences]
        of_state, of_parts, shares = RULES[name].backward(state, parts, weights, of_outputs[:, tokens], of_state)
        for gradient, part in zip(of_sequences, of_parts, strict=True):
            gradient[:, tokens] = part
        for gradient, share in zip(of_weights, shares, strict=True):
            gradient += share
    return of_sequences + of_weights


def _spans(name: str, sequences: Tensors, span: int | None) -> list[slice]:
    most = GPU_SPAN_NUMBERS if sequences[0].is_cuda else CPU_SPAN_NUMBERS
    span = span or (span_tokens(most, RULES[name].numbers_per_token(sequences)) if name in _CHUNKED else PLAIN_SPAN)
    return [slice(start, start + span) for start in range(0, sequences[0].shape[1], span)]


def _empty_state(name: str, sequences: Tensors) -> Tensor:
    return sequences[0].new_zeros(RULES[name].state_shape(sequences), dtype=torch.float32)


def _room_for(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _room_for_results(name: str, sequences: Tensors, weights: Tensors, span: int) -> tuple[Tensor, Tensor]:
    shape = len(_spans(name, sequences, span)) - 1, *RULES[name].state_shape(sequences)
    return _room_for(sequences[0]), sequences[0].new_empty(shape, dtype=torch.float32)


def _room_for_gradients(name: str, sequences: Tensors, weights: Tensors, *others: object) -> list[Tensor]:
    return [_room_for(tensor) for tensor in (*sequences, *weights) if tensor.is_floating_point()]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.rule, sequences, weights, ctx.span = inputs
    ctx.sequence_count = len(sequences)
    ctx.save_for_backward(output[1], *sequences, *weights)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, of_outputs: Tensor, of_states: None) -> tuple[Any, ...]:
    states, *saved = ctx.saved_tensors
    sequences, weights = saved[: ctx.sequence_count], saved[ctx.sequence_count :]
    gradients = iter(_backward(ctx.rule, sequences, weights, ctx.span, states, of_outputs))
    return None, [next(gradients) if part.is_floating_point() else None for part in sequences], list(gradients), None


_forward.register_fake(_room_for_results)
_backward.register_fake(_room_for_gradients)
_forward.register_autograd(_differentiate, setup_context=_keep)

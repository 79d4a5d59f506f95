"""RWKV-6's recurrence: output = receptance . state, and then state = decays * state + key x value.

Sequences: `values`, `receptances`, `keys` and `decays`, each [batch, tokens, heads, width]. The state is
[batch, heads, key width, value width].

Each key channel has a decay of its own, so the decay between two tokens must be shared out between receptance and key.
Dividing by a running product would overflow. Instead a chunk is halved again and again: a later half reads an earlier
one with both decayed to the border between them, so that no factor is above 1.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron.config.spans import WKV_CHUNK, wkv_numbers
from megatron.kernels.recurrence.rule import (
    Rule,
    Tensors,
    add_product_,
    flushed_,
    into_chunks,
    out_of_chunks,
    scan_,
    scan_back_,
)


def _step(state: Tensor, token: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    value, receptance, key, decay = token
    output = (receptance.unsqueeze(-1) * state).sum(-2)
    return output, decay.unsqueeze(-1) * state + key.unsqueeze(-1) * value.unsqueeze(-2)


class _Span:
    """Each chunk's scores and its first state. Tensors are [chunks, batch, heads, ...]."""

    def __init__(self, state: Tensor, sequences: Tensors) -> None:
        self.values, self.receptances, self.keys = (into_chunks(part, WKV_CHUNK) for part in sequences[:3])
        totals = into_chunks(sequences[3], WKV_CHUNK, fill=1.0)
        self.scores = state.new_zeros(*self.keys.shape[:-1], WKV_CHUNK)
        self.levels = []
        for half in _half_sizes():
            later, earlier = _halves(self.receptances, half)[1], _halves(self.keys, half)[0]
            readers, writers, (first, second) = later.clone(), earlier.clone(), _halves(totals, 1)
            _corners(self.scores, half).copy_(readers @ writers.mT)
            later *= first
            earlier *= second
            totals = flushed_(first * second).squeeze(-2)
            self.levels.append((half, readers, writers, first, second))
        # Receptances are now decayed from their chunk's start, and keys to its end.
        self.whole = totals.mT
        self.states = state.new_empty(len(totals) + 1, *state.shape)
        self.states[0] = state
        torch.matmul(self.keys.mT, self.values, out=self.states[1:])
        self.states[1].addcmul_(self.whole[0], state)
        scan_(self.whole, self.states[1:])


def _forward(state: Tensor, sequences: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    span = _Span(state, sequences)
    outputs = add_product_(span.scores @ span.values, span.receptances, span.states[:-1])
    return out_of_chunks(outputs, sequences[0].shape[1]), span.states[-1].clone()


def _backward(
    state: Tensor, sequences: Tensors, weights: Tensors, of_outputs: Tensor, of_last: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    span, of_outputs = _Span(state, sequences), into_chunks(of_outputs, WKV_CHUNK)
    of_states = torch.empty_like(span.states)
    torch.matmul(span.receptances.mT, of_outputs, out=of_states[:-1])
    of_states[-1] = of_last
    states, of_following = span.states[:-1], of_states[1:]
    scan_back_(span.whole, of_following)
    of_first = of_states[0].addcmul(span.whole[0], of_following[0])
    of_values = add_product_(span.scores.mT @ of_outputs, span.keys, of_following)
    of_scores = of_outputs @ span.values.mT
    of_receptances, of_keys = of_outputs @ states.mT, span.values @ of_following.mT
    of_totals = (of_following * states).sum(-1).unsqueeze(-2)
    for half, readers, writers, first, second in reversed(span.levels):
        of_later, of_earlier = _halves(of_receptances, half)[1], _halves(of_keys, half)[0]
        of_product = of_totals.unsqueeze(-2)
        of_halves = [
            (of_later * readers).sum(-2, keepdim=True).addcmul_(of_product, second),
            (of_earlier * writers).sum(-2, keepdim=True).addcmul_(of_product, first),
        ]
        of_totals, of_corners = torch.cat(of_halves, -2).flatten(-3, -2), _corners(of_scores, half).contiguous()
        torch.addcmul(of_corners @ writers, of_later, first, out=of_later)
        torch.addcmul(of_corners.mT @ readers, of_earlier, second, out=of_earlier)
    gradients = of_values, of_receptances, of_keys, of_totals
    return of_first, [out_of_chunks(gradient, sequences[0].shape[1]) for gradient in gradients], ()


def _half_sizes() -> Iterator[int]:
    return (1 << level for level in range(WKV_CHUNK.bit_length() - 1))


def _halves(rows: Tensor, half: int) -> tuple[Tensor, ...]:
    """The earlier and the later half of each block of rows, as views [..., blocks, half, width]."""
    return rows.unflatten(-2, (-1, 2, half)).unbind(-3)


def _corners(scores: Tensor, half: int) -> Tensor:
    """Where each block's later half meets its earlier half, as a view [..., blocks, half, half]."""
    blocks = scores.unflatten(-1, (-1, 2 * half)).unflatten(-3, (-1, 2 * half)).diagonal(0, -4, -2).movedim(-1, -3)
    return blocks[..., half:, :half]


def _state_shape(sequences: Tensors) -> tuple[int, ...]:
    batch, _, heads, width = sequences[0].shape
    return batch, heads, width, width


def _numbers_per_token(sequences: Tensors) -> float:
    batch, heads, width, _ = _state_shape(sequences)
    return batch * heads * wkv_numbers(width)


WKV = Rule(_step, _forward, _backward, _state_shape, _numbers_per_token)

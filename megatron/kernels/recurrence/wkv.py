"""RWKV-6's WKV recurrence: linear attention with a data-dependent decay for each key channel.

    output = r S;  S = diag(decay) S + k^T v

The receptance r is the query. Sequences: `values`, `receptances`, `keys` and `decays`, each
[batch, tokens, heads, head_dim]. The state S is [batch, heads, key dim, value dim].

Within a chunk, outputs are scores @ values, plus what the receptances read from the state before the chunk. Between
chunks, the states follow from a parallel scan.

Each key channel has its own decay, so the decay between two tokens cannot be a mask on the scores: it must be factored
into the receptance and the key. The usual way divides keys by a cumulative product, which would overflow. Instead the
chunk is halved recursively. A block's later half attends to its earlier half with both decayed to the border between
them, so that no factor is above 1. Blocks of 2, 4, 8, ... tokens together fill the scores below the diagonal.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from megatron.cost.recurrent import WKV_CHUNK, wkv_scratch_elements
from megatron.kernels.recurrence.rule import (
    Rule,
    Tensors,
    add_matmul_,
    flush_to_zero_,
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
    """The forward pass over a span, up to each chunk's scores and first state.

    Tensors are [chunks, batch, heads, ...], and shape comments give the remaining dimensions.
    """

    def __init__(self, state: Tensor, sequences: Tensors) -> None:
        self.values, self.receptances, self.keys = (into_chunks(part, WKV_CHUNK) for part in sequences[:3])
        block_decays = into_chunks(sequences[3], WKV_CHUNK, fill=1.0)
        self.scores = state.new_zeros(*self.keys.shape[:-1], WKV_CHUNK)
        self.levels = []  # for the backward pass
        # At the top of the loop, each run of `half` tokens has its receptances decayed from its start and its keys to
        # its end. `block_decays` is each run's total decay: [chunk size / half, head_dim].
        for half in _half_sizes():
            later = _halves(self.receptances, half)[1]
            earlier = _halves(self.keys, half)[0]
            readers = later.clone()
            writers = earlier.clone()
            earlier_decay, later_decay = _halves(block_decays, 1)
            _corners(self.scores, half).copy_(readers @ writers.mT)
            # Merge the halves: extend each one's decay across the other, in place.
            later *= earlier_decay
            earlier *= later_decay
            block_decays = flush_to_zero_(earlier_decay * later_decay).squeeze(-2)
            self.levels.append((half, readers, writers, earlier_decay, later_decay))
        # Receptances are now decayed from their chunk's start, and keys to its end.
        self.chunk_decay = block_decays.mT  # [key dim, 1]
        self.states = state.new_empty(len(block_decays) + 1, *state.shape)
        self.states[0] = state
        # What each chunk adds to the state, and then the scan over chunks.
        torch.matmul(self.keys.mT, self.values, out=self.states[1:])
        self.states[1].addcmul_(self.chunk_decay[0], state)
        scan_(self.chunk_decay, self.states[1:])


def _forward(state: Tensor, sequences: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    span = _Span(state, sequences)
    outputs = add_matmul_(span.scores @ span.values, span.receptances, span.states[:-1])
    return out_of_chunks(outputs, sequences[0].shape[1]), span.states[-1].clone()


def _backward(
    state: Tensor, sequences: Tensors, weights: Tensors, grad_outputs: Tensor, grad_last_state: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    """Recompute the span, and reverse its steps by hand."""
    span = _Span(state, sequences)
    grad_outputs = into_chunks(grad_outputs, WKV_CHUNK)

    # The states: through the outputs that read them, then back through the scan.
    grad_states = torch.empty_like(span.states)
    torch.matmul(span.receptances.mT, grad_outputs, out=grad_states[:-1])
    grad_states[-1] = grad_last_state
    states = span.states[:-1]
    grad_next_states = grad_states[1:]
    scan_back_(span.chunk_decay, grad_next_states)
    grad_first_state = grad_states[0].addcmul(span.chunk_decay[0], grad_next_states[0])

    grad_values = add_matmul_(span.scores.mT @ grad_outputs, span.keys, grad_next_states)
    grad_scores = grad_outputs @ span.values.mT
    grad_receptances = grad_outputs @ states.mT
    grad_keys = span.values @ grad_next_states.mT
    grad_block_decays = (grad_next_states * states).sum(-1).unsqueeze(-2)

    # Undo the merges, largest blocks first. After the last, a block is one token, and its decay is the input's.
    for half, readers, writers, earlier_decay, later_decay in reversed(span.levels):
        grad_later = _halves(grad_receptances, half)[1]
        grad_earlier = _halves(grad_keys, half)[0]
        grad_product = grad_block_decays.unsqueeze(-2)
        grad_halves = [
            (grad_later * readers).sum(-2, keepdim=True).addcmul_(grad_product, later_decay),
            (grad_earlier * writers).sum(-2, keepdim=True).addcmul_(grad_product, earlier_decay),
        ]
        grad_block_decays = torch.cat(grad_halves, -2).flatten(-3, -2)
        grad_corners = _corners(grad_scores, half).contiguous()
        torch.addcmul(grad_corners @ writers, grad_later, earlier_decay, out=grad_later)
        torch.addcmul(grad_corners.mT @ readers, grad_earlier, later_decay, out=grad_earlier)
    gradients = grad_values, grad_receptances, grad_keys, grad_block_decays
    return grad_first_state, [out_of_chunks(gradient, sequences[0].shape[1]) for gradient in gradients], ()


def _half_sizes() -> Iterator[int]:
    return (1 << level for level in range(WKV_CHUNK.bit_length() - 1))


def _halves(rows: Tensor, half: int) -> tuple[Tensor, ...]:
    """The earlier and the later half of each block of rows, as views [..., blocks, half, head_dim]."""
    return rows.unflatten(-2, (-1, 2, half)).unbind(-3)


def _corners(scores: Tensor, half: int) -> Tensor:
    """Where each block's later half meets its earlier half, as a view [..., blocks, half, half]."""
    blocks = scores.unflatten(-1, (-1, 2 * half)).unflatten(-3, (-1, 2 * half)).diagonal(0, -4, -2).movedim(-1, -3)
    return blocks[..., half:, :half]


def _state_shape(sequences: Tensors) -> tuple[int, ...]:
    batch, _, heads, head_dim = sequences[0].shape
    return batch, heads, head_dim, head_dim


def _numbers_per_token(sequences: Tensors) -> float:
    batch, heads, head_dim, _ = _state_shape(sequences)
    return batch * heads * wkv_scratch_elements(head_dim)


WKV = Rule(_step, _forward, _backward, _state_shape, _numbers_per_token)

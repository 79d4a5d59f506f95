"""The gated delta rule: the state decays, then moves what it holds under the key towards the value.

Sequences: `values` [batch, tokens, key heads, group, value width], `queries` and `keys` [batch, tokens, key heads, 1,
key width] of any length, and `strengths` and `log_decays` [batch, tokens, key heads, group, 1]. A logarithm of minus
infinity drops the state. The state is [batch, key heads, group, key width, value width].

Within a chunk, each token's correction depends on the earlier ones through a triangular system. With its inverse,
a chunk is a few matrix products (Yang et al., arXiv 2412.06464).
"""

import math

import torch
from torch import Tensor

from megatron.config.spans import CPU_DELTA_CHUNK, GPU_DELTA_CHUNK, delta_numbers
from megatron.kernels.recurrence.rule import Rule, Tensors, add_product_, flushed_, into_chunks, out_of_chunks

_EPSILON = 1e-6


def _chunk(tensor: Tensor) -> int:
    """Longer chunks are more work, and fewer launches."""
    return GPU_DELTA_CHUNK if tensor.is_cuda else CPU_DELTA_CHUNK


def _inverse_length(vectors: Tensor) -> Tensor:
    return (torch.linalg.vecdot(vectors, vectors).unsqueeze(-1) + _EPSILON).rsqrt()


def _step(state: Tensor, token: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    value, query, key, strength, log_decay = token
    query, key = query * _inverse_length(query) / math.sqrt(key.shape[-1]), key * _inverse_length(key)
    state = state * log_decay.exp().unsqueeze(-1)
    correction = strength * (value - (key.unsqueeze(-1) * state).sum(-2))
    state = state + key.unsqueeze(-1) * correction.unsqueeze(-2)
    return (query.unsqueeze(-1) * state).sum(-2), state


class _Span:
    """Each chunk's first state and its corrections. Tensors are [chunks, batch, key heads, group or 1, ...]."""

    def __init__(self, state: Tensor, sequences: Tensors) -> None:
        size = _chunk(state)
        values, queries, keys, self.strengths, log_decays = (into_chunks(part, size) for part in sequences)
        self.query_scales, self.key_scales = _inverse_length(queries), _inverse_length(keys)
        self.queries = queries.mul_(self.query_scales / math.sqrt(keys.shape[-1]))
        self.keys = keys.mul_(self.key_scales)
        identity = torch.eye(size, device=state.device)
        self.earlier = torch.ones_like(identity).tril_(-1)
        # Running products, since differences of summed logarithms lose a weak decay that follows a strong one.
        decays = log_decays.exp_()
        self.between = flushed_(torch.addcmul(1 - self.earlier, decays, self.earlier).cumprod_(-2).tril_())
        self.from_start, self.to_end = flushed_(decays.cumprod(-2)), self.between[..., -1, :, None]
        self.whole = self.from_start[..., -1:, :]
        self.scores = (self.queries @ self.keys.mT) * self.between
        self.overlaps = (self.keys @ self.keys.mT).mul_(self.earlier) * self.between
        # Solved as its transpose, which is laid out as the library wants it.
        system = (self.overlaps * self.strengths).mT
        self.inverse = torch.linalg.solve_triangular(system, identity, upper=True, unitriangular=True).mT
        self.reading_queries, self.reading_keys = self.queries * self.from_start, self.keys * self.from_start
        self.writing_keys = self.keys * self.to_end
        self.errors, self.corrections = values, torch.empty_like(values)
        self.states = state.new_empty(len(values) + 1, *state.shape)
        self.states[0] = state
        for chunk, state in enumerate(self.states[:-1]):
            errors = add_product_(self.errors[chunk], self.reading_keys[chunk], state, alpha=-1)
            torch.matmul(self.inverse[chunk], errors * self.strengths[chunk], out=self.corrections[chunk])
            following = torch.mul(state, self.whole[chunk], out=self.states[chunk + 1])
            add_product_(following, self.writing_keys[chunk].mT, self.corrections[chunk])


def _forward(state: Tensor, sequences: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    span = _Span(state, sequences)
    outputs = add_product_(span.scores @ span.corrections, span.reading_queries, span.states[:-1])
    return out_of_chunks(outputs, sequences[0].shape[1]), span.states[-1].clone()


def _backward(
    state: Tensor, sequences: Tensors, weights: Tensors, of_outputs: Tensor, of_last: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    span, of_outputs = _Span(state, sequences), into_chunks(of_outputs, _chunk(state))
    of_states, of_scaled_errors, of_values = _through_states(span, of_outputs, of_last)
    states, of_following = span.states[:-1], of_states[1:]
    of_scores, of_system = of_outputs @ span.corrections.mT, (of_scaled_errors @ span.corrections.mT).neg_()
    of_reading_queries, of_reading_keys = of_outputs @ states.mT, (of_values @ states.mT).neg_()
    of_writing_keys = span.corrections @ of_following.mT

    by_overlap = of_system * span.overlaps
    of_strengths = _dot(of_scaled_errors, span.errors).add_(by_overlap.sum(-1, keepdim=True))
    of_log_between = by_overlap.mul_(span.strengths).addcmul_(of_scores, span.scores)
    of_log_between[..., -1, :, None] += _dot(of_writing_keys, span.writing_keys)
    of_log_from_start = _dot(of_reading_queries, span.reading_queries).add_(_dot(of_reading_keys, span.reading_keys))
    of_log_from_start[..., -1, :] += _dot(of_following.flatten(-2), states.flatten(-2)) * span.whole[..., 0]
    # A token's decay is a factor of every product that reaches from before it to it or beyond.
    of_log_decays = of_log_from_start.flip(-2).cumsum(-2).flip(-2)
    of_log_decays[..., 1:, 0] += of_log_between.cumsum_(-1).mul_(span.earlier).sum(-2)[..., :-1]

    of_query_keys = _over_group(of_scores.mul_(span.between))
    of_key_keys = _over_group(of_system.mul_(span.between).mul_(span.strengths)).mul_(span.earlier)
    of_queries = add_product_(_over_group(of_reading_queries.mul_(span.from_start)), of_query_keys, span.keys)
    of_keys = _over_group(of_reading_keys.mul_(span.from_start).addcmul_(of_writing_keys, span.to_end))
    add_product_(of_keys, of_query_keys.mT, span.queries)
    add_product_(of_keys, of_key_keys + of_key_keys.mT, span.keys)
    width = span.keys.shape[-1]
    of_queries.addcmul_(span.queries, _dot(of_queries, span.queries), value=-width)
    of_queries.mul_(span.query_scales / math.sqrt(width))
    of_keys.addcmul_(span.keys, _dot(of_keys, span.keys), value=-1).mul_(span.key_scales)
    gradients = of_values, of_queries, of_keys, of_strengths, of_log_decays
    return of_states[0].clone(), [out_of_chunks(gradient, sequences[0].shape[1]) for gradient in gradients], ()


def _through_states(span: _Span, of_outputs: Tensor, of_last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the states, of the errors times their strengths, and of the values, from the last chunk back."""
    of_corrections, of_states = span.scores.mT @ of_outputs, torch.empty_like(span.states)
    torch.matmul(span.reading_queries.mT, of_outputs, out=of_states[:-1])
    of_states[-1] = of_last
    of_scaled_errors = torch.empty_like(of_corrections)
    for chunk in reversed(range(len(of_outputs))):
        of_chunk = add_product_(of_corrections[chunk], span.writing_keys[chunk], of_states[chunk + 1])
        torch.matmul(span.inverse[chunk].mT, of_chunk, out=of_scaled_errors[chunk])
        of_values = torch.mul(of_scaled_errors[chunk], span.strengths[chunk], out=of_chunk)
        of_states[chunk].addcmul_(of_states[chunk + 1], span.whole[chunk])
        add_product_(of_states[chunk], span.reading_keys[chunk].mT, of_values, alpha=-1)
    return of_states, of_scaled_errors, of_corrections


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _over_group(gradient: Tensor) -> Tensor:
    return gradient if gradient.shape[3] == 1 else gradient.sum(3, keepdim=True)


def _state_shape(sequences: Tensors) -> tuple[int, ...]:
    batch, _, heads, group, width = sequences[0].shape
    return batch, heads, group, sequences[2].shape[-1], width


def _numbers_per_token(sequences: Tensors) -> float:
    *heads, key_width, v_head_dim = _state_shape(sequences)
    return math.prod(heads) * delta_numbers(key_width, v_head_dim, _chunk(sequences[0]))


DELTA_RULE = Rule(_step, _forward, _backward, _state_shape, _numbers_per_token)

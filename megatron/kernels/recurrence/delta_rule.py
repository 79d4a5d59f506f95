"""Gated DeltaNet's recurrence, the gated delta rule (Yang et al., arXiv 2412.06464).

For each token the state S decays, and then what it holds under the key k moves towards the value v:

    S = decay * S;  u = beta * (v - k S);  S = S + k^T u;  output = q S

Sequences: `values` [batch, tokens, key heads, group, v_dim], `queries` and `keys` [batch, tokens, key heads, 1, k_dim],
which are L2-normalised here, and `betas` and `log_decays` [batch, tokens, key heads, group, 1]. A group is the value
heads that share a key head. A log-decay of -inf resets the state, which is [batch, key heads, group, k_dim, v_dim].

Within a chunk, each correction u depends on the earlier ones through a triangular system. Let S be the state before
the chunk, g[i] the decay from there through token i, and D[i, j] the decay from token j to token i, or 0 for j > i:

    (I + beta * strictly_lower(K K^T * D)) U = beta * (V - (g * K) S)
    outputs = (g * Q) S + (Q K^T * D) U
    next S  = g[-1] * S + (D[-1] * K)^T U

The matrix on the left does not involve S, so it is inverted for all chunks at once. Only a few matmuls per chunk are
sequential.
"""

import math

import torch
from torch import Tensor

from megatron.cost.recurrent import CPU_DELTA_CHUNK, GPU_DELTA_CHUNK, delta_scratch_elements
from megatron.kernels.recurrence.rule import Rule, Tensors, add_matmul_, flush_to_zero_, into_chunks, out_of_chunks

_EPSILON = 1e-6


def _chunk_size(tensor: Tensor) -> int:
    """Longer chunks are more work, and fewer launches."""
    return GPU_DELTA_CHUNK if tensor.is_cuda else CPU_DELTA_CHUNK


def _inverse_norm(vectors: Tensor) -> Tensor:
    return (torch.linalg.vecdot(vectors, vectors).unsqueeze(-1) + _EPSILON).rsqrt()


def _step(state: Tensor, token: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    value, query, key, beta, log_decay = token
    query = query * _inverse_norm(query) / math.sqrt(key.shape[-1])
    key = key * _inverse_norm(key)
    state = state * log_decay.exp().unsqueeze(-1)
    correction = beta * (value - (key.unsqueeze(-1) * state).sum(-2))
    state = state + key.unsqueeze(-1) * correction.unsqueeze(-2)
    return (query.unsqueeze(-1) * state).sum(-2), state


class _Span:
    """The forward pass over a span, up to each chunk's first state and its corrections U.

    Tensors are [chunks, batch, key heads, group or 1, ...], and shape comments give the last two dimensions.
    """

    def __init__(self, state: Tensor, sequences: Tensors) -> None:
        size = _chunk_size(state)
        values, queries, keys, self.betas, log_decays = (into_chunks(part, size) for part in sequences)

        # L2-normalise queries and keys. Queries also take attention's 1 / sqrt(k_dim).
        self.query_scales = _inverse_norm(queries)
        self.key_scales = _inverse_norm(keys)
        self.queries = queries.mul_(self.query_scales / math.sqrt(keys.shape[-1]))
        self.keys = keys.mul_(self.key_scales)

        identity = torch.eye(size, device=state.device)
        self.strictly_lower = torch.ones_like(identity).tril_(-1)
        # Cumulative products, since differences of summed logarithms lose a weak decay that follows a strong one.
        decays = log_decays.exp_()
        # D, [size, size]: column j holds 1 down to row j and the decays below it, and is multiplied downwards.
        self.decay_mask = flush_to_zero_(
            torch.addcmul(1 - self.strictly_lower, decays, self.strictly_lower).cumprod_(-2).tril_()
        )
        self.decay_from_start = flush_to_zero_(decays.cumprod(-2))  # g, [size, 1]
        self.decay_to_end = self.decay_mask[..., -1, :, None]  # D[-1], [size, 1]
        self.chunk_decay = self.decay_from_start[..., -1:, :]  # g[-1], [1, 1]

        self.scores = (self.queries @ self.keys.mT) * self.decay_mask
        self.overlaps = (self.keys @ self.keys.mT).mul_(self.strictly_lower) * self.decay_mask
        # Solved as its transpose, which is laid out as the library wants it. `unitriangular` supplies the I.
        system = (self.overlaps * self.betas).mT
        self.inverse = torch.linalg.solve_triangular(system, identity, upper=True, unitriangular=True).mT
        self.reading_queries = self.queries * self.decay_from_start
        self.reading_keys = self.keys * self.decay_from_start
        self.writing_keys = self.keys * self.decay_to_end

        # The sequential part. `errors` starts as V and becomes V - (g * K) S, [size, v_dim].
        self.errors = values
        self.corrections = torch.empty_like(values)
        self.states = state.new_empty(len(values) + 1, *state.shape)
        self.states[0] = state
        for chunk, state in enumerate(self.states[:-1]):
            errors = add_matmul_(self.errors[chunk], self.reading_keys[chunk], state, alpha=-1)
            torch.matmul(self.inverse[chunk], errors * self.betas[chunk], out=self.corrections[chunk])
            next_state = torch.mul(state, self.chunk_decay[chunk], out=self.states[chunk + 1])
            add_matmul_(next_state, self.writing_keys[chunk].mT, self.corrections[chunk])


def _forward(state: Tensor, sequences: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    span = _Span(state, sequences)
    outputs = add_matmul_(span.scores @ span.corrections, span.reading_queries, span.states[:-1])
    return out_of_chunks(outputs, sequences[0].shape[1]), span.states[-1].clone()


def _backward(
    state: Tensor, sequences: Tensors, weights: Tensors, grad_outputs: Tensor, grad_last_state: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    """Recompute the span, and differentiate the module docstring's equations by hand."""
    span = _Span(state, sequences)
    grad_outputs = into_chunks(grad_outputs, _chunk_size(state))
    grad_states, grad_scaled_errors, grad_values = _backward_through_states(span, grad_outputs, grad_last_state)
    states = span.states[:-1]
    grad_next_states = grad_states[1:]

    # The other operand of each matmul, for all chunks at once.
    grad_scores = grad_outputs @ span.corrections.mT
    grad_system = (grad_scaled_errors @ span.corrections.mT).neg_()
    grad_reading_queries = grad_outputs @ states.mT
    grad_reading_keys = (grad_values @ states.mT).neg_()
    grad_writing_keys = span.corrections @ grad_next_states.mT

    # Betas and decays. For a factor f of x, the gradient of log f is grad_x * x, so nothing is divided by a decay.
    by_overlap = grad_system * span.overlaps
    grad_betas = _dot(grad_scaled_errors, span.errors).add_(by_overlap.sum(-1, keepdim=True))
    grad_log_decay_mask = by_overlap.mul_(span.betas).addcmul_(grad_scores, span.scores)
    grad_log_decay_mask[..., -1, :, None] += _dot(grad_writing_keys, span.writing_keys)
    grad_log_from_start = _dot(grad_reading_queries, span.reading_queries).add_(
        _dot(grad_reading_keys, span.reading_keys)
    )
    grad_log_from_start[..., -1, :] += _dot(grad_next_states.flatten(-2), states.flatten(-2)) * span.chunk_decay[..., 0]
    # A token's decay is a factor of every product that reaches from before it to it or beyond.
    grad_log_decays = grad_log_from_start.flip(-2).cumsum(-2).flip(-2)
    grad_log_decays[..., 1:, 0] += grad_log_decay_mask.cumsum_(-1).mul_(span.strictly_lower).sum(-2)[..., :-1]

    # Queries and keys: through Q K^T, K K^T and their decayed copies.
    grad_query_keys = _sum_over_group(grad_scores.mul_(span.decay_mask))
    grad_key_keys = _sum_over_group(grad_system.mul_(span.decay_mask).mul_(span.betas)).mul_(span.strictly_lower)
    grad_queries = add_matmul_(
        _sum_over_group(grad_reading_queries.mul_(span.decay_from_start)), grad_query_keys, span.keys
    )
    grad_keys = _sum_over_group(
        grad_reading_keys.mul_(span.decay_from_start).addcmul_(grad_writing_keys, span.decay_to_end)
    )
    add_matmul_(grad_keys, grad_query_keys.mT, span.queries)
    add_matmul_(grad_keys, grad_key_keys + grad_key_keys.mT, span.keys)

    # Through the L2 normalisation: remove the component along the vector itself, then scale.
    head_dim = span.keys.shape[-1]
    grad_queries.addcmul_(span.queries, _dot(grad_queries, span.queries), value=-head_dim)
    grad_queries.mul_(span.query_scales / math.sqrt(head_dim))
    grad_keys.addcmul_(span.keys, _dot(grad_keys, span.keys), value=-1).mul_(span.key_scales)
    gradients = grad_values, grad_queries, grad_keys, grad_betas, grad_log_decays
    return grad_states[0].clone(), [out_of_chunks(gradient, sequences[0].shape[1]) for gradient in gradients], ()


def _backward_through_states(
    span: _Span, grad_outputs: Tensor, grad_last_state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The sequential part, from the last chunk back: the gradients of the states, beta * errors, and the values."""
    grad_corrections = span.scores.mT @ grad_outputs
    grad_states = torch.empty_like(span.states)
    torch.matmul(span.reading_queries.mT, grad_outputs, out=grad_states[:-1])
    grad_states[-1] = grad_last_state
    grad_scaled_errors = torch.empty_like(grad_corrections)
    for chunk in reversed(range(len(grad_outputs))):
        grad_chunk = add_matmul_(grad_corrections[chunk], span.writing_keys[chunk], grad_states[chunk + 1])
        torch.matmul(span.inverse[chunk].mT, grad_chunk, out=grad_scaled_errors[chunk])
        # This overwrites the chunk's part of `grad_corrections`, which is returned as the values' gradient.
        grad_values = torch.mul(grad_scaled_errors[chunk], span.betas[chunk], out=grad_chunk)
        grad_states[chunk].addcmul_(grad_states[chunk + 1], span.chunk_decay[chunk])
        add_matmul_(grad_states[chunk], span.reading_keys[chunk].mT, grad_values, alpha=-1)
    return grad_states, grad_scaled_errors, grad_corrections


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _sum_over_group(gradient: Tensor) -> Tensor:
    """Queries and keys are broadcast over a group's value heads, so their gradients sum over it."""
    if gradient.shape[3] == 1:
        return gradient
    return gradient.sum(3, keepdim=True)


def _state_shape(sequences: Tensors) -> tuple[int, ...]:
    batch, _, heads, group, v_head_dim = sequences[0].shape
    return batch, heads, group, sequences[2].shape[-1], v_head_dim


def _numbers_per_token(sequences: Tensors) -> float:
    *heads, key_width, v_head_dim = _state_shape(sequences)
    return math.prod(heads) * delta_scratch_elements(key_width, v_head_dim, _chunk_size(sequences[0]))


DELTA_RULE = Rule(_step, _forward, _backward, _state_shape, _numbers_per_token)

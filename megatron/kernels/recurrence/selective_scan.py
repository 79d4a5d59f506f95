"""Mamba's selective scan.

    dt = softplus(raw_dt + bias);  state = exp(dt * A) * state + B * dt * input;  output = C . state

Sequences: `inputs` and `raw_dt` [batch, tokens, channels], `B` and `C` [batch, tokens, state size], and `resets`
[batch, tokens, 1], which is 1 where the state is zeroed before the token. Weights: the negative `A`
[state size, channels], and dt's `bias`. The state is [batch, state size, channels].

Each element of the state has its own decay, so there is no chunked matmul form. A span materialises the state after
every token, with a parallel scan.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.cost.recurrent import scan_scratch_elements
from megatron.kernels.recurrence.rule import Rule, Tensors, scan_, scan_back_, sum_over_tokens

_RESET_DT = 1e30  # added to dt at a reset, so that the decay exp(dt * A) underflows to 0


def _step(state: Tensor, token: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    inputs, raw_dt, B, C, resets = token
    A, bias = weights
    dt = F.softplus(raw_dt + bias)
    state = (dt[:, None] * A).exp() * state * (1 - resets[:, None])
    state = state + B[:, :, None] * (dt * inputs)[:, None]
    return (C[:, :, None] * state).sum(1), state


class _Span:
    """The forward pass over a span. `decays` and `states` are [tokens, batch, state size, channels]."""

    def __init__(self, state: Tensor, sequences: Tensors, weights: Tensors) -> None:
        self.inputs, raw_dt, self.B, self.C, resets = map(_tokens_first, sequences)
        A, bias = weights
        self.raw_dt = raw_dt + bias
        self.dt = F.softplus(self.raw_dt)
        self.dt_inputs = self.dt * self.inputs
        dt = self.dt.add(resets, alpha=_RESET_DT).unsqueeze(2)
        # A CPU's exp2 keeps its speed where the result underflows. A GPU's would be compiled at run time.
        if dt.is_cpu:
            self.decays = (dt * (A / math.log(2))).exp2_()
        else:
            self.decays = (dt * A).exp_()
        self.states = self.B.unsqueeze(3) * self.dt_inputs.unsqueeze(2)
        self.states[0].addcmul_(self.decays[0], state)
        scan_(self.decays, self.states)


def _forward(state: Tensor, sequences: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    span = _Span(state, sequences, weights)
    return _contract_state(span.C, span.states).transpose(0, 1), span.states[-1].clone()


def _backward(
    state: Tensor, sequences: Tensors, weights: Tensors, grad_outputs: Tensor, grad_last_state: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    """Recompute the span, and reverse its steps by hand. State-sized buffers are reused once they are spent."""
    span = _Span(state, sequences, weights)
    grad_outputs = _tokens_first(grad_outputs)
    grad_states = span.C.unsqueeze(3) * grad_outputs.unsqueeze(2)
    grad_states[-1] += grad_last_state
    scan_back_(span.decays, grad_states)
    grad_C = _contract_channels(grad_outputs, span.states)
    grad_B = _contract_channels(span.dt_inputs, grad_states)
    grad_dt_inputs = _contract_state(span.B, grad_states)

    # The gradient of the exponent dt * A is grad_state * decay * previous state.
    # Before the last factor, the first token's is the gradient of the incoming state.
    grad_exponents = grad_states.mul_(span.decays)
    grad_first_state = grad_exponents[0].clone()
    grad_exponents[0] *= state
    grad_exponents[1:] *= span.states[:-1]
    grad_A = sum_over_tokens(torch.mul(grad_exponents, span.dt.unsqueeze(2), out=span.decays))
    # dt acts through the exponent and through dt * input. The derivative of softplus is the sigmoid.
    grad_raw_dt = (
        grad_exponents.mul_(weights[0]).sum(2).addcmul_(grad_dt_inputs, span.inputs).mul_(span.raw_dt.sigmoid_())
    )
    grad_sequences = grad_dt_inputs.mul_(span.dt), grad_raw_dt, grad_B, grad_C
    return (
        grad_first_state,
        [gradient.transpose(0, 1) for gradient in grad_sequences],
        (grad_A, sum_over_tokens(grad_raw_dt)),
    )


def _tokens_first(sequence: Tensor) -> Tensor:
    return sequence.transpose(0, 1).float().contiguous()


def _contract_state(factors: Tensor, states: Tensor) -> Tensor:
    """[tokens, batch, state size] with [tokens, batch, state size, channels] -> [tokens, batch, channels]."""
    return (factors.unsqueeze(2) @ states).squeeze(2)


def _contract_channels(factors: Tensor, states: Tensor) -> Tensor:
    """[tokens, batch, channels] with [tokens, batch, state size, channels] -> [tokens, batch, state size]."""
    return (factors.unsqueeze(2) @ states.mT).squeeze(2)


def _state_shape(sequences: Tensors) -> tuple[int, ...]:
    return len(sequences[0]), sequences[2].shape[2], sequences[0].shape[2]


def _numbers_per_token(sequences: Tensors) -> float:
    batch, state_size, channels = _state_shape(sequences)
    return batch * channels * scan_scratch_elements(state_size)


SELECTIVE_SCAN = Rule(_step, _forward, _backward, _state_shape, _numbers_per_token)

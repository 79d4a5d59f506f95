"""Mamba's recurrence: state = exp(step * rates) * state + step * input * writes, and output = reads . state.

Sequences: `inputs` and `raw_steps` [batch, tokens, channels], `writes` and `reads` [batch, tokens, state size], and
`opens` [batch, tokens, 1], which is 1 where the state is dropped first. Weights: the negative `rates`
[state size, channels], and the steps' `bias`. The state is [batch, state size, channels].

Each number of the state has a decay of its own, so no matrix product can stand in for the scan.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config.spans import scan_numbers
from megatron.kernels.recurrence.rule import Rule, Tensors, over_tokens, scan_, scan_back_

_ENDLESS_STEP = 1e30


def _step(state: Tensor, token: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    (inputs, raw_steps, writes, reads, opens), (rates, bias) = token, weights
    steps = F.softplus(raw_steps + bias)
    state = (steps[:, None] * rates).exp() * state * (1 - opens[:, None])
    state = state + writes[:, :, None] * (steps * inputs)[:, None]
    return (reads[:, :, None] * state).sum(1), state


class _Span:
    """The state after each token. Tensors are [tokens, batch, ...]."""

    def __init__(self, state: Tensor, sequences: Tensors, weights: Tensors) -> None:
        self.inputs, raw_steps, self.writes, self.reads, opens = map(_tokens_first, sequences)
        rates, bias = weights
        self.raw_steps = raw_steps + bias
        self.steps = F.softplus(self.raw_steps)
        self.written = self.steps * self.inputs
        steps = self.steps.add(opens, alpha=_ENDLESS_STEP).unsqueeze(2)
        # A CPU's exp2 keeps its speed where the result underflows. A GPU's would be compiled at run time.
        self.decays = (steps * (rates / math.log(2))).exp2_() if steps.is_cpu else (steps * rates).exp_()
        self.states = self.writes.unsqueeze(3) * self.written.unsqueeze(2)
        self.states[0].addcmul_(self.decays[0], state)
        scan_(self.decays, self.states)


def _forward(state: Tensor, sequences: Tensors, weights: Tensors) -> tuple[Tensor, Tensor]:
    span = _Span(state, sequences, weights)
    return _over_state(span.reads, span.states).transpose(0, 1), span.states[-1].clone()


def _backward(
    state: Tensor, sequences: Tensors, weights: Tensors, of_outputs: Tensor, of_last: Tensor
) -> tuple[Tensor, Tensors, Tensors]:
    span, of_outputs = _Span(state, sequences, weights), _tokens_first(of_outputs)
    of_states = span.reads.unsqueeze(3) * of_outputs.unsqueeze(2)
    of_states[-1] += of_last
    scan_back_(span.decays, of_states)
    of_reads, of_writes = _over_channels(of_outputs, span.states), _over_channels(span.written, of_states)
    of_written = _over_state(span.writes, of_states)
    of_exponents = of_states.mul_(span.decays)
    of_first = of_exponents[0].clone()
    of_exponents[0] *= state
    of_exponents[1:] *= span.states[:-1]
    of_rates = over_tokens(torch.mul(of_exponents, span.steps.unsqueeze(2), out=span.decays))
    of_steps = of_exponents.mul_(weights[0]).sum(2).addcmul_(of_written, span.inputs).mul_(span.raw_steps.sigmoid_())
    of_sequences = of_written.mul_(span.steps), of_steps, of_writes, of_reads
    return of_first, [gradient.transpose(0, 1) for gradient in of_sequences], (of_rates, over_tokens(of_steps))


def _tokens_first(sequence: Tensor) -> Tensor:
    return sequence.transpose(0, 1).float().contiguous()


def _over_state(factors: Tensor, states: Tensor) -> Tensor:
    return (factors.unsqueeze(2) @ states).squeeze(2)


def _over_channels(factors: Tensor, states: Tensor) -> Tensor:
    return (factors.unsqueeze(2) @ states.mT).squeeze(2)


def _state_shape(sequences: Tensors) -> tuple[int, ...]:
    return len(sequences[0]), sequences[2].shape[2], sequences[0].shape[2]


def _numbers_per_token(sequences: Tensors) -> float:
    batch, state_size, channels = _state_shape(sequences)
    return batch * channels * scan_numbers(state_size)


SELECTIVE_SCAN = Rule(_step, _forward, _backward, _state_shape, _numbers_per_token)

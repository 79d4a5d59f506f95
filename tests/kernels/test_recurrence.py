"""The chunked recurrences, against their reference implementations in fp64 and against `transformers`."""

import math

import pytest
import torch

from megatron.cost import recurrent
from megatron.kernels.recurrence import delta_rule
from megatron.kernels.recurrence.convolution import convolution, plain_convolution
from megatron.kernels.recurrence.rule import scan_, scan_back_
from megatron.kernels.recurrence.spans import RULES, recur
from tests.support.live_tensors import LiveTensors
from tests.support.recurrent import assert_near

NAMES = ["selective_scan", "delta_rule", "wkv"]
# The mean and spread of the logarithm of minus the logarithm of a decay.
DECAYS = {"usual": (-3, 1), "none": (-25, 0), "strong": (5, 1), "mixed": (-4, 6)}


def arguments(name, tokens, decays="usual", width=6, resets=0.03):
    torch.manual_seed(0)
    mean, spread = DECAYS[decays]

    def draw(*shape):
        return torch.randn(2, tokens, *shape)

    opens = torch.rand(2, tokens, 1) < resets
    if name == "selective_scan":
        rates = -(mean + spread * torch.randn(16, width)).exp()
        return [draw(width), 3 * draw(width), draw(16), draw(16), opens], [rates, torch.randn(width)]
    shape = (2, 2, 1) if name == "delta_rule" else (2, width)
    logarithms = -(mean + spread * draw(*shape)).exp()
    logarithms[opens[..., 0]] = -math.inf
    if name == "wkv":
        return [draw(2, width), draw(2, width), draw(2, width), logarithms.exp()], []
    return [draw(2, 2, width), draw(2, 1, width + 2), draw(2, 1, width + 2), draw(2, 2, 1).sigmoid(), logarithms], []


def results(function, sequences, weights):
    """The output, and its gradients."""
    sequences, weights = (
        [part.detach().requires_grad_(part.is_floating_point()) for part in parts] for parts in (sequences, weights)
    )
    output = function(sequences, weights)
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(output.dtype)
    leaves = [part for part in sequences + weights if part.requires_grad]
    return output.detach(), *torch.autograd.grad(output, leaves, incoming)


def exact_results(name, sequences, weights):
    def in_fp64(sequences, weights):
        state, outputs = torch.zeros(RULES[name].state_shape(sequences), dtype=torch.float64), []
        for token in zip(*(part.double().unbind(1) for part in sequences), strict=True):
            output, state = RULES[name].step(state, token, [weight.double() for weight in weights])
            outputs.append(output)
        return torch.stack(outputs, 1)

    return results(in_fp64, sequences, weights)


@pytest.mark.parametrize("length", range(1, 14))
def test_the_scan_by_pairs_and_its_transpose(length):
    decays = torch.rand(length, 1, dtype=torch.float64)
    forward, back = torch.eye(length, dtype=torch.float64), torch.eye(length, dtype=torch.float64)
    scan_(decays, forward)
    scan_back_(decays, back)
    expected = [[decays[j + 1 : i + 1].prod() * (j <= i) for j in range(length)] for i in range(length)]
    torch.testing.assert_close(forward, torch.tensor(expected))
    torch.testing.assert_close(back, forward.T)


@pytest.mark.parametrize("decays", DECAYS)
@pytest.mark.parametrize("name", NAMES)
def test_chunks_give_what_single_tokens_do_however_strong_the_decay(name, decays, monkeypatch):
    sequences, weights = arguments(name, 151, decays)
    expected = exact_results(name, sequences, weights)
    for span in (None, 70):
        assert_near(
            results(lambda *parts, span=span: recur(name, *parts, span), sequences, weights), expected, 1e-5, 1e-9
        )
        monkeypatch.setattr(delta_rule, "CPU_DELTA_CHUNK", recurrent.GPU_DELTA_CHUNK)


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_rule_and_bfloat16(name):
    sequences, weights = arguments(name, 100)
    count = 4 if name == "selective_scan" else 3  # decays stay in fp32
    sequences = [part.bfloat16() for part in sequences[:count]] + sequences[count:]
    expected = exact_results(name, sequences, weights)
    for rule in (name, f"plain {name}"):
        found = results(lambda *parts, rule=rule: recur(rule, *parts), sequences, weights)
        assert [part.dtype for part in found[1:]] == [part.dtype for part in expected[1:]]
        assert_near(found, expected, 3e-3)  # one rounding of each result


@pytest.mark.extended
@pytest.mark.parametrize("decays", ["none", "mixed"])
@pytest.mark.parametrize("name", NAMES)
def test_errors_do_not_build_up_over_ten_thousand_tokens(name, decays):
    sequences, weights = arguments(name, 10_000, decays, resets=0)
    found = results(lambda *parts: recur(name, *parts), sequences, weights)
    assert_near(found, exact_results(name, sequences, weights))


def test_the_delta_rule_stays_exact_on_one_repeated_key():
    """There the triangular system is as far from the identity as it can be."""
    (values, queries, keys, strengths, logarithms), _ = arguments("delta_rule", 128, "none", resets=0)
    sequences = [values, queries, keys[:, :1] + 0.01 * keys, 1 - strengths / 100, logarithms]
    found = results(lambda *parts: recur("delta_rule", *parts), sequences, [])
    assert_near(found, exact_results("delta_rule", sequences, []))


def test_the_scans_are_those_of_transformers():
    from transformers.models.mamba.modeling_mamba import mamba_selective_scan
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    def their_scan(sequences, weights):
        inputs, steps, writes, reads = (part.mT for part in sequences[:4])
        options = {"delta_bias": weights[1], "delta_softplus": True}
        return mamba_selective_scan(inputs, steps, weights[0].T, writes, reads, **options).mT

    def their_delta_rule(sequences, weights):
        values, queries, keys, strengths, logarithms = (part.flatten(2, 3) for part in sequences)
        parts = queries, keys, values, logarithms[..., 0], strengths[..., 0]
        return torch_chunk_gated_delta_rule(*parts, use_qk_l2norm_in_kernel=True)[0].view_as(sequences[0])

    for name, theirs in (("selective_scan", their_scan), ("delta_rule", their_delta_rule)):
        given = arguments(name, 150, resets=0)
        assert_near(results(lambda *parts, name=name: recur(name, *parts, 64), *given), results(theirs, *given))


@pytest.mark.parametrize("tokens", [2, 9])
@pytest.mark.parametrize("documents", [False, True])
def test_the_convolution_matches_its_reference(tokens, documents):
    depths = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 2], [0, 0, 1, 0, 1, 2, 3, 4, 5]])[:, :tokens, None]
    given = [torch.randn(2, tokens, 5)], [torch.randn(5, 1, 4), torch.randn(5)]
    fast, plain = (
        results(lambda inputs, weights, f=f: f(*inputs, *weights, depths if documents else None), *given)
        for f in (convolution, plain_convolution)
    )
    assert_near(fast, plain, 1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_span_holds_about_as_many_numbers_as_it_is_sized_for(name):
    (sequences, weights), rule = arguments(name, 256, width=64), RULES[name]
    state = torch.zeros(rule.state_shape(sequences))
    with LiveTensors(existing=[state, *sequences, *weights]) as live:
        rule.backward(state, sequences, weights, sequences[0], state)
    assert 4 * 256 * rule.numbers_per_token(sequences) == pytest.approx(live.peak, rel=0.15)

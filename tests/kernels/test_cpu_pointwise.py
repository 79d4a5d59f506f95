import pytest
import torch
import torch.nn.functional as F

from megatron.kernels import cpu_pointwise
from megatron.kernels.rotary import apply_rope


def with_gradients(function, *inputs):
    result = function(*inputs)
    with torch.no_grad():
        assert torch.equal(function(*inputs), result)
    incoming = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    return result, torch.autograd.grad(result, [part for part in inputs if part.requires_grad], incoming)


@pytest.mark.parametrize("trained", [True, False])
def test_rms_norm_equals_torchs(trained):
    hidden = (torch.randn(2, 5, 3, 40) * 3 + 2).requires_grad_()[..., 1, :24]
    weight = torch.randn(24, requires_grad=trained)
    ours = with_gradients(lambda *inputs: cpu_pointwise.rms_norm(*inputs, 0.1), hidden, weight)
    torch.testing.assert_close(ours, with_gradients(lambda x, gain: F.rms_norm(x, (24,), gain, 0.1), hidden, weight))


@pytest.mark.parametrize("pairs", [3, 8])
def test_the_turn_equals_its_definition(pairs):
    inputs = torch.randn(2, 5, 4, 16, requires_grad=True)[:, :, :3], *torch.randn(2, 1, 5, 1, pairs)
    torch.testing.assert_close(with_gradients(cpu_pointwise.rotate, *inputs), with_gradients(apply_rope, *inputs))


@pytest.mark.parametrize("scaled", [True, False])
def test_swiglu_equals_its_definition(scaled):
    def plain(gate, up, scales=1):
        return F.silu(gate) * up * scales

    gate, up = (torch.randn(7, 48) * 3).requires_grad_().chunk(2, -1)
    inputs = (gate, up, torch.rand(7, 1, requires_grad=True)) if scaled else (gate, up)
    torch.testing.assert_close(with_gradients(cpu_pointwise.swiglu, *inputs), with_gradients(plain, *inputs))

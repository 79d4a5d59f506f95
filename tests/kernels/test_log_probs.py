"""Log-probabilities in chunks, against torch's on all logits."""

import pytest
import torch
import torch.nn.functional as F

from megatron.kernels.cross_entropy import LossOptions, fused_log_probs, plain_log_probs


@pytest.mark.parametrize("log_probs", [fused_log_probs, plain_log_probs])
def test_values_and_gradients_under_a_loss_that_is_not_linear(log_probs):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in ((23, 8), (37, 8), (37,))]
    labels = torch.randint(37, (23,), generator=generator)
    ours = log_probs(*inputs, labels, LossOptions(chunk_tokens=5))
    theirs = F.linear(*inputs).log_softmax(-1)[range(23), labels]
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(F.logsigmoid(side[:11] - side[12:]).sum(), inputs) for side in (ours, theirs)]
    torch.testing.assert_close(*gradients)

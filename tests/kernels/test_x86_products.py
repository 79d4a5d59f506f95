"""The compiled products against torch in fp64, at sizes on both sides of every tile's and panel's edge."""

import platform
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.kernels import grouped, x86_products

CAPABILITY = torch.backends.cpu.get_cpu_capability()
pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or CAPABILITY == "DEFAULT", reason="built for x86 Linux"
)
SIZES = st.sampled_from([1, 7, 23, 24, 25, 47, 48, 49, 100, 255, 256, 257, 400])


@contextmanager
def running_on(capability, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with mock.patch.object(torch.backends.cpu, "get_cpu_capability", lambda: capability):
            yield
    finally:
        torch.set_num_threads(before)


def assert_gives(expected, start, compute):
    """`compute` changes a copy of `start`, to the same bits with any vectors and threads, and nothing around it."""
    results = []
    for capability, threads in [(CAPABILITY, 1), (CAPABILITY, 3), ("AVX2", 2)]:
        frame = torch.full([size + 2 for size in start.shape], 7.0)
        inside = frame[(slice(1, -1),) * start.dim()].copy_(start)
        with running_on(capability, threads):
            compute(inside)
        results.append(inside.clone())
        inside.fill_(7.0)
        assert (frame == 7).all()
    torch.testing.assert_close(results[0].double(), expected, atol=2e-4, rtol=1e-5)
    assert all(torch.equal(result, results[0]) for result in results)


@settings(max_examples=40)
@given(count=SIZES, hidden=SIZES, width=SIZES, down=st.booleans())
def test_the_experts_products_match_torchs(count, hidden, width, down):
    torch.manual_seed(count)
    choices = torch.tensor([0, 2, 3])[torch.rand(count, 3).topk(2).indices]  # two of the five experts are idle
    routes, _ = grouped.sort_by_expert(choices, 5)
    sources, spans = routes.sources, list(grouped._spans(routes.ends))
    tokens, rows, sums = torch.randn(count, hidden), torch.randn(2 * count, width), torch.randn(count, hidden)
    stack = torch.randn(5, hidden, width) if down else torch.randn(5, width, hidden).mT
    of_rows, of_tokens, of_stack = rows.double(), sums.double(), stack.double()
    for expert, span in spans:
        of_rows[span] = tokens[sources[span]].double() @ stack[expert].double()
        of_tokens[sources[span]] += rows[span].double() @ stack[expert].T.double()
        of_stack[expert] += tokens[sources[span]].T.double() @ rows[span].double()
    assert_gives(of_rows, rows * torch.nan, lambda result: x86_products.to_rows(result, tokens, stack, sources, spans))
    assert_gives(of_tokens, sums, lambda total: x86_products.add_to_tokens(total, rows, stack.mT, sources, spans))
    stored = (of_stack, stack) if down else (of_stack.mT, stack.mT)
    assert_gives(*stored, lambda total: x86_products.add_to_stack(total, rows, tokens, sources, spans, down))


@settings(max_examples=25)
@given(height=SIZES, depth=SIZES, width=SIZES)
def test_a_weights_gradient_is_added_to_its_sum(height, depth, width):
    torch.manual_seed(depth)
    start, left, right = torch.randn(height, width), torch.randn(depth, height).T, torch.randn(depth, width)
    expected = start + left.double() @ right.double()
    assert_gives(expected, start, lambda total: x86_products.add_product(total, left, right))


def test_operands_that_do_not_fit_are_refused():
    result, left, right = (np.zeros((4, 4), np.float32) for _ in range(3))
    for operands, error in [
        (((result, None), (left, np.array([0, 1, 2, 4])), (right, None)), IndexError),
        (((result, None), (left, None), (right[:3], None)), ValueError),
        (((result.T, None), (left, None), (right, None)), ValueError),
        (((result.astype(np.float16), None), (left, None), (right, None)), TypeError),
    ]:
        with pytest.raises(error):
            x86_products._multiply([operands])

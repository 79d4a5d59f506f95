"""The forward pass through pipeline stages, with threads for ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from megatron.infer.stages import forward_stages
from megatron.parallel.mesh import Axis


def append_digit(digit, hidden):
    return torch.tensor([digit]) if hidden is None else hidden * 10 + digit


def test_one_process_runs_its_stages_in_order():
    assert forward_stages([partial(append_digit, digit) for digit in (1, 2, 3)]).item() == 123


def test_every_rank_gets_the_last_stages_result():
    barrier = threading.Barrier(3, timeout=60)
    values = {}

    class ThreadAxis(Axis):
        def all_reduce_(self, tensor):
            values[self.rank] = tensor.clone()
            barrier.wait()
            tensor.copy_(sum(values.values()))
            barrier.wait()
            return tensor

    def run(rank):
        zeros = partial(torch.zeros, 1, dtype=torch.int64)
        return forward_stages([partial(append_digit, rank + 1)], ThreadAxis(3, rank), zeros).item()

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(run, range(3))) == [123] * 3

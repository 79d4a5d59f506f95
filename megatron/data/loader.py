"""The data loader: one rank's micro-batches, a step at a time, from forked workers that read ahead.

A step takes the next `global_batch` samples of a stream, and deals them to the data-parallel ranks a micro-batch at a
time. With 2 ranks, micro-batches of 2 and 2 accumulation steps, rank 0 gets samples [0, 1] and [4, 5], and rank 1 gets
[2, 3] and [6, 7]. So a step holds the same samples under every layout.

Worker `w` of `n` reads steps w, w + n, w + 2n and so on, and sends them through a pipe of its own. A thread in the
trainer receives one step ahead, and pins it.
"""

import itertools
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from megatron.config.layout import BatchPlan
from megatron.data.batch import Batch, StepData
from megatron.data.forking import end_workers, fork_workers
from megatron.data.samples import TrainingSample, add_mismatched_row
from megatron.data.streams import HeldOutSet, SampleStream
from megatron.messages import UserError, notice

# The fields of a `Batch`, in order.
_BatchArrays = list[np.ndarray | None]


class _StepArrays(NamedTuple):
    """A step as it crosses between processes. Tensors would need /dev/shm, and a file descriptor each."""

    batches: list[_BatchArrays]
    counts: dict[str, float]


class StepLoader(Iterator[StepData]):
    """The `BatchSource` over a `SampleStream`, from sample `start` on.

    Its workers end when it is closed or dropped, and when their parent ends in any way. If one of them dies, the
    loader goes on without workers.
    """

    def __init__(
        self, stream: SampleStream, start: int, plan: BatchPlan, data_rank: int, *, num_workers: int, pin_memory: bool
    ) -> None:
        self.seq_length = stream.rules.seq_length
        self._stream = stream
        self._reader = _StepReader(stream, start, plan, data_rank)
        self._step_numbers = itertools.count()
        self._pin_device = None
        if pin_memory and torch.cuda.is_available():
            self._pin_device = torch.cuda.current_device()

        # Advance the blend to the start before the fork, so that the workers do not each repeat that work.
        stream.origin(start)
        self._workers = fork_workers(partial(_serve_steps, self._reader, num_workers), num_workers, duplex=False)
        # This runs at exit too, before multiprocessing sends a SIGTERM that the workers block, and waits for them.
        self._stop_workers = Finalize(self, end_workers, (self._workers,), exitpriority=0)
        self._receiver = ThreadPoolExecutor(1, thread_name_prefix="loader")
        self._prefetched = self._prefetch()

    def __next__(self) -> StepData:
        if self._prefetched is None:
            return _to_step(self._reader.read(next(self._step_numbers)), self._pin_device)
        step = self._prefetched.result()
        if not isinstance(step, StepData):  # it is the number of a step whose worker has died
            step = self._recover_from_dead_worker(step)
        self._prefetched = self._prefetch()
        return step

    def position_after(self, samples_consumed: int) -> dict[str, Any]:
        return self._stream.position_after(samples_consumed).to_json()

    def reread(self, end: int, num_steps: int) -> list[list[Batch]]:
        start = max(end - num_steps * self._reader.plan.global_batch, 0)
        reader = replace(self._reader, start=start)
        return [_to_step(reader.read(step)).batches for step in range(num_steps)]

    def close(self) -> None:
        self._stop_workers()
        self._receiver.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prefetch(self) -> Future[StepData | int] | None:
        """Start to receive the next step, if there are workers. The future holds its number if its worker has died."""
        if not self._stop_workers.still_active() or not self._workers:
            return None
        number = next(self._step_numbers)
        worker = self._workers[number % len(self._workers)]

        def receive() -> StepData | int:
            try:
                return _to_step(worker.pipe.recv(), self._pin_device)
            except (EOFError, OSError):
                return number

        return self._receiver.submit(receive)

    def _recover_from_dead_worker(self, number: int) -> StepData:
        """Stop all workers, and read the step here. If bad data killed the worker, that raises the same error."""
        self._stop_workers()
        if any(worker.process.exitcode == -signal.SIGBUS for worker in self._workers):
            raise UserError("a data file or its index was cut short, or its disk failed, while training read it.")
        step = _to_step(self._reader.read(number), self._pin_device)
        notice(
            "a loader process ended, perhaps for want of memory. Training goes on, and reads its data itself.",
            from_any_rank=True,
        )
        return step


class EvalLoader:
    """The `EvalSource` over a validation or test split. It reads in the calling process.

    A `HeldOutSet` is read whole each time. Of a `SampleStream`, window `n` is the n-th group of `eval_iters` batches.
    """

    def __init__(self, split: HeldOutSet | SampleStream, plan: BatchPlan, data_rank: int, eval_iters: int) -> None:
        self._split = split
        self._plan = plan
        self._data_rank = data_rank
        self.seq_length = split.rules.seq_length
        self.is_fixed = isinstance(split, HeldOutSet)
        self.source_names: Sequence[str] = split.source_names
        self.sample_weights: Sequence[float]
        if isinstance(split, HeldOutSet):
            self.num_steps = -(-len(split) // plan.global_batch)  # rounded up
            self.sample_weights = split.sample_weights
        else:
            self.num_steps = eval_iters
            self.sample_weights = [1.0] * len(split.source_names)

    def read(self, window: int) -> Iterator[StepData]:
        start = 0
        if not self.is_fixed:
            start = window * self.num_steps * self._plan.global_batch
        reader = _StepReader(self._split, start, self._plan, self._data_rank)
        for step in range(self.num_steps):
            yield _to_step(reader.read(step))


def collate(samples: list[TrainingSample]) -> Batch:
    """Stack samples into one micro-batch."""
    return _to_batch(_stack(samples))


@dataclass(frozen=True)
class _StepReader:
    """Random access to one rank's share of each step. Step 0 begins at sample `start`."""

    split: SampleStream | HeldOutSet
    start: int
    plan: BatchPlan
    data_rank: int

    def read(self, step: int) -> _StepArrays:
        plan = self.plan
        first = self.start + step * plan.global_batch + self.data_rank * plan.micro_batch
        groups = []
        for micro_step in range(plan.accumulation):
            start = first + micro_step * plan.micro_batch * plan.data_parallel
            groups.append([self._sample(position) for position in range(start, start + plan.micro_batch)])
        samples = list(itertools.chain.from_iterable(groups))
        counts = {key: float(sum(sample.counts[key] for sample in samples)) for key in samples[0].counts}
        return _StepArrays([_stack(group) for group in groups], counts)

    def _sample(self, position: int) -> TrainingSample:
        sample = self.split[position]
        if sample.rewards is None:
            return sample
        # KTO pairs each prompt with the response of the previous sample in the global batch, so that the pairing is the
        # same under every layout. A step's first sample wraps round to its last, and an only sample takes the next one.
        other = position - 1
        if (position - self.start) % self.plan.global_batch == 0:
            other += max(self.plan.global_batch, 2)
        return add_mismatched_row(sample, self.split[other])


def _serve_steps(reader: _StepReader, num_workers: int, worker_id: int, pipe: Connection) -> None:
    """A worker's main loop."""
    # The trainer hits any error again when it reads that step itself. Sending fails once the trainer is gone.
    with suppress(Exception):
        for number in itertools.count(worker_id, num_workers):
            pipe.send(reader.read(number))


def _stack(samples: list[TrainingSample]) -> _BatchArrays:
    """Stack each field of the samples: [seq] -> [samples, seq]."""
    has_two_rows = samples[0].tokens.ndim > 1
    arrays: _BatchArrays = []
    for name, values in zip(TrainingSample._fields, zip(*samples, strict=True), strict=True):
        if name == "counts":
            continue
        if values[0] is None:
            arrays.append(None)
            continue
        array = np.array(values)
        if has_two_rows and array.ndim > 1:
            array = np.concatenate(array.swapaxes(0, 1))  # [samples, 2, ...] -> [2 * samples, ...], first rows first
        arrays.append(array)
    return arrays


def _to_batch(arrays: _BatchArrays) -> Batch:
    tensors: list[Any] = [None if array is None else torch.from_numpy(array) for array in arrays]
    return Batch(*tensors)


def _to_step(arrays: _StepArrays, pin_device: int | None = None) -> StepData:
    batches = [_to_batch(batch) for batch in arrays.batches]
    if pin_device is not None:
        with torch.cuda.device(pin_device):  # a new thread would otherwise take memory on GPU 0
            batches = [batch.pin_memory() for batch in batches]
    return StepData(batches, arrays.counts)

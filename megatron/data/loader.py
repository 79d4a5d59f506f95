"""Feeds one rank its micro-batches, a step at a time, from processes that read ahead."""

import itertools
import signal
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import NamedTuple, Self

import numpy as np
import torch

from megatron.config.layout import BatchPlan
from megatron.data.batch import Batch
from megatron.data.forking import end_workers, fork_workers
from megatron.data.samples import TrainingSample, add_mismatched_row
from megatron.data.streams import HeldOutSet, SampleStream
from megatron.messages import UserError, notice


@dataclass(frozen=True)
class StepData:
    batches: list[Batch]
    """This rank's micro-batches."""
    counts: dict[str, float]
    """Over those: `tokens` (all positions), `padded`, `masked` (real but not counted), `cut`, `documents` (begun)."""


def collate(samples: list[TrainingSample]) -> Batch:
    return _tensors(_stack(samples))


def _stack(samples: list[TrainingSample]) -> list[np.ndarray | None]:
    """The fields of a Batch. Where samples have two rows, all first rows come first."""
    columns = [
        column
        for name, column in zip(TrainingSample._fields, zip(*samples, strict=True), strict=True)
        if name != "counts"
    ]
    arrays = [None if column[0] is None else np.array(column) for column in columns]
    if samples[0].tokens.ndim == 1:
        return arrays
    return [array if array is None or array.ndim == 1 else np.concatenate(array.swapaxes(0, 1)) for array in arrays]


def _tensors(arrays: list) -> Batch:
    return Batch(*(array if array is None else torch.from_numpy(array) for array in arrays))  # type: ignore[arg-type]


class _StepArrays(NamedTuple):
    """Crosses between processes as numpy: tensors would need /dev/shm, and a file descriptor each."""

    batches: list[list[np.ndarray | None]]
    counts: dict[str, float]


@dataclass(frozen=True)
class _Steps:
    split: SampleStream | HeldOutSet
    start: int
    plan: BatchPlan
    data_rank: int

    def read(self, step: int) -> _StepArrays:
        size = self.plan.micro_batch
        first = self.start + step * self.plan.global_batch + self.data_rank * size
        starts = [first + number * size * self.plan.data_parallel for number in range(self.plan.accumulation)]
        groups = [[self._sample(position) for position in range(start, start + size)] for start in starts]
        counts = {key: float(sum(s.counts[key] for group in groups for s in group)) for key in groups[0][0].counts}
        return _StepArrays([_stack(group) for group in groups], counts)

    def _sample(self, position: int) -> TrainingSample:
        if (sample := self.split[position]).rewards is None:
            return sample
        # The one before it in the whole step, so that no layout changes which.
        other = position - 1
        if (position - self.start) % self.plan.global_batch == 0:
            other += max(self.plan.global_batch, 2)  # a step's only sample takes the next step's
        return add_mismatched_row(sample, self.split[other])


class StepLoader(Iterator[StepData]):
    """Endless. Its processes end when it is closed or dropped, and when their parent ends in any way."""

    def __init__(self, steps: _Steps, num_workers: int, pin_memory: bool) -> None:
        self._steps, self._numbers = steps, itertools.count()
        self._pinning_for = torch.cuda.current_device() if pin_memory and torch.cuda.is_available() else None
        self._workers = fork_workers(partial(_work, steps, num_workers), num_workers, duplex=False)
        # Runs at exit too, before multiprocessing sends a SIGTERM that the workers block, and waits for them.
        self._stop_workers = Finalize(self, end_workers, (self._workers,), exitpriority=0)
        self._receiver = ThreadPoolExecutor(1, thread_name_prefix="loader")
        self._ahead = self._receive_next()

    def __next__(self) -> StepData:
        if self._ahead is None:
            return self._as_tensors(self._steps.read(next(self._numbers)))
        step = self._ahead.result()
        if not isinstance(step, StepData):
            step = self._take_over(step)
        self._ahead = self._receive_next()
        return step

    def close(self) -> None:
        self._stop_workers()
        self._receiver.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive_next(self) -> Future[StepData | int] | None:
        """The next step, or its number if its worker has ended."""
        if not self._stop_workers.still_active() or not self._workers:
            return None
        number = next(self._numbers)

        def receive() -> StepData | int:
            try:
                return self._as_tensors(self._workers[number % len(self._workers)].pipe.recv())
            except (EOFError, OSError):
                return number

        return self._receiver.submit(receive)

    def _take_over(self, number: int) -> StepData:
        """If a fault in the data ended the worker, reading its step here raises that fault."""
        self._stop_workers()
        if any(worker.process.exitcode == -signal.SIGBUS for worker in self._workers):
            raise UserError("a data file or its index was cut short, or its disk failed, while training read it.")
        step = self._as_tensors(self._steps.read(number))
        notice(
            "a loader process ended, perhaps for want of memory. Training goes on, and reads its data itself.",
            from_any_rank=True,
        )
        return step

    def _as_tensors(self, arrays: _StepArrays) -> StepData:
        batches = [_tensors(batch) for batch in arrays.batches]
        if self._pinning_for is not None:
            with torch.cuda.device(self._pinning_for):  # a new thread would otherwise take memory on GPU 0
                batches = [batch.pin_memory() for batch in batches]
        return StepData(batches, arrays.counts)


def step_loader(
    split: SampleStream | HeldOutSet, start: int, plan: BatchPlan, data_rank: int, *, num_workers: int, pin_memory: bool
) -> StepLoader:
    """One rank's share of each step, from sample `start` on."""
    if isinstance(split, SampleStream):
        # Once here, and not in every worker, the blend finds its way to the start.
        split.origin(start)
    return StepLoader(_Steps(split, start, plan, data_rank), num_workers, pin_memory)


def _work(steps: _Steps, workers: int, first: int, pipe: Connection) -> None:
    # The trainer meets any fault again when it reads that step itself. Sending fails once the trainer is gone.
    with suppress(Exception):
        for number in itertools.count(first, workers):
            pipe.send(steps.read(number))

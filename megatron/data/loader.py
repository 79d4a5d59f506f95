"""Feeds one rank its micro-batches, a step at a time, from processes that read ahead."""

import itertools
import mmap
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from multiprocessing.util import Finalize
from typing import Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from megatron.config.batch import BatchPlan
from megatron.data.batch import Batch
from megatron.data.samples import Sample
from megatron.data.stream import Split
from megatron.messages import UserError

# The trainer saves and exits on these, and needs its batches until then.
TRAINER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class StepData:
    batches: list[Batch]
    """This rank's micro-batches."""
    counts: dict[str, float]
    """Over those: `tokens` (all positions), `padded`, `masked` (real but not counted), `cut`, `documents` (begun)."""


def collate(samples: list[Sample]) -> Batch:
    return _tensors(_stack(samples))


def _stack(samples: list[Sample]) -> list[np.ndarray | None]:
    columns = list(zip(*samples, strict=True))[: len(fields(Batch))]
    return [None if column[0] is None else np.array(column) for column in columns]


def _tensors(arrays: list) -> Batch:
    return Batch(*(array if array is None else torch.from_numpy(array) for array in arrays))  # type: ignore[arg-type]


@dataclass(frozen=True)
class _StepArrays:
    """Crosses between processes as numpy: tensors would need /dev/shm, and a file descriptor each."""

    batches: list[list[np.ndarray | None]]
    counts: dict[str, float]

    def unpinned(self) -> StepData:
        return StepData([_tensors(arrays) for arrays in self.batches], self.counts)

    def pin_memory(self) -> StepData:
        return StepData([_tensors(arrays).pin_memory() for arrays in self.batches], self.counts)


@dataclass(frozen=True)
class _Steps(Dataset[_StepArrays | UserError]):
    split: Split
    start: int
    plan: BatchPlan
    data_rank: int

    def __getitem__(self, step: int) -> _StepArrays | UserError:
        size = self.plan.micro_batch
        first = self.start + step * self.plan.global_batch + self.data_rank * size
        starts = [first + number * size * self.plan.data_parallel for number in range(self.plan.accumulation)]
        try:
            groups = [[self.split[position] for position in range(start, start + size)] for start in starts]
        except UserError as error:
            # Returned, because DataLoader would put a traceback into a raised error's message.
            return error
        counts = {key: float(sum(s.counts[key] for group in groups for s in group)) for key in groups[0][0].counts}
        return _StepArrays([_stack(group) for group in groups], counts)


class StepLoader(Iterator[StepData]):
    """Endless. Its processes end when it is closed or dropped, and when their parent ends in any way."""

    def __init__(self, steps: _Steps, num_workers: int, pin_memory: bool) -> None:
        closed = mmap.mmap(-1, 1)
        # Runs at exit too, before multiprocessing sends a SIGTERM that the workers ignore, and waits for them.
        self._stop_workers = Finalize(self, closed.write_byte, (1,), exitpriority=0)
        # Workers inherit the blocked signals, which closes the gap before they can ignore them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, TRAINER_SIGNALS)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This DataLoader will create")
                loader: DataLoader = DataLoader(
                    steps,
                    batch_size=None,
                    sampler=itertools.count(),
                    collate_fn=lambda step: step,
                    num_workers=num_workers,
                    pin_memory=pin_memory and torch.cuda.is_available(),
                    worker_init_fn=partial(_start_worker, os.getpid(), closed),
                    multiprocessing_context="fork" if num_workers else None,
                    generator=torch.Generator(),
                )
                self._steps: Iterator[_StepArrays | StepData | UserError] = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def __next__(self) -> StepData:
        step = next(self._steps)
        if isinstance(step, UserError):
            raise step
        return step.unpinned() if isinstance(step, _StepArrays) else step

    def close(self) -> None:
        # DataLoader shuts its processes down when its iterator is dropped.
        self._steps = iter(())
        self._stop_workers()

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def step_loader(
    split: Split, start: int, plan: BatchPlan, data_rank: int, *, num_workers: int, pin_memory: bool
) -> StepLoader:
    """One rank's share of each step, from sample `start` on."""
    # Once here, and not in every worker, the blend finds its way to the start.
    split.origin(start)
    return StepLoader(_Steps(split, start, plan, data_rank), num_workers, pin_memory)


def _start_worker(parent: int, closed: mmap.mmap, _worker: int) -> None:
    for number in TRAINER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_watch, args=(parent, closed), daemon=True).start()


def _watch(parent: int, closed: mmap.mmap) -> None:
    while os.getppid() == parent and not closed[0]:
        time.sleep(WATCH_SECONDS)
    os._exit(0)

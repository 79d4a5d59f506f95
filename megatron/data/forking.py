"""Forked processes, each with a pipe of its own, so that either side sees the other's death as the end of the pipe.

The standard library's pools share one result pipe, and wait for ever if a worker is killed while it writes there.
torch's DataLoader raises from a signal handler when a worker dies, in the middle of whatever the trainer is doing.
"""

import gc
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from megatron.signals import STOP_SIGNALS, block_signals

# What to do about these is the parent's decision.
PARENT_SIGNALS = (signal.SIGINT, *STOP_SIGNALS)


class Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection


def fork_workers(serve: Callable[[int, Connection], None], count: int, *, duplex: bool) -> list[Worker]:
    """Each runs `serve` with its number and its end of the pipe, on which it can only send unless `duplex`."""
    context = multiprocessing.get_context("fork")
    workers: list[Worker] = []

    def run(number: int, ours: Connection, theirs: Connection) -> None:
        # The parent's garbage is not this process's to free: a destructor may need threads that a fork does not copy.
        gc.freeze()
        for parents_end in (ours, *(worker.pipe for worker in workers)):
            parents_end.close()
        serve(number, theirs)

    try:
        with block_signals(PARENT_SIGNALS):
            for number in range(count):
                ours, theirs = context.Pipe(duplex)
                process = context.Process(target=run, args=(number, ours, theirs), daemon=True)
                with theirs:
                    process.start()
                workers.append(Worker(process, ours))
    except OSError:
        end_workers(workers)
        raise
    return workers


def end_workers(workers: list[Worker]) -> None:
    for worker in workers:
        worker.process.kill()
        worker.process.join()

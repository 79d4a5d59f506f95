"""Forked worker processes for the data loader and for preprocessing.

Each worker has a pipe of its own, so either side sees the other's death as the end of that pipe. The usual tools do not
fail so cleanly. The standard library's pools share one result pipe, and wait for ever if a worker is killed while it
writes there. torch's DataLoader raises from a signal handler, in the middle of whatever the trainer is doing.
"""

import gc
import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from megatron.signals import STOP_SIGNALS, block_signals

# Workers block these signals, because the parent decides what to do about them.
PARENT_SIGNALS = (signal.SIGINT, *STOP_SIGNALS)


class Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection
    """The parent's end."""


def fork_workers(serve: Callable[[int, Connection], None], count: int, *, duplex: bool) -> list[Worker]:
    """Fork `count` processes that each run `serve(worker_id, pipe)`. Unless `duplex`, a worker can only send."""
    context = multiprocessing.get_context("fork")
    workers: list[Worker] = []

    def run(worker_id: int, parent_end: Connection, child_end: Connection) -> None:
        # Never collect the parent's garbage: a destructor may need threads that a fork does not copy.
        gc.freeze()
        # An inherited copy of the parent's end would keep a pipe open after the parent has died.
        parent_end.close()
        for worker in workers:
            worker.pipe.close()
        serve(worker_id, child_end)

    try:
        with block_signals(PARENT_SIGNALS):
            for worker_id in range(count):
                parent_end, child_end = context.Pipe(duplex)
                process = context.Process(target=run, args=(worker_id, parent_end, child_end), daemon=True)
                with child_end:
                    process.start()
                workers.append(Worker(process, parent_end))
    except OSError:
        end_workers(workers)
        raise
    return workers


def end_workers(workers: list[Worker]) -> None:
    """Kill the workers, and wait for them."""
    for worker in workers:
        worker.process.kill()
        worker.process.join()

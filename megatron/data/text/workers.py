"""A function over a stream of items, on forked processes, in order and in bounded memory.

The standard library's pools share one result pipe, and wait for ever if a worker is killed while it writes there.
Here each worker has a pipe of its own, so either side sees the other's death as the end of the pipe.
"""

import multiprocessing
import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import chain, cycle, islice
from multiprocessing.connection import Connection
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerDiedError(Exception):
    pass


def map_in_order(work: Callable[[Item], Result], items: Iterator[Item], workers: int) -> Generator[Result, None, None]:
    """No more processes start than there are items, and none for one item. They inherit `work` by forking."""
    first = list(islice(items, workers))
    workers, items = len(first), chain(iter(first), items)
    del first
    if workers <= 1:
        yield from map(work, items)
        return
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    processes = []
    try:
        for _ in range(workers):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            process = context.Process(target=_serve, args=(work, theirs, pipes), daemon=True)
            process.start()
            processes.append(process)
            theirs.close()
        busy: deque[Connection] = deque()
        for item, pipe in zip(items, cycle(pipes)):
            finished = [_receive(busy.popleft())] if len(busy) == workers else []
            with suppress(ConnectionError):  # receiving will report it
                pipe.send(item)
            busy.append(pipe)
            yield from finished
        yield from map(_receive, busy)
    finally:
        for process in processes:
            process.kill()
            process.join()
        for pipe in pipes:
            pipe.close()


def _receive(pipe: Connection) -> Any:
    try:
        result = pipe.recv()
    except (EOFError, OSError):
        raise WorkerDiedError from None
    if isinstance(result, Exception):
        raise result
    return result


def _serve(work: Callable[[Item], Result], pipe: Connection, parents_ends: list[Connection]) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # the parent acts on these
        signal.signal(stop, signal.SIG_IGN)
    for end in parents_ends:
        end.close()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with suppress(EOFError, OSError):
        while True:
            item = pipe.recv()
            result: Result | Exception
            try:
                result = work(item)
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            pipe.send(result)

"""A function over a stream of items, on forked processes, in order and in bounded memory."""

import os
import resource
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, cycle, islice
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from megatron.data.forking import end_workers, fork_workers

Item = TypeVar("Item")
Result = TypeVar("Result")


class WorkerDiedError(Exception):
    pass


def map_in_order(
    work: Callable[[Item], Result],
    items: Iterator[Item],
    workers: int,
    is_risky: Callable[[Item], bool] = lambda _: False,
) -> Generator[Result, None, None]:
    """No more processes start than there are items, and none for one item. They inherit `work` by forking.

    A risky item always goes to another process. Compiled code aborts when memory runs out, and this one must clean up.
    """
    first = list(islice(items, workers))
    workers, items = len(first), chain(iter(first), items)
    del first
    if workers <= 1:
        for item in items:
            if is_risky(item):
                items = chain([item], items)
                break
            yield work(item)
        else:
            return
    with _forked(partial(_serve, work), workers) as pipes:
        busy: deque[Connection] = deque()
        for item, pipe in zip(items, cycle(pipes)):
            finished = [_receive(busy.popleft())] if len(busy) == workers else []
            with suppress(ConnectionError):  # receiving will report it
                pipe.send(item)
            busy.append(pipe)
            yield from finished
        yield from map(_receive, busy)


def consume_apart(work: Callable[[Iterator[Item]], Result], items: Iterator[Item]) -> Result:
    """`work(items)` in another process, for the same reason. The items are made in this one."""
    with _forked(lambda pipe: pipe.send(_attempt(work, iter(pipe.recv, None))), 1) as (pipe,):
        for item in chain(items, [None]):
            try:
                pipe.send(item)
            except ConnectionError:  # receiving will report it
                break
        return _receive(pipe)


@contextmanager
def _forked(serve: Callable[[Connection], None], count: int) -> Iterator[list[Connection]]:
    workers = fork_workers(lambda _, pipe: _start(serve, pipe), count, duplex=True)
    try:
        yield [worker.pipe for worker in workers]
    finally:
        end_workers(workers)


def _receive(pipe: Connection) -> Any:
    try:
        result = pipe.recv()
    except (EOFError, OSError):
        raise WorkerDiedError from None
    if isinstance(result, Exception):
        raise result
    return result


def _start(serve: Callable[[Connection], None], pipe: Connection) -> None:
    # An abort for want of memory is explained by the parent, and needs no core file and no backtrace.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["RUST_BACKTRACE"] = "0"
    with suppress(EOFError, OSError, MemoryError):
        serve(pipe)


def _serve(work: Callable[[Item], Result], pipe: Connection) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # errors go through the pipe
    while True:
        pipe.send(_attempt(work, pipe.recv()))


def _attempt(work: Callable[[Item], Result], item: Item) -> Result | Exception:
    try:
        return work(item)
    except Exception as error:
        error.add_note(traceback.format_exc())
        return error

"""Waiting for a server: the one policy by which requests outlast an outage, and whether any is under way.

A request that fails for a passing reason is repeated for PATIENCE_SECONDS. Once one has given up, the next ones get no
patience of their own until a server answers, so that an outage does not cost that time once for every request.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from megatron.messages import UserError, notice

RETRY_SECONDS = 300.0
FIRST_CONTACT_RETRY_SECONDS = 45.0
"""For a server that has never answered. Its address may be wrong."""
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 10.0
_FEWEST_TRIES = 3  # one try of a large upload can outlast the patience by itself

_Result = TypeVar("_Result")
_under_way: set[object] = set()
_answered: set[str] = set()
_announced: set[str] = set()
_given_up = threading.Event()
_given_up_at = -math.inf


class Outage(UserError):
    """A failure that may pass."""


@contextmanager
def transferring() -> Iterator[None]:
    """The hang watchdog leaves this time out. Only for work whose client has timeouts of its own."""
    token = object()
    _under_way.add(token)
    try:
        yield
    finally:
        _under_way.discard(token)


def is_transferring() -> bool:
    return bool(_under_way)


def has_answered(server: str) -> bool:
    return server in _answered


def with_retries(server: str, request: Callable[[], _Result]) -> _Result:
    """Repeats `request` while it raises Outage."""
    failed_at: list[float] = []

    def must_stop(state: RetryCallState) -> bool:
        failed_at.append(time.monotonic())
        if _given_up.is_set():
            if failed_at[-1] - _given_up_at < RETRY_SECONDS:
                return True
            _given_up.clear()
        patience = RETRY_SECONDS if server in _answered else FIRST_CONTACT_RETRY_SECONDS
        if len(failed_at) >= _FEWEST_TRIES and failed_at[-1] - failed_at[0] >= patience:
            stop_retries()
            return True
        if len(failed_at) >= _FEWEST_TRIES and server not in _announced and state.outcome:
            _announced.add(server)
            text = f"{state.outcome.exception()} Trying again for up to {patience:g} s."
            notice(text, from_any_rank=os.environ.get("LOCAL_RANK", "0") == "0")
        return False

    retrying = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, Outage)),
        stop=must_stop,
        wait=wait_random_exponential(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS),
        sleep=_pause,
        reraise=True,
    )
    with transferring():
        result = retrying(request)
    if failed_at or _given_up.is_set():
        _announced.discard(server)
        resume_retries()
    _answered.add(server)
    return result


def _pause(seconds: float) -> None:
    _given_up.wait(seconds)


def stop_retries() -> None:
    """Every request, on any thread, ends with its next failure."""
    global _given_up_at
    _given_up_at = time.monotonic()
    _given_up.set()


def resume_retries() -> None:
    _given_up.clear()


@contextmanager
def failing_fast() -> Iterator[None]:
    """For work that can do without a server. Until one has answered, a request ends with its first failure."""
    stop_retries()
    try:
        yield
    finally:
        resume_retries()


@contextmanager
def stop_retries_on_interrupt() -> Iterator[None]:
    """Only the main thread sees Ctrl-C. It would then wait for the other threads to run out of patience."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        stop_retries()
        raise

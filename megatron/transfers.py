"""The retry policy for all requests to object storage, and a record of whether a transfer is under way.

A request that raises `Outage` is retried with exponential backoff for RETRY_SECONDS. Once one has given up, the next
ones fail at once, like a circuit breaker, until a server answers or that time has passed again. Otherwise an outage
would cost the whole time once for every request.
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
_MIN_ATTEMPTS = 3  # one attempt at a large upload can take longer than RETRY_SECONDS

_Result = TypeVar("_Result")
_active_transfers: set[object] = set()
_responsive_servers: set[str] = set()
_announced_outages: set[str] = set()
_retries_stopped = threading.Event()
_retries_stopped_at = -math.inf


class Outage(UserError):
    """A transient failure, which a retry may get past."""


@contextmanager
def transferring() -> Iterator[None]:
    """Mark a transfer, whose time the hang watchdog leaves out. Use it only where the client has its own timeouts."""
    token = object()
    _active_transfers.add(token)
    try:
        yield
    finally:
        _active_transfers.discard(token)


def is_transferring() -> bool:
    return bool(_active_transfers)


def has_answered(server: str) -> bool:
    """Return whether any request of this process to `server` has succeeded."""
    return server in _responsive_servers


def with_retries(server: str, request: Callable[[], _Result]) -> _Result:
    """Call `request` and return its result, retrying while it raises Outage."""
    failed_at: list[float] = []

    def should_stop(state: RetryCallState) -> bool:
        failed_at.append(time.monotonic())
        if _retries_stopped.is_set():
            if failed_at[-1] - _retries_stopped_at < RETRY_SECONDS:
                return True
            _retries_stopped.clear()
        time_limit = RETRY_SECONDS if server in _responsive_servers else FIRST_CONTACT_RETRY_SECONDS
        if len(failed_at) >= _MIN_ATTEMPTS and failed_at[-1] - failed_at[0] >= time_limit:
            stop_retries()
            return True
        if len(failed_at) >= _MIN_ATTEMPTS and server not in _announced_outages and state.outcome:
            _announced_outages.add(server)
            text = f"{state.outcome.exception()} Trying again for up to {time_limit:g} s."
            notice(text, from_any_rank=os.environ.get("LOCAL_RANK", "0") == "0")
        return False

    retrying = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, Outage)),
        stop=should_stop,
        wait=wait_random_exponential(INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS),
        sleep=_pause,
        reraise=True,
    )
    with transferring():
        result = retrying(request)
    if failed_at or _retries_stopped.is_set():
        _announced_outages.discard(server)
        resume_retries()
    _responsive_servers.add(server)
    return result


def _pause(seconds: float) -> None:
    _retries_stopped.wait(seconds)  # returns early if another thread stops the retries


def stop_retries() -> None:
    """Make every request, on any thread, end with its next failure."""
    global _retries_stopped_at
    _retries_stopped_at = time.monotonic()
    _retries_stopped.set()


def resume_retries() -> None:
    _retries_stopped.clear()


@contextmanager
def failing_fast() -> Iterator[None]:
    """Retry nothing until a server has answered. This is for work that can do without one."""
    stop_retries()
    try:
        yield
    finally:
        resume_retries()


@contextmanager
def stop_retries_on_interrupt() -> Iterator[None]:
    """Stop all retries at Ctrl-C. Only the main thread sees it, and would then wait for the other threads' retries."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        stop_retries()
        raise

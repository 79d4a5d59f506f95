"""Turns the signals with which schedulers announce a job's end into a request to save and exit."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    """While entered, SIGTERM and SIGUSR1 only set `requested`."""

    def __init__(self) -> None:
        self.requested = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "StopRequest":
        self._stack.enter_context(handling(STOP_SIGNALS, self._note))
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.requested = True


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # Python lets no other thread handle signals
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)

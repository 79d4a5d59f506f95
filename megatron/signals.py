"""The signals with which a scheduler or a closed terminal ends a job, and the ways of answering them."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
# nohup ignores the first of these, and that must hold.
_TERMINAL_SIGNALS = (signal.SIGHUP, signal.SIGTSTP)


class StopRequest:
    """While entered, STOP_SIGNALS only set `requested`."""

    def __init__(self) -> None:
        self.requested = False
        self.interrupted = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "StopRequest":
        self._stack.enter_context(handle_signals(STOP_SIGNALS, self._note))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # a supervisor holds it back until here
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def taking_ctrl_c(self) -> Iterator[None]:
        """The first Ctrl-C is a request too, and sets `interrupted`. A second one is raised as usual."""

        def note(number: int, frame: FrameType | None) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True
            self.requested = True
            if os.environ.get("RANK", "0") == "0":
                # Not through sys.stderr, which the signal may have interrupted in the middle of a write.
                with contextlib.suppress(OSError):
                    os.write(2, b"\nstopping after this step; press Ctrl-C again to end at once, without saving\n")

        is_ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        with handle_signals([] if is_ignored else [signal.SIGINT], note):
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.requested = True


@contextlib.contextmanager
def block_signals(numbers: Iterable[int]) -> Iterator[None]:
    """Processes that are started in here go on blocking these signals."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def handle_signals(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # Python lets no other thread handle signals
    ignored = {number for number in _TERMINAL_SIGNALS if signal.getsignal(number) == signal.SIG_IGN}
    previous = {number: signal.signal(number, handler) for number in numbers if number not in ignored}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)


def unwind_on_signals() -> contextlib.AbstractContextManager[None]:
    """A scheduler's SIGTERM and a closed terminal unwind like Ctrl-C, which removes the unfinished files."""
    heeded = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    return handle_signals(heeded, lambda number, frame: sys.exit(128 + number))

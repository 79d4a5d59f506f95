"""Handles the signals with which a scheduler or a closed terminal ends a job.

Training turns them into a `StopRequest`, and saves after the current step. Other commands unwind, as they do at Ctrl-C.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
# If one of these is ignored, as SIGHUP is under nohup, it stays ignored.
_TERMINAL_SIGNALS = (signal.SIGHUP, signal.SIGTSTP)


class StopRequest:
    """A context manager inside which the STOP_SIGNALS only set `requested`."""

    def __init__(self) -> None:
        self.requested = False
        self.interrupted = False
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "StopRequest":
        self._stack.enter_context(handle_signals(STOP_SIGNALS, self._on_stop_signal))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # the local launcher starts ranks with it blocked
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def catch_ctrl_c(self) -> Iterator[None]:
        """Treat the first Ctrl-C as a stop request too, and set `interrupted`. A second one is raised as usual."""

        def on_ctrl_c(signum: int, frame: FrameType | None) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True
            self.requested = True
            if os.environ.get("RANK", "0") == "0":
                # Not through sys.stderr, which the signal may have interrupted in the middle of a write.
                with contextlib.suppress(OSError):
                    os.write(2, b"\nstopping after this step; press Ctrl-C again to end at once, without saving\n")

        is_ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        with handle_signals([] if is_ignored else [signal.SIGINT], on_ctrl_c):
            yield

    def _on_stop_signal(self, signum: int, frame: FrameType | None) -> None:
        self.requested = True


@contextlib.contextmanager
def block_signals(signums: Iterable[int]) -> Iterator[None]:
    """Block these signals in this thread. Processes that are started meanwhile inherit the block."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signums)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def handle_signals(signums: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install `handler` for these signals, and restore the previous handlers on exit."""
    if threading.current_thread() is not threading.main_thread():
        signums = ()  # Python lets no other thread handle signals
    ignored = {signum for signum in _TERMINAL_SIGNALS if signal.getsignal(signum) == signal.SIG_IGN}
    previous = {}
    for signum in signums:
        if signum not in ignored:
            previous[signum] = signal.signal(signum, handler)
    try:
        yield
    finally:
        for signum, previous_handler in previous.items():
            signal.signal(signum, signal.SIG_DFL if previous_handler is None else previous_handler)


def unwind_on_signals() -> contextlib.AbstractContextManager[None]:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that unfinished files are removed."""
    signums = [signum for signum in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(signum) != signal.SIG_IGN]
    return handle_signals(signums, lambda signum, frame: sys.exit(128 + signum))

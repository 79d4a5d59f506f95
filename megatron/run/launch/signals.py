"""Turns the signals with which schedulers announce a job's end into a request to save and exit."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class StopRequest:
    """While entered, SIGTERM and SIGUSR1 only set `requested`. Enter it before the loader's workers start."""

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


def _shield_forked_worker() -> None:
    """Slurm and torchrun send SIGTERM to loader workers too, and a worker's death would fail the rank before it saves.

    So a child forked under a StopRequest obeys SIGTERM only from its parent. torch installs its own handler in each
    worker, which is why the signal is blocked and awaited, not handled.
    """
    if not isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopRequest):
        return
    parent = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def obey_parent() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait([signal.SIGTERM], 0.5)
            if sent and sent.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=obey_parent, daemon=True).start()


if hasattr(signal, "sigtimedwait"):
    os.register_at_fork(after_in_child=_shield_forked_worker)

"""Child processes that never outlive their parent, and the signals that a launcher acts on."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from megatron.signals import STOP_SIGNALS, handling

POLL_SECONDS = 0.05
STOPPING = "stopping after this step. Press Ctrl-C again to end at once, without saving."


class Children:
    """Each child leads a process group, so that its loader workers end with it."""

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "Children":
        # The pipe closes however this process ends, by SIGKILL too. The shell then kills the groups written to it.
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", 'while read -r id; do ids="$ids -$id"; done; kill -s KILL -- $ids'],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        return self

    def __exit__(self, *error: object) -> None:
        self.signal_groups(signal.SIGKILL)
        self._reaper.kill()
        self._reaper.communicate()
        self.wait(10)

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, start_new_session=True, **options)
        self.processes.append(process)
        assert self._reaper.stdin
        self._reaper.stdin.write(b"%d\n" % process.pid)
        return process

    def signal_leaders(self, number: int) -> None:
        for process in self.processes:
            process.send_signal(number)

    def signal_groups(self, number: int) -> None:
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(process.poll() is None for process in self.processes) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def queued_signals() -> Iterator[list[int]]:
    """Collects signals in a list, so that none interrupts a launcher halfway through starting or stopping ranks."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)

    with handling([*STOP_SIGNALS, signal.SIGINT, signal.SIGTSTP], note):
        yield received

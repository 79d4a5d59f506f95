"""Ends a failed rank at once, in such a way that the job shows its first error, and only that.

When one rank fails, the others soon fail too, with errors about lost connections. Under Deepy's launchers each rank
therefore reports a `Failure` instead of printing it, and the launcher shows the earliest that is not secondary. Under
other launchers the ranks wait for different times before they print.
"""

import contextlib
import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn

from megatron.files import atomic_file
from megatron.launch.ranks import RankInfo
from megatron.messages import UserError, describe_os_error, tell
from megatron.signals import handle_signals

# Set by Deepy's launchers, which show the error themselves: a folder for reports, or REPORT_ON_STDOUT.
REPORT_VARIABLE = "DEEPY_REPORT_TO"
REPORT_ON_STDOUT = "-"
# Precedes a message for the launcher in a rank's output.
MESSAGE_MARK = "@@deepy@@"

_INTERRUPTED_STATUS = 128 + signal.SIGINT
_TEARDOWN_SECONDS = 60.0
_STAGGER_SECONDS = 1.0
_LOST_PEER_ERROR = re.compile(
    r"Connection (closed|reset) by (remote )?peer|remote process exited|Connection was likely closed|"
    r"gloo.*(Broken pipe|Read error)|failed to recv, got 0 bytes",
    re.IGNORECASE,
)
_exit_lock = threading.Lock()  # never released, so only the first thread to fail reports


class JobFailed(UserError):
    """Raised by a launcher, with the error of the rank that failed first."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Failure:
    """One rank's report of why it ended."""

    rank: int
    message: str
    time: float
    is_secondary: bool = False
    """Whether it only follows from another rank's end."""


def first_failure(failures: Iterable[Failure]) -> Failure:
    """Return the earliest failure that is not secondary, or else the earliest of all."""
    return min(failures, key=lambda failure: (failure.is_secondary, failure.time))


def read_failures(folder: Path) -> list[Failure]:
    """Read the reports that local ranks have written to `folder`."""
    return [Failure(**json.loads(path.read_bytes())) for path in folder.glob("*.json")]


def run_as_rank(info: RankInfo, body: Callable[[RankInfo], int]) -> int:
    """Run a rank's work. If it fails and other ranks exist, this process ends here."""
    if info.world_size == 1:
        return body(info)
    previous_hook = sys.unraisablehook

    def on_unraisable(event: "sys.UnraisableHookArgs") -> None:
        # An interrupt that lands in a destructor cannot be raised, and would only print a traceback.
        if event.exc_type is KeyboardInterrupt:
            _exit(_INTERRUPTED_STATUS)
        previous_hook(event)

    sys.unraisablehook = on_unraisable
    try:
        status = body(info)
    except KeyboardInterrupt:
        _exit(_INTERRUPTED_STATUS)
    except Exception as error:
        # The supervisor interrupts all ranks once one has ended, which must not cut this report short.
        with handle_signals([signal.SIGINT], lambda signum, frame: None):
            _fail_with_exception(info, error)
    # The work is done and saved, so a process group that will not shut down must not hold the allocation.
    timer = threading.Timer(_TEARDOWN_SECONDS, _exit, [status or 0])
    timer.daemon = True
    timer.start()
    return status


def fail(info: RankInfo, message: str, *, is_secondary: bool = False) -> NoReturn:
    """Report a failure and end the process, from any thread. Teardown is skipped: it would wait for other ranks."""
    _exit_lock.acquire()
    try:
        if not _report(Failure(info.rank, message, time.time(), is_secondary)):
            # Other launchers end all ranks when one exits. The waits differ, so only the first rank prints.
            if info.rank > 0:
                time.sleep(_STAGGER_SECONDS * (2 + min(info.local_rank, 8)))
            tell(f"error: {message}")
    finally:
        _exit(1)


def send_message(**fields: object) -> None:
    """Write a line for the launcher on another host, which reads this rank's output."""
    os.write(1, f"{MESSAGE_MARK}{json.dumps(fields)}\n".encode())


def restore_cursor() -> None:
    """Show the terminal's cursor again, which the progress bar hides."""
    with contextlib.suppress(OSError):
        if os.isatty(1):
            os.write(1, b"\x1b[?25h")


def _fail_with_exception(info: RankInfo, error: Exception) -> NoReturn:
    if isinstance(error, UserError):
        fail(info, str(error))
    if isinstance(error, OSError):
        fail(info, f"rank {info.rank}: {describe_os_error(error)}")
    if isinstance(error, RuntimeError) and _LOST_PEER_ERROR.search(str(error)):
        time.sleep(2 * _STAGGER_SECONDS)  # the watchdog can say which rank is gone
        cause = str(error).strip().splitlines()[0][:300]
        fail(info, f"rank {info.rank} lost contact with another rank: {cause}", is_secondary=True)
    fail(info, f"rank {info.rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}")


def _report(failure: Failure) -> bool:
    """Hand the failure to Deepy's launcher. Return False if there is none, or it cannot be reached."""
    target = os.environ.get(REPORT_VARIABLE)
    try:
        if target == REPORT_ON_STDOUT:
            send_message(failure=asdict(failure))
        elif target:
            with atomic_file(Path(target, f"{failure.rank}.json")) as file:
                file.write(json.dumps(asdict(failure)).encode())
    except (OSError, UserError):
        return False
    return bool(target)


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    restore_cursor()
    os._exit(status)

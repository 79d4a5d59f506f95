"""Everything that Deepy prints goes through here, so that users' text stays text and a lost terminal ends no work."""

import importlib
import os
import re
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Literal, TextIO

# All control characters but the tab and line breaks.
_OBEYED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# torch has a class only for its own GPU allocator. The others raise a RuntimeError with one of these texts.
_NO_GPU_MEMORY = re.compile(r"CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_NO_HOST_MEMORY = re.compile(
    r"can't allocate memory|Cannot allocate memory|std::bad_alloc|"
    r"Storage size calculation overflowed|numel: integer multiplication overflow"  # more bytes than 64 bits count
)


class UserError(Exception):
    """A mistake that the user can fix. Shown without a traceback, so it names the cause and the remedy."""

    status = 1
    """The command's exit status."""


def describe_os_error(error: OSError) -> str:
    """A full disk, a refused write or an impossible name is no fault of Deepy's, and gets no traceback either."""
    if not error.strerror:
        return str(error)
    return f"{error.filename}: {error.strerror}." if error.filename else f"a read or write failed: {error.strerror}."


def exhausted_memory(error: BaseException) -> Literal["GPU", "host"] | None:
    """The memory that ran out, if that is what the error means."""
    if isinstance(error, MemoryError):
        return "host"
    if not isinstance(error, RuntimeError):
        return None
    if type(error).__name__ == "OutOfMemoryError" or _NO_GPU_MEMORY.search(str(error)):
        return "GPU"
    return "host" if _NO_HOST_MEMORY.search(str(error)) else None


def printable(text: str, stream: TextIO) -> str:
    """With what a terminal would obey, and what the stream cannot encode, written as escapes."""
    encoding = stream.encoding or "utf-8"
    return _OBEYED.sub(lambda match: repr(match[0])[1:-1], text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, end: str = "\n") -> None:
    """A command's result, on standard output."""
    try:
        _write(sys.stdout, printable(text, sys.stdout) + end)
    except BrokenPipeError:
        pass  # the reader, such as `head`, has seen enough
    except OSError as error:
        raise UserError(f"standard output cannot be written: {error.strerror}.") from None


def tell(text: str, end: str = "\n") -> None:
    """Anything else, on standard error."""
    with suppress(OSError):
        _write(sys.stderr, printable(text, sys.stderr) + end)


def notice(text: str, *, from_any_rank: bool = False) -> None:
    """Tell the user something that does not stop the command. What all ranks find, only the first says."""
    if from_any_rank or os.environ.get("RANK", "0") == "0":
        tell(text if text.startswith("warning: ") else f"note: {text}")


class StatusLine:
    """One line that is rewritten on a terminal, and a line every ten seconds in a log."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._started = self._shown_at = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at >= (0.2 if self._terminal else 10)

    def show(self, line: str) -> None:
        self._shown_at = time.monotonic()
        self.close()
        tell(line, end="" if self._terminal else "\n")

    def close(self) -> None:
        if self._terminal:
            tell("", end="\r\x1b[K")


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # What is left in the buffer would fail again as Python exits, and change the exit status.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs Deepy's `{extra}` extra. Run: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """Names the extra's own requirements, since pip cannot find Deepy itself by name."""
    checkout = Path(__file__).resolve().parents[1]
    listed = checkout / "requirements" / f"{extra}.txt"
    if listed.is_file() and (checkout / "deepy.py").is_file():
        return shlex.join(["pip", "install", "-r", str(listed)])
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    wanted = []
    for requirement in map(Requirement, requires("deepy-lm") or ()):
        marker = requirement.marker
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            requirement.marker = None
            wanted.append(str(requirement))
    return shlex.join(["pip", "install", *wanted])

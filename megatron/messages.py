"""Everything that Deepy prints goes through here, so that users' text stays text and a lost terminal ends no work."""

import importlib
import os
import re
import sys
import time
from contextlib import suppress
from types import ModuleType
from typing import TextIO

# All control characters but the tab and line breaks.
_OBEYED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


class UserError(Exception):
    """A mistake that the user can fix. Shown without a traceback, so it names the cause and the remedy."""

    status = 1
    """The command's exit status."""


def describe_os_error(error: OSError) -> str:
    """A full disk, a refused write or an impossible name is no fault of Deepy's, and gets no traceback either."""
    if not error.strerror:
        return str(error)
    return f"{error.filename}: {error.strerror}." if error.filename else f"a read or write failed: {error.strerror}."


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
        raise UserError(f'{purpose} needs an extra. In the clone, run: pip install ".[{extra}]"') from None

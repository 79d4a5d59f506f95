"""Errors for users, and all that Deepy prints.

Results go to standard output through `say`, and everything else to standard error through `tell` or `notice`. These
escape control characters, so that a user's text cannot drive the terminal, and a lost terminal ends no work.
"""

import importlib
import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Literal, TextIO

# All control characters but the tab and line breaks.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")
# torch has a class only for its own GPU allocator. The others raise a RuntimeError with one of these texts.
_GPU_OOM_MESSAGE = re.compile(r"CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_HOST_OOM_MESSAGE = re.compile(
    r"can't allocate memory|Cannot allocate memory|std::bad_alloc|"
    r"Storage size calculation overflowed|numel: integer multiplication overflow"  # more bytes than 64 bits count
)


class UserError(Exception):
    """A mistake that the user can fix. It is shown without a traceback, so its message names the cause and the fix."""

    status = 1
    """The command's exit status."""


def describe_os_error(error: OSError) -> str:
    """Return a short message for a full disk, a refused write or an invalid name. These get no traceback either."""
    if not error.strerror:
        return str(error)
    if error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"a read or write failed: {error.strerror}."


def exhausted_memory(error: BaseException) -> Literal["GPU", "host"] | None:
    """Return which memory ran out, or None if this is not an out-of-memory error. This does not import torch."""
    if isinstance(error, MemoryError):
        return "host"
    if not isinstance(error, RuntimeError):
        return None
    if type(error).__name__ == "OutOfMemoryError" or _GPU_OOM_MESSAGE.search(str(error)):
        return "GPU"
    return "host" if _HOST_OOM_MESSAGE.search(str(error)) else None


def printable(text: str, stream: TextIO) -> str:
    """Escape control characters, and characters that `stream` cannot encode."""
    encoding = stream.encoding or "utf-8"
    escaped = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, end: str = "\n") -> None:
    """Print a command's result to standard output."""
    try:
        _write(sys.stdout, printable(text, sys.stdout) + end)
    except BrokenPipeError:
        pass  # the reader, such as `head`, has seen enough
    except OSError as error:
        raise UserError(f"standard output cannot be written: {error.strerror}.") from None


def tell(text: str, end: str = "\n") -> None:
    """Print to standard error, and ignore any failure to do so."""
    with suppress(OSError):
        _write(sys.stderr, printable(text, sys.stderr) + end)


def notice(text: str, *, from_any_rank: bool = False) -> None:
    """Print a note or warning that does not stop the command. Only rank 0 prints, unless `from_any_rank` is set."""
    if from_any_rank or os.environ.get("RANK", "0") == "0":
        tell(text if text.startswith("warning: ") else f"note: {text}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install the extra that `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs Deepy's `{extra}` extra. Run: {install_command(extra)}") from None


def install_command(extra: str) -> str:
    """Return the pip command for an extra. It names the requirements, since pip cannot find Deepy itself by name."""
    checkout = Path(__file__).resolve().parents[1]
    requirements_file = checkout / "requirements" / f"{extra}.txt"
    if requirements_file.is_file() and (checkout / "deepy.py").is_file():
        return shlex.join(["pip", "install", "-r", str(requirements_file)])
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    packages = []
    for requirement in map(Requirement, requires("deepy-lm") or ()):
        marker = requirement.marker
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            requirement.marker = None
            packages.append(str(requirement))
    return shlex.join(["pip", "install", *packages])


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        # What is left in the buffer would fail again as Python exits, and change the exit status.
        with open(os.devnull, "wb") as devnull:
            os.dup2(devnull.fileno(), stream.fileno())
        raise

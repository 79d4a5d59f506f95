"""Reading and writing files: byte-order marks, JSON, drafts and locks."""

import fcntl
import json
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from megatron.messages import UserError

_DEEPEST_JSON = 64
_DRAFT = re.compile(
    r"\.(?P<target>.*)\.(?P<machine>[0-9a-f]{8})-(?P<process>[0-9]{1,9})-[0-9a-f]{8}\.partial", re.DOTALL
)
# Whether a process of another machine is alive cannot be asked. Its draft is given up after this long without a write.
_DRAFT_PATIENCE_SECONDS = 3600


def bom_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names, if the bytes begin with one."""
    encoding = json.detect_encoding(head)
    return encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else None


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, unless a byte-order mark says otherwise."""
    return data.decode(bom_encoding(data) or "utf-8", errors)


def read_json(path: Path) -> dict[str, Any]:
    """A file of a model or a tokenizer."""
    remedy = "Copy or download it again."
    try:
        content = json.loads(path.read_bytes())
        text_length(content, _DEEPEST_JSON)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. {remedy}") from None
    except ValueError as error:
        raise UserError(f"{path} cannot be read as JSON: {error}. {remedy}") from None
    except RecursionError:
        raise UserError(f"{path} is nested more than {_DEEPEST_JSON} levels deep. {remedy}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no JSON object. {remedy}")
    return content


def text_length(value: Any, deepest: int, length: Callable[[str], int] = len) -> int:
    """The length of all the text in a JSON value. Raises RecursionError if it is nested beyond `deepest`."""
    total, level = 0, [value]
    for _ in range(deepest + 1):
        containers = []
        for entry in level:
            if isinstance(entry, str):
                total += length(entry)
            elif isinstance(entry, dict | list):
                containers.append(entry.values() if isinstance(entry, dict) else entry)
        if not containers:
            return total
        level = [entry for container in containers for entry in container]
    raise RecursionError


@contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """A hidden name beside `path`, for a file or folder that the caller writes there and then moves into place.

    Whatever still has that name at the end is removed. So are the drafts that killed processes left in the folder.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(path.parent)
    draft = path.with_name(f".{_short_name(path)}.{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
    finally:
        _remove(draft)


def is_draft(path: Path) -> bool:
    return _DRAFT.fullmatch(path.name) is not None


def remove_abandoned_drafts(folder: Path, taken_over: Path | None = None) -> None:
    """`taken_over` is a path that only this job writes, so another machine's draft of it is an earlier attempt's."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for match in filter(None, map(_DRAFT.fullmatch, names)):
        draft = folder / match[0]
        if match["machine"] == _machine():
            abandoned = not _is_running(int(match["process"]))
        elif taken_over is not None and match["target"] == _short_name(taken_over):
            abandoned = True
        else:
            abandoned = _seconds_since_write(draft) > _DRAFT_PATIENCE_SECONDS
        if abandoned:
            _remove(draft)


def _short_name(path: Path) -> str:
    """The name itself may be as long as the file system allows."""
    if len(path.name) <= 48:
        return path.name
    return f"{path.name[:40]}{zlib.crc32(os.fsencode(path.name)):08x}"


def _machine() -> str:
    """Stands for the processes whose ids this one can see. Containers may share a host name, and not those."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(socket.gethostname() + namespace)):08x}"


def _is_running(process: int) -> bool:
    import psutil  # late, because few commands ever meet a draft

    try:
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _seconds_since_write(draft: Path) -> float:
    try:
        return time.time() - max(path.lstat().st_mtime for path in [draft, *draft.rglob("*")])
    except OSError:  # it is changing
        return 0.0


def _remove(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        draft.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name only once it is whole and on the disk."""
    try:
        with draft_for(path) as draft:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error}\nChoose another place, or make room there.") from None


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Only spares other processes the same work: where no lock can be had, this goes on without one."""
    descriptor = None
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)

"""Reading text and JSON files, writing files and folders atomically, and file locks.

An atomic write goes to a draft, a hidden name beside the target, and is renamed once it is whole. The draft's name
holds the machine and the process that write it, so that the next writer can remove the drafts of killed processes.
"""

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
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from megatron.messages import UserError

_MAX_JSON_DEPTH = 64
_DRAFT_NAME = re.compile(
    r"\.(?P<target>.*)\.(?P<machine>[0-9a-f]{8})-(?P<process>[0-9]{1,9})-[0-9a-f]{8}\.partial", re.DOTALL
)
# A process on another machine cannot be checked, so its draft counts as abandoned after this long without a write.
_DRAFT_EXPIRY_SECONDS = 3600


def bom_encoding(head: bytes) -> str | None:
    """Return the encoding that a byte-order mark names, or None if the bytes do not begin with one."""
    encoding = json.detect_encoding(head)
    return encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else None


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode as UTF-8, unless a byte-order mark says otherwise."""
    return data.decode(bom_encoding(data) or "utf-8", errors)


def read_json(path: Path) -> dict[str, Any]:
    """Read the JSON object in one of a model's or a tokenizer's files. Any fault in it is a UserError."""
    advice = "Copy or download it again."
    try:
        content = json.loads(path.read_bytes())
        text_length(content, _MAX_JSON_DEPTH)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. {advice}") from None
    except ValueError as error:
        raise UserError(f"{path} cannot be read as JSON: {error}. {advice}") from None
    except RecursionError:
        raise UserError(f"{path} is nested more than {_MAX_JSON_DEPTH} levels deep. {advice}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no JSON object. {advice}")
    return content


def text_length(value: Any, max_depth: int, length: Callable[[str], int] = len) -> int:
    """Return the total length of the strings in a JSON value. Raise RecursionError beyond `max_depth` levels."""
    total = 0
    level = [value]
    for _ in range(max_depth + 1):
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
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on the disk. An OSError becomes a UserError."""
    try:
        with _synced_draft(path, Path.replace) as file:
            yield file
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error}\nChoose another place, or make room there.") from None


def atomic_cache_file(path: Path) -> AbstractContextManager[BinaryIO]:
    """Like `atomic_file`, but the first writer wins, and an OSError is left to the caller.

    On NFS, replacing a file would break the memory maps of the nodes that are reading it.
    """
    return _synced_draft(path, _publish_unless_present)


@contextmanager
def atomic_cache_folder(folder: Path) -> Iterator[Path]:
    """Give an empty folder that becomes `folder` if the block ends without an error. The first writer wins.

    All writers must write the same bytes. If `folder` has files already, it gains only those that it lacks, which a
    cache cleaner may have deleted.
    """
    with draft_for(folder) as draft:
        draft.mkdir()
        yield draft
        try:
            draft.rename(folder)  # fails if the folder holds anything, and needs no hard links
        except OSError:
            for path in sorted(draft.iterdir()):
                if not (folder / path.name).exists():
                    with suppress(FileExistsError):
                        os.link(path, folder / path.name)


@contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """Give a draft's name, for a caller that moves a file or folder into place in an order of its own.

    Whatever still has that name at the end is removed. So are the drafts that killed processes left in the folder.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_drafts(path.parent)
    draft = path.with_name(f".{_short_name(path)}.{_machine_id()}-{os.getpid()}-{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
    finally:
        _remove(draft)


def is_draft(path: Path) -> bool:
    return _DRAFT_NAME.fullmatch(path.name) is not None


def remove_abandoned_drafts(folder: Path, taken_over: Path | None = None) -> None:
    """Remove the drafts in `folder` whose writers have ended.

    `taken_over` is a path that only this job writes, so another machine's draft of it is an earlier attempt's.
    """
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for match in filter(None, map(_DRAFT_NAME.fullmatch, names)):
        draft = folder / match[0]
        if match["machine"] == _machine_id():
            abandoned = not _is_running(int(match["process"]))
        elif taken_over is not None and match["target"] == _short_name(taken_over):
            abandoned = True
        else:
            abandoned = _seconds_since_write(draft) > _DRAFT_EXPIRY_SECONDS
        if abandoned:
            _remove(draft)


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, or go on without one where the file system gives none.

    It only spares other processes the same work, so nothing may depend on it for correctness. The `filelock` package
    does not serve: it polls instead of waiting in the kernel, and takes a refusal (EACCES) for a lock that is held.
    """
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


@contextmanager
def _synced_draft(path: Path, publish: Callable[[Path, Path], object]) -> Iterator[BinaryIO]:
    """Open a draft for writing. At the end, flush it to the disk and call `publish` with it and `path`."""
    with draft_for(path) as draft:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(draft, path)


def _publish_unless_present(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # unlike a rename, this fails if `path` exists
    except OSError:
        if not path.exists():  # the file system has no hard links
            draft.rename(path)


def _short_name(path: Path) -> str:
    """Shorten a name to leave room for a draft's suffix. It may be as long as the file system allows."""
    if len(path.name) <= 48:
        return path.name
    return f"{path.name[:40]}{zlib.crc32(os.fsencode(path.name)):08x}"


def _machine_id() -> str:
    """Return a hash of the host name and the PID namespace. Containers may share the first, and not the second."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(socket.gethostname() + namespace)):08x}"


def _is_running(pid: int) -> bool:
    import psutil  # imported here, because few commands ever find a draft

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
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

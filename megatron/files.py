"""Reading and writing small files: byte-order marks, JSON, drafts and locks."""

import fcntl
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from megatron.messages import UserError

_DEEPEST_JSON = 64


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark names, if the bytes begin with one."""
    encoding = json.detect_encoding(head)
    return encoding if encoding in ("utf-8-sig", "utf-16", "utf-32") else None


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, unless a byte-order mark says otherwise."""
    return data.decode(marked_encoding(data) or "utf-8", errors)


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
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error}\nChoose another place, or make room there.") from None
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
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

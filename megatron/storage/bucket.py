"""A path in a bucket, with those methods of `Path` that a run's folder needs.

fsspec's own `exists`, `isdir` and `glob` take a failed request for "not there". A run would then start afresh beside
its checkpoints. Here only the server's "not found" means that, and any other failure is a BucketError.

Keeps a second run out of a folder in a bucket, which has no locks.

The folder belongs to whoever created its highest `.lock-<n>`. The holder rewrites that file now and then. Another run
may create the next one once the file is empty, or has stayed the same for a while. No two clocks are compared.
"""

import errno
import io
import logging
import math
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from megatron.files import atomic_file
from megatron.messages import UserError, install_command, notice
from megatron.paths import BUCKET_EXTRAS, expand_path, is_url, validate_local_name, validate_url
from megatron.transfers import Outage, has_answered, with_retries

RANGE_BYTES = 16 << 20
RANGES_AT_ONCE = 8
FIRST_ANSWER_SECONDS = 15.0
MOST_PARTS = 10_000  # S3's limit for one object
_PART_MULTIPLE = 256 << 10  # GCS takes no other size
# S3 answers these with status 400, although another try can succeed.
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "ExpiredToken", "TokenRefreshRequired")
# The clients' errors for a wrong setup, which they raise without asking a server.
_SETUP_ERRORS = ("Credential", "Profile", "ParamValidation", "Config", "Region", "SSO", "Token")

_Result = TypeVar("_Result")
logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # it logs a traceback for each error that it raises


class BucketError(UserError):
    """The storage could not be reached, or refused. That says nothing of what it holds."""


class BucketOutage(BucketError, Outage):
    pass


class BucketPermissionError(BucketError):
    """The credentials do not allow it."""


class ObjectInfo(NamedTuple):
    size: int
    version: str
    """Changes when the object does."""


@dataclass(frozen=True)
class BucketPath:
    url: str
    part_bytes: int | None = None
    """The size of an upload's parts."""
    acl: str | None = None
    patient: bool = True
    """Whether its requests wait for the end of an outage."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "BucketPath":
        return replace(self, url=f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "BucketPath":
        return self if self.url.count("/") == 2 else replace(self, url=self.url.rpartition("/")[0])

    @property
    def bucket(self) -> "BucketPath":
        return replace(self, url="/".join(self.url.split("/")[:3]))

    def require_bucket(self) -> None:
        """A missing bucket looks like an empty folder to everything that only reads."""

        def find(client: Any, key: str) -> None:
            try:
                client.info(key, **self._time_limit(client))
            except FileNotFoundError:
                # gcsfs also says so of an empty bucket, if the role may list its objects but not describe it.
                client.ls(key)

        try:
            self.bucket._request("read", find)
        except FileNotFoundError:
            raise BucketError(f"the bucket {self.bucket} does not exist. Create it, or correct its name.") from None
        except BucketPermissionError:
            pass  # credentials may well be for one folder alone

    def stamp(self) -> ObjectInfo | None:
        """None unless this is a file."""
        with suppress(FileNotFoundError):
            info = self._request("read", lambda client, key: client.info(key, **self._time_limit(client)))
            return _stamp(info) if info["type"] == "file" else None
        return None

    def is_file(self) -> bool:
        return self.stamp() is not None

    def names(self) -> list[str]:
        """Of the files and folders directly in this one."""

        def list_names(client: Any, key: str) -> list[str]:
            listed = client.ls(key, detail=False, **self._time_limit(client))
            return sorted({name for found in listed if (name := found[len(key) :].strip("/"))})

        with suppress(FileNotFoundError):
            return self._request("listed", list_names)
        return []

    def files(self) -> dict[str, ObjectInfo]:
        """All that lie below this folder, by their names from here."""

        def list_files(client: Any, key: str) -> dict[str, ObjectInfo]:
            return {
                name[len(key) + 1 :]: _stamp(info)
                for name, info in client.find(key, detail=True).items()
                if name.startswith(f"{key}/") and not name.endswith("/") and info["type"] == "file"
            }

        with suppress(FileNotFoundError):
            return self._request("listed", list_files)
        return {}

    def read_bytes(self) -> bytes:
        return self._request("read", lambda client, key: client.cat_file(key))

    def read_range(self, start: int, stop: int) -> bytearray:
        data = bytearray()
        for part in self.read_parts(start, stop):
            data += part
        return data

    def read_parts(self, start: int, stop: int) -> Iterator[bytes]:
        """The bytes from `start` to `stop`, in order. Several parts travel at once, and none arrives twice."""
        spans = list(pairwise([*range(start, stop, RANGE_BYTES), stop]))
        for first in range(0, len(spans), RANGES_AT_ONCE):
            parts: dict[tuple[int, int], bytes | None] = dict.fromkeys(spans[first : first + RANGES_AT_ONCE])
            failure = None
            try:
                self._request("read", partial(_read_missing, parts))
            except BucketError as error:
                failure = error
            for part in parts.values():
                if part is None:
                    assert failure
                    raise failure
                yield part

    def open(self, mode: str, buffering: int = -1) -> BinaryIO:
        assert mode == "rb"
        if (stamp := self.stamp()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url)
        ahead = min(stamp.size, RANGE_BYTES) if buffering else 0
        return io.BufferedReader(_RangeReader(self, stamp.size), max(ahead, 1))

    def create(self, data: bytes) -> None:
        """Fails if the file is there. Of several who try at once, one succeeds."""
        self._write(lambda client, key: client.pipe_file(key, data, mode="create"))

    def write_bytes(self, data: bytes) -> None:
        """Like every write to a bucket, it takes effect whole or not at all."""
        self._write(lambda client, key: client.pipe_file(key, data))

    def upload(self, path: Path) -> None:
        options = {}
        if self.part_bytes:
            part_bytes = max(self.part_bytes, path.stat().st_size / MOST_PARTS)
            options["chunksize"] = math.ceil(part_bytes / _PART_MULTIPLE) * _PART_MULTIPLE
        self._write(lambda client, key: client.put_file(str(path), key, **options))

    def copy_from(self, other: "BucketPath") -> None:
        self._write(lambda client, key: client.cp_file(other.url, key))

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._request("deleted", lambda client, key: client.rm_file(key))

    def _time_limit(self, client: Any) -> dict[str, float]:
        """For a small request to a server that has never answered. Behind a firewall, a client tries for minutes."""
        return {"timeout": FIRST_ANSWER_SECONDS} if client.async_impl and not has_answered(self.bucket.url) else {}

    def _write(self, action: Callable[[Any, str], object]) -> None:
        try:
            self._request("written", action)
        except FileNotFoundError as error:
            raise self._failure("written", error) from None

    def _request(self, done: str, action: Callable[[Any, str], _Result]) -> _Result:
        """Every request passes through here. `action` gets fsspec's client and this path's key."""
        attempt = partial(self._attempt, done, action)
        return with_retries(self.bucket.url, attempt) if self.patient else attempt()

    def _attempt(self, done: str, action: Callable[[Any, str], _Result]) -> _Result:
        from fsspec.core import url_to_fs

        extra = BUCKET_EXTRAS.get(self.url.partition("://")[0])
        options: dict[str, Any] = {"use_listings_cache": False}
        if extra == "s3":
            options |= {"max_concurrency": 4, "s3_additional_kwargs": {"ACL": self.acl} if self.acl else {}}
        client = None
        try:
            client, key = url_to_fs(self.url, **options)
            return action(client, key.rstrip("/"))
        except FileNotFoundError:
            raise
        except ImportError as error:
            remedy = f"Deepy's `{extra}` extra. Run: {install_command(extra)}" if extra else f"a package. {error}"
            raise BucketError(f"{self.url} needs {remedy}") from None
        except Exception as error:  # each client has errors of its own
            if client is not None:
                client.clear_instance_cache()  # the next try reads the credentials again
            raise self._failure(done, error) from None

    def _failure(self, done: str, error: Exception) -> BucketError:
        unexplained = "no answer" if isinstance(error, TimeoutError) else type(error).__name__
        cause = (getattr(error, "strerror", None) or str(error) or unexplained).rstrip(".")
        text = f"{self.url} cannot be {done}: {' '.join(cause.split())}."
        if _may_pass(error, has_answered(self.bucket.url)):
            return BucketOutage(f"{text} Check the network and the endpoint.")
        kind = BucketPermissionError if _is_forbidden(error) else BucketError
        return kind(f"{text} Check the credentials, the endpoint and the name.")


class _RangeReader(io.RawIOBase):
    """fsspec's own files would read past the retry policy."""

    def __init__(self, path: BucketPath, size: int) -> None:
        self._path = path
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._path.read_range(self._position, min(self._position + len(buffer), self._size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""


def _read_missing(parts: dict[tuple[int, int], bytes | None], client: Any, key: str) -> None:
    spans = [span for span, part in parts.items() if part is None]
    starts, stops = map(list, zip(*spans, strict=True))
    answers = client.cat_ranges([key] * len(spans), starts, stops, on_error="return")
    parts |= {span: answer for span, answer in zip(spans, answers, strict=True) if not isinstance(answer, Exception)}
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer


def _is_forbidden(error: Exception) -> bool:
    # gcsfs has no class for status 403.
    return isinstance(error, PermissionError) or (type(error) is OSError and str(error).startswith("Forbidden"))


def _may_pass(error: Exception, has_worked: bool) -> bool:
    """Networks fail in too many ways to list, so any failure may pass unless it is known to last."""
    status = getattr(error, "code", None)  # gcsfs's
    response = getattr(error.__cause__, "response", None)  # botocore's, which s3fs wraps
    if isinstance(response, dict):
        if response.get("Error", {}).get("Code") in _PASSING_CODES:
            return True
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(status, int):
        return status in (408, 409, 429) or (status >= 500 and status != 501)
    if _is_forbidden(error):
        return False
    if any(word in type(error).__name__ for word in _SETUP_ERRORS):
        return has_worked  # a machine's role gets its credentials from a server, which can be away too
    return not isinstance(error, FileExistsError | FileNotFoundError | ValueError | TypeError | NotImplementedError)


StoragePath = Path | BucketPath


def storage_path(name: str | Path | BucketPath) -> StoragePath:
    if isinstance(name, BucketPath):
        return name
    if not is_url(name):  # a bucket cannot be asked here whether a `$` is part of a name
        name = expand_path(name)
    return BucketPath(validate_url(str(name), to_write=False)) if is_url(name) else Path(validate_local_name(str(name)))


def list_folder(folder: StoragePath) -> list[str]:
    """Empty if there is no such folder."""
    if isinstance(folder, BucketPath):
        return folder.names()
    return os.listdir(folder) if folder.is_dir() else []


def write_atomically(path: StoragePath, data: bytes) -> None:
    if isinstance(path, BucketPath):
        path.write_bytes(data)
    else:
        with atomic_file(path) as file:
            file.write(data)


def _stamp(info: dict[str, Any]) -> ObjectInfo:
    keys = ("ETag", "etag", "generation", "blob_id", "mtime", "created")
    return ObjectInfo(info["size"], next((str(info[key]) for key in keys if info.get(key)), ""))


RENEWAL_SECONDS = 10.0
EXPIRY_SECONDS = 60.0
_TOKEN = secrets.token_hex(8)  # containers can have the same host name and process id


@contextmanager
def hold_lease(run: BucketPath) -> Iterator[None]:
    run.require_bucket()
    # The renewals repeat anyway, and a lock that is not released expires.
    lock = replace(_take(run), patient=False)
    ending = threading.Event()

    def renew() -> None:
        for renewal in count(1):
            if ending.wait(RENEWAL_SECONDS):
                return
            with suppress(BucketError):
                lock.write_bytes(_text(renewal))

    (renewer := threading.Thread(target=renew, name="lease", daemon=True)).start()
    try:
        yield
    finally:
        ending.set()
        renewer.join()
        with suppress(BucketError):
            lock.write_bytes(b"")


def confirm_lease(run: BucketPath) -> None:
    """For the holder, before it changes the folder. A run that was cut off for a while may have lost it."""
    if _TOKEN not in (text := _newest(run)[1]):
        raise BucketError(f"another run ({_holder(text)}) has taken over {run}. Stop one of the two.")


def _take(run: BucketPath) -> BucketPath:
    watched = None
    silent_seconds = 0.0
    while True:
        asked_at = time.monotonic()
        number, text = found = _newest(run)
        # The holder cannot renew during an outage, so that time does not count against it.
        silent_seconds += min(time.monotonic() - asked_at, RENEWAL_SECONDS / 10)
        if _TOKEN in text:
            for earlier in _numbers(run)[:-1]:
                _lock(run, earlier).unlink()
            return _lock(run, number)
        if text and watched not in (None, found):
            raise UserError(
                f"another run ({_holder(text)}) is writing to {run}. Stop it, or give this one its own `save`."
            )
        if text and watched is None:
            watched = found
            silent_seconds = 0.0
            notice(f"{run} is locked ({_holder(text)}). If that run is gone, this one starts in {EXPIRY_SECONDS:g} s.")
        if text and silent_seconds < EXPIRY_SECONDS:
            time.sleep(RENEWAL_SECONDS / 10)
            silent_seconds += RENEWAL_SECONDS / 10
            continue
        try:
            _lock(run, number + 1).create(_text(0))
        except BucketError:
            if _newest(run)[0] == number:  # so no other run was quicker
                raise


def _newest(run: BucketPath) -> tuple[int, str]:
    while numbers := _numbers(run):
        with suppress(FileNotFoundError):  # a new holder has just cleared it away
            return numbers[-1], _lock(run, numbers[-1]).read_bytes().decode(errors="replace")
    return 0, ""


def _numbers(run: BucketPath) -> list[int]:
    return sorted(int(match[1]) for name in run.names() if (match := re.fullmatch(r"\.lock-([1-9][0-9]*)", name)))


def _lock(run: BucketPath, number: int) -> BucketPath:
    return run / f".lock-{number}"


def _text(renewal: int) -> bytes:
    return f"process {os.getpid()} on {socket.gethostname()}\n{_TOKEN} {renewal}\n".encode()


def _holder(text: str) -> str:
    return text.partition("\n")[0][:200] or "which has ended"

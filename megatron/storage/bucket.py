"""Paths in object storage, and the lease that keeps a second run out of a folder there.

`BucketPath` has those methods of `Path` that a run's folder needs, so most code takes either as a `StoragePath`.

fsspec's own `exists`, `isdir` and `glob` take a failed request for "not there". A run would then start afresh beside
its checkpoints. Here only the server's "not found" means that, and any other failure is a BucketError.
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
PARALLEL_RANGES = 8
FIRST_CONTACT_TIMEOUT_SECONDS = 15.0
MAX_PARTS = 10_000  # S3's limit for one object
_PART_MULTIPLE = 256 << 10  # GCS takes no other size
# S3 answers these with status 400, although another try can succeed.
_TRANSIENT_CODES = ("RequestTimeout", "IncompleteBody", "BadDigest", "ExpiredToken", "TokenRefreshRequired")
# The clients' errors for a wrong setup, which they raise without asking a server.
_SETUP_ERRORS = ("Credential", "Profile", "ParamValidation", "Config", "Region", "SSO", "Token")

RENEWAL_SECONDS = 10.0
EXPIRY_SECONDS = 60.0
_LEASE_TOKEN = secrets.token_hex(8)  # containers can have the same host name and process id

_Result = TypeVar("_Result")
logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # it logs a traceback for each error that it raises


class BucketError(UserError):
    """The storage could not be reached, or refused. That says nothing of what it holds."""


class BucketOutage(BucketError, Outage):
    """A failure that a retry may get past."""


class BucketPermissionError(BucketError):
    """The credentials do not allow the request."""


class ObjectInfo(NamedTuple):
    """The size and version of an object in a bucket."""

    size: int
    version: str
    """Changes when the object does."""


@dataclass(frozen=True)
class BucketPath:
    """A file or folder in a bucket, such as `s3://bucket/run`."""

    url: str
    part_bytes: int | None = None
    """The size of an upload's parts."""
    acl: str | None = None
    retry: bool = True
    """Whether its requests are retried during an outage."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "BucketPath":
        return replace(self, url=f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "BucketPath":
        if self.url.count("/") == 2:  # the bucket itself
            return self
        return replace(self, url=self.url.rpartition("/")[0])

    @property
    def bucket(self) -> "BucketPath":
        return replace(self, url="/".join(self.url.split("/")[:3]))

    def require_bucket(self) -> None:
        """Raise if the bucket does not exist. To every read, a missing bucket looks like an empty folder."""

        def find(client: Any, key: str) -> None:
            try:
                client.info(key, **self._timeout_option(client))
            except FileNotFoundError:
                # gcsfs also says so of an empty bucket, if the role may list its objects but not describe it.
                client.ls(key)

        try:
            self.bucket._request("read", find)
        except FileNotFoundError:
            raise BucketError(f"the bucket {self.bucket} does not exist. Create it, or correct its name.") from None
        except BucketPermissionError:
            pass  # credentials may well be for one folder alone

    def info(self) -> ObjectInfo | None:
        """Return the size and version, or None unless this is a file."""
        with suppress(FileNotFoundError):
            info = self._request("read", lambda client, key: client.info(key, **self._timeout_option(client)))
            if info["type"] == "file":
                return _object_info(info)
        return None

    def is_file(self) -> bool:
        return self.info() is not None

    def names(self) -> list[str]:
        """Return the sorted names of the files and folders directly in this folder."""

        def list_names(client: Any, key: str) -> list[str]:
            listed = client.ls(key, detail=False, **self._timeout_option(client))
            names = {entry[len(key) :].strip("/") for entry in listed}
            return sorted(names - {""})

        with suppress(FileNotFoundError):
            return self._request("listed", list_names)
        return []

    def files(self) -> dict[str, ObjectInfo]:
        """Return all files below this folder, by their relative names."""

        def list_files(client: Any, key: str) -> dict[str, ObjectInfo]:
            return {
                name[len(key) + 1 :]: _object_info(info)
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
        """Yield the bytes from `start` to `stop` in parts, in order.

        Several parts are requested at once, and a retry asks only for those that are missing. After a failure, the
        parts before the first missing one are still yielded.
        """
        spans = list(pairwise([*range(start, stop, RANGE_BYTES), stop]))
        for first in range(0, len(spans), PARALLEL_RANGES):
            parts: dict[tuple[int, int], bytes | None] = dict.fromkeys(spans[first : first + PARALLEL_RANGES])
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
        """Open the file for reading by range requests. With `buffering=0`, nothing is read ahead."""
        assert mode == "rb"
        info = self.info()
        if info is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.url)
        read_ahead = min(info.size, RANGE_BYTES) if buffering else 0
        return io.BufferedReader(_RangeReader(self, info.size), max(read_ahead, 1))

    def create(self, data: bytes) -> None:
        """Write a file that must not exist yet. Of several processes that try at once, one succeeds."""
        self._write(lambda client, key: client.pipe_file(key, data, mode="create"))

    def write_bytes(self, data: bytes) -> None:
        """Write the file. Like every write to a bucket, this is atomic."""
        self._write(lambda client, key: client.pipe_file(key, data))

    def upload(self, path: Path) -> None:
        """Upload a local file. Its parts grow beyond `part_bytes` if there would be too many."""
        options = {}
        if self.part_bytes:
            part_bytes = max(self.part_bytes, path.stat().st_size / MAX_PARTS)
            options["chunksize"] = math.ceil(part_bytes / _PART_MULTIPLE) * _PART_MULTIPLE
        self._write(lambda client, key: client.put_file(str(path), key, **options))

    def copy_from(self, other: "BucketPath") -> None:
        self._write(lambda client, key: client.cp_file(other.url, key))

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self._request("deleted", lambda client, key: client.rm_file(key))

    def _timeout_option(self, client: Any) -> dict[str, float]:
        """Limit a small request to a server that has never answered. Behind a firewall, a client tries for minutes."""
        if client.async_impl and not has_answered(self.bucket.url):
            return {"timeout": FIRST_CONTACT_TIMEOUT_SECONDS}
        return {}

    def _write(self, action: Callable[[Any, str], object]) -> None:
        try:
            self._request("written", action)
        except FileNotFoundError as error:
            raise self._translate_error("written", error) from None

    def _request(self, verb: str, action: Callable[[Any, str], _Result]) -> _Result:
        """Call `action` with fsspec's client and this path's key. Every request passes through here.

        `verb` completes the error message "... cannot be read".
        """
        attempt = partial(self._attempt, verb, action)
        if self.retry:
            return with_retries(self.bucket.url, attempt)
        return attempt()

    def _attempt(self, verb: str, action: Callable[[Any, str], _Result]) -> _Result:
        from fsspec.core import url_to_fs

        extra = BUCKET_EXTRAS.get(self.url.partition("://")[0])
        options: dict[str, Any] = {"use_listings_cache": False}
        if extra == "s3":
            options["max_concurrency"] = 4
            options["s3_additional_kwargs"] = {"ACL": self.acl} if self.acl else {}
        client = None
        try:
            client, key = url_to_fs(self.url, **options)
            return action(client, key.rstrip("/"))
        except FileNotFoundError:
            raise
        except ImportError as error:
            if extra:
                raise BucketError(f"{self.url} needs Deepy's `{extra}` extra. Run: {install_command(extra)}") from None
            raise BucketError(f"{self.url} needs a package. {error}") from None
        except Exception as error:  # each client has errors of its own
            if client is not None:
                client.clear_instance_cache()  # the next try reads the credentials again
            raise self._translate_error(verb, error) from None

    def _translate_error(self, verb: str, error: Exception) -> BucketError:
        fallback = "no answer" if isinstance(error, TimeoutError) else type(error).__name__
        cause = (getattr(error, "strerror", None) or str(error) or fallback).rstrip(".")
        text = f"{self.url} cannot be {verb}: {' '.join(cause.split())}."
        if _is_transient(error, has_answered(self.bucket.url)):
            return BucketOutage(f"{text} Check the network and the endpoint.")
        error_class = BucketPermissionError if _is_forbidden(error) else BucketError
        return error_class(f"{text} Check the credentials, the endpoint and the name.")


StoragePath = Path | BucketPath


def storage_path(name: str | Path | BucketPath) -> StoragePath:
    """Return a BucketPath for a URL, and a Path for anything else. Variables in a local name are expanded first."""
    if isinstance(name, BucketPath):
        return name
    if not is_url(name):  # a bucket cannot be asked here whether a `$` is part of a name
        name = expand_path(name)
    if is_url(name):
        return BucketPath(validate_url(str(name), to_write=False))
    return Path(validate_local_name(str(name)))


def list_folder(folder: StoragePath) -> list[str]:
    """Return the names in a folder, or an empty list if it does not exist."""
    if isinstance(folder, BucketPath):
        return folder.names()
    return os.listdir(folder) if folder.is_dir() else []


def write_atomically(path: StoragePath, data: bytes) -> None:
    """Write a file so that readers see either the old content or all of the new."""
    if isinstance(path, BucketPath):
        path.write_bytes(data)
    else:
        with atomic_file(path) as file:
            file.write(data)


class _RangeReader(io.RawIOBase):
    """A seekable file over `BucketPath.read_range`. fsspec's own files would bypass the retry policy."""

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
    """Request the ranges whose part is None, keep those that arrive, and then raise the first error."""
    spans = [span for span, part in parts.items() if part is None]
    starts, stops = map(list, zip(*spans, strict=True))
    results = client.cat_ranges([key] * len(spans), starts, stops, on_error="return")
    errors = []
    for span, result in zip(spans, results, strict=True):
        if isinstance(result, Exception):
            errors.append(result)
        else:
            parts[span] = result
    if errors:
        raise errors[0]


def _is_forbidden(error: Exception) -> bool:
    # gcsfs has no class for status 403.
    return isinstance(error, PermissionError) or (type(error) is OSError and str(error).startswith("Forbidden"))


def _is_transient(error: Exception, server_has_answered: bool) -> bool:
    """Return whether a retry may succeed. Networks fail in too many ways to list, so the default is yes."""
    status = getattr(error, "code", None)  # gcsfs's
    response = getattr(error.__cause__, "response", None)  # botocore's, which s3fs wraps
    if isinstance(response, dict):
        if response.get("Error", {}).get("Code") in _TRANSIENT_CODES:
            return True
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(status, int):
        return status in (408, 409, 429) or (status >= 500 and status != 501)
    if _is_forbidden(error):
        return False
    if any(word in type(error).__name__ for word in _SETUP_ERRORS):
        # A machine's role gets its credentials from a server, which can have an outage too.
        return server_has_answered
    return not isinstance(error, FileExistsError | FileNotFoundError | ValueError | TypeError | NotImplementedError)


def _object_info(info: dict[str, Any]) -> ObjectInfo:
    # Each kind of storage has its own key for the version.
    keys = ("ETag", "etag", "generation", "blob_id", "mtime", "created")
    return ObjectInfo(info["size"], next((str(info[key]) for key in keys if info.get(key)), ""))


# The lease.


@contextmanager
def hold_lease(run: BucketPath) -> Iterator[None]:
    """Keep other runs out of the folder `run`, or raise if one is writing to it. A bucket has no locks.

    The folder belongs to whoever created its highest `.lock-<n>`. The holder rewrites that file every RENEWAL_SECONDS,
    and empties it at the end. Another run may create the next one once the file is empty, or has not changed for
    EXPIRY_SECONDS. No two clocks are compared.
    """
    run.require_bucket()
    # Retries are not needed: the renewals repeat anyway, and a lease that is not released expires.
    lock = replace(_acquire_lease(run), retry=False)
    finished = threading.Event()

    def renew() -> None:
        for renewal in count(1):
            if finished.wait(RENEWAL_SECONDS):
                return
            with suppress(BucketError):
                lock.write_bytes(_lock_content(renewal))

    renewer = threading.Thread(target=renew, name="lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        finished.set()
        renewer.join()
        with suppress(BucketError):
            lock.write_bytes(b"")


def confirm_lease(run: BucketPath) -> None:
    """Raise if this process has lost the lease, as it can after an outage. Call this before changing the folder."""
    _, text = _read_latest_lock(run)
    if _LEASE_TOKEN not in text:
        raise BucketError(f"another run ({_describe_holder(text)}) has taken over {run}. Stop one of the two.")


def _acquire_lease(run: BucketPath) -> BucketPath:
    """Wait until the latest lock file is this process's own, and return it."""
    poll_seconds = RENEWAL_SECONDS / 10
    watched = None  # another run's lock, as it was first seen
    unchanged_seconds = 0.0
    while True:
        asked_at = time.monotonic()
        number, text = _read_latest_lock(run)
        # The holder cannot renew during an outage, so that time does not count against it.
        unchanged_seconds += min(time.monotonic() - asked_at, poll_seconds)
        if _LEASE_TOKEN in text:
            for earlier in _lock_numbers(run)[:-1]:
                _lock_path(run, earlier).unlink()
            return _lock_path(run, number)

        if text:
            holder = _describe_holder(text)
            if watched is None:
                watched = (number, text)
                unchanged_seconds = 0.0
                notice(f"{run} is locked ({holder}). If that run is gone, this one starts in {EXPIRY_SECONDS:g} s.")
            elif watched != (number, text):
                raise UserError(
                    f"another run ({holder}) is writing to {run}. Stop it, or give this one its own `save`."
                )
            if unchanged_seconds < EXPIRY_SECONDS:
                time.sleep(poll_seconds)
                unchanged_seconds += poll_seconds
                continue

        try:
            _lock_path(run, number + 1).create(_lock_content(0))
        except BucketError:
            if _read_latest_lock(run)[0] == number:  # so the cause is not that another run was quicker
                raise


def _read_latest_lock(run: BucketPath) -> tuple[int, str]:
    """Return the number and text of the highest lock file, or 0 and no text if there is none."""
    while True:
        numbers = _lock_numbers(run)
        if not numbers:
            return 0, ""
        with suppress(FileNotFoundError):  # a new holder has just deleted it
            return numbers[-1], _lock_path(run, numbers[-1]).read_bytes().decode(errors="replace")


def _lock_numbers(run: BucketPath) -> list[int]:
    matches = [re.fullmatch(r"\.lock-([1-9][0-9]*)", name) for name in run.names()]
    return sorted(int(match[1]) for match in matches if match)


def _lock_path(run: BucketPath, number: int) -> BucketPath:
    return run / f".lock-{number}"


def _lock_content(renewal: int) -> bytes:
    return f"process {os.getpid()} on {socket.gethostname()}\n{_LEASE_TOKEN} {renewal}\n".encode()


def _describe_holder(text: str) -> str:
    return text.partition("\n")[0][:200] or "which has ended"

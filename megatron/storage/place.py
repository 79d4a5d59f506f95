"""A path in a bucket, with those methods of `Path` that a run's folder needs.

fsspec's own `exists`, `isdir` and `glob` take a failed request for "not there". A run would then start afresh beside
its checkpoints. Here only the server's "not found" means that, and any other failure is a BucketError.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megatron.config.paths import BUCKET_EXTRAS, checked_url, is_url, local_path
from megatron.files import replacing
from megatron.messages import UserError

# The clients repeat single requests. These are the pauses before a whole write is tried again.
RETRY_SECONDS: tuple[float, ...] = (1, 4)
_RANGE_BYTES = 16 << 20


class BucketError(UserError):
    """The storage could not be reached, or refused. That says nothing of what it holds."""


class Stamp(NamedTuple):
    size: int
    version: str
    """Changes when the object does."""


@dataclass(frozen=True)
class BucketPath:
    url: str
    part_bytes: int | None = None
    """The size of an upload's parts."""
    acl: str | None = None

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

    def require_bucket(self) -> None:
        """A missing bucket looks like an empty folder to everything that only reads."""
        top = "/".join(self.url.split("/")[:3])
        # Credentials may well be for one folder alone.
        with self._client("read") as (client, _), suppress(PermissionError):
            try:
                client.info(top)
            except FileNotFoundError:
                raise BucketError(f"the bucket {top} does not exist. Create it, or correct its name.") from None

    def stamp(self) -> Stamp | None:
        """None unless this is a file."""
        with suppress(FileNotFoundError), self._client("read") as (client, key):
            info = client.info(key)
            return _stamp(info) if info["type"] == "file" else None
        return None

    def is_file(self) -> bool:
        return self.stamp() is not None

    def names(self) -> list[str]:
        """Of the files and folders directly in this one."""
        with suppress(FileNotFoundError), self._client("listed") as (client, key):
            return sorted({name for found in client.ls(key, detail=False) if (name := found[len(key) :].strip("/"))})
        return []

    def files(self) -> dict[str, Stamp]:
        """All that lie below this folder, by their names from here."""
        with suppress(FileNotFoundError), self._client("listed") as (client, key):
            found = client.find(key, detail=True).items()
            return {
                name[len(key) + 1 :]: _stamp(info)
                for name, info in found
                if name.startswith(f"{key}/") and not name.endswith("/") and info["type"] == "file"
            }
        return {}

    def read_bytes(self) -> bytes:
        with self._client("read") as (client, key):
            return client.cat_file(key)

    def read_range(self, start: int, stop: int) -> bytearray:
        starts = list(range(start, stop, _RANGE_BYTES))
        if not starts:
            return bytearray()
        with self._client("read") as (client, key):
            parts = client.cat_ranges([key] * len(starts), starts, [*starts[1:], stop], on_error="raise")
            return bytearray().join(parts)

    @contextmanager
    def open(self, mode: str, buffering: int = -1) -> Iterator[BinaryIO]:
        assert mode == "rb"
        cache = "readahead" if buffering else "none"
        with self._client("read") as (client, key), client.open(key, cache_type=cache) as file:
            yield file

    def download(self, path: Path) -> None:
        with self._client("fetched") as (client, key):
            client.get_file(key, str(path))

    def create(self, data: bytes) -> None:
        """Fails if the file is there. Of several who try at once, one succeeds."""
        with self._client("written") as (client, key):
            client.pipe_file(key, data, mode="create")

    def write_bytes(self, data: bytes) -> None:
        """Like every write to a bucket, it takes effect whole or not at all."""
        self._persist("written", lambda client, key: client.pipe_file(key, data))

    def upload(self, path: Path) -> None:
        parts = {"chunksize": self.part_bytes} if self.part_bytes else {}
        self._persist("written", lambda client, key: client.put_file(str(path), key, **parts))

    def copy_from(self, other: "BucketPath") -> None:
        self._persist("written", lambda client, key: client.cp_file(other.url, key))

    def touch(self) -> None:
        self.write_bytes(b"")

    def unlink(self) -> None:
        def remove(client: Any, key: str) -> None:
            with suppress(FileNotFoundError):
                client.rm_file(key)

        self._persist("deleted", remove)

    def _persist(self, done: str, action: Callable[[Any, str], object]) -> None:
        for pause in (*RETRY_SECONDS, None):
            try:
                with self._client(done) as (client, key):
                    action(client, key)
                return
            except (BucketError, FileNotFoundError) as error:
                if pause is None:
                    raise error if isinstance(error, BucketError) else self._failure(done, error) from None
                time.sleep(pause)

    @contextmanager
    def _client(self, done: str) -> Iterator[tuple[Any, str]]:
        from fsspec.core import url_to_fs

        protocol, client = self.url.partition("://")[0], None
        options: dict[str, Any] = {"use_listings_cache": False}
        if BUCKET_EXTRAS.get(protocol) == "s3":
            options |= {"max_concurrency": 4, "s3_additional_kwargs": {"ACL": self.acl} if self.acl else {}}
        try:
            client, key = url_to_fs(self.url, **options)
            yield client, key.rstrip("/")
        except (FileNotFoundError, UserError):
            raise
        except ImportError as error:
            extra = BUCKET_EXTRAS.get(protocol)
            remedy = f'an extra. In the clone, run: pip install ".[{extra}]"' if extra else f"a package. {error}"
            raise BucketError(f"{self.url} needs {remedy}") from None
        except Exception as error:  # each client has errors of its own
            if client is not None:
                client.clear_instance_cache()  # the next try reads the credentials again
            raise self._failure(done, error) from None

    def _failure(self, done: str, error: Exception) -> BucketError:
        cause = (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
        return BucketError(f"{self.url} cannot be {done}: {cause}. Check the credentials, the endpoint and the name.")


Place = Path | BucketPath


def place(name: str | Path | BucketPath) -> Place:
    if isinstance(name, BucketPath):
        return name
    return BucketPath(checked_url(str(name), to_write=False)) if is_url(name) else local_path(name)


def names_in(folder: Place) -> list[str]:
    """Empty if there is no such folder."""
    if isinstance(folder, BucketPath):
        return folder.names()
    return os.listdir(folder) if folder.is_dir() else []


def write_whole(path: Place, data: bytes) -> None:
    if isinstance(path, BucketPath):
        path.write_bytes(data)
    else:
        with replacing(path) as file:
            file.write(data)


def _stamp(info: dict[str, Any]) -> Stamp:
    keys = ("ETag", "etag", "generation", "blob_id", "mtime", "created")
    return Stamp(info["size"], next((str(info[key]) for key in keys if info.get(key)), ""))

"""Local copies of what lies in a bucket, for readers that map files. All who share a cache fetch each file once."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from megatron.files import file_lock
from megatron.messages import UserError, notice
from megatron.paths import cache_dir
from megatron.storage.bucket import BucketPath, ObjectInfo, StoragePath
from megatron.transfers import stop_retries_on_interrupt, transferring

THREADS = 8
_Result = TypeVar("_Result")
_ANNOUNCED_BYTES = 100_000_000


def cached_path(remote: BucketPath, cache: Path) -> Path:
    parts = remote.url.replace("://", "/", 1).split("/")
    if ".." in parts:
        raise UserError(f"{remote} has `..` in its name, so it cannot be fetched. Rename it.")
    return cache.joinpath("fetched", *parts)


def fetch_file(remote: StoragePath, cache: Path | None = None) -> Path:
    """The copy, which exists only if the file does."""
    if not isinstance(remote, BucketPath):
        return remote
    cache = cache or cache_dir()
    copy = cached_path(remote, cache)
    if stamp := remote.stamp():
        _fetch(remote, stamp, cache)
    elif copy.is_file():
        copy.unlink(missing_ok=True)
    return copy


def fetch_folder(remote: BucketPath, cache: Path | None = None, pattern: str = "**") -> Path | None:
    """The copy, in which `pattern` matches the same files as in the bucket. None if that is none."""
    from fsspec.utils import glob_translate

    cache, matches = cache or cache_dir(), re.compile(glob_translate(pattern)).match
    wanted = {name: stamp for name, stamp in remote.files().items() if matches(name)}
    if not wanted:
        return None
    _remove_stale(copy := cached_path(remote, cache), pattern, wanted)
    fetch_in_parallel(lambda name: _fetch(remote / name, wanted[name], cache), wanted)
    return copy


def fetch_in_parallel(fetch: Callable[[str], _Result], names: Iterable[str]) -> list[_Result]:
    with ThreadPoolExecutor(THREADS) as threads, stop_retries_on_interrupt():
        return list(threads.map(fetch, names))


def _remove_stale(copy: Path, pattern: str, wanted: Mapping[str, ObjectInfo]) -> None:
    for name in glob.glob(pattern, root_dir=copy, recursive=True, include_hidden=True):
        if name not in wanted and (copy / name).is_file():
            (copy / name).unlink(missing_ok=True)


def _fetch(remote: BucketPath, stamp: ObjectInfo, cache: Path) -> None:
    copy = cached_path(remote, cache)
    record = cache / "fetched" / ".versions" / hashlib.sha256(remote.url.encode()).hexdigest()[:32]
    with transferring(), file_lock(record.with_suffix(".lock")):
        with suppress(OSError):
            if stamp.version and (copy.stat().st_size, record.read_text()) == stamp:
                return
        if stamp.size >= _ANNOUNCED_BYTES:
            notice(f"fetching {remote} ({stamp.size / 1e9:.1f} GB) into {cache}", from_any_rank=True)
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            draft = _download(remote, stamp, record)
            if remote.stamp() != stamp or draft.stat().st_size != stamp.size:
                draft.unlink()
                raise UserError(f"{remote} changed while it was fetched. Try again once it is written.")
            record.unlink(missing_ok=True)  # a kill must not leave the new bytes under the old version
            draft.replace(copy)
            record.write_text(stamp.version)
        except OSError as error:
            raise UserError(f"{remote} cannot be fetched: {error}. DEEPY_CACHE names another place for it.") from None


def _download(remote: BucketPath, stamp: ObjectInfo, record: Path) -> Path:
    """Returns the draft. It outlives a failure, and the next try at the same version goes on from its end."""
    draft = record.with_suffix(".partial")
    begun = record.with_suffix(".begun")
    if not (stamp.version and draft.is_file() and begun.is_file() and begun.read_text() == repr(stamp)):
        draft.write_bytes(b"")
        begun.write_text(repr(stamp))
    # Not appended: where there are no locks, two processes then write the same bytes to the same places.
    with draft.open("r+b") as file:
        for part in remote.read_parts(file.seek(0, os.SEEK_END), stamp.size):
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
    begun.unlink(missing_ok=True)
    return draft

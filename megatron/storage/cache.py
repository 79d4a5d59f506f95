"""Local copies of files in a bucket, for readers that memory-map them.

Processes that share a cache fetch each file once. The cache records each copy's version, so a file is fetched again
only if it has changed, and an interrupted download resumes where it stopped.
"""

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
_NOTICE_BYTES = 100_000_000  # the user is told of a download from this size on

_Result = TypeVar("_Result")


def cached_path(remote: BucketPath, cache: Path) -> Path:
    """Return where the copy of `remote` belongs in the cache."""
    parts = remote.url.replace("://", "/", 1).split("/")
    if ".." in parts:
        raise UserError(f"{remote} has `..` in its name, so it cannot be fetched. Rename it.")
    return cache.joinpath("fetched", *parts)


def fetch_file(remote: StoragePath, cache: Path | None = None) -> Path:
    """Return an up-to-date local copy, which exists only if the file does. A local path is returned as it is."""
    if not isinstance(remote, BucketPath):
        return remote
    cache = cache or cache_dir()
    copy = cached_path(remote, cache)
    info = remote.info()
    if info:
        _fetch(remote, info, cache)
    elif copy.is_file():
        copy.unlink(missing_ok=True)
    return copy


def fetch_folder(remote: BucketPath, cache: Path | None = None, pattern: str = "**") -> Path | None:
    """Return a local copy in which `pattern` matches the same files as in the bucket, or None if it matches none."""
    from fsspec.utils import glob_translate

    cache = cache or cache_dir()
    regex = re.compile(glob_translate(pattern))
    wanted = {name: info for name, info in remote.files().items() if regex.match(name)}
    if not wanted:
        return None
    copy = cached_path(remote, cache)
    _remove_stale_files(copy, pattern, wanted)
    fetch_in_parallel(lambda name: _fetch(remote / name, wanted[name], cache), wanted)
    return copy


def fetch_in_parallel(fetch: Callable[[str], _Result], names: Iterable[str]) -> list[_Result]:
    """Call `fetch` with each name on a pool of threads, and return the results in order."""
    with ThreadPoolExecutor(THREADS) as threads, stop_retries_on_interrupt():
        return list(threads.map(fetch, names))


def _remove_stale_files(copy: Path, pattern: str, wanted: Mapping[str, ObjectInfo]) -> None:
    for name in glob.glob(pattern, root_dir=copy, recursive=True, include_hidden=True):
        if name not in wanted and (copy / name).is_file():
            (copy / name).unlink(missing_ok=True)


def _fetch(remote: BucketPath, info: ObjectInfo, cache: Path) -> None:
    """Download one file, unless the copy has its size and version already."""
    copy = cached_path(remote, cache)
    version_file = cache / "fetched" / ".versions" / hashlib.sha256(remote.url.encode()).hexdigest()[:32]
    with transferring(), file_lock(version_file.with_suffix(".lock")):
        with suppress(OSError):
            if info.version and (copy.stat().st_size, version_file.read_text()) == info:
                return
        if info.size >= _NOTICE_BYTES:
            notice(f"fetching {remote} ({info.size / 1e9:.1f} GB) into {cache}", from_any_rank=True)
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            draft = _download(remote, info, version_file)
            if remote.info() != info or draft.stat().st_size != info.size:
                draft.unlink()
                raise UserError(f"{remote} changed while it was fetched. Try again once it is written.")
            version_file.unlink(missing_ok=True)  # a kill must not leave the new bytes under the old version
            draft.replace(copy)
            version_file.write_text(info.version)
        except OSError as error:
            raise UserError(f"{remote} cannot be fetched: {error}. DEEPY_CACHE names another place for it.") from None


def _download(remote: BucketPath, info: ObjectInfo, version_file: Path) -> Path:
    """Download into a draft, and return that. It outlives a failure, so the next try at this version can resume."""
    draft = version_file.with_suffix(".partial")
    marker = version_file.with_suffix(".begun")  # says which version the draft holds the start of
    # Drafts in existing caches are marked with this exact text.
    marker_text = f"Stamp(size={info.size!r}, version={info.version!r})"
    can_resume = info.version and draft.is_file() and marker.is_file() and marker.read_text() == marker_text
    if not can_resume:
        draft.write_bytes(b"")
        marker.write_text(marker_text)
    # Not appended: where there are no locks, two processes then write the same bytes to the same places.
    with draft.open("r+b") as file:
        for part in remote.read_parts(file.seek(0, os.SEEK_END), info.size):
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
    marker.unlink(missing_ok=True)
    return draft

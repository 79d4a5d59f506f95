"""A run's `save` folder: its identity in `run.json`, its lock, its checkpoints, and its bucket.

`save` is a folder on a disk or a bucket's URL. A folder on a disk may also have a copy in a bucket, under `s3_path`.
"""

import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

import psutil

from megatron.checkpoint.format import (
    LATEST,
    MANIFEST,
    UnreadableCheckpointError,
    find_step_folder,
    read_latest,
    read_manifest,
    saved_steps,
    step_folder,
    steps_up_to_latest,
)
from megatron.checkpoint.retention import BEST_FILE, is_ancestor, manifest_digest, read_best, write_best
from megatron.config.schema.training import CheckpointConfig
from megatron.messages import UserError, notice
from megatron.paths import BUCKET_EXTRAS, cache_dir, is_url
from megatron.storage.bucket import BucketPath, StoragePath, confirm_lease, storage_path, write_atomically
from megatron.storage.cache import fetch_file
from megatron.tracking.metrics_file import FILE_NAME, Curves, read_metrics

RUN_FILE = "run.json"
UNEVALUATED = ".unevaluated-"
"""The prefix of an `evaluation_marker`."""

# An NFS server keeps a dead machine's lock until its lease ends: 90 seconds by default, and longer after a restart.
LOCK_TIMEOUT_SECONDS = 300
_LOCK_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class RunIdentity:
    """The content of `run.json`: what a run must remember across restarts. Checkpoints are named by manifest digest."""

    id: str
    load_iteration: int | None = None
    """The `iteration` of `load` that the run began from. On a restart, the same value does not mean a rollback."""
    kept: tuple[str, ...] = ()
    """Checkpoints that the run rolled back to, or past. They are never pruned."""
    spared: tuple[str, ...] = ()
    """The best and the last healthy checkpoint from before a change in how the loss is measured. Never pruned."""
    version: int = 1


def new_identity(load_iteration: int | None = None) -> RunIdentity:
    return RunIdentity(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}", load_iteration)


def read_identity(save: StoragePath) -> RunIdentity | None:
    """Read `run.json`. Return None if it is missing or damaged."""
    try:
        content = json.loads((save / RUN_FILE).read_bytes())
        kept = tuple(content.get("kept", ()))
        spared = tuple(content.get("spared", ()))
        return RunIdentity(str(content["id"]), content.get("load_iteration"), kept, spared)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_identity(save: StoragePath, identity: RunIdentity) -> None:
    write_atomically(save / RUN_FILE, json.dumps(asdict(identity)).encode())


def read_run_curves(save: str, log_dir: str | None = None) -> Curves:
    """Read the metrics of the run in `save`, without those that other runs have logged to the same file."""
    identity = read_identity(storage_path(save))
    for folder in filter(None, (save, log_dir)):
        path = fetch_file(storage_path(folder) / FILE_NAME)
        if identity and path.is_file():
            curves = read_metrics(path).runs.get(identity.id)
            if curves:
                return curves
    return {}


def evaluation_marker(save: str, step: int) -> StoragePath:
    """Return the file that exists from a step's save until its evaluation ends. A restart that finds it evaluates."""
    return storage_path(save) / f"{UNEVALUATED}{step}"


# Checkpoints


def checkpoints_in(save: str | None) -> set[tuple[str, object]]:
    """Return a snapshot of the checkpoints in `save`: empty while there are none, and different after every save."""
    if not save:
        return set()
    folder = storage_path(save)
    if not isinstance(folder, BucketPath):
        paths = [*Path(save).glob("global_step*[0-9]"), *Path(save).glob("latest")]
        return {(path.name, path.lstat().st_mtime_ns) for path in paths}
    snapshot: set[tuple[str, object]] = {(str(step), None) for step in saved_steps(folder)}
    latest = read_latest(folder)
    if latest:
        snapshot.add((LATEST, latest))
    else:
        folder.require_bucket()
    return snapshot


def checkpoint_location(keys: CheckpointConfig) -> str | None:
    """Return where the run's checkpoints are: in `save`, unless only its copy under `s3_path` has any."""
    bucket = RunBucket.of(keys)
    if bucket and bucket.is_copy and not checkpoints_in(keys.save) and checkpoints_in(str(bucket.folder)):
        return str(bucket.folder)
    return keys.save


def steps_of_run(run: StoragePath) -> list[int]:
    """Return the saved steps that lead to the latest one, without those that a rollback abandoned."""
    steps = steps_up_to_latest(run)
    latest = find_step_folder(run)
    if latest is None or not (latest / MANIFEST).is_file():
        return steps
    latest_progress = read_manifest(latest).progress
    identity = read_identity(run)
    kept = identity.kept if identity else ()

    ancestors = []
    found_rollback_target = False
    for step in steps:
        folder = step_folder(run, step)
        # GPT-NeoX's checkpoints have no manifest, and a damaged one is reported when it is opened.
        with suppress(UnreadableCheckpointError):
            progress = read_manifest(folder).progress
            if not is_ancestor(progress, latest_progress):
                continue
            # Older checkpoints do not record their ancestry, but run.json tells: a rollback keeps its target and all
            # later steps, so only the first of the kept steps is an ancestor.
            if not progress.stretches and manifest_digest(folder) in kept and manifest_digest(latest) not in kept:
                if found_rollback_target:
                    continue
                found_rollback_target = True
        ancestors.append(step)
    return ancestors


# The lock


@contextmanager
def lock_save_folder(save: Path) -> Iterator[None]:
    """Create `save` and hold its lock, so that no second run writes there.

    The operating system drops the lock however the process ends, so a killed run leaves none behind.
    """
    try:
        save.mkdir(parents=True, exist_ok=True)
        lock = (save / ".lock").open("a+", encoding="utf-8", errors="replace")
    except OSError as error:
        raise _unwritable_error(save, error) from None
    with lock:
        _wait_for_lock(lock, save)
        try:
            lock.truncate(0)
            os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        except OSError as error:
            raise _unwritable_error(save, error) from None
        yield


def _wait_for_lock(lock: TextIO, save: Path) -> None:
    """Take the lock. Fail at once if its holder is a live process on this host, and otherwise after a timeout."""
    deadline = None
    while not _try_lock(lock, save):
        lock.seek(0)
        holder = lock.read(200) or "just starting"
        if _is_live_local_process(holder) or (deadline and time.monotonic() > deadline):
            raise UserError(f"another run ({holder}) is writing to {save}. Stop it, or give this one its own `save`.")
        if deadline is None:
            deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
            notice(
                f"{save} is locked by another run ({holder}). A lock can outlive its machine, so this run waits for "
                f"up to {LOCK_TIMEOUT_SECONDS} seconds."
            )
        time.sleep(_LOCK_POLL_SECONDS)


def _try_lock(lock: TextIO, save: Path) -> bool:
    """Return False if another process holds the lock. On a file system without locks, carry on with a notice."""
    try:
        # Unlike flock, lockf is not inherited by the data loader's forked workers.
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        notice(f"{save} is on a file system without locks, so a second run writing there would go unnoticed.")
    return True


def _is_live_local_process(holder: str) -> bool:
    match = re.fullmatch(r"process ([0-9]{1,9}) on (.*)", holder)
    return match is not None and match[2] == socket.gethostname() and psutil.pid_exists(int(match[1]))


def _unwritable_error(save: Path, error: OSError) -> UserError:
    return UserError(f"cannot write to the `save` folder {save}: {error.strerror}. Make room, or choose another.")


# The bucket


def local_run_folder(save: str) -> Path:
    """Return the run's folder on the disk, which is the default for its logs. For a bucket, it is in the cache."""
    if is_url(save):
        return cache_dir() / "runs" / save.replace("://", "/", 1)
    return Path(save)


@dataclass(frozen=True)
class RunBucket:
    """A run's folder in a bucket. It syncs the small files that the run writes to the disk, such as its metrics."""

    folder: BucketPath
    on_disk: Path
    is_copy: bool
    """True if `s3_path` names it, and the checkpoints are in `on_disk` too. False if `save` names it."""

    @classmethod
    def of(cls, keys: CheckpointConfig) -> "RunBucket | None":
        """Return the run's bucket, or None if it has none."""
        if keys.save and is_url(keys.save):
            folder = BucketPath(keys.save.rstrip("/"), keys.s3_chunk_size)
            return cls(folder, local_run_folder(keys.save), is_copy=False)
        if not (keys.save and keys.s3_path and is_url(keys.s3_path)):
            return None
        protocol = keys.s3_path.partition(":")[0]
        acl = None
        if BUCKET_EXTRAS.get(protocol) == "s3":
            acl = "bucket-owner-full-control"
        run_name = os.path.basename(os.path.abspath(keys.save))
        folder = BucketPath(keys.s3_path.rstrip("/"), keys.s3_chunk_size, acl) / run_name
        return cls(folder, Path(keys.save), is_copy=True)

    def send_records(self) -> None:
        """Upload the small files."""
        confirm_lease(self.folder)
        for name in self._record_names:
            if name == BEST_FILE:
                self.send_best()
            elif (self.on_disk / name).is_file():
                content = (self.on_disk / name).read_bytes()
                if name == FILE_NAME:  # training may be in the middle of a line of metrics
                    content = content[: content.rfind(b"\n") + 1]
                (self.folder / name).write_bytes(content)

    def send_best(self) -> None:
        """Upload the record of the best checkpoint, once the bucket has that checkpoint."""
        best = read_best(self.on_disk)
        if best and best.step in saved_steps(self.folder):
            write_best(self.folder, best)

    def fetch_records(self) -> None:
        """Download the small files, unless the disk's are newer."""
        if self.is_copy and checkpoints_in(str(self.on_disk)):
            return  # a disk that has the checkpoints also has the newer records
        self.on_disk.mkdir(parents=True, exist_ok=True)
        names = self._record_names
        if self.is_copy:
            names += [name for name in self.folder.names() if name.startswith(UNEVALUATED)]
        for name in names:
            local = self.on_disk / name
            fetched = fetch_file(self.folder / name)
            if not self.is_copy and not _extends(local, fetched):
                local.unlink(missing_ok=True)  # in the cache, it may be left from a run that was deleted
            if fetched.is_file() and not local.exists():
                shutil.copyfile(fetched, local)

    @property
    def _record_names(self) -> list[str]:
        if self.is_copy:
            return [FILE_NAME, RUN_FILE, BEST_FILE]
        return [FILE_NAME]


def _extends(local: Path, fetched: Path) -> bool:
    """Return whether `local` is the bucket's file, perhaps with more lines that an outage kept from being sent."""
    sent = fetched.read_bytes() if fetched.is_file() else b""
    return bool(sent) and local.is_file() and local.read_bytes().startswith(sent)

"""The `save` folder as one run's property: a lock, and what the run must remember across restarts.

The bucket of a run, which is its `save` or holds a copy of that, and the small files that go there from the disk.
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
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

import psutil

from megatron.checkpoint.format import LATEST, read_latest, saved_steps
from megatron.checkpoint.retention import BEST_FILE, read_best, write_best
from megatron.config.schema.training import CheckpointConfig
from megatron.messages import UserError, notice
from megatron.paths import BUCKET_EXTRAS, cache_dir, is_url
from megatron.storage.bucket import BucketPath, StoragePath, confirm_lease, storage_path, write_atomically
from megatron.storage.cache import fetch_file
from megatron.tracking.metrics_file import FILE_NAME, Curves, read_metrics

RUN_FILE = "run.json"
UNEVALUATED = ".unevaluated-"
# An NFS server keeps a dead machine's lock until its lease ends: 90 seconds by default, and longer after a restart.
LOCK_PATIENCE_SECONDS = 300
_LOCK_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class RunIdentity:
    id: str
    load_iteration: int | None = None
    """The `iteration` of `load` that the run began from. On a restart, that same value does not mean going back."""
    kept: tuple[str, ...] = ()
    """Checkpoints that the run went back to, or back past. They are never pruned."""
    spared: tuple[str, ...] = ()
    """The best and the last sound checkpoint from before a change in how the loss is measured. Never pruned either."""
    version: int = 1


def new_identity(load_iteration: int | None = None) -> RunIdentity:
    return RunIdentity(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}", load_iteration)


def read_identity(save: StoragePath) -> RunIdentity | None:
    try:
        content = json.loads((save / RUN_FILE).read_bytes())
        kept = tuple(content.get("kept", ()))
        return RunIdentity(str(content["id"]), content.get("load_iteration"), kept, tuple(content.get("spared", ())))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_identity(save: StoragePath, identity: RunIdentity) -> None:
    write_atomically(save / RUN_FILE, json.dumps(asdict(identity)).encode())


def read_run_curves(save: str, log_dir: str | None = None) -> Curves:
    """Those of the run in `save`, whatever other runs have written beside them."""
    identity = read_identity(storage_path(save))
    for folder in filter(None, (save, log_dir)):
        path = fetch_file(storage_path(folder) / FILE_NAME)
        if identity and path.is_file() and (curves := read_metrics(path).runs.get(identity.id)):
            return curves
    return {}


def checkpoints_in(save: str | None) -> set[tuple[str, object]]:
    """Empty while the run has none, and different after every save."""
    if save and isinstance(run := storage_path(save), BucketPath):
        found: set[tuple[str, object]] = {(str(step), None) for step in saved_steps(run)}
        if latest := read_latest(run):
            return found | {(LATEST, latest)}
        run.require_bucket()
        return found
    paths = [*Path(save).glob("global_step*[0-9]"), *Path(save).glob("latest")] if save else []
    return {(path.name, path.lstat().st_mtime_ns) for path in paths}


def evaluation_marker(save: str, step: int) -> StoragePath:
    """Exists from the save of a step until its validation and test are done, so that a restart makes up for them."""
    return storage_path(save) / f"{UNEVALUATED}{step}"


@contextmanager
def lock_save_folder(save: Path) -> Iterator[None]:
    """The system drops the lock when the process ends in any way, so a killed run leaves none behind."""
    try:
        save.mkdir(parents=True, exist_ok=True)
        lock = (save / ".lock").open("a+", encoding="utf-8", errors="replace")
    except OSError as error:
        raise _unwritable(save, error) from None
    with lock:
        _wait_for(lock, save)
        try:
            lock.truncate(0)
            os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        except OSError as error:
            raise _unwritable(save, error) from None
        yield


def _wait_for(lock: TextIO, save: Path) -> None:
    deadline = None
    while not _take(lock, save):
        lock.seek(0)
        holder = lock.read(200) or "just starting"
        if _runs_here(holder) or (deadline and time.monotonic() > deadline):
            raise UserError(f"another run ({holder}) is writing to {save}. Stop it, or give this one its own `save`.")
        if deadline is None:
            deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
            notice(
                f"{save} is locked by another run ({holder}). A lock can outlive its machine, so this run waits for "
                f"up to {LOCK_PATIENCE_SECONDS} seconds."
            )
        time.sleep(_LOCK_POLL_SECONDS)


def _take(lock: TextIO, save: Path) -> bool:
    try:
        # Unlike flock, this kind is not inherited by the loader's workers.
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        notice(f"{save} is on a file system without locks, so a second run writing there would go unnoticed.")
    return True


def _runs_here(holder: str) -> bool:
    named = re.fullmatch(r"process ([0-9]{1,9}) on (.*)", holder)
    return named is not None and named[2] == socket.gethostname() and psutil.pid_exists(int(named[1]))


def _unwritable(save: Path, error: OSError) -> UserError:
    return UserError(f"cannot write to the `save` folder {save}: {error.strerror}. Make room, or choose another.")


@dataclass(frozen=True)
class RunBucket:
    folder: BucketPath
    on_disk: Path
    is_copy: bool
    """Whether `s3_path` names it. The checkpoints are then in `on_disk` too."""

    @classmethod
    def of(cls, keys: CheckpointConfig) -> "RunBucket | None":
        if keys.save and is_url(keys.save):
            return cls(BucketPath(keys.save.rstrip("/"), keys.s3_chunk_size), local_run_folder(keys.save), False)
        if not (keys.save and keys.s3_path and is_url(keys.s3_path)):
            return None
        acl = "bucket-owner-full-control" if BUCKET_EXTRAS.get(keys.s3_path.partition(":")[0]) == "s3" else None
        name = os.path.basename(os.path.abspath(keys.save))
        return cls(BucketPath(keys.s3_path.rstrip("/"), keys.s3_chunk_size, acl) / name, Path(keys.save), True)

    def send_records(self) -> None:
        confirm_lease(self.folder)
        for name in self._records:
            if name == BEST_FILE:
                self.send_best()
            elif (self.on_disk / name).is_file():
                content = (self.on_disk / name).read_bytes()
                if name == FILE_NAME:  # training may be in the middle of a line
                    content = content[: content.rfind(b"\n") + 1]
                (self.folder / name).write_bytes(content)

    def send_best(self) -> None:
        """To a copy, once that has the checkpoint. Until then it goes on naming the best that it has."""
        best = read_best(self.on_disk)
        if best and best.step in saved_steps(self.folder):
            write_best(self.folder, best)

    def fetch_records(self) -> None:
        """A disk that has the checkpoints has the newer records. In the cache, they may be a deleted run's."""
        if self.is_copy and checkpoints_in(str(self.on_disk)):
            return
        self.on_disk.mkdir(parents=True, exist_ok=True)
        markers = [name for name in self.folder.names() if name.startswith(UNEVALUATED)] if self.is_copy else []
        for name in [*self._records, *markers]:
            copy = fetch_file(self.folder / name)
            if not self.is_copy and not _continues(self.on_disk / name, copy):
                (self.on_disk / name).unlink(missing_ok=True)
            if copy.is_file() and not (self.on_disk / name).exists():
                shutil.copyfile(copy, self.on_disk / name)

    @property
    def _records(self) -> list[str]:
        return [FILE_NAME, RUN_FILE, BEST_FILE] if self.is_copy else [FILE_NAME]


def _continues(own: Path, fetched: Path) -> bool:
    """Whether a file on the disk is the bucket's, with lines that an outage kept from being sent."""
    sent = fetched.read_bytes() if fetched.is_file() else b""
    return bool(sent) and own.is_file() and own.read_bytes().startswith(sent)


def local_run_folder(save: str) -> Path:
    """Where a run's logs go by default."""
    return cache_dir() / "runs" / save.replace("://", "/", 1) if is_url(save) else Path(save)


def checkpoint_location(keys: CheckpointConfig) -> str | None:
    """Where the run's checkpoints are: in `save`, unless only its copy has any."""
    bucket = RunBucket.of(keys)
    lost = bucket and bucket.is_copy and not checkpoints_in(keys.save) and checkpoints_in(str(bucket.folder))
    return str(bucket.folder) if bucket and lost else keys.save

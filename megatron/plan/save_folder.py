"""The `save` folder as one run's property: a lock, and what the run must remember across restarts."""

import errno
import fcntl
import json
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

import psutil

from megatron.checkpoint.folders import (
    LATEST,
    named_latest,
    saved_steps,
)
from megatron.messages import UserError, notice
from megatron.storage.fetching import fetch_file
from megatron.storage.place import BucketPath, Place, place, write_whole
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


def read_identity(save: Place) -> RunIdentity | None:
    try:
        content = json.loads((save / RUN_FILE).read_bytes())
        kept = tuple(content.get("kept", ()))
        return RunIdentity(str(content["id"]), content.get("load_iteration"), kept, tuple(content.get("spared", ())))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_identity(save: Place, identity: RunIdentity) -> None:
    write_whole(save / RUN_FILE, json.dumps(asdict(identity)).encode())


def curves_of_run(save: str, log_dir: str | None = None) -> Curves:
    """Those of the run in `save`, whatever other runs have written beside them."""
    identity = read_identity(place(save))
    for folder in filter(None, (save, log_dir)):
        path = fetch_file(place(folder) / FILE_NAME)
        if identity and path.is_file() and (curves := read_metrics(path).runs.get(identity.id)):
            return curves
    return {}


def checkpoints_in(save: str | None) -> set[tuple[str, object]]:
    """Empty while the run has none, and different after every save."""
    if save and isinstance(run := place(save), BucketPath):
        found: set[tuple[str, object]] = {(str(step), None) for step in saved_steps(run)}
        if latest := named_latest(run):
            return found | {(LATEST, latest)}
        run.require_bucket()
        return found
    paths = [*Path(save).glob("global_step*[0-9]"), *Path(save).glob("latest")] if save else []
    return {(path.name, path.lstat().st_mtime_ns) for path in paths}


def evaluation_marker(save: str, step: int) -> Place:
    """Exists from the save of a step until its validation and test are done, so that a restart makes up for them."""
    return place(save) / f"{UNEVALUATED}{step}"


@contextmanager
def claimed(save: Path) -> Iterator[None]:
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

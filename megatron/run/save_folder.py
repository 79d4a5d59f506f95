"""The `save` folder as one run's property: a lock, and the identity that outlives restarts."""

import errno
import fcntl
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from megatron.messages import UserError, notice

RUN_FILE = "run.json"


@dataclass(frozen=True)
class RunIdentity:
    id: str
    load_iteration: int | None = None
    """The `iteration` of `load` that the run began from. On a restart, that same value does not mean going back."""
    version: int = 1


def new_identity(load_iteration: int | None = None) -> RunIdentity:
    return RunIdentity(f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}", load_iteration)


def read_identity(save: Path) -> RunIdentity | None:
    try:
        content = json.loads((save / RUN_FILE).read_bytes())
        return RunIdentity(str(content["id"]), content.get("load_iteration"))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_identity(save: Path, identity: RunIdentity) -> None:
    draft = save / f".{RUN_FILE}.new"
    draft.write_text(json.dumps(asdict(identity)))
    draft.replace(save / RUN_FILE)


@contextmanager
def claimed(save: Path) -> Iterator[None]:
    """The system drops the lock when the process ends in any way, so a killed run leaves none behind."""
    try:
        save.mkdir(parents=True, exist_ok=True)
        lock = (save / ".lock").open("a+")
    except OSError as error:
        raise UserError(f"cannot write to the `save` folder {save}: {error.strerror}. Choose another.") from None
    with lock:
        try:
            # Unlike flock, this kind is not inherited by the loader's workers.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                lock.seek(0)
                raise UserError(
                    f"another run ({lock.read(200) or 'just starting'}) is writing to {save}. "
                    "Stop it, or give this one its own `save`."
                ) from None
            notice(f"{save} is on a file system without locks, so a second run writing there would go unnoticed.")
        lock.truncate(0)
        lock.write(f"process {os.getpid()} on {socket.gethostname()}")
        lock.flush()
        yield

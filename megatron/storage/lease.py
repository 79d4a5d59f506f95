"""Keeps a second run out of a folder in a bucket, which has no locks.

The folder belongs to whoever created its highest `.lock-<n>`. The holder rewrites that file now and then. Another run
may create the next one once the file is empty, or has stayed the same for a while. No two clocks are compared.
"""

import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count

from megatron.messages import UserError, notice
from megatron.storage.place import BucketError, BucketPath

RENEWAL_SECONDS = 10.0
EXPIRY_SECONDS = 60.0
_TOKEN = secrets.token_hex(8)  # containers can have the same host name and process id


@contextmanager
def leased(run: BucketPath) -> Iterator[None]:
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


def confirm(run: BucketPath) -> None:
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

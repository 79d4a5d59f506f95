"""Notices that a mapped file is changed in place. Reading it would then give other tokens, or kill the process."""

import os
from collections.abc import Callable

from megatron.messages import UserError


class WatchedFile:
    def __init__(self, path: str, digest_of: Callable[[str], str]) -> None:
        self._path = os.path.abspath(path)
        self._digest_of = digest_of
        self._seen = os.stat(path)
        self.digest = digest_of(self._path)

    def check(self) -> None:
        try:
            now = os.stat(self._path)
        except OSError:
            return  # the mapping outlives a file that is moved or deleted, and one that a rename replaces
        if not os.path.samestat(now, self._seen):
            return
        if now.st_size != self._seen.st_size:
            raise self._changed(f"it had {self._seen.st_size:,} bytes, and now has {now.st_size:,}")
        # The time alone proves nothing: people touch files to keep a scratch disk from purging them.
        touched = (now.st_mtime_ns, now.st_ctime_ns) != (self._seen.st_mtime_ns, self._seen.st_ctime_ns)
        if touched and self._digest_of(self._path) != self.digest:
            raise self._changed("it holds other bytes now")
        self._seen = now

    def _changed(self, how: str) -> UserError:
        return UserError(f"{self._path} changed while it was being read: {how}.\nPut it back as it was.")

"""Notices that a mapped file is changed in place. Reading it would then give other tokens, or kill the process."""

import os
import zlib

from megatron.data.digests import Digests
from megatron.messages import UserError

_PROBES = 16
_PROBE_BYTES = 256


class WatchedFile:
    """A file whose times change is compared in a few places, or in full after `compare_whole`."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._seen = os.stat(path)
        self._probes = self._probe()
        self._whole: tuple[Digests, str] | None = None

    def compare_whole(self, digests: Digests, digest: str) -> None:
        self._whole = (digests, digest)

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
        if touched and self._differs():
            raise self._changed("it holds other bytes now")
        self._seen = now

    def _differs(self) -> bool:
        if self._whole is None:
            return self._probe() != self._probes
        digests, digest = self._whole
        return digests.of_files([self._path])[self._path] != digest

    def _probe(self) -> int:
        last = max(self._seen.st_size - _PROBE_BYTES, 0)
        starts = sorted({last * number // (_PROBES - 1) for number in range(_PROBES)})
        with open(self._path, "rb", buffering=0) as file:
            return zlib.crc32(b"".join(os.pread(file.fileno(), _PROBE_BYTES, start) for start in starts))

    def _changed(self, how: str) -> UserError:
        return UserError(f"{self._path} changed while it was being read: {how}.\nPut it back as it was.")

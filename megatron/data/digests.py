"""A digest of every byte of a file, at a cost that a corpus of terabytes can bear.

A large file is known by its stamp for as long as it is not touched. Descriptions and checkpoints record digests by
stamp. Any other file is hashed in pieces, which threads and ranks divide among them, and which the cache keeps.

Notices that a mapped file is changed in place. Reading it would then give other tokens, or kill the process.
"""

import os
import random
import threading
import time
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from megatron.data.index_cache import Arrays, IndexCache, digest
from megatron.messages import UserError
from megatron.paths import cache_dir
from megatron.progress import StatusLine

PIECE_BYTES = 1 << 32  # checkpoints store digests, so this is part of their format
CACHED_BYTES = 1 << 23  # a smaller file is hashed in a millisecond
_BLOCK_BYTES = 1 << 20
_THREADS = 8
_PROGRESS_SECONDS = 1.0
_PATIENCE_SECONDS = 600  # for a piece that another rank has taken


class Store(Protocol):
    """The part of `torch.distributed.Store` that is used here. It raises RuntimeError once rank 0 has ended."""

    def add(self, key: str, value: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...
    def set(self, key: str, value: str, /) -> None: ...


class _Piece(NamedTuple):
    path: str
    stamp: str | None
    """None for a small file, which could be written twice within a tick of the file system's clock."""
    start: int
    length: int


class Digests:
    """`known` has digests by `file_stamp`. The ranks that share `store` read each piece once between them."""

    def __init__(
        self, cache: IndexCache | None = None, known: Mapping[str, str] | None = None, store: Store | None = None
    ) -> None:
        self.cache = cache or IndexCache(cache_dir())
        self.known = dict(known or {})
        self.met: dict[str, str] = {}
        """By stamp, the digests of the large files that were asked for. They are worth recording."""
        self._store = store
        self._abandoned = threading.Event()
        self._bytes_done: dict[_Piece, int] = {}

    def of_files(self, paths: Sequence[str]) -> dict[str, str]:
        try:
            files = {path: _pieces_of(path) for path in paths}
            stamps = {path: pieces[0].stamp for path, pieces in files.items() if pieces and pieces[0].stamp}
            found = {path: self.known[stamp] for path, stamp in stamps.items() if stamp in self.known}
            hashes = self._hash_all([piece for path, pieces in files.items() if path not in found for piece in pieces])
        except OSError as error:
            raise UserError(f"{error.filename or 'The data'} cannot be read: {error.strerror}.") from None
        found = {path: found.get(path) or digest([hashes[piece] for piece in files[path]]) for path in files}
        self.met |= {stamp: found[path] for path, stamp in stamps.items()}
        self.known |= self.met
        return found

    def of_dataset(self, prefix: str) -> str:
        return joint_digest(prefix, self.of_files(dataset_files(prefix)))

    def _hash_all(self, pieces: list[_Piece]) -> dict[_Piece, bytes]:
        total = sum(piece.length for piece in pieces)
        if total < CACHED_BYTES:
            return {piece: self._hash(piece) for piece in pieces}
        # Each process takes the pieces in an order of its own, so that few wait for one that another is reading.
        random.Random().shuffle(pieces)
        self._bytes_done = dict.fromkeys(pieces, 0)
        threads = ThreadPoolExecutor(_THREADS)
        try:
            jobs = {piece: threads.submit(self._hash, piece) for piece in pieces}
            self._show_progress(set(jobs.values()), total)
            return {piece: job.result() for piece, job in jobs.items()}
        except BaseException:
            self._abandoned.set()  # Ctrl-C must not wait for gigabytes
            raise
        finally:
            threads.shutdown(cancel_futures=True)

    def _show_progress(self, jobs: set[Future[bytes]], total: int) -> None:
        """Until all are done, or one raises."""
        with closing(StatusLine()) as status:
            while jobs:
                finished, jobs = wait(jobs, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for job in finished:
                    job.result()
                if jobs and status.is_due and _is_first_on_node():
                    done = sum(self._bytes_done.values())
                    status.show(f"Reading the data once for its digest: {done / 1e9:,.1f} of {total / 1e9:,.1f} GB")

    def _hash(self, piece: _Piece) -> bytes:
        if piece.stamp is None:
            return self._read(piece)
        key = f"deepy/digest/{piece.stamp}/{piece.start}"
        (found,) = self.cache.get((key,), partial(self._hash_with_others, key, piece), worth_keeping=True)
        if _is_first_on_node():
            self._hand_in(key, found.tobytes())  # for a node whose cache lacks it
        self._bytes_done[piece] = piece.length
        return found.tobytes()

    def _hash_with_others(self, key: str, piece: _Piece) -> Arrays:
        """A node's own copy of a file has another stamp, so it is read for itself."""
        found = self._from_other_rank(key)
        if found is None:
            found = self._read(piece)
            self._hand_in(key, found)
        return (np.frombuffer(found, np.uint8),)

    def _hand_in(self, key: str, found: bytes) -> None:
        if self._store is not None:
            with suppress(RuntimeError):
                self._store.set(key, found.hex())

    def _from_other_rank(self, key: str) -> bytes | None:
        """None if it falls to this rank to read the piece."""
        if self._store is None:
            return None
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            is_first = self._store.add(f"{key}/takers", 1) == 1
            # The store's own `wait` would keep this rank's other threads from handing in their pieces.
            while not self._store.check([key]):
                if is_first or time.monotonic() > deadline or self._abandoned.wait(0.2):
                    return None
            return bytes.fromhex(self._store.get(key).decode())
        except RuntimeError:
            return None

    def _read(self, piece: _Piece) -> bytes:
        content = xxhash.xxh3_128()
        with open(piece.path, "rb", buffering=0) as file:
            file.seek(piece.start)
            left = piece.length
            while left > 0 and (block := file.read(min(left, _BLOCK_BYTES))):
                if self._abandoned.is_set():
                    raise InterruptedError
                content.update(block)
                left -= len(block)
                self._bytes_done[piece] = piece.length - left
        return content.digest()


def dataset_digest(prefix: str) -> str:
    """Stands for all tokens and document lengths of a `.bin/.idx` dataset, under whatever name it lies."""
    return Digests().of_dataset(prefix)


def dataset_files(prefix: str) -> list[str]:
    return [f"{prefix}.bin", f"{prefix}.idx"]


def joint_digest(prefix: str, by_file: Mapping[str, str]) -> str:
    """As `dataset_digest`, from what `Digests.of_files` has found."""
    return digest(*(by_file[path] for path in dataset_files(prefix)))


def file_stamp(path: str) -> str:
    """Changes whenever the file is written to or replaced. A program can set a file's mtime, but not its ctime.

    The inode's number is left out, since a mounted bucket gives another on each node.
    """
    path = os.path.realpath(path)
    status = os.stat(path)
    return digest(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _is_first_on_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _pieces_of(path: str) -> list[_Piece]:
    size = os.path.getsize(path)
    stamp = file_stamp(path) if size >= CACHED_BYTES else None
    return [_Piece(path, stamp, start, min(size - start, PIECE_BYTES)) for start in range(0, size, PIECE_BYTES)]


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

"""Content hashes of data files, cheap enough for a corpus of terabytes, and detection of files that change in a run.

A file's digest covers every byte: it is the hash of the XXH3 hashes of its 4 GiB pieces. Two things keep that cheap.

- A large file is read only once. While its *stamp* (path, size and times) is unchanged, its digest comes from a
  dataset's description, a checkpoint or the index cache.
- Threads and ranks divide the pieces among them. A rank claims a piece in the rendezvous store, and publishes its hash
  there.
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
_NUM_THREADS = 8
_PROGRESS_SECONDS = 1.0
_CLAIM_TIMEOUT_SECONDS = 600  # how long to wait for a piece that another rank has claimed
_POLL_SECONDS = 0.2
_NUM_PROBES = 16
_PROBE_BYTES = 256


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
    """Computes the digests of files. `known` holds earlier results, by `file_stamp`.

    The ranks that share `store` read each piece once between them.
    """

    def __init__(
        self, cache: IndexCache | None = None, known: Mapping[str, str] | None = None, store: Store | None = None
    ) -> None:
        self.cache = cache or IndexCache(cache_dir())
        self.known = dict(known or {})
        self.seen: dict[str, str] = {}
        """The digests of the large files that were asked for, by stamp. Descriptions and checkpoints store them."""
        self._store = store
        self._cancelled = threading.Event()
        self._bytes_done: dict[_Piece, int] = {}

    def of_files(self, paths: Sequence[str]) -> dict[str, str]:
        """Return each file's digest, by path."""
        stamps = {}
        results = {}
        unknown = []
        try:
            files = {path: _split_into_pieces(path) for path in paths}
            for path, pieces in files.items():
                if pieces and pieces[0].stamp:
                    stamps[path] = pieces[0].stamp
                if stamps.get(path) in self.known:
                    results[path] = self.known[stamps[path]]
                else:
                    unknown += pieces
            hashes = self._hash_pieces(unknown)
        except OSError as error:
            raise UserError(f"{error.filename or 'The data'} cannot be read: {error.strerror}.") from None
        for path, pieces in files.items():
            if path not in results:
                results[path] = digest([hashes[piece] for piece in pieces])
        for path, stamp in stamps.items():
            self.seen[stamp] = results[path]
        self.known |= self.seen
        return {path: results[path] for path in files}

    def of_dataset(self, prefix: str) -> str:
        """Return the digest of a `.bin/.idx` pair."""
        return combine_file_digests(prefix, self.of_files(dataset_files(prefix)))

    def _hash_pieces(self, pieces: list[_Piece]) -> dict[_Piece, bytes]:
        total_bytes = sum(piece.length for piece in pieces)
        if total_bytes < CACHED_BYTES:
            return {piece: self._hash_cached(piece) for piece in pieces}
        # Each process takes the pieces in an order of its own, so that few wait for one that another is reading.
        random.Random().shuffle(pieces)
        self._bytes_done = dict.fromkeys(pieces, 0)
        threads = ThreadPoolExecutor(_NUM_THREADS)
        try:
            jobs = {piece: threads.submit(self._hash_cached, piece) for piece in pieces}
            self._wait_with_progress(set(jobs.values()), total_bytes)
            return {piece: job.result() for piece, job in jobs.items()}
        except BaseException:
            self._cancelled.set()  # Ctrl-C must not wait for gigabytes
            raise
        finally:
            threads.shutdown(cancel_futures=True)

    def _wait_with_progress(self, jobs: set[Future[bytes]], total_bytes: int) -> None:
        """Wait until all jobs are done, or one raises."""
        with closing(StatusLine()) as status:
            while jobs:
                finished, jobs = wait(jobs, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for job in finished:
                    job.result()
                if jobs and status.is_due and _is_first_on_node():
                    done = sum(self._bytes_done.values())
                    progress = f"{done / 1e9:,.1f} of {total_bytes / 1e9:,.1f} GB"
                    status.show(f"Reading the data once for its digest: {progress}")

    def _hash_cached(self, piece: _Piece) -> bytes:
        if piece.stamp is None:
            return self._read(piece)
        # A node's own copy of a file has another stamp, and so another key: it is hashed separately.
        key = f"deepy/digest/{piece.stamp}/{piece.start}"
        (array,) = self.cache.get((key,), partial(self._hash_with_other_ranks, key, piece), worth_keeping=True)
        piece_hash = array.tobytes()
        if _is_first_on_node():
            self._publish(key, piece_hash)  # for a node whose cache lacks it
        self._bytes_done[piece] = piece.length
        return piece_hash

    def _hash_with_other_ranks(self, key: str, piece: _Piece) -> Arrays:
        piece_hash = self._claim_or_wait(key)
        if piece_hash is None:
            piece_hash = self._read(piece)
            self._publish(key, piece_hash)
        return (np.frombuffer(piece_hash, np.uint8),)

    def _publish(self, key: str, piece_hash: bytes) -> None:
        if self._store is not None:
            with suppress(RuntimeError):
                self._store.set(key, piece_hash.hex())

    def _claim_or_wait(self, key: str) -> bytes | None:
        """Return a piece's hash from another rank, or None if this rank must read the piece."""
        if self._store is None:
            return None
        deadline = time.monotonic() + _CLAIM_TIMEOUT_SECONDS
        try:
            has_claimed = self._store.add(f"{key}/takers", 1) == 1
            # Poll, because the store's own `wait` would keep this rank's other threads from publishing their pieces.
            while not self._store.check([key]):
                if has_claimed or time.monotonic() > deadline or self._cancelled.wait(_POLL_SECONDS):
                    return None
            return bytes.fromhex(self._store.get(key).decode())
        except RuntimeError:
            return None

    def _read(self, piece: _Piece) -> bytes:
        """Read a piece from disk, and return its hash."""
        hasher = xxhash.xxh3_128()
        with open(piece.path, "rb", buffering=0) as file:
            file.seek(piece.start)
            remaining = piece.length
            while remaining > 0:
                block = file.read(min(remaining, _BLOCK_BYTES))
                if not block:
                    break
                if self._cancelled.is_set():
                    raise InterruptedError
                hasher.update(block)
                remaining -= len(block)
                self._bytes_done[piece] = piece.length - remaining
        return hasher.digest()


class WatchedFile:
    """Detects that a memory-mapped file is overwritten in place. Reading it would then give other tokens, or a SIGBUS.

    `check` costs one `stat`. If the file's times have changed, it compares a few probes of the content, or the whole
    digest after `compare_in_full`.
    """

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._stat = os.stat(path)
        self._probe_checksum = self._probe()
        self._full_check: tuple[Digests, str] | None = None

    def compare_in_full(self, digests: Digests, expected: str) -> None:
        self._full_check = (digests, expected)

    def check(self) -> None:
        """Raise `UserError` if the mapped content has changed."""
        # The mapping outlives a file that is moved, deleted or replaced by a rename, so those are no change.
        try:
            stat = os.stat(self._path)
        except OSError:
            return
        if not os.path.samestat(stat, self._stat):
            return
        if stat.st_size != self._stat.st_size:
            raise self._changed_error(f"it had {self._stat.st_size:,} bytes, and now has {stat.st_size:,}")
        # A new time alone proves nothing: people touch files to keep a scratch disk from purging them.
        was_touched = stat.st_mtime_ns != self._stat.st_mtime_ns or stat.st_ctime_ns != self._stat.st_ctime_ns
        if was_touched and self._content_differs():
            raise self._changed_error("it holds other bytes now")
        self._stat = stat

    def _content_differs(self) -> bool:
        if self._full_check is None:
            return self._probe() != self._probe_checksum
        digests, expected = self._full_check
        return digests.of_files([self._path])[self._path] != expected

    def _probe(self) -> int:
        """Return a checksum of a few short reads, spread evenly over the file."""
        last = max(self._stat.st_size - _PROBE_BYTES, 0)
        starts = sorted({last * number // (_NUM_PROBES - 1) for number in range(_NUM_PROBES)})
        with open(self._path, "rb", buffering=0) as file:
            return zlib.crc32(b"".join(os.pread(file.fileno(), _PROBE_BYTES, start) for start in starts))

    def _changed_error(self, how: str) -> UserError:
        return UserError(f"{self._path} changed while it was being read: {how}.\nPut it back as it was.")


def dataset_digest(prefix: str) -> str:
    """Return a hash of all tokens and document lengths of a dataset. It does not depend on the dataset's name."""
    return Digests().of_dataset(prefix)


def dataset_files(prefix: str) -> list[str]:
    return [f"{prefix}.bin", f"{prefix}.idx"]


def combine_file_digests(prefix: str, by_file: Mapping[str, str]) -> str:
    """Return a dataset's digest, given the result of `Digests.of_files`."""
    return digest(*(by_file[path] for path in dataset_files(prefix)))


def file_stamp(path: str) -> str:
    """Return a hash of a file's metadata, which changes whenever the file is written to or replaced.

    It has the ctime because a program can set the mtime. It lacks the inode number, because a mounted bucket gives a
    different one on each node.
    """
    path = os.path.realpath(path)
    stat = os.stat(path)
    return digest(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _is_first_on_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def _split_into_pieces(path: str) -> list[_Piece]:
    size = os.path.getsize(path)
    stamp = file_stamp(path) if size >= CACHED_BYTES else None
    return [_Piece(path, stamp, start, min(size - start, PIECE_BYTES)) for start in range(0, size, PIECE_BYTES)]

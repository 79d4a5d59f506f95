"""A digest of every byte of a file, at a cost that a corpus of terabytes can bear.

A large file is hashed in pieces, and each piece's digest is cached under the file's identity. So a file is read once
for as long as it is not touched, processes that share the cache share the work, and an interrupted start loses little.
"""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import xxhash

from megatron.config.paths import cache_dir
from megatron.data.index_cache import Arrays, IndexCache, digest
from megatron.data.indexed import IndexedDataset
from megatron.data.watched_file import WatchedFile
from megatron.messages import UserError, tell

PIECE_BYTES = 1 << 32  # checkpoints store digests, so this is part of their format
CACHED_BYTES = 1 << 23  # a smaller file is hashed in a millisecond
_BLOCK_BYTES = 1 << 20
_THREADS = 4


def dataset_digest(prefix: str, cache: IndexCache | None = None) -> str:
    """Stands for all tokens and document lengths of a `.bin/.idx` dataset, under whatever name it lies."""
    return digest(file_digest(f"{prefix}.bin", cache), file_digest(f"{prefix}.idx", cache))


def watched_digest(dataset: IndexedDataset, cache: IndexCache) -> str:
    """As `dataset_digest`. From here on, `dataset.check_unchanged` compares with it."""
    digest_of = partial(file_digest, cache=cache)
    dataset.watched = [WatchedFile(f"{dataset.prefix}.{ending}", digest_of) for ending in ("bin", "idx")]
    return digest(*(file.digest for file in dataset.watched))


def file_digest(path: str, cache: IndexCache | None = None) -> str:
    cache = cache or IndexCache(cache_dir())
    try:
        size = os.path.getsize(path)
        if size < CACHED_BYTES:
            return digest([_hash_piece(path, start)[0].tobytes() for start in range(0, size, PIECE_BYTES)])
        version = file_version(path)

        def piece(start: int) -> bytes:
            (found,) = cache.get(("digest", version, start), partial(_hash_piece, path, start), worth_keeping=True)
            return found.tobytes()

        # Each process takes the pieces in an order of its own, so that few wait for one that another is reading.
        starts = list(range(0, size, PIECE_BYTES))
        random.Random().shuffle(starts)
        with ThreadPoolExecutor(_THREADS) as threads:
            pieces = dict(zip(starts, threads.map(piece, starts), strict=True))
        return digest([pieces[start] for start in sorted(starts)])
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def file_version(path: str) -> tuple[object, ...]:
    """Changes whenever the file is written to or replaced. A program can set a file's mtime, but not its ctime."""
    path = os.path.realpath(path)
    status = os.stat(path)
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash_piece(path: str, start: int) -> Arrays:
    content = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if start == 0 and size > PIECE_BYTES:
            tell(f"Computing the digest of {path} ({size / 1e9:,.0f} GB). Later runs take it from the cache.")
        file.seek(start)
        left = min(size - start, PIECE_BYTES)
        while left > 0 and (block := file.read(min(left, _BLOCK_BYTES))):
            content.update(block)
            left -= len(block)
    return (np.frombuffer(content.digest(), np.uint8),)

"""A file's digest covers every byte, and is computed once."""

import os

import pytest

from megatron.data import digests
from megatron.data.index_cache import IndexCache


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(digests, "PIECE_BYTES", 40)
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 16)


def test_every_byte_counts_even_where_size_and_mtime_stay(small_pieces, tmp_path, monkeypatch):
    path, cache = tmp_path / "file", IndexCache(tmp_path)
    found = set()
    for place in range(100):
        path.write_bytes(bytes(place) + b"\1" + bytes(99 - place))
        found.add(digests.file_digest(str(path), cache))
    assert len(found) == 100
    monkeypatch.setattr(digests, "CACHED_BYTES", 0)
    before = digests.file_digest(str(path), cache)
    assert before in found
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(bytes(100))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert digests.file_digest(str(path), cache) != before


def test_a_large_file_is_read_once_for_all_who_share_the_cache(small_pieces, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "CACHED_BYTES", 0)
    (tmp_path / "file").write_bytes(bytes(range(100)))
    read, hash_piece = [], digests._hash_piece
    monkeypatch.setattr(digests, "_hash_piece", lambda path, start: read.append(start) or hash_piece(path, start))
    assert len({digests.file_digest(str(tmp_path / "file"), IndexCache(tmp_path)) for _ in range(3)}) == 1
    assert sorted(read) == [0, 40, 80]

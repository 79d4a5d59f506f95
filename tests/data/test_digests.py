"""A file's digest covers every byte, and a corpus is read for it at most once."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from megatron.data import digests
from megatron.data.digests import Digests
from megatron.data.index_cache import IndexCache
from megatron.data.position import DataPosition
from megatron.messages import UserError
from megatron.progress import StatusLine
from megatron.tokenizer.backends import ByteTokenizer
from tests.support.sample_data import make_splits, numbered_dataset
from tests.support.text_tools import preprocess, write_jsonl

KEYS = {"train_iters": 4, "split": "1"}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(digests, "PIECE_BYTES", 40)
    monkeypatch.setattr(digests, "_BLOCK_BYTES", 16)


@pytest.fixture
def read(monkeypatch):
    """The name and start of each piece that is read. Every file counts as large."""
    pieces = []
    read_piece = Digests._read

    def recording(self, piece):
        pieces.append((Path(piece.path).name, piece.start))
        time.sleep(0.02)  # longer than a tick of the file system's clock
        return read_piece(self, piece)

    monkeypatch.setattr(digests, "CACHED_BYTES", 0)
    monkeypatch.setattr(Digests, "_read", recording)
    return pieces


def digest_of(path, cache, store=None):
    return Digests(IndexCache(cache), store=store).of_files([str(path)])[str(path)]


def overwrite(path, place):
    """One byte, and the size and mtime stay."""
    status = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(place)
        file.write(b"\x07")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_every_byte_counts(small_pieces, tmp_path):
    found = set()
    for place in range(100):
        (tmp_path / "file").write_bytes(bytes(place) + b"\1" + bytes(99 - place))
        found.add(digest_of(tmp_path / "file", tmp_path))
    assert len(found) == 100


def test_a_large_file_is_read_once_for_all_who_share_the_cache(small_pieces, read, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(bytes(100))
    [before] = {digest_of(path, tmp_path) for _ in range(3)}
    assert sorted(read) == [("file", 0), ("file", 40), ("file", 80)]
    overwrite(path, 50)
    assert digest_of(path, tmp_path) != before


@pytest.mark.parametrize("first_has_it", [False, True])
def test_nodes_with_caches_of_their_own_read_each_piece_once_between_them(first_has_it, small_pieces, read, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(os.urandom(1000))
    store = dist.HashStore()
    if first_has_it:
        digest_of(path, tmp_path / "0")
        digest_of(path, tmp_path / "0", store)
    with ThreadPoolExecutor(3) as nodes:
        found = set(nodes.map(lambda node: digest_of(path, tmp_path / str(node), store), range(3)))
    assert sorted(read) == [("file", start) for start in range(0, 1000, 40)]
    assert found == {digest_of(path, tmp_path / "alone")}


def test_a_piece_that_a_dead_rank_has_claimed_is_still_read(read, tmp_path, monkeypatch):
    path = tmp_path / "file"
    path.write_bytes(bytes(100))
    store = dist.HashStore()
    store.add(f"deepy/digest/{digests.file_stamp(str(path))}/0/takers", 1)
    monkeypatch.setattr(digests, "_CLAIM_TIMEOUT_SECONDS", 0)
    assert digest_of(path, tmp_path / "0", store) == digest_of(path, tmp_path / "alone")


def test_the_reading_of_all_shards_shows_its_progress(read, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(StatusLine, "is_due", True)
    monkeypatch.setattr(digests, "_PROGRESS_SECONDS", 0.001)
    make_splits(train_iters=4, train_data_paths=[numbered_dataset(tmp_path / name, [20] * 5) for name in "abc"])
    assert "Reading the data once for its digest" in capsys.readouterr().err and len(read) == 6


def test_a_dataset_is_not_read_where_it_was_written(read, tmp_path):
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", ["It is so."] * 99), tmp_path / "d") == 0
    keys = KEYS | {"tokenizer": ByteTokenizer(), "data_cache_dir": str(tmp_path / "empty")}
    read.clear()
    [written] = make_splits(**keys, data_path=f"{tmp_path}/d_text_document").train.sources
    assert not read
    (tmp_path / "there").mkdir()
    for file in tmp_path.glob("d_*"):
        shutil.copy2(file, tmp_path / "there")
    [copied] = make_splits(**keys, data_path=f"{tmp_path}/there/d_text_document").train.sources
    assert len(read) == 2
    overwrite(tmp_path / "d_text_document.bin", 100)
    [changed] = make_splits(**keys, data_path=f"{tmp_path}/d_text_document").train.sources
    assert written.fingerprint == copied.fingerprint != changed.fingerprint


def test_a_resume_with_an_empty_cache_reads_only_what_was_touched(read, tmp_path):
    keys = KEYS | {"data_path": numbered_dataset(tmp_path / "d", [20] * 50)}
    position = DataPosition.from_json(make_splits(**keys).train.position_after(4).to_json())
    keys |= {"position": position, "start_step": 1, "data_cache_dir": str(tmp_path / "empty")}
    read.clear()
    make_splits(**keys)
    assert not read
    overwrite(tmp_path / "d.bin", 100)
    with pytest.raises(UserError, match="the content of"):
        make_splits(**keys)
    assert read == [("d.bin", 0)]


def test_a_loader_does_not_read_a_large_corpus_again_when_it_is_touched(read, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.opening.SCANNED_TOKENS", 0)
    train = make_splits(**KEYS, data_path=numbered_dataset(tmp_path / "d", [200] * 50)).train
    read.clear()
    (tmp_path / "d.bin").touch()
    train[0]
    assert not read
    time.sleep(0.02)
    overwrite(tmp_path / "d.bin", 0)
    with pytest.raises(UserError, match="holds other bytes now"):
        train[0]

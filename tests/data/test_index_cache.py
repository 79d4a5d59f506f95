import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from megatron.data.index_cache import IndexCache
from tests.support.sample_data import make_splits, numbered_dataset, whole_items

ARRAYS = (np.arange(5, dtype=np.int32), np.arange(3000, dtype=np.int64), np.array([], np.uint32))


def never():
    pytest.fail("the entry was built again")


def test_racing_ranks_build_an_entry_once_and_keep_no_file_open(tmp_path):
    builds = []

    def build():
        builds.append(time.sleep(0.05))
        return ARRAYS

    descriptors = len(os.listdir("/dev/fd"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: IndexCache(tmp_path).get(("a",), build, worth_keeping=True), range(4)))
    assert len(builds) == 1
    assert len(os.listdir("/dev/fd")) == descriptors
    np.testing.assert_equal(results, [ARRAYS] * 4)
    assert [array.dtype for array in results[0]] == [array.dtype for array in ARRAYS]


@pytest.mark.parametrize("kept_bytes", [0, 9, 140, 9000])
def test_a_truncated_entry_is_built_again(tmp_path, kept_bytes):
    IndexCache(tmp_path).get(("a",), lambda: ARRAYS, worth_keeping=True)
    os.truncate(next(tmp_path.rglob("*.v2")), kept_bytes)
    np.testing.assert_equal(IndexCache(tmp_path).get(("a",), lambda: ARRAYS, worth_keeping=True), ARRAYS)
    np.testing.assert_equal(IndexCache(tmp_path).get(("a",), never, worth_keeping=True), ARRAYS)


@pytest.mark.parametrize("start", [130, 290, 4096, 20_000])
def test_an_entry_that_is_partly_zeros_is_built_again(tmp_path, start):
    IndexCache(tmp_path).get(("a",), lambda: ARRAYS, worth_keeping=True)
    with next(tmp_path.rglob("*.v2")).open("r+b") as file:
        file.seek(start)
        file.write(bytes(16))
    np.testing.assert_equal(IndexCache(tmp_path).get(("a",), lambda: ARRAYS, worth_keeping=True), ARRAYS)
    np.testing.assert_equal(IndexCache(tmp_path).get(("a",), never, worth_keeping=True), ARRAYS)


@pytest.mark.parametrize("links", [True, False])
def test_a_node_that_finishes_second_leaves_the_first_ones_file(tmp_path, monkeypatch, links):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)  # as on a mount whose locks hold within a node only
    if not links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "Operation not permitted")))
    inodes = []

    def build_while_another_node_does():
        IndexCache(tmp_path).get(("a",), lambda: ARRAYS, worth_keeping=True)
        inodes.append(next(tmp_path.rglob("*.v2")).stat().st_ino)
        return ARRAYS

    np.testing.assert_equal(IndexCache(tmp_path).get(("a",), build_while_another_node_does, worth_keeping=True), ARRAYS)
    assert [path.stat().st_ino for path in tmp_path.rglob("*.v2")] == inodes
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("fault", ["no folder", "full disk"])
def test_an_unwritable_cache_is_one_notice(tmp_path, monkeypatch, capsys, fault):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full disk":
        monkeypatch.setattr(os, "fsync", full)
    else:
        (tmp_path / "indexes").touch()
    cache = IndexCache(tmp_path)
    for name in "ab":
        np.testing.assert_equal(cache.get((name,), lambda: ARRAYS, worth_keeping=True), ARRAYS)
    assert capsys.readouterr().err.count("data_cache_dir") == 1
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("pack_impl", ["packed", "pack_until_overflow", "unpacked"])
def test_every_input_is_part_of_the_key(tmp_path, monkeypatch, pack_impl):
    sizes = [3, 9, 30, 4, 8, 2, 5]
    base = {"split": "1", "train_iters": 3, "pack_impl": pack_impl, "data_cache_dir": str(tmp_path / "cache")}
    changes = [{}, {"seed": 1}, {"seq_length": 5}, {"split": "5,2"}, {"train_iters": 9}, {"allow_chopped": False}]
    cases = [*((sizes, change) for change in changes), (sizes[::-1], {})]

    def read_all():
        streams = (make_splits(data_path=numbered_dataset(tmp_path / "d", s), **base | c).train for s, c in cases)
        return [whole_items(train, range(45)) for train in streams]

    uncached = read_all()
    assert not (tmp_path / "cache").exists()
    monkeypatch.setattr("megatron.data.order.CACHED_ENTRIES", 0)
    np.testing.assert_equal(read_all(), uncached)

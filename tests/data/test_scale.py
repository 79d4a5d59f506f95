"""Plans and datasets past the limits of 32 bits, of 255 sources and of open files."""

import os
import resource
import struct
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from tests.support.sample_data import make_splits, numbered_dataset, whole_items

FAR = [2**31 - 1, 2**31, 2**32 - 1, 2**32]


def write_files(prefix, sizes, content=b""):
    """Two-byte tokens. What `content` does not fill is a hole in the file."""
    sizes = np.array(sizes, "<i4")
    offsets = 2 * (np.cumsum(sizes, dtype="<i8") - sizes)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(sizes), 1)
    prefix.with_suffix(".idx").write_bytes(header + sizes.tobytes() + offsets.tobytes() + bytes(8))
    prefix.with_suffix(".bin").write_bytes(content)
    os.truncate(prefix.with_suffix(".bin"), 2 * sizes.sum(dtype=np.int64))
    return str(prefix)


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("pack_impl", ["packed", "pack_until_overflow", "unpacked"])
def test_ten_trillion_tokens_over_a_small_corpus(tmp_path, peak_memory, pack_impl):
    paths = [numbered_dataset(tmp_path / "a", [1000] * 30), numbered_dataset(tmp_path / "b", [1000] * 20, 100_001)]
    keys = {"train_data_paths": paths, "train_data_weights": [3, 1], "valid_data_paths": paths, "eval_iters": 100}
    splits = make_splits(1024, seq_length=2048, train_iters=10**13 // 2**21, pack_impl=pack_impl, **keys)
    for position in FAR:
        sample, origin = splits.train[position], splits.train.origin(position)
        assert sample.tokens.shape == (2048,) and sample.sample_id == position
        assert abs(origin.number - position * [0.75, 0.25][origin.source_id]) < 2
        first = [1, 100_001][origin.source_id]
        pieces = [first + 1000 * document + offset + np.arange(size) for document, offset, size in origin.row.excerpts]
        expected = np.concatenate(pieces)[:2048]
        assert len(expected) == {"packed": 2048, "pack_until_overflow": 2000, "unpacked": 1000}[pack_impl]
        np.testing.assert_array_equal(sample.tokens[: len(expected)], expected)
    assert splits.train.position_after(2**32).consumed == (3 * 2**30, 2**30)
    assert peak_memory() < 30e6


def test_many_epochs_keep_gpt_neox_order_while_its_index_is_small(tmp_path):
    path = numbered_dataset(tmp_path / "d", [5, 9, 3])
    random = np.random.RandomState(1234)
    documents = np.tile(np.arange(3), 471)
    random.shuffle(documents)
    stream = np.concatenate([np.split(np.arange(1, 18), [5, 14])[document] for document in documents])
    expected = [stream[8 * row : 8 * row + 9] for row in random.permutation(1000)]
    train = make_splits(data_path=path, split="1", train_iters=250).train
    np.testing.assert_array_equal(whole_items(train, range(1000)), expected)


def test_a_dataset_past_four_billion_tokens(tmp_path, peak_memory):
    width, count = 2**16, 2**16 + 50
    path = write_files(tmp_path / "d", [width] * count)
    with open(f"{path}.bin", "r+b") as file:
        for document in range(count - 100, count):
            file.seek(2 * width * document)
            file.write(np.array([document - count + 101], "<u2").tobytes())
    keys = {"data_path": path, "split": f"{count - 100},100", "eval_iters": 25}
    splits = make_splits(seq_length=width, train_iters=1, **keys)
    assert len({splits.valid[position].tokens[0] for position in range(99)} & set(range(1, 101))) == 99
    whole = make_splits(seq_length=width, train_iters=1, **keys | {"split": "1"}).train
    rows = [whole.origin(position).row.excerpts for position in range(0, count - 1, 30)]
    assert all([excerpt[1:] for excerpt in row] == [(0, width), (0, 1)] for row in rows)
    assert peak_memory() < 30e6


def test_a_light_and_a_weightless_source(tmp_path, capsys):
    unused, large, small = (
        numbered_dataset(tmp_path / n, s) for n, s in (("z", [9]), ("a", [99] * 999), ("b", [2] * 3))
    )
    keys = {"train_data_paths": [unused, large, small], "train_data_weights": [0, 0.999, 0.001]}
    train = make_splits(train_iters=2500, **keys).train
    assert Counter(train.origin(position).source_id for position in range(10_000)) == {1: 9990, 2: 10}
    assert all(len(train[p].tokens) == 8 for p in range(10_000) if train.origin(p).source_id == 2)
    said = capsys.readouterr().err
    assert f"{small}: 10 samples, 13.33 epochs" in said and f"{unused}: 0 samples" in said
    assert f"note: {small} will repeat 13.3 times" in said


def test_two_thousand_shards_under_a_low_limit_of_open_files(tmp_path):
    # Larger than a page, so that each file is mapped.
    paths = [write_files(tmp_path / f"s{n}", [2100], np.full(2100, n, "<u2").tobytes()) for n in range(2000)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        train = make_splits(train_data_paths=paths, train_iters=500).train
        assert sorted(train[position].tokens[0] for position in range(2000)) == list(range(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

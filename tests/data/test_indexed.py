import gc
import os
import pickle
import random
import resource
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.data import indexed
from megatron.data.indexed import IndexedDataset, IndexedWriter, token_dtype
from megatron.messages import UserError
from megatron.run.cli import main
from tests.support.text_tools import documents


def write(prefix, rows, dtype=np.uint16):
    with IndexedWriter(prefix, dtype) as writer:
        for row in rows:
            writer.add(row)
    return str(prefix)


def index_bytes(sizes):
    """An index of 16-bit tokens, from the format's description."""
    offsets = [2 * sum(sizes[:i]) for i in range(len(sizes))]
    n = len(sizes)
    return b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{n}i{n}q{n + 1}q", 1, 8, n, n + 1, *sizes, *offsets, *range(n + 1))


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 65535), max_size=5), max_size=9))
def test_what_is_written_is_read(tmp_path_factory, rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexed, "_BLOCK", 2)
        prefix = write(tmp_path_factory.mktemp("data") / "a", rows)
        assert Path(f"{prefix}.idx").read_bytes() == index_bytes([len(row) for row in rows])
        assert documents(prefix) == rows


def test_reading_parts_and_pickling(tmp_path):
    dataset = IndexedDataset(write(tmp_path / "a", [range(5000), [-100, 70000]], np.int32))
    assert len(pickle.dumps(dataset)) < 1000
    copy = pickle.loads(pickle.dumps(dataset))
    part, view = dataset.read(0, 4990, 3), dataset.tokens[-2:]
    del dataset
    gc.collect()
    assert (part.tolist(), view.tolist(), copy[1].tolist()) == ([4990, 4991, 4992], [-100, 70000], [-100, 70000])
    with pytest.raises(IndexError):
        copy.read(0, 4999, 2)
    assert (token_dtype(65499), token_dtype(65500)) == (np.uint16, np.int32)


def test_a_failed_write_keeps_the_old_dataset(tmp_path):
    prefix = write(tmp_path / "a", [[1, 2]])
    with pytest.raises(ValueError, match="do not fit"):
        write(prefix, [[3], [70000]])
    assert documents(prefix) == [[1, 2]]
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "a.idx"]


def test_missing_and_truncated_files_are_named(tmp_path):
    prefix = write(tmp_path / "a_text_document", [[1, 2], [3]])
    with pytest.raises(UserError, match=r"Did you mean .*a_text_document"):
        IndexedDataset(tmp_path / "a")
    os.truncate(f"{prefix}.bin", 4)
    with pytest.raises(UserError, match=r"\.bin is truncated"):
        IndexedDataset(prefix)
    os.truncate(f"{prefix}.idx", 50)
    with pytest.raises(UserError, match=r"\.idx is truncated"):
        IndexedDataset(prefix)
    os.remove(f"{prefix}.idx")
    with pytest.raises(UserError, match=r"\.idx is missing"):
        IndexedDataset(prefix)


def test_a_damaged_index_is_refused_or_harmless(tmp_path):
    rows = [[1, 2, 3], [], [4], [5, 6]]
    prefix = write(tmp_path / "a", rows)
    whole, draw, refused = Path(f"{prefix}.idx").read_bytes(), random.Random(0), 0
    for _ in range(2000):
        damaged, at = bytearray(whole), draw.randrange(len(whole))
        noise = draw.choice([draw.randbytes(1), b"\xff" * 8, b"\0" * 4, b"\xff\xff\xff\x7f"])
        damaged[at : at + draw.choice([len(noise), len(noise), 0, 1000])] = noise * draw.choice([1, 1, 0])
        Path(f"{prefix}.idx").write_bytes(damaged)
        try:
            assert documents(prefix) == rows
        except UserError as error:
            assert prefix in str(error)
            refused += 1
    assert refused > 1000


def test_two_thousand_shards_under_a_low_file_limit(tmp_path):
    index = index_bytes([3000])
    for shard in range(2000):
        (tmp_path / f"{shard}.idx").write_bytes(index)
        (tmp_path / f"{shard}.bin").write_bytes(struct.pack("<H", shard) * 3000)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        shards = [IndexedDataset(tmp_path / str(shard)) for shard in range(2000)]
        assert [shard[0][-1] for shard in shards] == list(range(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_than_four_billion_tokens(tmp_path):
    sizes = [2**31 - 1, 2**31 - 1, 7]
    (tmp_path / "a.idx").write_bytes(index_bytes(sizes))
    with open(tmp_path / "a.bin", "wb") as sparse:
        sparse.seek(2 * (2**32 - 4))
        sparse.write(np.arange(1, 10, dtype="<u2").tobytes())
    dataset = IndexedDataset(tmp_path / "a")
    assert dataset.token_count == 2**32 + 5
    assert dataset.read(1, np.int32(2**31 - 4), np.int32(3)).tolist() == [0, 1, 2]
    assert dataset[2].tolist() == [3, 4, 5, 6, 7, 8, 9]


def test_merge_and_count(tmp_path, capsys):
    parts, merged = tmp_path / "parts", str(tmp_path / "merged")
    write(parts / "b", [[4, 5, 6]])
    write(parts / "a", [[1, 2], [3]])
    assert main(["merge", "--input", str(parts), "--output-prefix", merged]) == 0
    assert documents(merged) == [[1, 2], [3], [4, 5, 6]]
    assert Path(f"{merged}.idx").read_bytes() == index_bytes([2, 1, 3])
    assert main(["count", *sorted(map(str, parts.iterdir()))]) == 0
    assert "Total: 3 documents, 6 tokens" in capsys.readouterr().out

    wide, labels = write(tmp_path / "wide", [[1]], np.int32), write(tmp_path / "a_label_document", [[1]])
    for other, message in ((wide, "different tokenizers"), (labels, "label datasets"), (merged, "one of the inputs")):
        assert main(["merge", "--input", str(parts), other, "--output-prefix", merged]) == 1
        assert message in capsys.readouterr().err
    assert documents(merged) == [[1, 2], [3], [4, 5, 6]]

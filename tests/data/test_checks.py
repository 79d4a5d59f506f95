"""Mistakes in the data are named before training."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.messages import UserError
from megatron.tokenizer.backends import ByteTokenizer
from tests.support.sample_data import IdTokenizer, make_splits, numbered_dataset, whole_items, write_dataset

DOCUMENTS = [[5, 6, 7, 8, 0]] * 10


@pytest.fixture
def keys(tmp_path):
    return {"data_path": write_dataset(tmp_path / "d", DOCUMENTS), "split": "1", "train_iters": 1}


def test_good_data_prints_only_the_report(keys, capsys):
    make_splits(**keys | {"split": "8,2", "eval_iters": 1})
    assert capsys.readouterr().err == f"note: training reads {keys['data_path']}: 4 samples, 0.80 epochs\n"


@pytest.mark.parametrize("ending", [".bin", ".idx"])
def test_a_path_may_have_its_suffix(keys, ending):
    with_ending = make_splits(**keys | {"data_path": keys["data_path"] + ending}).train
    np.testing.assert_array_equal(whole_items(with_ending, range(4)), whole_items(make_splits(**keys).train, range(4)))


def test_missing_and_truncated_datasets(keys, tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(UserError, match="no dataset"):
            make_splits(**keys | {"data_path": str(path)})
    os.truncate(keys["data_path"] + ".bin", 100)
    with pytest.raises(UserError, match=r"d\.bin is truncated"):
        make_splits(**keys)


@pytest.mark.parametrize("value", [50, -1])
def test_an_id_beyond_the_vocabulary(tmp_path, value):
    path = write_dataset(tmp_path / "d", [*DOCUMENTS, [1, value, 0]])
    with pytest.raises(UserError, match=f"d holds token id {value}, but the vocabulary has ids 0 to 49"):
        make_splits(data_path=path, train_iters=1, tokenizer=IdTokenizer(50))


def test_a_large_dataset_is_scanned_whole_if_that_is_quick_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.sources.HASHED_WHOLE_TOKENS", 0)
    monkeypatch.setattr("megatron.data.sources.CACHED_TOKENS", 0)
    monkeypatch.setattr("megatron.data.sources.WINDOW_TOKENS", 2)
    tokens = np.ones(2000, int)
    keys = {"data_path": write_dataset(tmp_path / "d", [tokens]), "train_iters": 1, "tokenizer": IdTokenizer(50)}
    make_splits(**keys)
    tokens[5] = 99
    write_dataset(tmp_path / "d", [tokens])
    with pytest.raises(UserError, match="token id 99"):
        make_splits(**keys)
    monkeypatch.setattr("megatron.data.opening.SCANNED_TOKENS", 0)
    train = make_splits(**keys).train
    with pytest.raises(UserError, match=r"Document 0 of .*d holds token id 99"):
        whole_items(train, range(249))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (DOCUMENTS[:9], "they have 9 documents, not 10"),
        ([*DOCUMENTS[:9], [5, 6]], "document 9 has 2 labels for 5 tokens"),
        ([[6, 7, 8, 0, -100]] * 10, "not shifted"),
        ([[-100] * 5] * 10, "all -100"),
        ([[5, 6, 7, 8, 1 << 21]] * 10, "token id 2097152"),
    ],
)
def test_labels_that_do_not_fit(keys, tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        make_splits(label_data_path=write_dataset(tmp_path / "labels", labels), **keys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_length": 50}, "has 50 tokens, and one sample needs 51"),
        ({"split": "0,1"}, "gives no training samples.*none of the 10 documents"),
        ({"seq_length": 3, "pack_impl": "unpacked", "allow_chopped": False}, "longer than 4 tokens"),
        ({"train_iters": None, "train_epochs": 1, "seq_length": 16}, "one step needs 4"),
    ],
)
def test_too_little_training_data(keys, change, message):
    with pytest.raises(UserError, match=message):
        make_splits(**keys | change)


def test_one_text_file_trains_and_its_empty_splits_are_explained(tmp_path, capsys):
    text = tmp_path / "book.txt"
    text.write_text("".join(f"Paragraph {number}.\n\n" for number in range(40)))
    keys = {"data_path": str(text), "train_iters": 1, "eval_iters": 1, "tokenizer": ByteTokenizer()}
    splits = make_splits(**keys)
    assert splits.valid is None and splits.test is None
    assert bytes(splits.train[0].tokens.tolist()) in text.read_bytes()
    said = capsys.readouterr().err
    assert "validation split is empty" in said and "--text-split" in said and "text_split" in said
    assert len(make_splits(text_split="blank-line", **keys).valid.sources[0].documents) == 1
    said = capsys.readouterr().err
    assert "test split is empty" in said and "larger share" in said and "validation split" not in said
    assert list(tmp_path.iterdir()) == [text]


def test_raw_json_lines_blend_with_a_dataset(keys, tmp_path):
    raw = tmp_path / "raw.jsonl"
    raw.write_text(json.dumps({"text": "zzzzzzzzzzzzzzzzzzzzzzzz"}))
    train = make_splits(train_data_paths=[keys["data_path"], str(raw)], train_iters=1, tokenizer=ByteTokenizer()).train
    assert [ord("z") in train[position].tokens for position in range(4)] == [False, True, False, True]


def test_documents_without_separators(tmp_path, capsys):
    make_splits(data_path=numbered_dataset(tmp_path / "d", [20, 20, 20]), train_iters=1)
    assert "no separators" in (said := capsys.readouterr().err) and "--append-eod" in said


def test_nothing_is_written_beside_the_data_and_each_node_builds_the_same_index(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.order.CACHED_ENTRIES", 0)
    items = []
    for node in (tmp_path / "node0", tmp_path / "node1"):
        path = numbered_dataset(node / "data" / "d", [3, 9, 30, 4, 8])
        (node / "data").chmod(0o555)
        train = make_splits(data_path=path, split="1", train_iters=5, data_cache_dir=str(node / "cache")).train
        items.append(whole_items(train, range(40)))
        assert sorted(os.listdir(Path(path).parent)) == ["d.bin", "d.idx"]
        assert list((node / "cache").rglob("*.v2"))
    np.testing.assert_array_equal(*items)


def test_gpt_neoxs_label_data_keeps_its_unpacked_order_and_says_so(keys, capsys):
    train = make_splits(pack_impl="unpacked", label_data_path=keys["data_path"], **keys).train
    assert {train.origin(position).row.excerpts[0].document for position in range(4)} == {0, 1, 2, 3}
    assert "only the first 40.0%" in capsys.readouterr().err


@settings(max_examples=60)
@given(st.integers(0, 241), st.integers(1, 255), st.sampled_from(["packed", "pack_until_overflow", "unpacked"]))
def test_a_damaged_index_is_refused_or_gives_the_same_samples(keys, tmp_path, place, flip, pack_impl):
    content = bytearray(Path(keys["data_path"] + ".idx").read_bytes())
    content[place] ^= flip
    (tmp_path / "damaged.idx").write_bytes(content)
    (tmp_path / "damaged.bin").write_bytes(Path(keys["data_path"] + ".bin").read_bytes())
    try:
        train = make_splits(**keys | {"data_path": str(tmp_path / "damaged"), "pack_impl": pack_impl}).train
    except UserError as error:
        assert "damaged." in str(error)
    else:
        expected = whole_items(make_splits(pack_impl=pack_impl, **keys).train, range(8))
        np.testing.assert_array_equal(whole_items(train, range(8)), expected)

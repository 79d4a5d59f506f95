"""What a sample holds, and what of it counts in the loss."""

from collections import Counter

import numpy as np
import pytest
import torch

from megatron.data.loader import collate
from tests.support.sample_data import IdTokenizer, make_splits, numbered_dataset, write_dataset

SIZES = [3, 5, 2, 9, 4, 1, 6, 14, 3, 2, 7]


def examples(folder):
    """Documents whose first halves are prompts."""
    documents = np.split(np.arange(1, sum(SIZES) + 1), np.cumsum(SIZES)[:-1])
    labels = [np.where(np.arange(len(tokens)) < len(tokens) // 2, -100, tokens) for tokens in documents]
    paths = {
        "data_path": write_dataset(folder / "t", documents),
        "label_data_path": write_dataset(folder / "l", labels),
    }
    return documents, labels, paths | {"split": "1"}


def documents_of(split, positions):
    return [excerpt.document for position in positions for excerpt in split.origin(position).row.excerpts]


def test_a_padded_sample_in_full(tmp_path):
    path = write_dataset(tmp_path / "d", [[11, 12, 13], [21, 22]])
    keys = {"pack_impl": "unpacked", "document_masking": True, "seq_length": 6}
    train = make_splits(2, data_path=path, split="1", train_iters=1, **keys).train
    sample = next(train[position] for position in range(2) if train[position].tokens[0] == 11)
    assert sample.tokens.tolist() == [11, 12, 13, 21, 0, 0]
    assert sample.labels.tolist() == [12, 13, 21, 0, 0, 0]
    assert sample.loss_weights.tolist() == [1, 1, 0, 0, 0, 0]
    assert sample.positions.tolist() == [0, 1, 2, 0, 1, 2]
    assert sample.segment_ids.tolist() == [0, 0, 0, 1, 1, 1]
    assert sample.counts == {"tokens": 6, "padded": 3, "masked": 1, "cut": 0, "documents": 1}


def test_boundaries_come_from_the_index_and_eod_masking_from_the_tokens(tmp_path):
    # An end-of-document id inside a document, none at its end, and an empty document.
    path = write_dataset(tmp_path / "d", [[5, 0, 6, 7], np.array([], int), [5, 0, 6, 7], [5, 0, 6, 7]])
    keys = {"data_path": path, "split": "1", "train_iters": 1, "seq_length": 10}
    masked = make_splits(1, document_masking=True, **keys).train[0]
    assert masked.segment_ids.tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]
    assert masked.positions.tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert masked.loss_weights.tolist() == [1, 1, 1, 0, 1, 1, 1, 0, 1, 1]
    plain = make_splits(1, eod_mask_loss=True, **keys).train[0]
    assert plain.loss_weights.tolist() == [1, 0, 1, 1, 1, 0, 1, 1, 1, 0]
    assert plain.positions is None and plain.segment_ids is None


@pytest.mark.parametrize(
    ("pack_impl", "masking"), [("pack_until_overflow", True), ("unpacked", True), ("unpacked", False)]
)
@pytest.mark.parametrize("labelled", [True, False])
def test_packed_and_padded_epochs_make_the_same_predictions(tmp_path, pack_impl, masking, labelled):
    documents, labels, keys = examples(tmp_path)
    if not labelled:
        labels, keys["label_data_path"] = documents, None
    expected = Counter(
        (tuple(tokens[:at]), targets[at])
        for tokens, targets in zip(documents, labels, strict=True)
        for at in range(1, min(len(tokens), 9))
        if targets[at] != -100
    )
    splits = make_splits(1, train_epochs=1, pack_impl=pack_impl, document_masking=masking, **keys)
    samples = [splits.train[position] for position in range(splits.train_iters)]
    found = Counter()
    for sample in samples:
        for at in np.flatnonzero(sample.loss_weights):
            seen = sample.segment_ids[: at + 1] == sample.segment_ids[at] if masking else np.ones(at + 1, bool)
            assert not masking or sample.positions[at] == seen.sum() - 1
            found[tuple(sample.tokens[: at + 1][seen]), sample.labels[at]] += 1
    assert found == expected
    assert sum(sample.counts["cut"] for sample in samples) == 14 - 9
    batch = collate(samples)
    assert batch.labels.min() >= 0
    assert (batch.tokens.dtype, batch.labels.dtype, batch.loss_weights.dtype) == (
        torch.int64,
        torch.int64,
        torch.float32,
    )
    assert not masking or (batch.positions.dtype, batch.segment_ids.dtype) == (torch.int64, torch.int32)


def test_labels_follow_a_cut_stream_and_the_split(tmp_path):
    _, labels, keys = examples(tmp_path)
    answers = set(np.concatenate(labels)) - {-100}
    splits = make_splits(**keys | {"split": "7,4", "train_iters": 3, "eval_iters": 1, "eval_moving_window": True})
    for split in (splits.train, splits.valid):
        for sample in map(split.__getitem__, range(12)):
            assert sample.loss_weights.tolist() == [label in answers for label in sample.labels]
    assert set(documents_of(splits.valid, range(12))) == {7, 8, 9, 10}


@pytest.mark.parametrize("pack_impl", ["pack_until_overflow", "unpacked"])
def test_each_epoch_covers_every_document_of_every_source_once(tmp_path, pack_impl):
    paths = [numbered_dataset(tmp_path / "a", SIZES * 3), numbered_dataset(tmp_path / "b", SIZES, 500)]
    splits = make_splits(5, train_data_paths=paths, train_epochs=3, pack_impl=pack_impl)
    length = sum(order.epoch_length for order in splits.train.orders)
    assert 0 <= splits.train_iters * 5 - 3 * length < 5
    epochs = [map(splits.train.origin, range(epoch * length, (epoch + 1) * length)) for epoch in range(3)]
    seen = [[(origin.source_id, e.document) for origin in epoch for e in origin.row.excerpts] for epoch in epochs]
    for epoch in seen:
        assert sorted(epoch) == [(0, d) for d in range(33)] + [(1, d) for d in range(11)]
    assert seen[0] != seen[1] != seen[2]


@pytest.mark.parametrize("pack_impl", ["pack_until_overflow", "unpacked"])
def test_long_documents_are_left_out_on_request(tmp_path, pack_impl, capsys):
    path = numbered_dataset(tmp_path / "d", SIZES)
    train = make_splits(data_path=path, split="1", train_iters=9, pack_impl=pack_impl, allow_chopped=False).train
    assert set(documents_of(train, range(80))) == set(range(11)) - {7}
    assert "1 of 11 training documents are left out" in capsys.readouterr().err
    make_splits(data_path=path, split="1", train_iters=9, pack_impl=pack_impl)
    assert f"are cut, so {5 / sum(SIZES):.1%} of the tokens are never read" in capsys.readouterr().err


def test_unpacked_passes_over_documents_with_nothing_to_learn(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.sources.BLOCK_TOKENS", 5)
    tokens = [[1, 2], [3] * 12, [4] * 12, [5, 6], [7, 8], [9]]
    labels = [[-100] * 2, [-100] * 9 + [3] * 3, [-100] * 8 + [4] * 4, [-100] * 2, [-100, 8], [-100]]
    keys = {
        "data_path": write_dataset(tmp_path / "t", tokens),
        "label_data_path": write_dataset(tmp_path / "l", labels),
    }
    train = make_splits(split="1", train_iters=2, pack_impl="unpacked", tokenizer=IdTokenizer(10), **keys).train
    assert set(documents_of(train, range(20))) == {2, 4}

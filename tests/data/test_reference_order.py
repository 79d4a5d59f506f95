"""Sample order against what GPT-NeoX itself wrote."""

import json

import numpy as np
import pytest
import yaml

from megatron.config.layout import BatchPlan
from megatron.config.schema.data import DataConfig
from megatron.config.schema.training import TrainingConfig
from megatron.data.loader import StepLoader
from tests.support.sample_data import IdTokenizer, make_splits, whole_items

CASES = [
    "blend",
    "blend_by_documents",
    "default_split",
    "multi_epoch",
    "one_epoch",
    "pack_until_overflow",
    "split_rounding",
    "train_epochs",
    "unpacked",
]
FROM_WIKIPEDIA = {"blend", "blend_by_documents", "multi_epoch", "split_rounding"}  # so not among the fixtures


@pytest.fixture
def reference(request, neox_reference, monkeypatch):
    case = request.node.callspec.params.get("case") if hasattr(request.node, "callspec") else None
    folder = request.getfixturevalue("shared") / "neox" / "reference" if case in FROM_WIKIPEDIA else neox_reference
    monkeypatch.chdir(folder)
    return folder


def splits_of(folder, global_batch=8, **changes):
    keys = yaml.safe_load((folder / "config.yml").read_text()) | {"eval_moving_window": True} | changes
    known = {key: value for key, value in keys.items() if key in DataConfig.model_fields | TrainingConfig.model_fields}
    return make_splits(global_batch, tokenizer=IdTokenizer(50304), **known)


def indexed_items(folder, part, dataset, width, count):
    """Items as GPT-NeoX forms them from its three index files."""
    documents, rows, shuffle = (np.load(folder / part[name]) for name in ("doc_idx", "sample_idx", "shuffle_idx"))
    items = []
    for row in shuffle[:count]:
        if rows[row + 1][0] == len(documents):
            row = shuffle[0]
        (first, offset), (last, last_offset) = rows[row], rows[row + 1]
        tokens = np.concatenate(
            [*(dataset[d] for d in documents[first:last]), dataset[documents[last]][: last_offset + 1]]
        )
        items.append(np.pad(tokens[offset:], (0, width + 1))[: width + 1])
    return np.array(items)


@pytest.mark.parametrize("case", CASES)
def test_every_case(reference, case):
    folder = reference / "order" / case
    manifest = json.loads((folder / "manifest.json").read_text())
    splits = splits_of(folder)
    assert splits.train_iters == manifest["train_iters"]
    for name, expected in manifest["splits"].items():
        split = getattr(splits, name)
        assert (split is None) == (expected is None)
        if expected is None or (case == "pack_until_overflow" and name != "train"):
            continue  # There GPT-NeoX reads training documents by mistake.
        first = np.load(folder / f"{name}_first_samples.npy")
        np.testing.assert_array_equal(whole_items(split, range(len(first))), first)
        width = split.rules.seq_length
        for part, source, order in zip(expected["parts"], split.sources, split.orders, strict=True):
            wanted = indexed_items(folder, part, source.tokens, width, part["length"])
            rows = [order.row(index) for index in range(part["length"])]
            for row, item in zip(rows, wanted, strict=True):
                tokens = np.concatenate([source.tokens.read(*excerpt) for excerpt in row.excerpts])
                np.testing.assert_array_equal(tokens, item[: len(tokens)])
        if (folder / f"{name}_dataset_index.npy").exists():
            origins = [split.origin(position) for position in range(expected["length"])]
            assert [o.source_id for o in origins] == np.load(folder / f"{name}_dataset_index.npy").tolist()
            assert [o.number for o in origins] == np.load(folder / f"{name}_dataset_sample_index.npy").tolist()


@pytest.mark.parametrize("case", ["blend", "blend_by_documents", "unpacked"])
def test_every_sample_of_a_blend(reference, case):
    folder = reference / "order" / case
    expected = np.load(folder / "train_all_samples.npy")
    splits = splits_of(folder)
    planned = splits.train_iters * 8
    np.testing.assert_array_equal(whole_items(splits.train, range(planned)), expected[:planned])
    if case != "unpacked":
        # Only `train_epochs` reads on to where GPT-NeoX wraps a member round.
        train = splits_of(folder, 1, train_iters=None, train_epochs=1, gradient_accumulation_steps=1).train
        np.testing.assert_array_equal(whole_items(train, range(len(expected))), expected)


def test_held_out_whole_documents_are_not_training_documents(reference):
    splits = splits_of(reference / "order" / "pack_until_overflow")
    for split, documents in ((splits.train, range(32)), (splits.valid, range(32, 36)), (splits.test, range(36, 40))):
        assert {e.document for position in range(80) for e in split.origin(position).row.excerpts} == set(documents)


def test_each_epoch_repeats_the_order_without_its_incomplete_group(reference):
    train = splits_of(reference / "order" / "train_epochs").train
    np.testing.assert_array_equal(whole_items(train, range(472, 944)), whole_items(train, range(472)))


@pytest.mark.parametrize(("ranks", "file"), [(1, "batches.npy"), (2, "batches_dp2.npy")])
def test_which_rank_reads_what(reference, ranks, file):
    expected = np.load(reference / "trajectory" / file).reshape(ranks, 20, 2 // ranks, 2, 33)
    train = splits_of(reference / "trajectory", 4).train
    for rank in range(ranks):
        with StepLoader(train, 0, BatchPlan(4, 2, 2 // ranks, ranks), rank, num_workers=0, pin_memory=False) as steps:
            for wanted in expected[rank]:
                step = next(steps)
                np.testing.assert_array_equal([batch.tokens.numpy() for batch in step.batches], wanted[..., :-1])
                np.testing.assert_array_equal([batch.labels.numpy() for batch in step.batches], wanted[..., 1:])
                assert all(batch.loss_weights.all() for batch in step.batches)

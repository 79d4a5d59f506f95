"""A resumed run repeats nothing and skips nothing."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from megatron.data.position import DataPosition
from megatron.messages import UserError
from tests.support import half_done
from tests.support.sample_data import make_splits, numbered_dataset, whole_items

SIZES = [3, 5, 2, 9, 4, 1, 6, 8, 3, 2, 7] * 4
PACKINGS = ["packed", "pack_until_overflow", "unpacked"]
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def paths(tmp_path):
    return [numbered_dataset(tmp_path / name, SIZES, first) for name, first in (("a", 1), ("b", 1001), ("c", 2001))]


def resume(splits, step, samples=None, global_batch=4, **keys):
    stored = json.dumps(splits.train.position_after(samples or 4 * step).to_json())
    return make_splits(global_batch, position=DataPosition.from_json(json.loads(stored)), start_step=step, **keys)


def by_source(items):
    """Numbered datasets start 1,000 apart."""
    return [[item for item in items.tolist() if item[0] // 1000 == number] for number in range(3)]


@pytest.mark.parametrize("pack_impl", PACKINGS)
@pytest.mark.parametrize("budget", [{"train_iters": 47}, {"train_epochs": 3}])
def test_an_unchanged_resume_gives_the_unbroken_run(paths, pack_impl, budget):
    keys = {"train_data_paths": paths, "train_data_weights": [3, 2, 1], "pack_impl": pack_impl} | budget
    unbroken = make_splits(**keys)
    stop, end = unbroken.train_iters * 13 // 25, 4 * unbroken.train_iters
    resumed = resume(resume(unbroken, stop, **keys), stop + 2, **keys)
    assert resumed.train_iters == unbroken.train_iters
    rest = range(4 * stop + 8, end)
    np.testing.assert_array_equal(whole_items(resumed.train, rest), whole_items(unbroken.train, rest))
    assert resumed.train.position_after(end) == unbroken.train.position_after(end)


def test_a_longer_run_finishes_its_order_and_goes_on_with_fresh_epochs(paths):
    keys = {"data_path": paths[0], "split": "1"}
    short = make_splits(train_iters=5, **keys)
    longer = resume(short, 5, train_iters=40, **keys)
    items = whole_items(longer.train, range(24 + 3 * 25))
    np.testing.assert_array_equal(items[:24], whole_items(short.train, range(24)))
    # Built anew for 40 steps, the order is another one.
    assert (items[:24] != whole_items(make_splits(train_iters=40, **keys).train, range(24))).any()
    assert len(set(items[:24, 1:].flat)) == 24 * 8
    epochs = items[24:, 1:].reshape(3, 200)
    assert all(sorted(epoch) == list(range(1, 201)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3


@pytest.mark.parametrize("pack_impl", PACKINGS[1:])
def test_a_longer_run_reads_the_unseen_documents_first(paths, pack_impl):
    keys = {"data_path": paths[0], "label_data_path": paths[0], "split": "1", "pack_impl": pack_impl}
    train = resume(make_splits(train_iters=3, **keys), 3, train_iters=40, **keys).train
    rows = [tuple(train.origin(position).row.excerpts) for position in range(train.orders[0].initial_length)]
    assert sorted(excerpt.document for row in set(rows) for excerpt in row) == list(range(44))
    # GPT-NeoX's packing serves item 0 twice.
    assert len(rows) - len(set(rows)) == (pack_impl == "pack_until_overflow")


@pytest.mark.parametrize("pack_impl", PACKINGS)
def test_each_source_continues_under_new_weights(paths, pack_impl):
    keys = {"train_data_paths": paths[:2], "pack_impl": pack_impl}
    even = make_splits(train_iters=20, train_data_weights=[1, 1], **keys)
    uneven = resume(even, 20, train_iters=50, train_data_weights=[2, 1], **keys)
    read = by_source(np.concatenate([whole_items(even.train, range(80)), whole_items(uneven.train, range(80, 200))]))
    assert [len(items) for items in read] == [40 + 80, 40 + 40, 0]
    for items, own_order in zip(read, by_source(whole_items(even.train, range(240))), strict=True):
        assert items == own_order[: len(items)]
    np.testing.assert_array_equal(whole_items(uneven.train, range(80)), whole_items(even.train, range(80)))


def test_sources_come_and_go(paths, capsys):
    a, b, c = paths
    first = make_splits(train_data_paths=[a, b], train_iters=3)
    added = resume(first, 3, train_data_paths=[c, b, a], train_iters=6)
    assert f"with the new {c}" in capsys.readouterr().err
    removed = resume(added, 6, train_data_paths=[c, a], train_iters=9)
    assert f"without {b}" in capsys.readouterr().err
    back = resume(removed, 9, train_data_paths=[a, b, c], train_iters=12)
    runs = enumerate((first, added, removed, back))
    items = np.concatenate([whole_items(run.train, range(12 * n, 12 * n + 12)) for n, run in runs])
    assert max(Counter(items[:, 1:].flat).values()) == 1
    assert back.train.position_after(48).consumed == (20, 14, 14)
    for read, own_order in zip(by_source(items)[:2], by_source(whole_items(first.train, range(40))), strict=False):
        assert read == own_order[: len(read)]
    with pytest.raises(UserError, match="no longer reads"):
        removed.train[1]


def test_a_new_global_batch_continues_at_the_next_sample(paths):
    before = make_splits(train_data_paths=paths, train_iters=10)
    after = resume(before, 5, global_batch=6, train_data_paths=paths, train_iters=10).train
    np.testing.assert_array_equal(whole_items(after, range(20, 50)), whole_items(before.train, range(20, 50)))
    position = after.position_after(50)
    assert [position.step_samples(step) for step in (1, 5, 6, 10)] == [
        range(4),
        range(16, 20),
        range(20, 26),
        range(44, 50),
    ]


def test_epochs_hold_under_a_new_global_batch(paths):
    keys = {"data_path": paths[0], "split": "1", "train_epochs": 4}
    before = make_splits(**keys)
    assert before.train_iters == 20
    assert resume(before, 5, global_batch=6, **keys).train_iters == 5 + 60 // 6


def test_a_bare_sample_count_continues_the_order_of_the_config(paths):
    keys = {"train_data_paths": paths, "train_iters": 30}
    resumed = make_splits(12, position=DataPosition(samples_consumed=40), start_step=10, **keys).train
    unbroken = make_splits(**keys).train
    np.testing.assert_array_equal(whole_items(resumed, range(40, 120)), whole_items(unbroken, range(40, 120)))
    assert resumed.position_after(80).consumed == unbroken.position_after(80).consumed
    assert resumed.position_after(80).step_samples(3) == range(8, 12)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 5}, "seed was 1234 and is now 5"),
        ({"seq_length": 4}, "seq_length was 8 and is now 4"),
        ({"pack_impl": "unpacked"}, "pack_impl was packed"),
        ({"split": "1,1"}, "its split is different"),
        ({}, "the content of"),
    ],
)
def test_changed_data_is_caught_and_can_be_allowed(paths, change, named):
    keys = {"data_path": paths[0], "split": "1", "train_iters": 10}
    before = make_splits(**keys)
    if not change:
        numbered_dataset(paths[0], SIZES, 2)
    with pytest.raises(UserError, match=f"{named}(.|\n)*allow_data_change"):
        resume(before, 5, **keys | change)
    allowed = resume(before, 5, allow_change=True, **keys | change)
    assert allowed.train.origin(20).number == 0
    assert resume(allowed, 6, **keys | change).train.origin(24).number == 4


def test_data_is_known_by_content_and_not_by_path(paths, tmp_path):
    before = make_splits(train_data_paths=paths[:2], train_iters=10)
    for ending in (".bin", ".idx"):
        shutil.move(paths[0] + ending, tmp_path / f"moved{ending}")
    moved = resume(before, 5, train_data_paths=[str(tmp_path / "moved"), paths[1]], train_iters=10)
    np.testing.assert_array_equal(whole_items(moved.train, range(40)), whole_items(before.train, range(40)))
    with pytest.raises(UserError, match="not what the checkpoint was trained on"):
        resume(before, 5, train_data_paths=paths[1:], train_iters=10)


@pytest.mark.parametrize("pack_impl", PACKINGS)
def test_a_stored_position_of_version_1_means_the_same_samples_for_ever(paths, pack_impl):
    stored = json.loads((FIXTURES / "data_position_v1.json").read_text())[pack_impl]
    position = DataPosition.from_json(stored["position"])
    keys = {"train_data_paths": paths, "train_data_weights": [3, 2, 1], "pack_impl": pack_impl, "train_iters": 99}
    train = make_splits(6, position=position, start_step=40, **keys).train
    start = position.samples_consumed
    assert whole_items(train, range(start, start + 12))[:, 0].tolist() == stored["next_first_tokens"]


@pytest.mark.parametrize("case", half_done.CASES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_resumed_run_keeps_the_rules_that_it_began_with(case, version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = half_done.prepare(case)
    stored = json.loads((half_done.FIXTURE / f"positions_v{version}.json").read_text())[case]
    splits = make_splits(position=DataPosition.from_json(stored["position"]), start_step=3, **keys)
    assert half_done.next_samples(splits) == stored["next_samples"]
    assert splits.validation_fingerprint == stored["validation"]
    # Also from the checkpoint after that, which is of the present version.
    assert half_done.next_samples(resume(splits, 3, **keys)) == stored["next_samples"]
    if version == 1 and case != "large":
        assert half_done.next_samples(make_splits(**keys)) != stored["next_samples"]


@pytest.mark.parametrize("version", [1, 2])
def test_one_other_token_in_a_large_dataset_is_caught(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = half_done.prepare("large")
    stored = json.loads((half_done.FIXTURE / f"positions_v{version}.json").read_text())["large"]
    splits = make_splits(position=DataPosition.from_json(stored["position"]), start_step=3, **keys)
    with open("large.bin", "r+b") as file:
        file.seek(2 * 70_000)  # between the windows that version 1 compares
        file.write(b"\x07\x07")
    with pytest.raises(UserError, match=r"large\.bin changed while it was being read"):
        splits.train[12]
    with pytest.raises(UserError, match="the content of large"):
        resume(splits, 4, **keys)


def test_text_that_is_added_to_a_run_of_version_1_takes_the_present_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = half_done.prepare("whole folder")
    shutil.move("corpus", "moved")
    shutil.copytree("moved", "more")
    (tmp_path / "more/train.jsonl").write_text(json.dumps({"text": "More text. " * 20}))
    keys |= {"train_data_paths": ["moved", "more"]}
    before = json.loads((half_done.FIXTURE / "positions_v1.json").read_text())["whole folder"]
    train = make_splits(position=DataPosition.from_json(before["position"]), start_step=3, **keys).train
    assert [len(source.documents) for source in train.sources] == [40, 1]
    assert train.position_after(12).consumed == (12, 0)


def test_an_unreadable_position_is_a_clear_error():
    with pytest.raises(UserError, match="version 3"):
        DataPosition.from_json({"format_version": 3, "samples_consumed": 1})
    with pytest.raises(UserError, match=r"damaged at `mixes\.0"):
        DataPosition.from_json({"format_version": 1, "samples_consumed": 1, "mixes": [{}]})

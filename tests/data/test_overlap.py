"""Validation and the test read no document that the run trains on."""

import shutil

import pytest

from megatron.data.position import DataPosition
from megatron.messages import UserError
from megatron.run.cli import main
from megatron.tokenizer.backends import ByteTokenizer
from tests.support.sample_data import make_splits, numbered_dataset, whole_items
from tests.support.text_tools import preprocess, write_jsonl

KEYS = {"train_iters": 10, "eval_iters": 1, "tokenizer": ByteTokenizer()}


def rows(name):
    return [f"Document {number} of {name}." for number in range(50)]


def read(split):
    documents = (source.tokens[number] for source in split.sources for number in source.documents)
    return [bytes(tokens[:-1].tolist()).decode() for tokens in documents]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    for name in ("a", "b"):
        assert preprocess(write_jsonl(tmp_path / f"corpus/{name}.jsonl", rows(name)), name) == 0
    assert main(["merge", "--input", "a_text_document", "b_text_document", "--output-prefix", "all"]) == 0
    shutil.copy("corpus/a.jsonl", "copy.jsonl")


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("a_text_document", "a_text_document.bin"),
        ("corpus", "corpus/"),
        ("corpus/a.jsonl", "copy.jsonl"),
        ("corpus/a.jsonl", "corpus"),
        ("all", "b_text_document"),
        ("a_text_document", "all"),
        ("corpus", "b_text_document"),
    ],
)
@pytest.mark.parametrize("key", ["valid_data_paths", "test_data_paths"])
def test_held_out_data_that_is_trained_on_is_refused(training, held_out, key, corpus):
    keys = KEYS | {"train_data_paths": [training], key: [held_out]}
    with pytest.raises(UserError, match=f"(?s)`{key}`.*`allow_data_overlap: true`"):
        make_splits(**keys)
    make_splits(**keys, allow_data_overlap=True)
    make_splits(**keys | {key: None, "blend_split": "95,5"})


def test_a_few_shared_documents_are_no_overlap(corpus, tmp_path):
    write_jsonl(tmp_path / "c.jsonl", [*rows("c"), *rows("a")[:3]])
    make_splits(**KEYS, train_data_paths=["all"], valid_data_paths=["c.jsonl"])


def test_one_page_that_a_crawl_repeats_is_no_overlap(corpus, tmp_path):
    for name in "cd":
        write_jsonl(tmp_path / f"{name}.jsonl", [*rows(name), *["404: page not found."] * 25])
    make_splits(**KEYS, train_data_paths=["c.jsonl"], valid_data_paths=["d.jsonl"])
    # The two documents that each shard gives validation are that page.
    make_splits(**KEYS, train_data_paths=["c.jsonl", "d.jsonl"], blend_split="97,3")


def test_a_held_out_file_of_two_documents_is_refused_only_if_both_are_trained_on(corpus, tmp_path):
    keys = KEYS | {"train_data_paths": ["all"], "valid_data_paths": ["c.jsonl"]}
    write_jsonl(tmp_path / "c.jsonl", [rows("a")[0], rows("c")[0]])
    make_splits(**keys)
    write_jsonl(tmp_path / "c.jsonl", rows("a")[:2])
    with pytest.raises(UserError, match="are also in all"):
        make_splits(**keys)


def test_a_corpus_too_large_to_search_hides_no_overlap_with_a_small_one(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.checks.SEARCHED_TOKENS", 3000)
    write_jsonl(tmp_path / "large.jsonl", rows("the large corpus") * 9)
    with pytest.raises(UserError, match="are also in all"):
        make_splits(**KEYS, train_data_paths=["large.jsonl", "all"], valid_data_paths=["b_text_document"])


def test_gpt_neoxs_data_may_serve_every_split(tmp_path, capsys):
    paths = [numbered_dataset(tmp_path / "d", [20] * 5)]
    assert make_splits(**KEYS, train_data_paths=paths, valid_data_paths=paths, test_data_paths=paths).valid
    assert "`valid/loss` is no loss on held-out data" in capsys.readouterr().err


def test_training_leaves_out_a_file_of_its_folder_that_is_named_for_validation(corpus):
    splits = make_splits(**KEYS, train_data_paths=["corpus"], valid_data_paths=["corpus/b.jsonl"])
    assert (read(splits.train), read(splits.valid)) == (rows("a"), rows("b"))


def test_one_folder_gives_each_split_its_own_files(tmp_path):
    for name in ("train", "dev", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", rows(name))
    splits = make_splits(**KEYS, **{f"{name}_data_paths": [str(tmp_path)] for name in ("train", "valid", "test")})
    assert [read(split) for split in (splits.train, splits.valid, splits.test)] == [
        rows("train"),
        rows("dev"),
        rows("test"),
    ]
    assert read(make_splits(**KEYS, data_path=str(tmp_path), split="1").train) == rows("train")


def test_blend_split_cannot_hold_out_what_another_source_trains_on(corpus):
    with pytest.raises(UserError, match="a_text_document in `blend_split` are also in all"):
        make_splits(**KEYS, train_data_paths=["a_text_document", "all"], blend_split="9,1")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"data_path": "all", "split": "9,1"}, {"data_path": "all", "split": "1,1"}),
        ({"train_data_paths": ["all"]}, {"train_data_paths": ["all"], "blend_split": "9,1"}),
        (
            {"train_data_paths": ["a_text_document", "b_text_document"]},
            {"train_data_paths": ["a_text_document"], "valid_data_paths": ["b_text_document"]},
        ),
    ],
)
@pytest.mark.parametrize("starts_cooldown", [False, True])
def test_a_run_that_goes_on_cannot_hold_out_what_it_has_trained_on(before, after, starts_cooldown, corpus):
    position = DataPosition.from_json(make_splits(**KEYS, **before).train.position_after(20).to_json())
    keys = KEYS | after | {"position": position, "start_step": 5, "starts_cooldown": starts_cooldown}
    with pytest.raises(UserError, match="the checkpoint was trained on"):
        make_splits(**keys)
    make_splits(**keys, allow_change=True)


@pytest.mark.parametrize("length", [{}, {"train_iters": None, "train_epochs": 1}])
def test_a_dataset_that_is_listed_twice_has_twice_the_weight(length, corpus):
    keys = KEYS | length | {"seq_length": 40}
    twice = make_splits(**keys, train_data_paths=["a_text_document", "b_text_document", "copy.jsonl"])
    assert len({tuple(item) for item in whole_items(twice.train, range(30))}) == 30
    assert twice.train.position_after(30).consumed == (20, 10, 0)

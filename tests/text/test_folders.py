"""Every document of an input is read once, and none of another split."""

import gzip
import os

import pytest

from megatron.messages import UserError
from megatron.run.cli import main
from megatron.text.inputs import find_inputs
from megatron.text.readers import read_records
from tests.support.text_tools import preprocess, texts, write_jsonl


def read(*names):
    return [record.text("text") for record in read_records(list(map(str, names)))]


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "corpus"
    (folder / "v2").mkdir(parents=True)
    write_jsonl(folder / "a.jsonl", ["a"])
    write_jsonl(folder / "v2/b.jsonl", ["b"])
    write_jsonl(tmp_path / "neighbour.jsonl", ["not in the corpus"])
    return folder


@pytest.mark.parametrize(
    "links",
    [{"latest": "v2"}, {"here": ".", "again": "."}, {"v2/up": "..", "out": ".."}, {"0.jsonl": "v2/b.jsonl"}],
    ids=str,
)
def test_links_repeat_nothing(links, corpus, capsys):
    for name, target in links.items():
        (corpus / name).symlink_to(target)
    assert read(corpus) == ["a", "b"]
    assert next(iter(links)) in capsys.readouterr().err
    assert read(f"{corpus}/**/*.jsonl") == read(f"{corpus}/**") == ["a", "b"]


def test_links_to_other_data_are_followed_once(corpus, tmp_path):
    (tmp_path / "disk").mkdir()
    write_jsonl(tmp_path / "disk/c.jsonl", ["c"])
    for name in ("x", "y"):
        (corpus / name).symlink_to(tmp_path / "disk")
    os.link(corpus / "a.jsonl", corpus / "z.jsonl")
    assert read(corpus) == read(*sorted(corpus.iterdir())) == read(corpus, corpus / "v2") == ["a", "b", "c"]


def test_a_name_that_is_given_twice_is_read_twice(corpus, capsys):
    assert read(f"{corpus}/a.jsonl,{corpus}/v2,{corpus}/a.jsonl") == ["a", "b", "a"]
    assert "named more than once" in capsys.readouterr().err


def test_a_compressed_twin_is_left_out_only_if_it_is_the_same(corpus, capsys):
    (corpus / "a.jsonl.gz").write_bytes(gzip.compress((corpus / "a.jsonl").read_bytes()))
    assert read(corpus) == ["a", "b"] and read(f"{corpus}/a.*") == ["a"]
    assert "a.jsonl.gz repeats" in capsys.readouterr().err
    write_jsonl(corpus / "a.jsonl", ["newer"])
    assert read(corpus) == ["newer", "a", "b"]
    assert "a.jsonl.gz are both read" in capsys.readouterr().err


def test_a_saved_dataset_gives_its_training_rows(tmp_path, capsys):
    datasets = pytest.importorskip("datasets")
    rows = {split: [f"{split} {number}" for number in range(100)] for split in ("train", "test")}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": text}) for name, text in rows.items()})
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    assert list(tmp_path.glob("saved/train/cache-*.arrow"))
    for name in (tmp_path, tmp_path / "saved", tmp_path / "saved/train", f"{tmp_path}/saved/train/*.arrow"):
        assert read(name) == rows["train"]
    assert f"name it: {tmp_path}/saved/test" in capsys.readouterr().err
    assert read(tmp_path / "saved/test") == rows["test"]
    datasets.DatasetDict(easy=splits["train"], hard=splits["test"]).save_to_disk(tmp_path / "other")
    with pytest.raises(UserError, match="the splits easy, hard, and none is called train"):
        read(tmp_path / "other")
    next(tmp_path.glob("saved/train/data-00001*")).unlink()
    with pytest.raises(UserError, match=r"data-00001-of-00003\.arrow cannot be read"):
        read(tmp_path / "saved")


def test_splits_that_are_known_by_their_names(tmp_path, capsys):
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001", "a_train", "a_dev", "latest"):
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    assert read(tmp_path) == ["a_dev", "a_train", "latest", "train-00000-of-00002", "train-00001-of-00002"]
    said = capsys.readouterr().err
    assert "test-00000-of-00001.jsonl" in said and "a_dev.jsonl is read together with the training data" in said


def test_merge_and_count_take_a_linked_dataset_once(corpus, tmp_path, capsys):
    assert preprocess(corpus, tmp_path / "parts/a") == 0
    for ending in ("bin", "idx"):
        (tmp_path / f"parts/latest.{ending}").symlink_to(f"a_text_document.{ending}")
    assert main(["merge", "--input", str(tmp_path / "parts"), "--output-prefix", str(tmp_path / "all")]) == 0
    assert texts(tmp_path / "all") == ["a\0", "b\0"]
    assert main(["count", str(tmp_path / "parts")]) == 0
    assert "Total" not in capsys.readouterr().out


def test_a_glob_that_takes_in_a_test_split_draws_a_warning(tmp_path, capsys):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "0.txt").write_text(split)
    assert len(find_inputs([f"{tmp_path}/*/*.txt"])) == 2
    assert "test/0.txt is read together with the training data" in capsys.readouterr().err

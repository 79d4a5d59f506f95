"""Every document of an input is read once, and none of another split."""

import gzip
import json
import os

import pytest

from megatron.messages import UserError
from megatron.run.cli import main
from megatron.text.inputs import find_inputs
from megatron.text.readers import read_records
from tests.support.runs import write_config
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
def test_links_give_no_duplicates(links, corpus, capsys):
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


def test_a_compressed_copy_is_left_out_only_if_it_is_the_same(corpus, capsys):
    (corpus / "a.jsonl.gz").write_bytes(gzip.compress((corpus / "a.jsonl").read_bytes()))
    assert read(corpus) == ["a", "b"] and read(f"{corpus}/a.*") == ["a"]
    assert "a.jsonl.gz repeats" in capsys.readouterr().err
    write_jsonl(corpus / "a.jsonl", ["newer"])
    assert read(corpus) == ["newer", "a", "b"]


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
    assert read(*find_inputs([f"{tmp_path}/saved"], "valid")) == rows["test"]
    datasets.DatasetDict(easy=splits["train"], hard=splits["test"]).save_to_disk(tmp_path / "other")
    with pytest.raises(UserError, match="the splits easy, hard, and none is called train"):
        read(tmp_path / "other")
    next(tmp_path.glob("saved/train/data-00001*")).unlink()
    with pytest.raises(UserError, match=r"data-00001-of-00003\.arrow cannot be read"):
        read(tmp_path / "saved")


def write_tree(root, names):
    """Each file holds its own name."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps({"text": name}) if ".json" in name else name
        path.write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())


def found(root, pattern="", split="train"):
    return {os.path.relpath(file, root) for file in find_inputs([os.path.join(root, pattern)], split)}


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        ("train.jsonl", "test.jsonl valid.jsonl dev.jsonl val.csv Validation.JSONL eval.jsonl held_out.jsonl"),
        ("gsm8k_train.jsonl latest.jsonl contest.jsonl", "gsm8k_test.jsonl math_test.jsonl"),
        ("data/train-00000-of-00002-ab12.parquet", "data/validation-00000-of-00001-9f.parquet"),
        ("train_sft-00000-of-00001.parquet", "test_sft-00000-of-00001.parquet test_gen-00000-of-00001.parquet"),
        ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz"),
        ("train/00.jsonl train/01.jsonl", "val.jsonl test.jsonl"),
        ("train/pos/0_9.txt train/neg/1_2.txt unsup/3.txt", "test/pos/7_8.txt test/neg/4_1.txt"),
        ("training/a.md", "testing/b.md"),
        ("default/train/0000.parquet", "default/test/0000.parquet default/validation/0000.parquet"),
        ("train.jsonl", "validation_matched.jsonl test1.jsonl"),
        ("train-v2.0.json trainSet.csv", "dev-v2.0.json testSet.csv testset.tsv"),
        ("wiki.train.txt train_0.txt train_1.txt", "wiki.valid.txt wiki.test.txt test.txt"),
        ("clean.jsonl", "clean_valid.jsonl clean_test.jsonl"),
        ("00.jsonl train_test_split.jsonl", "test.jsonl"),
    ],
)
def test_held_out_files_are_not_read_with_the_training_data(training, held_out, tmp_path, capsys):
    root = tmp_path / "test"  # only the names below it count
    write_tree(root, [*training.split(), *held_out.split()])
    assert found(root) == found(root, "**") == found(root, "*") == found(root, "**/*.*") == set(training.split())
    assert f"{len(held_out.split())} held-out files of" in capsys.readouterr().err
    for name in held_out.split():
        assert found(root, name) == {name}


@pytest.mark.parametrize(
    "names",
    [
        "train.py test.py test_utils.py eval.py latest.txt src/train/loop.py src/test/test_loop.py src/model/a.py",
        "test.txt notes.txt turing_test.txt train_station.txt test_pilot.txt dev/setup.txt",
        "docs/training.md docs/testing.md docs/train.md docs/eval.md docs/install.md",
        "training/a.txt testing/b.txt evaluation/c.txt install/d.txt",
        "cooking.jsonl web_dev.jsonl test_driven_design.jsonl dev/posts.jsonl",
        "test.jsonl validation.jsonl math_test.jsonl",
        "cooking.jsonl strength_training.jsonl blood_test.jsonl web_dev.jsonl",
        "train_sft.jsonl dev_tools.jsonl",
    ],
)
def test_an_ordinary_corpus_loses_nothing(names, tmp_path):
    write_tree(tmp_path, names.split())
    assert found(tmp_path, "**/*.*") == set(names.split())


def test_a_folder_of_splits_with_unknown_extensions(tmp_path):
    write_tree(tmp_path, ["wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"])
    assert [found(tmp_path, "*.raw", split) for split in ("train", "valid", "test")] == [
        {"wiki.train.raw"},
        {"wiki.valid.raw"},
        {"wiki.test.raw"},
    ]


def test_a_glob_that_the_shell_has_expanded_is_refused_and_its_advice_works(tmp_path, capsys):
    write_tree(tmp_path / "raw", ["test.jsonl", "train.jsonl"])
    names = sorted(map(str, (tmp_path / "raw").iterdir()))
    with pytest.raises(UserError, match=r"(?s)test\.jsonl is named as held-out data.*in quotes.*commas"):
        read(*names)
    assert read(f"{tmp_path}/raw/*.jsonl") == ["train.jsonl"]
    assert read(",".join(names)) == read(*reversed(names))[::-1] == ["test.jsonl", "train.jsonl"]


def test_a_held_out_file_may_be_named_after_its_folder(tmp_path):
    write_tree(tmp_path / "raw", ["test.jsonl", "train.jsonl"])
    assert read(tmp_path / "raw", tmp_path / "raw/test.jsonl") == ["train.jsonl", "test.jsonl"]


@pytest.mark.parametrize("training", ["train_sft.jsonl", "sft_training.jsonl"])
def test_held_out_files_need_not_share_their_other_words_with_the_training_file(training, tmp_path):
    write_tree(tmp_path, [training, "test_hard.jsonl", "val_unseen.jsonl", "gsm8k_test.jsonl"])
    assert found(tmp_path) == {training}


def test_copies_in_other_formats_are_read_once(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [f"Row {number}, with a comma." for number in range(10)]
    write_jsonl(tmp_path / "a.jsonl", rows)
    parquet.write_table(arrow.table({"id": range(10), "text": rows[::-1]}), tmp_path / "a.parquet")
    (tmp_path / "a.txt").write_text("\n".join(rows))
    (tmp_path / "a.csv").write_text("text\r\n" + "".join(f'"{row}"\r\n' for row in rows[:3]))
    (tmp_path / "parquet").mkdir()
    for shard in range(2):
        parquet.write_table(arrow.table({"text": rows[shard::2]}), tmp_path / f"parquet/a-0000{shard}-of-00002.parquet")
    write_jsonl(tmp_path / "b.jsonl", ["one"])
    (tmp_path / "b.txt").write_text("another")
    assert read(tmp_path) == [*rows, "one", "another"]

    parquet.write_table(arrow.table({"text": [*rows[1:], "new"]}), tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r"(?s)share 90% of their records.*one by one"):
        read(tmp_path)
    assert len(read(tmp_path / "a.jsonl", tmp_path / "a.parquet")) == 20


def test_a_description_is_not_taken_for_text(corpus):
    assert preprocess(corpus, corpus / "made") == 0
    assert read(corpus) == read(f"{corpus}/**/*.json*") == ["a", "b"]


def test_a_merge_of_a_folder_leaves_out_its_held_out_datasets(tmp_path):
    for name in ("maths_train", "maths_test", "stories", "stories_valid"):
        source = write_jsonl(tmp_path / "a.jsonl", [{"q": "?", "a": name}])
        assert preprocess(source, tmp_path / "parts" / name, "--prompt-field", "q", "--response-field", "a") == 0
    merge = ["merge", "--output-prefix", f"{tmp_path}/all", "--input"]
    for names in ([tmp_path / "parts"], sorted((tmp_path / "parts").iterdir())):
        assert main([*merge, *map(str, names)]) == 0
        assert texts(tmp_path / "all") == ["?\nmaths_train\0", "?\nstories\0"]
    assert main([*merge, f"{tmp_path}/parts/*_train*", f"{tmp_path}/parts/maths_test_text_document"]) == 0
    assert texts(tmp_path / "all") == ["?\nmaths_train\0", "?\nmaths_test\0"]


def test_merge_and_count_take_a_linked_dataset_once(corpus, tmp_path, capsys):
    assert preprocess(corpus, tmp_path / "parts/a") == 0
    for ending in ("bin", "idx"):
        (tmp_path / f"parts/latest.{ending}").symlink_to(f"a_text_document.{ending}")
    assert main(["merge", "--input", str(tmp_path / "parts"), "--output-prefix", str(tmp_path / "all")]) == 0
    assert texts(tmp_path / "all") == ["a\0", "b\0"]
    assert main(["count", str(tmp_path / "parts")]) == 0
    assert "Total" not in capsys.readouterr().out


def test_results_that_were_written_among_the_data_are_not_read(corpus, tmp_path):
    (corpus / "many.jsonl").write_text((json.dumps({"text": "It is a truth universally acknowledged."}) + "\n") * 9)
    before = read(corpus)
    keys = {"data_path": corpus, "split": "1", "train_iters": 2, "train_batch_size": 2}
    config = write_config(tmp_path / "config", **keys, save=corpus / "run")
    assert main(["train", str(config), "--set", "exit_interval=1"]) == 0
    assert main(["score", "--model", str(corpus / "run"), "--input", str(corpus), "--output", str(corpus / "s")]) == 0
    assert read(corpus) == read(f"{corpus}/*") == read(f"{corpus}/**/*.json*") == before
    assert main(["train", str(config)]) == 0

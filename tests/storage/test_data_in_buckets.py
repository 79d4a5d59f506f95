"""Data paths that are URLs give the run that the same files give on a disk."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron.config.data import DataConfig
from megatron.data.fetching import local_names
from megatron.messages import UserError
from megatron.run.cli import main
from megatron.storage.fetching import fetch_file, fetch_folder
from megatron.storage.place import BucketPath
from tests.support.runs import AUSTEN, ROOT, assert_same_run, train, train_status

pytestmark = pytest.mark.xdist_group("buckets")


@pytest.fixture
def corpus(tmp_path, bucket):
    paragraphs = AUSTEN.read_text().split("\n\n")
    (folder := tmp_path / "corpus").mkdir()
    for number in range(2):
        lines = (json.dumps({"text": text}) + "\n" for text in paragraphs[number:200:2])
        (folder / f"part {number}.jsonl").write_text("".join(lines))
    flags = ["--tokenizer-type", "CharLevelTokenizer", "--append-eod", "--workers", "1"]
    assert main(["preprocess", "--input", str(folder), "--output-prefix", str(tmp_path / "tokens" / "a"), *flags]) == 0
    for name in ("corpus", "tokens"):
        bucket.files.put(str(tmp_path / name), f"{bucket.url}/{name}", recursive=True)


@pytest.mark.usefixtures("corpus")
def test_datasets_folders_and_globs(bucket, tmp_path, capsys):
    local = train(tmp_path / "local", data_path=tmp_path / "tokens" / "a_text_document", text_split=None)
    for number, name in enumerate(["tokens/a_text_document", "corpus/", "corpus/*.jsonl"]):
        assert_same_run(train(tmp_path / f"run{number}", data_path=f"{bucket.url}/{name}", text_split=None), local)

    other = {"tokenizer_type": "HFTokenizer", "vocab_file": ROOT / "configs" / "sample" / "tokenizer.json"}
    capsys.readouterr()
    assert train_status(tmp_path / "other", data_path=f"{bucket.url}/tokens/a_text_document.bin", **other) == 1
    assert "CharLevelTokenizer" in capsys.readouterr().err


@pytest.mark.usefixtures("corpus")
def test_a_path_that_names_no_data_is_explained(bucket):
    bucket.files.pipe_file(f"{bucket.url}/half.idx", b"x")
    problems = {
        "tokens": "folder of datasets",
        "half": r"half\.bin does not",
        "none": "not exist",
        "*.csv": "not exist",
    }
    for name, problem in problems.items():
        with pytest.raises(UserError, match=problem):
            local_names([f"{bucket.url}/{name}"], DataConfig())


def test_a_file_is_fetched_once_and_again_when_it_changes(bucket):
    folder = BucketPath(f"{bucket.url}/folder")
    bucket.files.pipe({f"{folder}/a": b"first", f"{folder}/b": b"other"})
    with ThreadPoolExecutor(3) as threads:
        (copy,) = set(threads.map(fetch_file, [folder / "a"] * 3))
    assert sum(request.method == "GET" for request in bucket.requests) == 1 and copy.read_bytes() == b"first"
    assert sorted(path.name for path in fetch_folder(folder).iterdir()) == ["a", "b"]
    assert sum(request[:2] == ("GET", f"/{bucket.name}/folder/a") for request in bucket.requests) == 1

    bucket.files.pipe_file(f"{folder}/a", b"later")
    bucket.files.rm_file(f"{folder}/b")
    assert {path.name: path.read_bytes() for path in fetch_folder(folder).iterdir()} == {"a": b"later"}

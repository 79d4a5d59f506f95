"""Data paths that are URLs give the run that the same files give on a disk."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron import api
from megatron.config.schema.data import DataConfig
from megatron.data.opening import local_names
from megatron.messages import UserError
from megatron.plan.settings import settings_for
from megatron.run.cli import main
from megatron.storage.bucket import BucketPath
from megatron.storage.cache import fetch_file, fetch_folder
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


def test_check_looks_for_data_in_the_bucket(bucket):
    bucket.files.pipe({f"{bucket.url}/{name}": b"x" for name in ("a.idx", "a.bin", "raw/b.jsonl")})
    paths = [f"{bucket.url}/{name}" for name in ("a", "a.bin", "raw", "raw/b.jsonl", "raw/*.jsonl", "gone")]

    def notes():
        return [note for note in api.check("tiny", train_data_paths=paths)["notes"] if "s3://" in note]

    assert notes() == [f"`train_data_paths`: no dataset or file at {bucket.url}/gone"]
    bucket.fail(lambda request: 503)
    said = "\n".join(notes())
    assert said.count("was not looked for") == 1 and "no dataset" not in said


def test_a_variable_in_a_url_is_filled_in_unless_a_run_has_that_very_name(bucket, monkeypatch):
    monkeypatch.setenv("TEAM", "ours")
    monkeypatch.setenv("RUNS", bucket.url)
    bucket.files.pipe_file(f"{bucket.url}/$TEAM/old/global_step2/manifest.json", b"")
    meant = {"$RUNS/new": "new", f"{bucket.url}/$TEAM/new": "ours/new", f"{bucket.url}/$TEAM/old": "$TEAM/old"}
    for written, folder in meant.items():
        assert settings_for("train", [], [f"save={written}"]).values["save"] == f"{bucket.url}/{folder}"

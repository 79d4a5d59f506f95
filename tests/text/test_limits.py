"""Input past a limit of size or nesting gets a short message, and leaves no file."""

import csv
import json
import multiprocessing
import os
import resource
import subprocess
import sys

import pytest
import tokenizers

from megatron.run.cli import main
from megatron.text import records
from megatron.tokenizer import bulk
from tests.support.text_tools import ROOT, SAMPLE_TOKENIZER, chat_tokenizer, documents, preprocess, texts, write_jsonl


def capped(*arguments):
    """A command whose address space is limited to 2.5 GB."""
    return subprocess.run(
        [sys.executable, ROOT / "deepy.py", *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2_500_000_000,) * 2),
    )


@pytest.fixture
def uncut(tmp_path):
    """A tokenizer that takes a document whole."""
    backend = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))
    backend.normalizer = tokenizers.normalizers.Strip()
    backend.save(str(tmp_path / "strips.json"))
    return tmp_path / "strips.json"


def test_a_line_of_chinese_is_measured_in_bytes(uncut, tmp_path):
    (tmp_path / "a.txt").write_text("中国的首都" * 1_900_000, "utf-8")
    done = capped(
        "preprocess", "--input", tmp_path / "a.txt", "--output-prefix", tmp_path / "out", "--vocab-file", uncut
    )
    assert (
        done.returncode == 1 and "a.txt, line 1: this tokenizer cannot take more than 10,000,000 bytes" in done.stderr
    )
    assert sorted(os.listdir(tmp_path)) == ["a.txt", "strips.json"]


@pytest.mark.extended
def test_a_record_within_the_limit_that_exhausts_memory(uncut, tmp_path):
    (tmp_path / "a.txt").write_text("a." * 4_990_000)
    done = capped("preprocess", "--input", tmp_path / "a.txt", "--output-prefix", tmp_path / "o", "--vocab-file", uncut)
    assert done.returncode == 1 and done.stderr.startswith("error: Tokenising stopped, most likely for want of memory")
    assert sorted(os.listdir(tmp_path)) == ["a.txt", "strips.json"]


def test_chinese_with_punctuation_is_taken_piece_by_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "PIECE_CHARACTERS", 5)
    monkeypatch.setattr(bulk, "MAX_UNCUT_BYTES", 60)
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    text = "中国的首都是北京。それは、ひらがな\uff0c。终" * 20
    assert (
        preprocess(write_jsonl(tmp_path / "a.jsonl", [text]), tmp_path / "out", "--vocab-file", SAMPLE_TOKENIZER) == 0
    )
    oracle = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))
    assert documents(tmp_path / "out_text_document") == [[*oracle.encode(text).ids, 0]]


def test_an_example_is_measured_in_bytes_with_its_tool_calls(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bulk, "MAX_UNCUT_BYTES", 100)
    chat_tokenizer(tmp_path / "tokenizer")
    call = {"name": "f", "arguments": {"a": "中" * 40}}
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "assistant", "tool_calls": [call]}]}])
    assert (
        preprocess(source, tmp_path / "o", "--vocab-file", tmp_path / "tokenizer", "--messages-field", "messages") == 1
    )
    assert "line 1: the example is longer than the limit of 100 bytes" in capsys.readouterr().err


def die(*_):
    assert multiprocessing.parent_process(), "an abort here would take the command with it"
    os._exit(134)


def test_an_abort_over_a_long_record_leaves_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bulk.BulkEncoder, "encode", die)
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", ["long " * 400_000]), tmp_path / "out", "--workers", 1) == 1
    assert "want of memory" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["a.jsonl"]


def train_tokenizer(source, output):
    return main(["train-tokenizer", "--input", str(source), "--output", str(output), "--vocab-size", "300"])


def test_an_abort_in_training_a_tokenizer_keeps_the_old_one(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("megatron.text.tokenizer_training.build_byte_level_backend", die)
    (tmp_path / "old.json").write_text("old")
    assert train_tokenizer(write_jsonl(tmp_path / "a.jsonl", ["word " * 1000] * 500), tmp_path / "old.json") == 1
    assert "want of memory" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["a.jsonl", "old.json"] and (tmp_path / "old.json").read_text() == "old"


def test_a_tokenizer_learns_an_endless_word_in_pieces(tmp_path):
    assert train_tokenizer(write_jsonl(tmp_path / "a.jsonl", ["中" * 50_000]), tmp_path / "new.json") == 0
    assert len(tokenizers.Tokenizer.from_file(str(tmp_path / "new.json")).encode("中" * 4096).ids) == 4


def nested(levels):
    return "[" * levels + "]" * levels


@pytest.mark.parametrize("layout", ["%s\n", "[%s]"], ids=["lines", "arrays"])
def test_the_limit_on_nesting(layout, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 1)

    def file(levels):
        deep = f'{{"text": "deep", "more": {nested(levels - 1)}}}'
        (tmp_path / "a.json").write_text("".join(layout % row for row in ('{"text": "a"}', deep, '{"text": "b"}')))
        return tmp_path / "a.json"

    assert preprocess(file(200), tmp_path / "out", "--workers", 2) == 0
    assert texts(tmp_path / "out_text_document") == ["a\0", "deep\0", "b\0"]
    for levels in (201, 500, 100_000):
        assert preprocess(file(levels), tmp_path / "out", "--workers", 2) == 1
        assert train_tokenizer(file(levels), tmp_path / "tokenizer") == 1
        assert capsys.readouterr().err.count("nested too deeply: the limit is 200 levels") == 2
    assert preprocess(file(500), tmp_path / "out", "--workers", 2, "--skip-bad-records") == 0
    assert texts(tmp_path / "out_text_document") == ["a\0", "b\0"]


@pytest.mark.parametrize("levels", [500, 100_000])
def test_the_limit_on_nesting_holds_for_json_text_in_a_cell(levels, tmp_path, capsys):
    chat_tokenizer(tmp_path / "tokenizer")
    call = {"name": "f", "arguments": f'{{"a": {nested(levels)}}}'}
    with open(tmp_path / "a.csv", "w", newline="") as file:
        cells = [nested(levels), json.dumps([{"role": "assistant", "tool_calls": [call]}])]
        csv.writer(file).writerows([cell] for cell in ["messages", *cells])
    flags = ["--vocab-file", tmp_path / "tokenizer", "--messages-field", "messages", "--skip-bad-records"]
    assert preprocess(tmp_path / "a.csv", tmp_path / "out", *flags) == 1
    assert capsys.readouterr().err.count("the limit is 200 levels") == 2

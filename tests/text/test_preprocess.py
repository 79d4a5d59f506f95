import errno
import hashlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from megatron.data.indexed import IndexedDataset
from megatron.data.opening import RawText
from megatron.run.cli import run_command
from megatron.text import records
from megatron.text.preprocess import tokenize_cached
from megatron.tokenizer import bulk
from megatron.tokenizer.backends import ByteTokenizer
from megatron.tokenizer.pretrained import from_pretrained
from tests.support.text_tools import ROOT, SAMPLE_TEXT, SAMPLE_TOKENIZER, documents, preprocess, texts, write_jsonl

SCRIPT = ROOT / "tools/datasets/preprocess_data.py"
# Runs a command, and prints the peak memory of its largest process in KiB.
MEASURE = (
    "import resource, subprocess, sys; resource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2); "
    "subprocess.run(sys.argv[1:], check=True); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak_memory(source, prefix, *flags):
    """Of a run whose address space is capped at 2 GiB."""
    command = [sys.executable, "-c", MEASURE, sys.executable, SCRIPT, "--input", source, "--output-prefix", prefix]
    command += ["--vocab", SAMPLE_TOKENIZER, "--append-eod", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-1]) << 10


@pytest.mark.parametrize("tokenizer", ["char", "neox20b", "gpt2"])
def test_bytes_equal_gpt_neox(tokenizer, shared, hub_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shared / "neox/reference")
    folder = hub_folder("openai-community/gpt2", weights=False) if tokenizer == "gpt2" else shared / "neox"
    cases = [case for case in json.loads(Path("data/manifest.json").read_text())["cases"] if tokenizer in case["name"]]
    assert len(cases) >= 3
    for case in sorted(cases, key=lambda case: "--ftfy" in case["argv"]):
        if "--ftfy" in case["argv"]:
            pytest.importorskip("ftfy")
        flags = [flag.replace("{TOK}", str(folder)) for flag in case["argv"]]
        flags[flags.index("--output-prefix") + 1] = str(tmp_path / "out")
        assert run_command("preprocess", flags, "neox_main") == 0
        for suffix in ("bin", "idx"):
            written = (tmp_path / f"out_text_document.{suffix}").read_bytes()
            assert hashlib.sha256(written).hexdigest() == case[f"{suffix}_sha256"], case["name"]


def test_the_script_takes_short_flags_and_imports_no_torch(tmp_path):
    vocab, merges = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER)).model.save(str(tmp_path))
    (tmp_path / "wiki.txt").write_text("It is a truth.\n\nIt is another.\n")
    flags = ["--input", "wiki.txt", "--output-prefix", "work/my", "--vocab", vocab, "--merge", merges, "--append"]
    flags += ["--dataset-impl", "mmap", "--tokenizer", "GPT2BPETokenizer", "--num-docs", "1", "--log-interval", "100"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", SCRIPT, *flags], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    (document,) = documents(tmp_path / "work/my_text_document")
    assert f"work/my_text_document: 1 documents, {len(document)} tokens" in done.stdout
    assert "--text-split" in done.stderr
    assert " numpy\n" in done.stderr and " torch\n" not in done.stderr


def test_each_key_gives_its_own_content(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", [{"title": "T", "text": "body"}, {"title": "", "text": " "}])
    assert preprocess(source, tmp_path / "out", "--jsonl-keys", "title", "text") == 0
    assert (texts(tmp_path / "out_title_document"), texts(tmp_path / "out_text_document")) == (
        ["T\0"],
        ["body\0", " \0"],
    )
    output = capsys.readouterr()
    assert "1 empty documents" in output.out and not output.err


def test_only_gpt_neoxs_script_needs_to_be_asked_for_separators(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", ["a", "b\0"])
    flags = ["--input", str(source), "--output-prefix", f"{tmp_path}/out", "--tokenizer-type", "CharLevelTokenizer"]
    for entry_point, more, expected in (
        ("main", [], ["a\0", "b\0"]),
        ("main", ["--no-append-eod"], ["a", "b\0"]),
        ("neox_main", ["--append-eod"], ["a\0", "b\0\0"]),
        ("neox_main", [], ["a", "b\0"]),
    ):
        assert not capsys.readouterr().err
        assert run_command("preprocess", [*flags, *more], entry_point) == 0
        assert texts(tmp_path / "out_text_document") == expected
    assert "no separators" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 4])
def test_workers_keep_the_order_and_the_line_numbers(workers, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 500)
    paragraphs = [text for text in SAMPLE_TEXT.read_text()[:30_000].split("\n\n") if text]
    lines = [json.dumps({"text": text}) for text in paragraphs]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:99], "{broken", *lines[99:], "[]"]))
    flags = ["--vocab-file", SAMPLE_TOKENIZER, "--append-eod", "--workers", workers]
    assert preprocess(tmp_path / "a.jsonl", tmp_path / "out", *flags) == 1
    assert "a.jsonl, line 100" in (error := capsys.readouterr().err) and "--skip-bad-records" in error
    assert os.listdir(tmp_path) == ["a.jsonl"]
    assert preprocess(tmp_path / "a.jsonl", tmp_path / "out", *flags, "--skip-bad-records") == 0
    assert "2 bad records" in capsys.readouterr().out
    oracle = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))
    assert documents(tmp_path / "out_text_document") == [[*oracle.encode(text).ids, 0] for text in paragraphs]


def test_failures_keep_the_old_dataset(tmp_path, monkeypatch, capsys):
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", ["old"]), tmp_path / "out") == 0
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", [""]), tmp_path / "out") == 1
    assert "gave no document" in capsys.readouterr().err

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", ["new"]), tmp_path / "out") == 1
    assert "No space left" in capsys.readouterr().err
    assert texts(tmp_path / "out_text_document") == ["old\0"]
    kept = ["a.jsonl", "out_text_document.bin", "out_text_document.deepy.json", "out_text_document.idx"]
    assert sorted(os.listdir(tmp_path)) == kept


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_file_and_no_worker(stop, tmp_path):
    command = [sys.executable, SCRIPT, "--input", "-", "--output-prefix", tmp_path / "out", "--workers", "2"]
    command += ["--tokenizer-type", "CharLevelTokenizer"]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        for _ in range(50):  # a megabyte each
            process.stdin.write((json.dumps({"text": "word " * 1000}) + "\n").encode() * 200)
            if has_begun := any(file.stat().st_size for file in tmp_path.glob("*.bin*")):
                break
        process.stdin.flush()
        os.killpg(process.pid, stop)
        try:
            _, errors = process.communicate(timeout=60)  # a surviving worker would hold the pipe open
        finally:
            process.kill()
    assert (process.returncode, errors, os.listdir(tmp_path)) == (128 + stop, b"", []) and has_begun


def test_a_killed_worker_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 1)
    monkeypatch.setattr(bulk.BulkEncoder, "encode", lambda *_: multiprocessing.parent_process() and os._exit(9))
    assert preprocess(write_jsonl(tmp_path / "a.jsonl", ["a"] * 9), tmp_path / "out", "--workers", 2) == 1
    assert "want of memory" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["a.jsonl"]


def test_a_document_too_long_for_its_tokenizer_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bulk, "MAX_UNCUT_BYTES", 100)
    backend = tokenizers.Tokenizer.from_file(str(SAMPLE_TOKENIZER))
    backend.normalizer = tokenizers.normalizers.Strip()
    backend.save(str(tmp_path / "strips.json"))
    source = write_jsonl(tmp_path / "a.jsonl", ["", "short", "long " * 50])
    assert preprocess(source, tmp_path / "out", "--vocab-file", tmp_path / "strips.json") == 1
    assert "a.jsonl, line 3: this tokenizer cannot take more than 100" in capsys.readouterr().err


def test_a_huge_document_is_whole_under_a_memory_cap(tmp_path):
    pytest.importorskip("gigatoken")
    unit, repeats = SAMPLE_TEXT.read_text()[:200_000].strip() + "\n", 500
    write_jsonl(tmp_path / "a.jsonl", ["before", unit * repeats, "after"])
    peak_memory(tmp_path / "a.jsonl", tmp_path / "out")
    expected = np.array(from_pretrained(str(SAMPLE_TOKENIZER)).encode(unit), np.uint16)
    dataset = IndexedDataset(tmp_path / "out_text_document")
    assert len(dataset) == 3
    assert np.array_equal(dataset[1][:-1], np.tile(expected, repeats))


@pytest.mark.parametrize(("megabytes", "workers"), [(5, 1), (5, 4), pytest.param(50, 4, marks=pytest.mark.extended)])
def test_memory_is_flat(megabytes, workers, tmp_path):
    pytest.importorskip("gigatoken")
    text = SAMPLE_TEXT.read_text()
    megabyte = "".join(json.dumps({"text": text[i : i + 960]}) + "\n" for i in range(0, 960_000, 960))
    peaks = []
    for size in (megabytes, 10 * megabytes):
        with open(tmp_path / "a.jsonl", "w") as file:
            file.writelines([megabyte] * size)
        peaks.append(peak_memory(tmp_path / "a.jsonl", tmp_path / "out", "--workers", str(workers)))
    assert peaks[1] - peaks[0] < 25e6


def test_the_cache_follows_content_split_and_tokenizer(tmp_path):
    source = tmp_path / "a.txt"

    def cached(split="line", tokenizer=None):
        return tokenize_cached(
            RawText(str(source)), tokenizer or ByteTokenizer(), text_split=split, cache_dir=tmp_path / "cache"
        )

    source.write_text("ab\ncd")
    first = cached()
    written = os.stat(f"{first}.bin").st_ino
    assert texts(first) == ["ab\0", "cd\0"]
    assert cached() == first and os.stat(f"{first}.bin").st_ino == written
    assert texts(cached("file")) == ["ab\ncd\0"]
    assert cached(tokenizer=from_pretrained(str(SAMPLE_TOKENIZER))) != first
    source.write_text("ab\nce")
    assert texts(cached()) == ["ab\0", "ce\0"]


@pytest.mark.parametrize("locks", [True, False])
def test_ranks_may_race_for_the_cache(locks, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "this file system has no locks")

    if not locks:
        monkeypatch.setattr("fcntl.flock", no_locks)
    context = multiprocessing.get_context("fork")
    start = context.Barrier(3)

    def rank():
        start.wait()
        prefix = tokenize_cached(RawText(str(SAMPLE_TEXT)), ByteTokenizer(), text_split="file", cache_dir=tmp_path)
        assert IndexedDataset(prefix)[0].astype(np.uint8).tobytes() == SAMPLE_TEXT.read_bytes() + b"\0"

    ranks = [context.Process(target=rank) for _ in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0, 0]
    assert len(list(tmp_path.rglob("*.bin"))) == 1


@pytest.mark.parametrize("lost", [None, "idx"])
def test_the_cache_never_replaces_a_file_that_another_node_may_have_mapped(lost, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", ["ab"])
    prefix = tokenize_cached(RawText(str(source)), ByteTokenizer(), text_split="file", cache_dir=tmp_path / "cache")
    if lost:
        os.unlink(f"{prefix}.{lost}")
    with open(f"{prefix}.bin", "rb") as mapped:
        monkeypatch.setattr(
            "megatron.text.preprocess.dataset_exists", lambda _: False
        )  # NFS remembers a failed look-up
        assert (
            tokenize_cached(RawText(str(source)), ByteTokenizer(), text_split="file", cache_dir=tmp_path / "cache")
            == prefix
        )
        assert os.path.samestat(os.fstat(mapped.fileno()), os.stat(f"{prefix}.bin"))
    assert texts(prefix) == ["ab\0"] and not list(tmp_path.rglob("*partial*"))

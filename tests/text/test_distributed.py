"""Preprocessing on several ranks writes what one process does."""

import json
import os
import signal
import subprocess
import sys

import pytest

from megatron.run.cli import main
from tests.support.runs import AUSTEN, ROOT
from tests.support.text_tools import SAMPLE_TOKENIZER

PARAGRAPHS = AUSTEN.read_text().split("\n\n")
# It dies with its second part on the disk, but without the manifest.
DYING = """
import os, sys
from megatron.run.cli import main
from megatron.text import pipeline
manifest_writers = iter([pipeline.atomic_file, lambda path: os.kill(os.getpid(), 9)])
pipeline.atomic_file = lambda path: next(manifest_writers)(path)
main(sys.argv[1:])
"""


@pytest.fixture
def command(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    for number, count in enumerate([40, 300, 7, 90, 1, 150, 60]):
        texts = [""] if count == 1 else PARAGRAPHS[300 * number :][:count]
        lines = [json.dumps({"text": text, "title": text[:9]}) for text in texts] + ["{broken"]
        (raw / f"{number}.jsonl").write_text("\n".join(lines))
    flags = ["--input", raw, "--vocab-file", SAMPLE_TOKENIZER, "--skip-bad-records"]
    return lambda name, *more: list(map(str, ["preprocess", *flags, "--output-prefix", tmp_path / name / "d", *more]))


def start(rank, arguments, program=(ROOT / "deepy.py",)):
    variables = os.environ | {"RANK": str(rank), "WORLD_SIZE": "3"}
    return subprocess.Popen([sys.executable, *program, *arguments], env=variables, stdout=subprocess.PIPE, text=True)


def written(folder):
    return {path.name: path.read_bytes() for path in folder.glob("d_*")}


def test_three_ranks_resume_after_a_kill(command, tmp_path, capsys):
    assert main(command("one", "--append-eod")) == 0
    killed = start(1, command("three", "--append-eod"), ("-c", DYING))
    killed.communicate()
    [manifest] = (tmp_path / "three").glob(".d.parts/*/*.json")
    assert killed.returncode == -signal.SIGKILL and not written(tmp_path / "three")
    # A finished file is not read again, so one that is corrupted unnoticed does no harm.
    status = (done := tmp_path / "raw" / f"{manifest.stem}.jsonl").stat()
    done.write_bytes(b" " * status.st_size)
    os.utime(done, ns=(status.st_atime_ns, status.st_mtime_ns))
    ranks = [start(rank, command("three", "--append-eod")) for rank in range(3)]
    outputs = [rank.communicate()[0].replace("/three/", "/one/") for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 3
    assert written(tmp_path / "three") == written(tmp_path / "one") and len(written(tmp_path / "one")) > 1
    assert outputs.count(capsys.readouterr().out) == 1 and not list((tmp_path / "three").glob(".d.parts/*/*.bin"))


def test_a_rank_with_a_job_of_its_own_does_all_of_it(command, tmp_path, monkeypatch):
    flags = ["--prompt-field", "title", "--response-field", "text"]
    assert main(command("one", *flags)) == 0
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert main(command("own", *flags, "--max-length", "20")) == 0
    assert written(tmp_path / "own") != written(tmp_path / "one")
    assert main(command("own", *flags)) == 0
    assert written(tmp_path / "own") == written(tmp_path / "one")

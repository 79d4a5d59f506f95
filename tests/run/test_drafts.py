"""What a killed command leaves is cleared by the next one, and nothing else is."""

import os
import signal
import subprocess
import sys
import time

import pytest

from megatron import files
from megatron.run.cli import main
from tests.support.hf_models import export, load_strictly, native_checkpoint, word_tokenizer
from tests.support.runs import AUSTEN, ROOT
from tests.support.text_tools import preprocess

KILLED_WHILE_WRITING = """
import os, signal, sys
from contextlib import ExitStack
from pathlib import Path
from megatron.files import atomic_file, draft_for

with ExitStack() as stack:
    for folder in map(Path, sys.argv[1:]):
        stack.enter_context(atomic_file(folder / "file")).write(b"half")
        draft = stack.enter_context(draft_for(folder / "folder"))
        draft.mkdir()
        (draft / "weights").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def leave_drafts(*folders):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, *folders], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert all(len(drafts_in(folder)) >= 2 for folder in folders)


def drafts_in(folder):
    return sorted(folder.rglob("*.partial"))


def test_commands_clear_what_killed_ones_left(tmp_path):
    for step in (1, 2):
        native_checkpoint(tmp_path / "run", step=step)
    out = tmp_path / "out"
    leave_drafts(out, out / "hf", out / "mean", out / "data", out / "tokenizer")
    (out / "hf" / "notes.txt").write_text("mine")
    (earlier := out / "hf" / ".unfinished-export-0123abcd").mkdir()
    (earlier / "model.safetensors").write_text("half")
    load_strictly(export(tmp_path / "run", out / "hf"))
    steps = [str(tmp_path / "run" / f"global_step{step}") for step in (1, 2)]
    assert main(["average", *steps, "--output", str(out / "mean")]) == 0
    (tmp_path / "a.txt").write_text(AUSTEN.read_text()[:2000])
    assert preprocess(tmp_path / "a.txt", out / "data" / "a") == 0
    flags = ["--input", tmp_path / "a.txt", "--output", out / "tokenizer", "--vocab-size", 260]
    assert main(["train-tokenizer", *map(str, flags)]) == 0
    assert not drafts_in(out) and not earlier.exists()
    assert (out / "hf" / "notes.txt").read_text() == "mine"


def test_live_drafts_and_users_files_stay(tmp_path):
    for name in (".notes.partial", "a.0123abcd.partial"):
        (tmp_path / name).write_text("mine")
    with files.atomic_file(tmp_path / "a") as first:
        first.write(b"first")
        with files.atomic_file(tmp_path / "a") as second:
            second.write(b"second")
    assert (tmp_path / "a").read_text() == "first"
    assert len(drafts_in(tmp_path)) == 2


def test_another_machines_draft_stays_until_it_is_idle(tmp_path, monkeypatch):
    leave_drafts(tmp_path)
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    long_ago = time.time() - 2 * 3600
    for draft in drafts_in(tmp_path):
        os.utime(draft, (long_ago, long_ago))
    files.remove_abandoned_drafts(tmp_path)
    [folder] = drafts_in(tmp_path)  # the file in it is fresh
    os.utime(folder / "weights", (long_ago, long_ago))
    files.remove_abandoned_drafts(tmp_path)
    assert not drafts_in(tmp_path)


def test_an_export_takes_over_from_another_machine(tmp_path, monkeypatch):
    native_checkpoint(tmp_path / "run")
    leave_drafts(tmp_path / "out")
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    export(tmp_path / "run", tmp_path / "out" / "folder")
    assert [draft.is_file() for draft in drafts_in(tmp_path / "out")] == [True]


def test_a_models_tokenizer_is_replaced_only_by_name(tmp_path, refused):
    before = (word_tokenizer(tmp_path / "model") / "tokenizer.json").read_bytes()
    (tmp_path / "a.txt").write_text(AUSTEN.read_text()[:2000])
    command = ["train-tokenizer", "--input", str(tmp_path / "a.txt"), "--vocab-size", "260", "--output"]
    assert "name that file" in refused(*command, tmp_path / "model")
    assert (tmp_path / "model" / "tokenizer.json").read_bytes() == before
    assert main([*command, str(tmp_path / "model" / "tokenizer.json")]) == 0
    assert (tmp_path / "model" / "tokenizer.json").read_bytes() != before


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_export_does_not_join_a_strangers_adapter(name, tmp_path, refused):
    native_checkpoint(tmp_path / "run")
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / name).write_text("{}")
    assert name in refused("export", "--model", tmp_path / "run", "--output_dir", tmp_path / "hf")

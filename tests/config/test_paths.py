"""Variables in paths, in keys and in flags."""

import shutil

import pytest

from megatron.config.schema.run import PATH_KEYS
from megatron.messages import UserError
from megatron.paths import local_name
from megatron.plan.settings import settings_for
from megatron.run.cli import main
from tests.support.runs import AUSTEN, metric, write_config


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    (tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def test_every_path_key_is_filled_in_or_refused_by_name(scratch, monkeypatch):
    for key in PATH_KEYS:
        listed = key.endswith("_paths")
        override = f"{key}=['${{SCRATCH}}/a']" if listed else f"{key}=$SCRATCH/a"
        monkeypatch.setenv("SCRATCH", str(scratch))
        assert settings_for("train", [], [override]).values[key] == ([f"{scratch}/a"] if listed else f"{scratch}/a")
        monkeypatch.setenv("SCRATCH", "")
        with pytest.raises(UserError, match=f"`{key}`: .* SCRATCH, which is not set"):
            settings_for("train", [], [override])


def test_flags_are_filled_in(scratch, tmp_path):
    (scratch / "text.txt").write_text(AUSTEN.read_text()[:2000])
    (scratch / "a.yml").write_text("extends: tiny\n")
    flags = ["--tokenizer-type", "CharLevelTokenizer", "--text-split", "line", "--workers", "1"]
    assert main(["preprocess", "--input", "$SCRATCH/text.txt", "--output-prefix", "$SCRATCH/a", *flags]) == 0
    assert main(["merge", "--input", "$SCRATCH/a_text_document", "--output-prefix", "$SCRATCH/b"]) == 0
    for command in (["count", "$SCRATCH/b"], ["inspect", "$SCRATCH/b"], ["check", "$SCRATCH/a.yml"]):
        assert main(command) == 0, command
    assert main(["check", "-d", "$SCRATCH", "a.yml"]) == 0
    assert not list((tmp_path / "here").iterdir())


def test_a_name_that_really_has_a_dollar_is_kept(scratch, tmp_path, monkeypatch):
    for folder in ("share$data", "$SCRATCH"):
        (tmp_path / "here" / folder).mkdir()
    (tmp_path / "here" / "$SCRATCH" / "old.idx").touch()
    for name in ("share$data/new", "$SCRATCH/old", "$SCRATCH/*.idx", "costs $5", "a$"):
        assert local_name(name) == name
    assert local_name("$SCRATCH/new") == f"{scratch}/new"
    with pytest.raises(UserError, match="only \\$NAME and"):
        local_name("${NOPE:-/tmp}/run")
    with pytest.raises(UserError, match="export NOPE='\\$NOPE'"):
        local_name("$NOPE/run")
    monkeypatch.setenv("NOPE", "$NOPE")
    assert local_name("$NOPE/run") == "$NOPE/run"


def test_a_half_done_run_in_a_folder_really_named_so_goes_on(scratch, tmp_path, monkeypatch, refused):
    config = str(write_config(tmp_path / "run", save="$SCRATCH/run", train_iters=3, exit_interval=1))
    literal = tmp_path / "here" / "$SCRATCH" / "run"
    literal.mkdir(parents=True)  # a start that saved nothing is no run
    assert settings_for("train", [config]).values["save"] == f"{scratch}/run"

    for value in ("$SCRATCH", str(scratch), ""):
        monkeypatch.setenv("SCRATCH", value)
        assert main(["train", config]) == 0
    assert list(metric(literal, "train/loss")) == [1, 2, 3] and not list(scratch.iterdir())

    monkeypatch.setenv("SCRATCH", str(scratch))
    shutil.copytree(literal, scratch / "run")
    assert "Move one away" in refused("train", config)


def test_a_second_key_in_a_path_is_refused_and_a_folder_named_after_keys_is_not(scratch):
    with pytest.raises(UserError, match="give it a --set of its own"):
        settings_for("train", [], ["save=runs/a,seed=5"])
    for folder in ("runs/a,seed=5/", "runs/lr=0.1,seed=5"):
        assert settings_for("train", [], [f"save={folder}"]).notices == ()

"""`deepy sweep`."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.checkpoint.opening import open_model
from megatron.run.cli import main
from megatron.studies.sweep import Point, parse_axis
from megatron.train import job
from tests.support.runs import AUSTEN, ROOT, assert_same_run, metric, train, write_config
from tests.support.tuning import save_chat_model, write_preference_data

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHAPES = "hidden_size,num_attention_heads=[16,2],[32,4]"


@pytest.fixture
def sweep(tmp_path):
    config = write_config(tmp_path / "unused", train_iters=3, train_batch_size=2, max_nonfinite_steps=1)
    return lambda *flags: main(["sweep", str(config), "--output", str(tmp_path / "sweep"), *flags])


def test_a_stopped_sweep_goes_on_and_ranks_its_runs(sweep, tmp_path, capsys):
    folder, grid = tmp_path / "sweep", ["--grid", SHAPES, "--grid", "lr=1e-3,1e-2,1e18"]
    assert sweep("--grid", SHAPES, "--grid", "lr=1e-2", "--set", "exit_interval=2") == 0
    assert "stopped in run 1 of 2" in capsys.readouterr().out and len(list(folder.glob("*=*"))) == 1
    assert sweep(*grid) == 0
    with (folder / "sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["lr"] for row in rows[:2]] == ["0.01", "0.01"]
    assert [row["valid/loss"] for row in rows[4:]] == ["failed"] * 2
    losses = [metric(folder / row["run"], "valid/loss")[3] for row in rows[:4]]
    assert [float(row["valid/loss"]) for row in rows[:4]] == pytest.approx(sorted(losses), rel=1e-5)
    alone = {"optimizer": {"params": {"lr": 0.01, "betas": [0.9, 0.95]}}, "train_iters": 3, "train_batch_size": 2}
    assert_same_run(folder / "hidden_size=32,lr=0.01,num_attention_heads=4", train(tmp_path / "alone", **alone))
    assert (folder / "sweep.png").exists() and not (tmp_path / "unused").exists()

    assert "give it a --set of its own" not in capsys.readouterr().err
    assert sweep("--grid", "lr=1e-3,1e-2", "--grid", SHAPES) == 0
    assert capsys.readouterr().out.count("has already run") == 4
    assert sweep(*grid, "--set", "weight_decay=0") == 1
    assert "other settings: weight_decay 0.1 -> 0.0" in capsys.readouterr().err


def table(path):
    with path.open() as file:
        return {row["run"]: float(row["valid/loss"]) for row in csv.DictReader(file)}


def test_no_change_of_keys_data_or_model_reaches_a_sweep_that_has_begun(tmp_path, refused):
    short = {"train_iters": 1, "train_batch_size": 2}
    base, other = train(tmp_path / "base", **short), train(tmp_path / "other", **short, seed=1)
    texts = {split: tmp_path / f"{split}.txt" for split in ("train", "valid")}
    for number, path in enumerate(texts.values()):
        path.write_bytes(AUSTEN.read_bytes()[3000 * number : 3000 * (number + 1)])
    keys = short | {f"{split}_data_paths": [path] for split, path in texts.items()} | {"data_path": None, "split": None}
    config = write_config(tmp_path / "unused", **keys, load=base, finetune=True, allow_data_change=True)
    command = ["sweep", str(config), "--output", str(tmp_path / "sweep"), "--grid"]
    assert main([*command, "seed=1"]) == 0

    changes = [f"load={other}", "init_method_std=0.1", "precision=bfloat16", "eval_iters=2", "z_loss=0.1", "lr=null"]
    for change in changes:
        assert change.partition("=")[0] in refused(*command, "seed=1,2", "--set", change)
    for split, words in {"train": "training data", "valid": "validation data"}.items():
        before = texts[split].read_bytes()
        texts[split].write_bytes(before.replace(b"e", b"a", 1))
        assert words in refused(*command, "seed=1,2")
        texts[split].write_bytes(before)
    base.rename(tmp_path / "moved")
    shutil.copytree(other, base)
    assert "the model in `load`" in refused(*command, "seed=2")
    assert not (tmp_path / "sweep" / "seed=2").exists()
    shutil.rmtree(base)
    assert main([*command, "seed=1"]) == 0  # a finished sweep needs no model
    shutil.copytree(tmp_path / "moved", base)
    assert main([*command, "seed=1,2", "--set", "log_interval=5", "--set", "checkpoint_factor=7"]) == 0


@pytest.mark.extended
@pytest.mark.parametrize("objective", ["normal", "dpo", "kto", "rm"])
def test_a_sweep_that_tunes_a_model_opens_again(objective, tmp_path, capsys):
    """Its points take many defaults from the model, the data and the objective, and none is taken for a change."""
    keys = write_preference_data(tmp_path, save_chat_model(tmp_path / "base", num_key_value_heads=2))[objective]
    keys |= {"optimizer": None, "pack_impl": None, "lora_dropout": 0.1, "split": "2,1", "eval_iters": 1}
    keys |= {"precompute_model_name": "start"} if objective == "dpo" else {}
    config = str(write_config(tmp_path / "unused", **keys))
    assert objective != "dpo" or main(["generate", config, "--set=text_gen_type=precompute"]) == 0
    command = ["sweep", config, "--output", str(tmp_path / "sweep"), "--grid", "lora_rank=null,2"]
    assert main([*command, "--set=exit_interval=1"]) == main(command) == 0
    capsys.readouterr()
    assert main(command) == 0
    assert capsys.readouterr().out.count("has already run") == len(table(tmp_path / "sweep" / "sweep.csv")) == 2


def test_a_config_that_changes_between_two_points_gives_no_table(sweep, tmp_path, capsys):
    def train_and_edit(*arguments, train=job.train):
        status = train(*arguments)
        write_config(tmp_path / "unused", train_iters=3, train_batch_size=2, weight_decay=0.3)
        return status

    with mock.patch.object(job, "train", train_and_edit):
        assert sweep("--grid", "seed=1,2") == 1
    assert "weight_decay" in capsys.readouterr().err and not (tmp_path / "sweep" / "sweep.csv").exists()


def test_points_start_anew_where_load_repeats_save(tmp_path):
    keys = {"train_iters": 2, "train_batch_size": 2}
    old = train(tmp_path / "old", **keys, load=tmp_path / "old", exit_interval=1)
    config = write_config(old, **keys, load=old)
    assert main(["sweep", str(config), "--output", str(tmp_path / "sweep"), "--grid", "seed=5"]) == 0
    assert_same_run(tmp_path / "sweep" / "seed=5", train(tmp_path / "alone", **keys, seed=5))


def test_a_second_sweep_on_the_folder_is_refused(sweep, tmp_path, capsys):
    hold = "import pathlib, sys\nfrom megatron.plan.save_folder import lock_save_folder\n"
    hold += "with lock_save_folder(pathlib.Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / "sweep"], **pipes) as first:
        first.stdout.readline()
        assert sweep("--grid", "seed=1") == 1
    assert "its own --output" in capsys.readouterr().err and not list(tmp_path.glob("sweep/s*"))


@pytest.mark.parametrize("record", [None, "sweep_v1.json"])
def test_a_stored_sweep_goes_on_as_it_began(record, tmp_path, monkeypatch):
    """One point is finished, one half done and one not begun. The config names no rate, which was then 1e-3."""
    shutil.copytree(FIXTURES / "sweep_v0", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "checkpoint-v1" / "run", tmp_path / "base")
    shutil.copy(FIXTURES / "checkpoint-v1" / "text.txt", tmp_path)
    if record:
        shutil.copy(FIXTURES / record, tmp_path / "sweep" / "sweep.json")
    monkeypatch.chdir(tmp_path)
    command = ["sweep", "sweep.yml", "--output", "sweep", "--grid", "warmup=0", "--grid"]
    assert main([*command, "seed=2"]) == 0
    assert main([*command, "seed=1,2,3"]) == 0
    assert table(tmp_path / "sweep" / "sweep.csv") == pytest.approx(table(tmp_path / "finished.csv"), abs=2e-5)
    assert main([*command, "seed=1,2,3", "--set", "lr=1e-5"]) == 1
    if not record:
        (source,) = open_model(tmp_path / "sweep" / "seed=3,warmup=0").progress.data_position["sources"]
        assert source["version"] == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--grid", "lr"], "write it as key=value,value"),
        (["--grid", "lr=1,1"], "a value twice"),
        (["--grid", "a,b=1,2"], "lists of 2 values"),
        (["--grid", "lr=1", "--grid", "optimizer.params.lr=2"], "in the grid twice"),
        (["--grid", "lr=1", "--set", "optimizer.params.lr=2"], "in --grid and in --set"),
        (["--grid", "hidden_size=32,33"], "at hidden_size=33: "),
    ],
)
def test_mistakes_are_found_before_any_run(sweep, tmp_path, capsys, flags, words):
    assert sweep(*flags) == 1
    assert words in capsys.readouterr().err and not (tmp_path / "sweep").exists()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text("ab/. ,=", min_size=1, max_size=150), min_size=1, max_size=4, unique=True))
def test_each_value_gets_a_folder_of_its_own(texts):
    axis = parse_axis("key=" + ",".join(map(json.dumps, texts)))
    names = {Point(values).name for values in axis}
    assert [values["key"] for values in axis] == texts and len(names) == len(texts)
    assert not any("/" in name or len(name) > 255 for name in names)

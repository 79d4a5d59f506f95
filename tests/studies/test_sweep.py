"""`deepy sweep`."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.run.cli import main
from megatron.studies.grid import Point, parse_axis
from tests.support.runs import assert_same_run, metric, train, write_config

SHAPES = "hidden_size,num_attention_heads=[16,2],[32,4]"


@pytest.fixture
def sweep(tmp_path):
    config = write_config(tmp_path / "unused", train_iters=3, train_batch_size=2, max_nonfinite_steps=1)
    return lambda *flags: main(["sweep", str(config), "--output", str(tmp_path / "sweep"), *flags])


def test_a_stopped_sweep_goes_on_and_ranks_its_runs(sweep, tmp_path, capsys):
    folder, grid = tmp_path / "sweep", ["--grid", SHAPES, "--grid", "lr=1e-3,1e-2,1e18"]
    assert sweep("--grid", SHAPES, "--grid", "lr=1e-2", "--set", "exit_interval=2") == 0
    assert "stopped in run 1 of 2" in capsys.readouterr().out and len(list(folder.iterdir())) == 1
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

    capsys.readouterr()
    assert sweep("--grid", "lr=1e-3,1e-2", "--grid", SHAPES) == 0
    assert capsys.readouterr().out.count("has already run") == 4
    assert sweep(*grid, "--set", "weight_decay=0") == 1
    assert "other settings: weight_decay 0.1 -> 0.0" in capsys.readouterr().err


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

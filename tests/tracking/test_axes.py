"""Curves against tokens and time, and smoothing."""

import math

import pandas as pd
import pytest

from megatron.messages import UserError
from megatron.run.cli import main
from megatron.tracking.plot import convert_axis, smooth_curve
from tests.support.runs import train

CURVES = {
    "train/tokens": {110: 1100, 120: 1300},
    "train/step_seconds": {110: 2.0, 120: 0.5},
    "valid/loss": {100: 5.0, 115: 4.0, 122: 3.0},
}


def test_steps_between_and_beyond_the_records_are_interpolated_and_extrapolated():
    assert convert_axis("tokens", CURVES, "run", 100)["valid/loss"] == {1000: 5, 1200: 4, 1340: 3}
    assert convert_axis("time", CURVES, "run", 100)["valid/loss"] == {0: 5, 22.5: 4, 26: 3}
    with pytest.raises(UserError, match="has not recorded train/step_seconds"):
        convert_axis("time", {"train/loss": {1: 1.0}}, "run")


def test_smoothing_is_that_of_pandas_and_keeps_gaps():
    values = [5.0, 3.0, math.nan, 4.0, 1.0]
    expected = pd.Series(values).ewm(alpha=0.1, ignore_na=True).mean().where(pd.notna(values))
    assert list(smooth_curve(dict(enumerate(values)), 0.9).values()) == pytest.approx(list(expected), nan_ok=True)


def test_a_real_run_is_drawn_on_each_axis(tmp_path):
    run = train(tmp_path / "run", train_iters=2)
    for axis, label in {"tokens": "tokens", "time": "seconds of training"}.items():
        assert main(["plot", str(run), "--x", axis, "--smooth", "0.5", "-o", str(tmp_path / "plot.svg")]) == 0
        assert f"<!-- {label} -->" in (tmp_path / "plot.svg").read_text()

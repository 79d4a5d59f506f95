"""Training goes on from GPT-NeoX's checkpoints as GPT-NeoX itself did."""

import json

import pytest
import torch

from megatron.config.schema.training import ScheduleConfig, learning_rate
from megatron.run.cli import main
from tests.support.runs import metric, release_process_groups, tensors


@pytest.mark.parametrize("start", [0, 10])
def test_training_follows_the_reference(neox_reference, tmp_path, monkeypatch, start):
    monkeypatch.chdir(neox_reference)
    keys = [f"save={tmp_path}", "load=trajectory/checkpoints", f"iteration={start}", "eval_moving_window=true"]
    assert main(["train", "trajectory/config.yml", *(f"--set={key}" for key in keys)]) == 0
    release_process_groups()
    with open("trajectory/trajectory.json") as file:
        reference = json.load(file)
    for ours, theirs in [("train/loss", "loss"), ("train/grad_norm", "grad_norm"), ("train/lr", "lr_used")]:
        expected = {step["step"]: step[theirs] for step in reference["steps"][start:]}
        assert metric(tmp_path, ours) == pytest.approx(expected, abs=1e-5)
    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    held_out = [record[name] for record in records for name in ("valid/loss", "test/loss") if name in record]
    assert held_out == pytest.approx([one["loss"] for one in reference["evals"] if one["after_step"] > start], abs=1e-5)
    expected = tensors("trajectory/checkpoints", iteration=20)
    for name, ours in tensors(tmp_path).items():
        # Part of this bias has no gradient, so Adam amplifies rounding noise there.
        torch.testing.assert_close(ours, expected[name], atol=5e-3 if "qkv.bias" in name else 1e-4, rtol=0)


def test_schedules_match_the_reference_but_for_its_defects(neox_reference):
    cases = json.loads((neox_reference / "lr_schedules.json").read_text())["cases"]
    assert len(cases) == 12
    for case in cases:
        keys = dict(case["config"])
        peak, steps = keys.pop("lr"), keys.pop("train_iters")
        schedule = ScheduleConfig(**keys)
        end = schedule.lr_decay_iters or int(steps * (schedule.lr_decay_fraction or 1))
        # GPT-NeoX's rate goes on changing after decay has ended, and can start above the peak.
        expected = [min(case["lr"][min(step, end)], peak) for step in range(len(case["lr"]))]
        rates = [learning_rate(schedule, peak, steps, step) for step in range(len(expected))]
        assert rates == pytest.approx(expected, rel=1e-12), case["config"]


def test_cosine_reaches_its_floor_at_the_end_and_stays_there():
    schedule = ScheduleConfig(lr_decay_style="cosine", warmup=0.1, min_lr=1e-4)
    rates = [learning_rate(schedule, 1e-3, 100, step) for step in (0, 5, 10, 40, 55, 100, 150)]
    assert rates == pytest.approx([1e-4, 5e-4, 1e-3, 7.75e-4, 5.5e-4, 1e-4, 1e-4])


def test_warmup_stable_decay():
    schedule = ScheduleConfig(lr_decay_style="wsd", warmup=0.1, min_lr=0.2, wsd_decay_fraction=0.4)
    rates = [learning_rate(schedule, 1.0, 100, step) for step in (5, 10, 35, 60, 70, 100, 130)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 0.8, 0.2, 0.2])

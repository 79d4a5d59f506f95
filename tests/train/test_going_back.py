"""A run that diverges or goes back keeps the checkpoints that matter, and a restart never undoes work."""

import math

import pytest
import torch

from megatron import api
from megatron.checkpoint.format import saved_steps
from megatron.run.cli import main
from tests.support.runs import metric, poisoning, tensors, train, train_status, write_config

KEYS = {"train_batch_size": 2, "train_iters": 8, "checkpoint_factor": 1, "keep_last_n_checkpoints": 1}


def at_rate(lr, **params):
    return {"optimizer": {"type": "Adam", "params": {"lr": lr, "betas": [0.9, 0.95], **params}}}


def trained_steps(output):
    return [int(line.split()[1].partition("/")[0]) for line in output.splitlines() if "| loss" in line]


@pytest.mark.parametrize(
    "keys",
    [
        at_rate(1e12),
        at_rate(3.0),
        at_rate(1e12) | {"train_iters": 3},
        at_rate(1e12) | {"max_nonfinite_steps": 2},
        at_rate(1e12) | {"exit_interval": 1},
        at_rate(1e12) | {"precision": "fp16", "fp16_on_cpu": True, "fp16": {"initial_scale_power": 4}},
    ],
    ids=["not finite", "finite", "in the last step", "a streak", "in short jobs", "fp16"],
)
def test_a_run_that_diverges_fails_and_keeps_its_last_healthy_checkpoint(tmp_path, capsys, keys):
    run = train(tmp_path / "run", **KEYS, exit_interval=2)
    for _ in range(2):
        assert train_status(run, **KEYS | keys, override_lr_scheduler=True) == 1
        output = capsys.readouterr()
        assert "have diverged" in output.err
        assert "--set iteration=2" in output.err
        assert "test loss" not in output.out
        assert saved_steps(run)[:-1] == [2]
    assert math.isfinite(metric(train(run, **KEYS, iteration=2), "test/loss")[8])


def test_diverged_weights_are_exported_only_on_request(tmp_path, capsys):
    run = train(tmp_path / "run", **KEYS, exit_interval=2)
    assert train_status(run, **KEYS | at_rate(1e12), override_lr_scheduler=True) == 1
    capsys.readouterr()
    export = ["export", "--input_dir", str(run), "--output_dir", str(tmp_path / "hf")]
    assert main(export) == 1
    assert f"The last healthy checkpoint is {run / 'global_step2'}" in capsys.readouterr().err
    assert not (tmp_path / "hf").exists()
    assert main([*export, "--iteration", "8"]) == 0
    assert train_status(tmp_path / "tuned", **KEYS, load=run, finetune=True) == 1
    assert saved_steps(tmp_path / "tuned") == []
    with pytest.raises(api.UserError, match="global_step2"):
        api.load(run)
    assert main(["generate", f"{run}.yml", "--set=maximum_tokens=1"]) == 1
    assert "Name the step" in capsys.readouterr().err.rpartition("error: ")[2]
    api.load(run / "global_step8")
    assert main(["inspect", str(run)]) == 0


def test_a_run_that_keeps_no_checkpoint_fails_too(tmp_path):
    config = write_config(tmp_path / "run", **KEYS | at_rate(1e12), eval_iters=0)
    assert main(["train", str(config), "--set", "save=null"]) == 1


def test_a_model_that_starts_far_from_guessing_has_not_diverged(tmp_path):
    run = train(tmp_path / "run", **KEYS, init_method_std=3.0)
    assert metric(run, "train/loss")[8] > 3 * math.log(512)
    assert saved_steps(run) == [8]


def test_no_save_prunes_during_a_streak(tmp_path):
    with poisoning(range(4, 9)):
        assert saved_steps(train(tmp_path / "run", **KEYS, exit_interval=5)) == [3, 4, 5]


def test_pruning_spares_extra_saves_also_after_the_key_is_gone(tmp_path):
    run = train(tmp_path / "run", **KEYS, extra_save_iters=[0, 2], exit_interval=4)
    assert saved_steps(train(run, **KEYS)) == [0, 2, 8]


def test_pruning_spares_what_was_there_when_the_run_went_back(tmp_path, capsys):
    run = train(tmp_path / "run", **KEYS | {"keep_last_n_checkpoints": None}, exit_interval=5)
    train(run, **KEYS | {"checkpoint_factor": 2}, iteration=2, skip_steps=[3], exit_interval=4)
    train(run, **KEYS | {"checkpoint_factor": 2})
    assert saved_steps(run) == [2, 3, 5, 8]
    assert (run / "global_step4.replaced1").is_dir()
    (run / "latest").unlink()
    train(run, **KEYS)
    assert "has no `latest` file, so its highest step is used: 8" in capsys.readouterr().err


def test_a_requeued_command_goes_back_only_once(tmp_path, capsys):
    keys = {**KEYS, "keep_last_n_checkpoints": None}
    run = train(tmp_path / "run", **keys)
    again = {**keys, "iteration": 2, "skip_steps": [4]}
    for changes, steps in [
        ({"exit_interval": 3}, [3]),
        ({"exit_interval": 6, "train_micro_batch_size_per_gpu": 1}, [5, 6]),
        ({"exit_interval": 3, **at_rate(0.001)}, [3]),
        ({"exit_interval": 3}, [3]),
        ({}, [5, 6, 7, 8]),
        ({}, []),
    ]:
        capsys.readouterr()
        train(run, **again | changes)
        assert trained_steps(capsys.readouterr().out) == steps
    unbroken = train(tmp_path / "unbroken", **keys, skip_steps=[4])
    torch.testing.assert_close(tensors(run), tensors(unbroken), atol=0, rtol=0)


@pytest.mark.parametrize("length", ["train_iters", "train_epochs"])
def test_a_longer_run_does_not_warm_up_again(tmp_path, capsys, length):
    (tmp_path / "text.txt").write_text("x" * 645 + "y" * 30)
    keys = {"train_batch_size": 2, "lr_decay_style": "constant", "data_path": tmp_path / "text.txt", "split": "1"}
    short, long = ({"train_iters": None, length: n * (10 if length == "train_iters" else 1)} for n in (1, 20))
    run = train(tmp_path / "run", **keys, **short)
    for stop in (12, 14):
        train(run, **keys, **long, exit_interval=stop)
    assert [metric(run, "train/lr")[step] for step in range(10, 15)] == [0.003] * 5
    train(run, **keys, **long, exit_interval=15, override_lr_scheduler=True)
    assert metric(run, "train/lr")[15] == pytest.approx(0.003 * 14 / 40)

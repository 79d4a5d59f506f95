"""A budget in tokens, warm-up in steps, and cooldowns."""

import pytest
import torch

from megatron import api
from tests.support.runs import AUSTEN, metric, tensors, train, train_status, write_config

STEP_TOKENS, PEAK = 12 * 32, 0.003
STABLE = {"lr_decay_style": "constant", "warmup": None, "warmup_iters": 2, "train_iters": 8, "checkpoint_factor": 4}


@pytest.fixture(scope="module")
def stable(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stable") / "run", **STABLE)


def test_tokens_are_counted_across_a_change_of_the_batch(tmp_path):
    keys = {"train_iters": None, "train_tokens": 5 * STEP_TOKENS + 1}
    assert api.check(write_config(tmp_path / "run", **keys))["steps"] == 6
    train(tmp_path / "run", **keys, exit_interval=2)
    tokens = metric(train(tmp_path / "run", **keys, train_batch_size=24), "train/tokens")
    assert tokens == {step: count * STEP_TOKENS for step, count in enumerate([1, 2, 4, 6], 1)}


def test_a_schedule_in_tokens_keeps_its_course_across_a_change_of_the_batch(tmp_path):
    keys = {"train_iters": None, "train_tokens": 10 * 2 * 32, "lr_decay_style": "linear", "warmup": 0}
    train(tmp_path / "run", **keys, train_batch_size=2, exit_interval=4)
    train(tmp_path / "run", **keys, train_batch_size=4, exit_interval=5)
    rates = metric(train(tmp_path / "run", **keys, train_batch_size=4), "train/lr")
    assert list(rates.values()) == pytest.approx([PEAK * (1 - tenths / 10) for tenths in (0, 1, 2, 3, 4, 6, 8)])


def test_warm_up_in_steps_equals_the_same_share(stable, tmp_path):
    share = train(tmp_path / "run", **STABLE | {"warmup": 0.25, "warmup_iters": None})
    assert metric(stable, "train/lr") == metric(share, "train/lr")
    assert metric(stable, "train/lr")[1] == PEAK / 2


def test_a_cooldown_is_the_run_that_was_planned_so(stable, tmp_path):
    planned = train(tmp_path / "planned", **STABLE | {"lr_decay_style": "wsd", "wsd_decay_fraction": 0.5}, min_lr=1e-3)
    keys = STABLE | {"load": stable, "iteration": 4, "cooldown_iters": 4, "min_lr": 1e-3, "train_iters": 99}
    train(tmp_path / "cooled", **keys, exit_interval=6)
    cooled = train(tmp_path / "cooled", **keys)
    assert metric(cooled, "train/lr") == pytest.approx({5: 0.003, 6: 0.0025, 7: 0.002, 8: 0.0015})
    torch.testing.assert_close(tensors(cooled), tensors(planned), atol=0, rtol=0)


def test_a_cooldown_starts_at_the_checkpoints_rate_on_other_data(tmp_path, capsys):
    run = train(tmp_path / "run", lr_decay_style="linear", warmup=0, exit_interval=3)
    (other := tmp_path / "other.txt").write_text(AUSTEN.read_text()[-20_000:])
    train(run, cooldown_iters=2, data_path=other, optimizer={"params": {"lr": 9.0, "betas": [0.9, 0.95]}})
    assert list(metric(run, "train/lr").values())[3:] == pytest.approx([PEAK / 2, PEAK / 4])
    assert "the training data has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "words"), [({"finetune": True}, "without `finetune`"), ({"min_lr": 1}, "cannot fall")]
)
def test_a_cooldown_that_cannot_be_is_refused(stable, tmp_path, capsys, keys, words):
    assert train_status(tmp_path / "run", load=stable, cooldown_iters=2, **keys) == 1
    assert words in capsys.readouterr().err


def test_a_finished_decay_is_not_advised_a_lower_floor(tmp_path, capsys):
    run = train(tmp_path / "run", lr_decay_style="linear", min_lr=0, train_iters=2, checkpoint_factor=1)
    assert train_status(tmp_path / "cool", load=run, min_lr=0, cooldown_iters=1) == 1
    assert "nothing to cool down" in capsys.readouterr().err
    train(tmp_path / "cool", load=run, min_lr=0, cooldown_iters=1, iteration=1)


def test_a_peak_below_the_files_floor_takes_the_floor_along(tmp_path):
    keys = {"min_lr": 3e-4, "lr_decay_style": "linear", "warmup": 0, "train_iters": 2, "train_batch_size": 2}
    config = write_config(tmp_path / "run", **keys)
    api.train(config, lr=1e-5, exit_interval=1)
    assert api.train(config, lr=1e-5)["train/lr"] == pytest.approx({1: 1e-5, 2: 5e-6})
    assert api.check(config, save=None, **{"optimizer.params.lr": 1e-5})["config"]["min_lr"] == 1e-6
    assert api.check(config, save=None, lr=1e-5, min_lr=3e-4)["config"]["min_lr"] == 3e-4

    # A half-done run keeps the floor that it began with.
    config = write_config(tmp_path / "begun", **keys)
    api.train(config, lr=1e-5, min_lr=3e-4, exit_interval=1)
    assert api.train(config, lr=1e-5)["train/lr"][2] == 3e-4

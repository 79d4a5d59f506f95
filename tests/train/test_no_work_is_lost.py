"""With default keys a crash costs little, and pruning never leaves a run with only worse checkpoints."""

import json
import random
import shutil
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from megatron.checkpoint.format import saved_steps
from megatron.checkpoint.opening import open_model
from megatron.plan.schedule import LRScheduler
from megatron.run.cli import main
from megatron.train import loop
from megatron.train.divergence import LossHistory
from megatron.train.loop import Trainer
from tests.support.layouts import layout_keys
from tests.support.ranks import train_in_turn
from tests.support.runs import AUSTEN, assert_same_run, metric, tensors, train, train_status, write_config
from tests.support.tuning import save_chat_model, write_preference_data

SMALL = {"train_batch_size": 2, "train_iters": 6, "num_layers": 1, "hidden_dropout": 0.1}


class Crash(BaseException):
    pass


@contextmanager
def before_step(step, action):
    train_step = Trainer._train_step

    def acting(trainer, data):
        trainer.saver.wait()
        if trainer.step == step:
            action()
        train_step(trainer, data)

    with mock.patch.object(Trainer, "_train_step", acting):
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("lost") / "unbroken", **SMALL)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("keys", "at_the_crash", "at_the_end"),
    [
        ({}, [4], [6]),
        ({"no_save_optim": True}, [4], [6]),
        ({"checkpoint_factor": 3}, [3, 4], [3, 6]),
        ({"checkpoint_factor": 2, "keep_last_n_checkpoints": 2}, [2, 4], [4, 6]),
    ],
    ids=str,
)
def test_a_crash_goes_on_from_a_timed_save_that_leaves_nothing_behind(
    tmp_path, unbroken, monkeypatch, keys, at_the_crash, at_the_end
):
    monkeypatch.setattr(loop, "AUTOSAVE_SECONDS", (0, 0))
    with before_step(5, mock.Mock(side_effect=Crash)), pytest.raises(Crash):
        train(tmp_path / "run", **SMALL, **keys)
    assert saved_steps(tmp_path / "run") == at_the_crash
    with before_step(None, None):
        assert_same_run(train(tmp_path / "run", **SMALL, **keys), unbroken)
    assert saved_steps(tmp_path / "run") == at_the_end


def test_a_timed_save_never_takes_the_room_of_the_last_one(tmp_path, unbroken, monkeypatch, capsys):
    size = sum(path.stat().st_size for path in unbroken.rglob("*.safetensors"))
    monkeypatch.setattr(loop, "AUTOSAVE_SECONDS", (0, 0))
    for room, saves in ((1.5, 1), (2.5, 3)):
        monkeypatch.setattr(shutil, "disk_usage", mock.Mock(return_value=mock.Mock(total=9 * size, free=room * size)))
        train(tmp_path / str(room), **SMALL | {"train_iters": 3}, checkpoint_in_background=False)
        assert capsys.readouterr().out.count("\nsaved ") == saves


def test_timed_saves_begin_after_a_minute_and_thin_out(monkeypatch):
    now = mock.Mock(return_value=0)
    monkeypatch.setattr(loop, "time", mock.Mock(monotonic=now))
    clock = loop.AutosaveClock()
    saves = []
    for minute in range(100):
        now.return_value = 60 * minute
        if clock.is_due():
            clock.record_save()
            saves.append(minute)
    assert saves == [1, 2, 4, 8, 16, 32, 62, 92]


def test_ctrl_c_saves_and_a_second_one_does_not_wait(tmp_path, unbroken, ctrl_c):
    with before_step(2, ctrl_c):
        assert train_status(tmp_path / "run", **SMALL) == 130
    with before_step(4, lambda: (ctrl_c(), ctrl_c())):
        assert train_status(tmp_path / "run", **SMALL) == 130
    assert saved_steps(tmp_path / "run") == [2]
    assert_same_run(train(tmp_path / "run", **SMALL), unbroken)


@pytest.mark.parametrize("keys", [{}, {"checkpoint_factor": 2}], ids=str)
def test_a_run_that_is_stopped_saves_its_optimizer_under_no_save_optim(tmp_path, unbroken, ctrl_c, keys):
    keys = SMALL | keys | {"no_save_optim": True}
    with before_step(2, ctrl_c):
        assert train_status(tmp_path / "run", **keys) == 130
    train(tmp_path / "run", **keys, exit_interval=4)
    assert_same_run(train(tmp_path / "run", **keys), unbroken)
    assert not open_model(tmp_path / "run").has("embed.weight", "exp_avg")


def test_a_run_without_save_gets_a_folder_unless_it_says_null(tmp_path, unbroken, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command = ["train", str(write_config(tmp_path / "run", **SMALL, save=None, exit_interval=3))]
    assert main([*command, "--set", "save=null"]) == 0
    assert not (tmp_path / "runs").exists()
    assert main(command) == 0
    advice = capsys.readouterr().out.rpartition("add: ")[2].split()
    assert main([*command, *advice]) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    assert_same_run(folder, unbroken)


def history_of(losses):
    history = LossHistory()
    for step, loss in enumerate(losses):
        history.add(loss, step)
    return history


@pytest.mark.parametrize("noise", [0.0, 0.02, 0.3])
def test_noise_is_no_rise_and_a_slow_climb_is_one(noise):
    generator = random.Random(0)
    history = LossHistory()
    for step in range(1, 3000):
        loss = 2 + 8 / step + generator.gauss(0, noise)
        assert not history.has_risen(loss)
        history.add(loss, step)
    for step in range(2000):
        history.add(2 + step / 5000 + generator.gauss(0, noise), step)
    assert history.has_risen(2.4) and not history.suspected_collapse(2.4)


@pytest.mark.parametrize(("first", "low", "last"), [(6.2, 0.49, 3.18), (0.69, 0.1, 0.69), (-1, -5, -2), (11, 2.5, 7)])
def test_a_collapse_is_suspected_on_any_scale(first, low, last):
    assert history_of([first, *[low] * 30, *[last] * 10]).suspected_collapse(last)
    assert not history_of([first, *[low] * 30, last, *[low] * 9]).suspected_collapse(low)


def test_a_lucky_first_step_among_noisy_ones_is_no_measure_of_a_collapse():
    generator = random.Random(0)
    answers = [generator.uniform(0.1, 1.3) for _ in range(60)]  # one guessed token a step
    assert not history_of([0.1, *answers]).suspected_collapse(1.3)
    assert history_of([0.49, 5.0, 2.5, 6.0, 3.0]).suspected_collapse(3.18)


@pytest.fixture
def learnt(tmp_path):
    """The keys of a run that soon knows its text by heart."""
    (tmp_path / "text.txt").write_text("abcdefgh" * 2000)
    keys = {
        **SMALL,
        "data_path": tmp_path / "text.txt",
        "split": "1",
        "hidden_dropout": 0,
        "lr_decay_style": "constant",
    }
    keys |= {"warmup": 0, "train_iters": 60, "optimizer": {"params": {"lr": 0.02}}}
    return keys | {"checkpoint_factor": 5, "keep_last_n_checkpoints": 1}


@contextmanager
def harming(first_step, harm=None, rate=0.0):
    """From that step on, `harm` acts before each step, which has this rate. One below 0 climbs the loss."""
    train_step = Trainer._train_step

    def harmed(trainer, data):
        if trainer.step < first_step:
            return train_step(trainer, data)
        if harm:
            harm(trainer, data)
        with mock.patch.object(LRScheduler, "at", return_value=rate):
            return train_step(trainer, data)

    with mock.patch.object(Trainer, "_train_step", harmed):
        yield


def shrink(trainer, factor):
    for fragment in trainer.engine.state.fragments():
        fragment.tensors["weights"].mul_(factor)


def test_a_collapse_below_a_uniform_guess_fails_the_run_and_keeps_the_good_checkpoint(tmp_path, learnt, capsys):
    run = train(tmp_path / "run", **learnt, exit_interval=45)
    with harming(46, lambda trainer, data: shrink(trainer, 0.3 if trainer.step == 46 else 1)):
        assert train_status(run, **learnt) == 1
    losses = metric(run, "train/loss")
    assert losses[45] < 0.5 and 2 < losses[60] < 6.3
    output = capsys.readouterr()
    assert "the loss jumped from about" in output.out and "between steps 45 and 46" in output.out
    assert "--set iteration=45" in output.err
    assert saved_steps(run) == [45, 60]
    # Other data gives the losses another scale, on which the collapse would not show.
    other = {"data_path": AUSTEN, "allow_data_change": True, "train_iters": 62}
    assert saved_steps(train(run, **learnt | other)) == [45, 62]


@pytest.mark.parametrize("objective", ["normal", "examples.focal_loss:FocalLoss"])
def test_a_slow_rise_keeps_a_checkpoint_from_before_it(tmp_path, learnt, objective):
    with harming(51, lambda trainer, data: shrink(trainer, 0.98)):
        run = train(tmp_path / "run", **learnt | {"train_impl": objective, "train_iters": 75})
    good, last = saved_steps(run)
    losses = metric(run, "train/loss")
    assert last == 75 and losses[good] < 0.2 and losses[last] > 0.4


@pytest.mark.extended
@pytest.mark.parametrize("objective", ["dpo", "kto", "rm"])
def test_a_collapse_under_preferences_keeps_the_good_checkpoint(tmp_path, objective):
    keys = write_preference_data(tmp_path, save_chat_model(tmp_path / "base"))[objective]
    keys |= {"optimizer": {"params": {"lr": 0.003}}, "train_iters": 60, "extra_save_iters": None}
    with harming(46, lambda trainer, data: shrink(trainer, -0.5 if trainer.step == 46 else 1)):
        assert train_status(tmp_path / "run", **keys, checkpoint_factor=5, keep_last_n_checkpoints=1) == 1
    assert saved_steps(tmp_path / "run") == [45, 60]


def test_a_collapse_under_a_custom_objective_fails_the_run(tmp_path, learnt, capsys):
    keys = learnt | {"train_impl": "examples.focal_loss:FocalLoss", "train_iters": 50}
    with harming(46, lambda trainer, data: shrink(trainer, 0.3 if trainer.step == 46 else 1)):
        assert train_status(tmp_path / "run", **keys) == 1
    assert "--set iteration=45" in capsys.readouterr().err


def test_a_curriculum_that_reaches_harder_tokens_is_no_collapse(tmp_path, learnt):
    generator = random.Random(0)
    texts = ["aaaaaaaaaa" + "".join(generator.choices("bcdefghijklmnopqrstuvwxyz", k=21)) for _ in range(200)]
    (tmp_path / "text.txt").write_text("\n\n".join(texts))
    lengths = {"schedule_type": "fixed_discrete", "schedule_config": {"difficulty": [8, 32], "max_step": [30]}}
    keys = {"pack_impl": "unpacked", "train_iters": 42, "curriculum_learning": {"enabled": True, **lengths}}
    losses = metric(train(tmp_path / "run", **learnt | keys), "train/loss")
    assert losses[30] < 0.1 and losses[42] > 2


def test_harder_data_is_no_collapse(tmp_path, learnt):
    with harming(41, lambda trainer, data: data.batches[0].labels.fill_(ord("z"))):
        run = train(tmp_path / "run", **learnt | {"train_iters": 44})
    assert metric(run, "train/loss")[44] > 5 and not open_model(run).progress.diverged


BEST = {**SMALL, "hidden_dropout": 0, "eval_interval": 1, "keep_last_n_checkpoints": 1, "train_iters": 8, "warmup": 0}
BEST |= {"keep_best_checkpoint": "valid/loss", "checkpoint_factor": 1, "lr_decay_style": "constant"}


@pytest.fixture(scope="module")
def past_its_best(tmp_path_factory):
    run = tmp_path_factory.mktemp("best") / "run"
    with harming(4, rate=-0.001):
        train(run, **BEST, exit_interval=6)
    assert saved_steps(run) == [3, 6]
    return run


@pytest.mark.parametrize(
    "keys",
    [
        {"train_batch_size": 4},
        {"eval_iters": 3},
        {"precision": "bfloat16"},
        {"keep_best_checkpoint": "valid/bits_per_byte"},
        {"zero_optimization": {"stage": 3}, "train_batch_size": 4},
    ],
    ids=str,
)
def test_the_best_checkpoint_is_measured_again_when_validation_changes(past_its_best, tmp_path, keys):
    run, plain = (shutil.copytree(past_its_best, tmp_path / name) for name in ("run", "plain"))
    with harming(4, rate=-0.001):
        train(run, **BEST | keys)
        train(plain, **BEST | keys | {"keep_best_checkpoint": None})
    assert_same_run(run, plain)
    assert saved_steps(run) == saved_steps(plain) == [3, 8]
    best = json.loads((run / "best.json").read_text())
    # A run that starts from those weights validates them with none of that machinery.
    start = {"load": run / "best", "finetune": True, "eval_at_start": True, "train_iters": 1}
    assert best["value"] == pytest.approx(metric(train(tmp_path / "new", **BEST | keys | start), best["metric"])[0])


@pytest.mark.extended
@pytest.mark.parametrize("layout", ["zero3", "pp2", "tp2-sp"])
def test_the_best_checkpoint_is_measured_again_in_any_layout(tmp_path, layout):
    keys = BEST | {"num_layers": 2, "train_batch_size": 4}
    with harming(4, rate=-0.003):
        first = train(tmp_path / "one", **keys, exit_interval=6)
    keys |= {"eval_iters": 2, "train_iters": 7}
    train_in_turn(2, [write_config(shutil.copytree(first, tmp_path / "two"), **keys | layout_keys(layout))])
    train(first, **keys)
    one, two = (json.loads((tmp_path / name / "best.json").read_text()) for name in ("one", "two"))
    assert one["step"] == two["step"] == 3 and two["value"] == pytest.approx(one["value"], abs=1e-5)
    torch.testing.assert_close(tensors(tmp_path / "two"), tensors(first), atol=1e-4, rtol=0)


def test_the_best_checkpoint_is_found_after_its_step_is_saved_again(past_its_best, tmp_path):
    run = tmp_path / "run"
    keys = BEST | {"extra_save_iters": [1]}
    with harming(4, rate=-0.001):
        train(run, **keys, exit_interval=4)
    train(run, **keys, iteration=1, skip_steps=[[2, 4]], exit_interval=4)
    torch.testing.assert_close(tensors(run / "best"), tensors(past_its_best / "best"), atol=0, rtol=0)

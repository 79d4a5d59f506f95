"""Whatever ends a run between two steps, it is saved first, and goes on to an unbroken run's result."""

import multiprocessing
import os
import shutil
import signal
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from megatron.checkpoint.format import saved_steps
from megatron.train.loop import Trainer
from tests.support.runs import AUSTEN, assert_same_run, metric, train, train_status
from tests.support.sample_data import write_dataset

KEYS = {"train_batch_size": 2, "train_iters": 40, "eval_interval": 20, "eval_iters": 3, "text_split": None}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopping")
    text = np.frombuffer(AUSTEN.read_bytes()[:40_000], np.uint8)
    return train(folder / "run", **KEYS, data_path=write_dataset(folder / "data", np.split(text, 100)))


@pytest.fixture
def keys(unbroken, tmp_path):
    for ending in ("bin", "idx"):
        shutil.copy(unbroken.parent / f"data.{ending}", tmp_path)
    return {**KEYS, "data_path": tmp_path / "data"}


@contextmanager
def at(moment, action):
    """Acts once, as the trainer turns to `moment`. Yields all the moments that it comes to."""
    fetch, moments = Trainer._fetch, []

    def fetch_and_act(trainer, loader, what):
        if what == moment and moment not in moments:
            action()
        moments.append(what)
        return fetch(trainer, loader, what)

    with mock.patch.object(Trainer, "_fetch", fetch_and_act):
        yield moments


@pytest.mark.usefixtures("heeded_hangups")
@pytest.mark.parametrize(
    ("number", "moment", "step"),
    [
        (signal.SIGHUP, "step 3", 2),
        (signal.SIGUSR2, "step 21", 20),
        (signal.SIGTERM, "valid batch 2", 20),
        (signal.SIGUSR1, "test batch 1", 40),
    ],
)
def test_a_signal_saves_at_once_and_a_restart_finishes_the_rest(tmp_path, keys, unbroken, number, moment, step):
    with at(moment, lambda: signal.raise_signal(number)) as moments:
        run = train(tmp_path / "run", **keys)
    assert (moments[-1], saved_steps(run)) == (moment, [step])
    assert_same_run(train(run, **keys), unbroken)
    assert [path.name for path in run.iterdir() if "replaced" in path.name or "unevaluated" in path.name] == []


def test_under_nohup_a_hangup_is_ignored(tmp_path, keys):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with at("step 2", lambda: signal.raise_signal(signal.SIGHUP)):
            assert saved_steps(train(tmp_path / "run", **keys, exit_interval=3)) == [3]
    finally:
        signal.signal(signal.SIGHUP, before)


def signal_a_worker(number):
    os.kill(multiprocessing.active_children()[0].pid, number)


def test_training_goes_on_without_a_killed_loader_worker(tmp_path, keys, unbroken, capsys):
    with at("step 2", lambda: signal_a_worker(signal.SIGKILL)):
        assert_same_run(train(tmp_path / "run", **keys, num_workers=1), unbroken)
    assert capsys.readouterr().err.count("a loader process ended") == 1


@pytest.mark.parametrize(
    ("ending", "workers", "moment"), [("bin", 0, "step 5"), ("bin", 1, "step 2"), ("idx", 0, "valid batch 2")]
)
def test_a_dataset_that_is_cut_short_ends_the_run_saved(tmp_path, keys, unbroken, capsys, ending, workers, moment):
    path = tmp_path / f"data.{ending}"
    with at(moment, lambda: os.truncate(path, 100)):
        assert train_status(tmp_path / "run", **keys, num_workers=workers) == 1
    (step,) = saved_steps(tmp_path / "run")
    assert step == max(metric(tmp_path / "run", "train/loss"))
    error = capsys.readouterr().err
    assert f"{path} changed while it was being read" in error or "was cut short" in error
    assert f"Step {step} is saved" in error
    shutil.copy(unbroken.parent / path.name, path)
    assert_same_run(train(tmp_path / "run", **keys), unbroken)


def test_a_dataset_that_is_overwritten_in_place_is_never_trained_on(tmp_path, keys, capsys):
    path = tmp_path / "data.bin"
    with at("step 3", lambda: path.write_bytes(bytes(path.stat().st_size))):
        assert train_status(tmp_path / "run", **keys) == 1
    assert "holds other bytes now" in capsys.readouterr().err
    assert saved_steps(tmp_path / "run") == [2]


def test_a_dataset_that_is_touched_and_replaced_is_still_read_as_it_was(tmp_path, keys, unbroken):
    def replace():
        write_dataset(tmp_path / "data", [np.arange(9)])

    with at("step 2", (tmp_path / "data.bin").touch), at("step 4", replace):
        assert_same_run(train(tmp_path / "run", **keys), unbroken)

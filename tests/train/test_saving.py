"""A save that fails, is cut short or is damaged never costs the last good checkpoint."""

import errno
import json
import os
import re
import stat
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

from megatron.checkpoint import writer
from megatron.checkpoint.format import saved_steps
from megatron.checkpoint.opening import open_model
from megatron.messages import UserError
from megatron.plan import save_folder
from megatron.train import worker
from megatron.train.loop import Trainer
from tests.support.runs import assert_same_run, tensors, train, train_status

KEYS = {"train_batch_size": 2, "train_iters": 4, "checkpoint_factor": 1}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("saving") / "unbroken", **KEYS, checkpoint_in_background=False)


def test_a_background_save_holds_its_own_step(tmp_path, unbroken):
    trained_on, save_file, train_step = threading.Event(), writer.save_file, Trainer._train_step

    def late_save_file(*arguments):
        assert trained_on.wait(60)
        save_file(*arguments)

    def step(trainer, data):
        train_step(trainer, data)
        if trainer.step == 3:
            trained_on.set()

    with mock.patch.object(writer, "save_file", late_save_file), mock.patch.object(Trainer, "_train_step", step):
        run = train(tmp_path / "run", **{**KEYS, "checkpoint_factor": None}, extra_save_iters=[1])
    for kind in ("weights", "exp_avg"):
        torch.testing.assert_close(tensors(run, kind, 1), tensors(unbroken, kind, 1), atol=0, rtol=0)


def test_a_save_cut_short_at_any_sync_leaves_a_whole_checkpoint(tmp_path, unbroken):
    keys = {**KEYS, "keep_last_n_checkpoints": 1, "checkpoint_in_background": False}
    run, sync, cuts = train(tmp_path / "run", **keys, exit_interval=1), writer._sync, 0
    while (run / "latest").read_text() == "global_step1":
        calls = iter(range(cuts, -1, -1))
        cuts += 2

        def dying_sync(path, calls=calls):
            if next(calls) == 0:
                raise Killed
            sync(path)

        with mock.patch.object(writer, "_sync", dying_sync), pytest.raises(Killed):
            train_status(run, **keys)
        open_model(run).verify()
    assert cuts > 8
    assert_same_run(train(run, **keys), unbroken)
    assert [path.name for path in run.iterdir() if "step" in path.name and "replaced" not in path.name] == [
        "global_step4"
    ]


def test_a_full_disk_keeps_the_last_checkpoint_in_use(tmp_path, unbroken, capsys):
    keys = {**KEYS, "keep_last_n_checkpoints": 1}
    run = train(tmp_path / "run", **keys, exit_interval=1)

    def half_written(tensors, path):
        path.write_bytes(b"\0" * 100)
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch.object(writer, "save_file", half_written):
        assert train_status(run, **keys) == 1
    output = capsys.readouterr()
    assert output.out.count("Training goes on") == 2
    assert "global_step4: [Errno 28] No space left" in output.err
    assert saved_steps(run) == [1]
    assert not list(run.glob(".unfinished*"))
    assert_same_run(train(run, **keys), unbroken)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("exp_avg-00000.safetensors", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
        ("weights-00000.safetensors", lambda data: data[:-4]),
        ("manifest.json", lambda data: data.replace(b'"samples_consumed": 4', b'"samples_consumed": 5')),
        ("manifest.json", lambda data: data[:200]),
    ],
)
def test_damage_is_named_and_the_previous_checkpoint_offered(tmp_path, unbroken, capsys, name, damage):
    run = train(tmp_path / "run", **KEYS, exit_interval=2)
    path = run / "global_step2" / name
    path.write_bytes(damage(path.read_bytes()))
    assert train_status(run, **KEYS) == 1
    error = capsys.readouterr().err
    assert f"global_step2 is damaged: {name}" in error
    assert "--set iteration=1" in error
    assert_same_run(train(run, **KEYS, iteration=1), unbroken)
    open_model(run, 2).verify()


def test_a_later_format_is_refused(tmp_path, unbroken):
    manifest = json.loads((unbroken / "global_step4" / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps({**manifest, "version": 2}))
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        open_model(tmp_path)


def test_two_runs_cannot_write_into_one_folder(tmp_path, capsys):
    hold = "import sys, pathlib; from megatron.plan.save_folder import lock_save_folder\n"
    hold += "with lock_save_folder(pathlib.Path(sys.argv[1])): print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", hold, str(tmp_path / "run")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert train_status(tmp_path / "run", **KEYS) == 1
        assert f"another run (process {other.pid}" in capsys.readouterr().err
        other.kill()
    assert saved_steps(train(tmp_path / "run", **KEYS, exit_interval=1)) == [1]


def test_a_lock_from_another_machine_is_waited_for(tmp_path, unbroken, capsys, monkeypatch):
    run = train(tmp_path / "run", **KEYS, exit_interval=1)
    hold = "import sys, fcntl; lock = open(sys.argv[1], 'w'); fcntl.lockf(lock, fcntl.LOCK_EX)\n"
    hold += "print('process 1 on dead-node', end='', file=lock, flush=True); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", hold, str(run / ".lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with mock.patch.object(save_folder, "LOCK_TIMEOUT_SECONDS", 0.1):
            assert train_status(run, **KEYS) == 1
        assert "error: another run (process 1 on dead-node)" in capsys.readouterr().err
        monkeypatch.setattr(save_folder, "notice", lambda text: other.kill())
        assert_same_run(train(run, **KEYS), unbroken)


def test_a_run_that_starts_as_its_predecessor_ends_goes_on_from_there(tmp_path, unbroken, capsys):
    run, claimed = tmp_path / "run", worker.lock_save_folder

    def claimed_after_the_predecessor(save):
        with mock.patch.object(worker, "lock_save_folder", claimed):
            train(run, **KEYS, exit_interval=3)
        capsys.readouterr()
        return claimed(save)

    with mock.patch.object(worker, "lock_save_folder", claimed_after_the_predecessor):
        assert_same_run(train(run, **KEYS), unbroken)
    assert re.findall(r"step (\d)/4 \| loss", capsys.readouterr().out) == ["4"]


@pytest.mark.parametrize(("code", "status"), [(errno.EINVAL, 0), (errno.EIO, 1)])
def test_a_mount_without_modes_or_synced_folders_gets_its_checkpoints(tmp_path, monkeypatch, code, status):
    fsync = os.fsync

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", files_only)
    monkeypatch.setattr(os, "chmod", mock.Mock(side_effect=PermissionError(errno.EPERM, "Operation not permitted")))
    assert train_status(tmp_path / "run", **KEYS) == status
    assert saved_steps(tmp_path / "run") == ([] if status else [1, 2, 3, 4])


def test_weights_alone_can_be_saved_and_resumed(tmp_path, capsys):
    run = train(tmp_path / "run", **KEYS, no_save_optim=True, exit_interval=3)
    assert [path.name for path in (run / "global_step2").glob("*.safetensors")] == ["weights-00000.safetensors"]
    assert train_status(run, **KEYS, iteration=2) == 1
    assert "`no_load_optim: true`" in capsys.readouterr().err
    train(run, **KEYS, no_save_optim=True, iteration=2, exit_interval=3, skip_steps=[1])
    assert "starts afresh" in capsys.readouterr().err
    assert open_model(run).progress.optimizer_steps == 1
    keys = {**KEYS, "no_load_optim": True, "train_iters": 5, "override_lr_scheduler": True}
    assert open_model(train(run, **keys, exit_interval=4)).progress.optimizer_steps == 1
    assert open_model(train(run, **keys)).progress.optimizer_steps == 2  # a restart does not drop it again

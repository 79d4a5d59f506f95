"""The checkpoints in `save` never pass for those of a run with other settings, and a refusal's advice works."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

from megatron import api
from megatron.checkpoint.format import saved_steps
from megatron.checkpoint.opening import open_model
from megatron.plan.continuation import changed_settings
from megatron.plan.resolve import resolve_run
from megatron.plan.save_folder import read_run_curves, steps_of_run
from megatron.plan.settings import settings_for
from megatron.run.cli import main
from megatron.tokenizer import repository
from tests.support.runs import AUSTEN, TINY, metric, train, train_status, write_config

KEYS = {"train_batch_size": 2, "train_iters": 8, "checkpoint_factor": 4, "warmup": 0, "min_lr": 1e-4, "num_layers": 1}
PEAK = 0.003
RELEASED = Path(__file__).parents[1] / "fixtures" / "went-back-v1"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    shutil.copytree(train(folder / "half", **KEYS, exit_interval=4), folder / "finished")
    train(folder / "finished", **KEYS)
    return folder


@pytest.fixture
def half(runs, tmp_path):
    return shutil.copytree(runs / "half", tmp_path / "half")


@pytest.fixture
def finished(runs, tmp_path):
    return shutil.copytree(runs / "finished", tmp_path / "finished")


def refusal(capsys, run, **keys):
    before = saved_steps(run)
    capsys.readouterr()
    assert train_status(run, **KEYS | keys) == 1
    assert saved_steps(run) == before
    return capsys.readouterr().err.partition("error: ")[2]


def advised(message):
    """Each `key: value` that a message offers."""
    return [{key: json.loads(value)} for key, value in re.findall(r"`(\w+): (\w+)`", message)]


def changes_in(run, **keys):
    resolved = resolve_run(settings_for("train", [str(write_config(run, **KEYS | keys))]))
    return changed_settings(resolved.config, resolved.stored)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", 0.01),
        ("init_method_std", 0.5),
        ("precision", "bfloat16"),
        ("eval_iters", 2),
        ("train_batch_size", 4),
        ("train_iters", 6),
        ("seed", 7),
        ("load", "other/model"),
        ("document_masking", True),
        ("skip_steps", [2]),
    ],
)
def test_a_finished_run_is_not_reused_for_other_settings(finished, capsys, key, value):
    keys = {"optimizer": {"params": {"lr": value, "betas": [0.9, 0.95]}}} if key == "lr" else {key: value}
    message = refusal(capsys, finished, **keys)
    assert f"{key} " in message and "new `save`" in message


def test_what_changes_no_number_is_no_change(finished, tmp_path):
    same = {"num_gpus": 2, "model_parallel_size": 2, "train_micro_batch_size_per_gpu": 1, "log_interval": 7}
    same |= {"checkpoint_activations": True, "keep_last_n_checkpoints": 1, "load": finished, "num_kv_heads": 4}
    assert changes_in(finished, **same) == {}
    assert changes_in(finished, precision="fp16") == {}  # a CPU trains it as fp32
    assert changes_in(finished, train_batch_size=None, train_micro_batch_size_per_gpu=4) == {
        "train_micro_batch_size_per_gpu": (2, 4)
    }
    train(finished, **KEYS, data_path=shutil.copy(AUSTEN, tmp_path))


@pytest.mark.parametrize(
    "keys",
    [
        {"weight_decay": 0},
        {"hidden_dropout": 0.1},
        {"optimizer": {"type": "Lion", "params": {"lr": PEAK}}},
        {"eod_mask_loss": True},
        {"init_method_std": 0.5},
        {"load": "other/model"},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_half_done_run_changes_course_only_on_request(half, capsys, keys):
    message = refusal(capsys, half, **keys)
    assert next(iter(keys)) in message
    (advice,) = advised(message)
    assert saved_steps(train(half, **KEYS | keys | advice, exit_interval=5)) == [4, 5]


def test_going_back_may_change_the_update_and_lower_the_rate_but_not_raise_it(finished, capsys):
    def at_rate(lr):
        return {"optimizer": {"params": {"lr": lr, "betas": [0.9, 0.95]}}, "iteration": 4, "weight_decay": 0}

    assert "override_lr_scheduler" in refusal(capsys, finished, **at_rate(10 * PEAK))
    train(finished, **KEYS | at_rate(PEAK / 3), exit_interval=5)
    assert metric(finished, "train/lr")[5] == pytest.approx((PEAK / 3 + 1e-4) / 2)


def test_a_changed_load_is_noticed_and_a_moved_one_is_not(half, finished, tmp_path, capsys):
    keys = {"finetune": True, "train_iters": 2}
    tuned = train(tmp_path / "tuned", **KEYS | keys, load=half, exit_interval=1)
    assert f"load {half} -> {finished}" in refusal(capsys, tuned, **keys, load=finished)
    assert changes_in(tuned, **keys, load=shutil.copytree(half, tmp_path / "moved")) == {}
    train(half, **KEYS, exit_interval=5)
    train(tuned, **KEYS | keys, load=tuned)  # as a GPT-NeoX user resumes
    assert "is not the one that it began from" in refusal(capsys, tuned, **keys, load=half)
    assert f"load {half} -> None" in refusal(capsys, tuned, **keys)


@pytest.mark.extended
def test_a_model_is_known_by_its_weights_wherever_it_is_copied(half, finished, tmp_path, capsys):
    """A requeued job may stage its model anew, under another name too."""
    first = api.export(half, tmp_path / "job1")
    keys = {"finetune": True, "train_iters": 2}
    run = train(tmp_path / "tuned", **KEYS | keys, load=first, exit_interval=1)
    other = api.export(finished, tmp_path / "other")
    assert "load" in refusal(capsys, run, **keys, load=other)
    second = shutil.copytree(first, tmp_path / "job2", copy_function=shutil.copyfile)
    assert saved_steps(train(run, **KEYS | keys, load=second)) == [1, 2]
    shutil.copyfile(second / "model.safetensors", first / "model.safetensors")
    train(run, **KEYS | keys, load=first)
    shutil.copyfile(other / "model.safetensors", first / "model.safetensors")
    assert "is not the one that it began from" in refusal(capsys, run, **keys, load=first)


def test_a_new_commit_on_the_hub_counts_if_it_changes_the_weights(half, finished, tmp_path, capsys, monkeypatch):
    first = api.export(half, tmp_path / "commit1")
    head = mock.Mock(return_value=first)
    monkeypatch.setattr(repository, "_download_snapshot", head)
    monkeypatch.setattr(repository, "_list_hub_files", lambda *_: set())
    keys = {"load": "someone/model", "finetune": True, "train_iters": 1}
    run = train(tmp_path / "tuned", **KEYS | keys)
    head.return_value = shutil.copytree(first, tmp_path / "commit2")
    train(run, **KEYS | keys)
    head.return_value = api.export(finished, tmp_path / "commit3")
    assert "is not the one that it began from" in refusal(capsys, run, **keys)


def test_a_finished_run_is_not_reused_for_a_config_without_some_of_its_keys(tmp_path, capsys):
    keys = {"num_kv_heads": 2, "document_masking": True, "train_iters": 1}
    run = train(tmp_path / "run", **KEYS | keys)
    train(run, **KEYS | keys)
    for key in ("num_kv_heads", "document_masking", "train_batch_size", "optimizer"):
        assert key in refusal(capsys, run, **keys | {key: None})


def test_a_run_goes_on_with_the_values_that_its_preset_had(tmp_path):
    preset = ["train", "qwen2/57B-A14B"]
    keys = TINY | KEYS | {"save": str(tmp_path), "train_iters": 2, "num_kv_heads": 2, "moe_num_experts": 8}
    keys |= {"moe_ffn_hidden_size": 8, "moe_shared_ffn_hidden_size": 8, "ffn_hidden_size": 8, "precision": "fp32"}
    keys |= {"moe_expert_parallel_size": 1, "pipe_parallel_size": 1, "padded_vocab_size": 512, "vocab_file": None}
    command = [*preset, *(f"--set={key}={json.dumps(value)}" for key, value in keys.items())]
    assert main([*command, "--set=moe_loss_coeff=0.001", "--set=exit_interval=1"]) == 0
    assert main([*command, "--set=moe_loss_coeff=2.857e-4"]) == 1
    assert main(command) == main(command) == 0
    assert open_model(tmp_path).settings["moe_loss_coeff"] == 0.001


def test_a_finished_wsd_run_is_extended_from_before_its_decay(tmp_path, capsys):
    keys = {"lr_decay_style": "wsd", "wsd_decay_fraction": 0.5, "checkpoint_factor": 1, "train_iters": 4}
    run = train(tmp_path / "run", **KEYS | keys)
    assert {"iteration": 3} in advised(refusal(capsys, run, **keys | {"train_iters": 6}))
    train(run, **KEYS | keys | {"train_iters": 6, "iteration": 3})
    assert list(metric(run, "train/lr").values()) == pytest.approx([PEAK] * 4 + [0.00203333, 0.00106667], rel=1e-5)


def test_the_iteration_of_load_is_not_taken_for_going_back(finished, tmp_path, capsys):
    keys = {"load": finished, "iteration": 4, "finetune": True}
    run = train(tmp_path / "run", **KEYS | keys, exit_interval=4)
    assert "allow_config_change" in refusal(capsys, run, **keys, weight_decay=0)


def test_a_requeued_command_that_went_back_finds_its_run_finished(finished, tmp_path):
    keys = KEYS | {"load": finished, "finetune": True, "train_iters": 5}
    run = train(tmp_path / "run", **keys)
    for _ in range(2):
        train(run, **keys, iteration=4, skip_steps=[5])


def test_a_forgotten_finetune_is_not_passed_over(half, tmp_path, capsys):
    run = train(tmp_path / "run", **KEYS, load=half, exit_interval=5)
    assert "finetune False -> True" in refusal(capsys, run, load=half, finetune=True)


def test_a_finished_run_is_not_reused_for_other_validation_data(tmp_path, capsys):
    (valid := tmp_path / "valid.txt").write_text("a truth " * 99)
    keys = {
        "data_path": None,
        "split": None,
        "train_data_paths": [AUSTEN],
        "valid_data_paths": [valid],
        "train_iters": 1,
    }
    run = train(train(tmp_path / "run", **KEYS | keys), **KEYS | keys)
    valid.write_text("another one " * 99)
    assert "validation data is not the same" in refusal(capsys, run, **keys)


def test_a_finished_run_in_load_is_not_taken_for_a_new_ones_result(finished, tmp_path, capsys):
    (advice,) = advised(refusal(capsys, tmp_path / "new", load=finished))
    assert saved_steps(train(tmp_path / "new", **KEYS | advice, load=finished, exit_interval=1)) == [1]


@pytest.mark.parametrize(
    "keys", [{"train_iters": 80}, {"train_iters": 6}, {"lr_decay_style": "constant"}, {"warmup": 1}], ids=str
)
def test_a_jump_in_the_rate_is_refused_and_each_suggested_fix_works(half, tmp_path, capsys, keys):
    last = metric(half, "train/lr")[4]
    planned = (PEAK + 1e-4) / 2
    if keys == {"warmup": 1}:
        keys = keys | {"train_iters": 40}
    message = refusal(capsys, half, **keys)
    assert next(iter(keys)) in message and len(advised(message)) >= 2
    for number, advice in enumerate(advised(message)):
        run = train(shutil.copytree(half, tmp_path / str(number)), **KEYS | keys | advice, exit_interval=5)
        rate = metric(run, "train/lr")[5]
        if "override_lr_scheduler" in advice:
            assert not 0.95 * planned < rate < 1.05 * last
        else:
            assert rate == pytest.approx(planned)


def test_a_change_of_the_schedule_that_makes_no_jump_needs_no_key(half):
    train(half, **KEYS | {"lr_decay_style": "linear", "train_iters": 9}, exit_interval=5)
    assert metric(half, "train/lr")[5] == pytest.approx(PEAK * 5 / 9)


def test_the_advice_for_a_finished_run_works(finished, half, capsys):
    train(finished, **KEYS)
    message = capsys.readouterr().err.partition("nothing is left")[2]
    assert "raise `train_iters`" in message
    assert "would jump" in refusal(capsys, finished, train_iters=16)
    with pytest.raises(api.UserError, match="rate would jump"):
        api.check(write_config(finished, **KEYS | {"train_iters": 16}))
    assert saved_steps(train(finished, **KEYS | {"train_iters": 16} | advised(message)[0], exit_interval=9))[-1] == 9
    train(half, **KEYS, cooldown_iters=2)
    capsys.readouterr()
    train(half, **KEYS, cooldown_iters=2)
    message = capsys.readouterr().err
    assert "cooldown is complete" in message and "train_iters" not in message
    assert "would jump" in refusal(capsys, half, cooldown_iters=20)


def test_runs_that_share_a_log_dir_keep_their_own_curves(tmp_path, capsys):
    keys = KEYS | {"train_iters": 2, "log_dir": tmp_path / "logs"}
    first = train(tmp_path / "first", **keys, exit_interval=1)
    (first / "metrics.jsonl").unlink()  # a run may have begun with no file of its own
    second = train(tmp_path / "second", **keys, seed=5)
    train(first, **keys)
    shared = [json.loads(line) for line in (tmp_path / "logs" / "metrics.jsonl").read_text().splitlines()]
    one, two, three, four = (record["train/loss"] for record in shared if "train/loss" in record)
    for run, losses in ((first, {1: one, 2: four}), (second, {1: two, 2: three})):
        assert metric(run, "train/loss") == read_run_curves(str(run))["train/loss"] == losses
    assert api.train(write_config(second, **keys, seed=5))["train/loss"] == {1: two, 2: three}
    capsys.readouterr()
    assert main(["plot", str(tmp_path / "logs"), "--metrics", "train/loss", "-o", str(tmp_path / "c.svg")]) == 0
    assert f"({second})\n  train/loss {three:.6g} at step 2" in capsys.readouterr().out


def test_a_stretch_that_the_run_went_back_from_is_not_its_own(tmp_path):
    keys = KEYS | {"checkpoint_factor": 1}
    run = train(tmp_path / "run", **keys, exit_interval=5)
    train(run, **keys | {"checkpoint_factor": 2}, iteration=2, exit_interval=6)
    assert saved_steps(run) == [1, 2, 3, 4, 5, 6]
    assert steps_of_run(run) == [1, 2, 4, 6]
    (run / "latest").write_text("global_step5")
    assert steps_of_run(run) == [1, 2, 3, 5]


def test_a_run_of_format_1_that_went_back_goes_on_with_its_best(tmp_path):
    run = shutil.copytree(RELEASED / "run", tmp_path / "run")
    keys = json.loads((RELEASED / "keys.json").read_text())
    assert steps_of_run(run) == [1, 3]
    assert open_model(run / "best").progress.step == 3
    train(run, **keys, data_path=RELEASED.parent / "checkpoint-v1" / "text.txt")
    expected = json.loads((RELEASED / "losses.json").read_text())
    assert metric(run, "train/loss") == pytest.approx({int(step): loss for step, loss in expected.items()}, abs=1e-5)
    assert steps_of_run(run) == [1, 3, 4]

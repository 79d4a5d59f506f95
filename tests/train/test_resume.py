"""Stopping, resuming, going back, and what must not be resumed."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from megatron.checkpoint.format import saved_steps
from megatron.checkpoint.opening import open_model
from tests.support.runs import AUSTEN, assert_same_run, metric, poisoning, tensors, train, train_status

SMALL = {"train_batch_size": 2, "train_iters": 4}


def test_ten_and_ten_steps_equal_twenty_bit_for_bit(tmp_path):
    keys = {"train_iters": 20, "train_batch_size": 4, "eval_interval": 4, "num_workers": 2}
    keys |= {"hidden_dropout": 0.1, "attention_dropout": 0.1}
    unbroken = train(tmp_path / "unbroken", **keys)
    resumed = train(tmp_path / "resumed", **keys, exit_interval=10)
    assert saved_steps(resumed) == [10]
    train(resumed, **keys, exit_interval=10)
    assert_same_run(resumed, unbroken)
    without_dropout = train(
        tmp_path / "plain", **{**keys, "hidden_dropout": 0, "attention_dropout": 0}, exit_interval=1
    )
    assert metric(without_dropout, "train/loss")[1] != metric(unbroken, "train/loss")[1]


@pytest.mark.parametrize(
    "keys",
    [
        {"precision": "bfloat16"},
        {"precision": "fp16", "fp16_on_cpu": True, "fp16": {"initial_scale_power": 8, "loss_scale_window": 2}},
        {"optimizer": {"type": "Muon", "params": {"lr": 0.01}}},
        {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}},
    ],
    ids=["bfloat16", "fp16", "muon", "sgd"],
)
def test_resuming_mid_decay_loses_no_precision(tmp_path, keys):
    keys = {**keys, "train_batch_size": 2}
    unbroken = train(tmp_path / "unbroken", **keys)
    resumed = train(train(tmp_path / "resumed", **keys, exit_interval=3), **keys)
    assert_same_run(resumed, unbroken)
    for name in ("train/lr", "train/loss_scale"):
        assert metric(resumed, name) == metric(unbroken, name)
    for path in (unbroken / "global_step6").glob("*.safetensors"):
        assert (resumed / "global_step6" / path.name).read_bytes() == path.read_bytes()


def test_fp16_lowers_its_scale_past_overflows(tmp_path, capsys):
    scaling = {"initial_scale_power": 24, "hysteresis": 1}
    run = train(
        tmp_path / "run",
        precision="fp16",
        fp16_on_cpu=True,
        fp16=scaling,
        max_nonfinite_steps=2,
        train_iters=14,
        train_batch_size=2,
    )
    scales, skipped = metric(run, "train/loss_scale"), metric(run, "train/skipped_steps")
    assert 2 < skipped[14] < 13
    assert scales[14] == 2 ** (24 - skipped[14])
    assert open_model(run).progress.optimizer_steps == 14 - skipped[14]
    assert "step 1 overflowed" in capsys.readouterr().out


def test_a_budget_of_several_epochs_resumes_in_the_second(tmp_path):
    text = tmp_path / "short.txt"
    text.write_bytes(AUSTEN.read_bytes()[:1330])
    keys = {"data_path": text, "split": "1", "train_batch_size": 4, "train_iters": 25}
    unbroken = train(tmp_path / "unbroken", **keys)
    assert len(metric(unbroken, "train/loss")) == 25
    assert_same_run(train(train(tmp_path / "resumed", **keys, exit_interval=13), **keys), unbroken)


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"checkpoint_factor": 2, "checkpoint_scale": "log", "extra_save_iters": [0, 5]}, [0, 1, 2, 4, 5, 8, 9]),
        ({"checkpoint_factor": 2, "keep_last_n_checkpoints": 3, "checkpoint_in_background": False}, [6, 8, 9]),
        ({"checkpoint_minutes": 1e-9, "keep_last_n_checkpoints": 4}, [6, 7, 8, 9]),
    ],
)
def test_when_checkpoints_are_saved(tmp_path, keys, steps):
    run = train(tmp_path / "run", **{**SMALL, "train_iters": 9}, **keys)
    assert saved_steps(run) == steps
    assert (run / "latest").read_text() == "global_step9"
    assert not list(run.glob(".unfinished*"))


def test_the_first_step_moves_the_weights_and_the_config_is_spelt_out(tmp_path):
    run = train(tmp_path / "run", **SMALL, extra_save_iters=[0, 1])
    before, after = (tensors(run, iteration=step)["blocks.0.mlp.down.weight"] for step in (0, 1))
    assert before.std().item() == pytest.approx(0.02 / 2, rel=0.05)
    assert (before != after).all()
    saved = json.loads((run / "global_step0" / "manifest.json").read_text())["config"]
    assert (saved["output_layer_init_method"], saved["init_method_std"]) == ("scaled_normal", 0.02)


def test_going_back_deletes_nothing(tmp_path, capsys):
    run = train(tmp_path / "run", **SMALL, checkpoint_factor=1)
    first_attempt = tensors(run, iteration=3)
    train(run, **SMALL)
    assert "nothing is left to train" in capsys.readouterr().err
    train(run, **SMALL, iteration=2, skip_steps=[3], exit_interval=3)
    assert (run / "latest").read_text() == "global_step3"
    assert saved_steps(run) == [1, 2, 3, 4]
    torch.testing.assert_close(tensors(run), tensors(run, iteration=2), atol=0, rtol=0)
    torch.testing.assert_close(tensors(run / "global_step3.replaced1"), first_attempt, atol=0, rtol=0)


def test_finetuning_takes_only_the_weights_and_then_resumes_itself(tmp_path):
    base = train(tmp_path / "base", **SMALL, checkpoint_factor=1, gpt_j_residual=True)
    architecture = dict.fromkeys(["num_layers", "hidden_size", "num_attention_heads", "pos_emb", "tokenizer_type"])
    keys = {**SMALL, **architecture, "load": base, "iteration": 1, "finetune": True, "extra_save_iters": [0, 1]}
    tuned = train(tmp_path / "tuned", **keys, exit_interval=2)
    torch.testing.assert_close(tensors(tuned, iteration=0), tensors(base, iteration=1), atol=0, rtol=0)
    assert not any(state.any() for state in tensors(tuned, "exp_avg", 0).values())
    train(tuned, **keys)
    records = [json.loads(line) for line in (tuned / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if "train/loss" in record] == [1, 2, 3, 4]
    assert open_model(tuned).config.gpt_j_residual


def test_the_batch_size_holds_and_the_schedule_can_be_kept(tmp_path, capsys):
    unbroken = train(tmp_path / "unbroken", train_batch_size=4)
    run = train(tmp_path / "run", train_batch_size=4, exit_interval=2)
    changed = {"train_batch_size": None, "train_micro_batch_size_per_gpu": 1, "lr_decay_style": "constant"}
    train(run, **changed, use_checkpoint_lr_scheduler=True, exit_interval=4)
    assert train_status(run, **changed) == 1
    assert "lr_decay_style cosine -> constant" in capsys.readouterr().err
    train(run, **changed, override_lr_scheduler=True)
    expected = metric(unbroken, "train/lr") | {5: 0.003, 6: 0.003}
    assert metric(run, "train/lr") == expected
    assert metric(run, "train/loss")[5] == pytest.approx(metric(unbroken, "train/loss")[5], abs=1e-5)


def test_changes_under_the_same_save_are_caught(tmp_path, capsys):
    run = train(tmp_path / "run", **SMALL, exit_interval=2)
    other = tmp_path / "other.txt"
    other.write_bytes(AUSTEN.read_bytes()[:20_000])
    bpe = {"tokenizer_type": "HFTokenizer", "vocab_file": "preset:sample/tokenizer.json"}
    for keys, expected in [
        ({"hidden_size": 64}, "hidden_size is 32 there and 64 here"),
        ({"bias_gelu_fusion": True}, "bias_gelu_fusion is False there and True here"),
        ({"data_path": other}, "allow_data_change"),
        ({"seed": 5}, "seed"),
        (bpe, "tokenizer differs"),
        ({"iteration": 7}, "no checkpoint of step 7"),
    ]:
        capsys.readouterr()
        assert train_status(run, **SMALL, **keys) == 1
        assert expected in capsys.readouterr().err
    assert saved_steps(run) == [2]
    assert saved_steps(train(run, **SMALL, data_path=other, allow_data_change=True)) == [2, 4]


def test_a_streak_of_nonfinite_steps_stops_the_run_with_its_state_intact(tmp_path, capsys):
    keys = {**SMALL, "train_iters": 9, "extra_save_iters": [2], "keep_last_n_checkpoints": 1}
    with poisoning(range(3, 10)):
        assert train_status(tmp_path / "run", **keys, max_nonfinite_steps=3) == 1
    assert "3 steps in a row, up to step 5" in capsys.readouterr().err
    for kind in ("weights", "exp_avg_sq"):
        torch.testing.assert_close(*(tensors(tmp_path / "run", kind, step) for step in (2, 5)), atol=0, rtol=0)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    keys = json.loads((fixture / "keys.json").read_text())
    train(run, **keys, data_path=fixture / "text.txt")
    expected = json.loads((fixture / "losses.json").read_text())
    assert metric(run, "train/loss") == pytest.approx({int(step): loss for step, loss in expected.items()}, abs=1e-5)


def test_a_longer_run_with_other_weights_goes_on_in_each_source(tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "b.txt"]
    for number, path in enumerate(paths):
        path.write_bytes(AUSTEN.read_bytes()[9000 * number : 9000 * (number + 1)])
    keys = {"data_path": None, "split": None, "train_data_paths": paths, "train_batch_size": 6}
    run = train(tmp_path / "run", **keys, train_iters=2, train_data_weights=[1, 1])
    train(run, **keys, train_iters=5, train_data_weights=[2, 1], override_lr_scheduler=True)
    position = json.loads((run / "global_step5" / "manifest.json").read_text())["progress"]["data_position"]
    assert position["consumed"] == [6 + 12, 6 + 6]

"""Training a mixture of experts in one process: resuming, upcycling, Muon, and what is reported."""

import json

import pytest
import torch

from megatron.checkpoint.opening import open_model
from megatron.kernels import grouped_matmul
from megatron.model.moe import Router
from tests.support.layouts import MODELS, TOP_K
from tests.support.runs import assert_same_run, metric, poisoning, tensors, train, train_status

SHORT = {"train_iters": 4, "train_batch_size": 4, "verify_fast_paths": False}


class Halved:
    """Cross-entropy, with sum and count both halved."""

    def count(self, batch):
        return batch.loss_weights.sum() / 2

    def __call__(self, outputs, batch):
        return -(outputs.log_probs(batch.labels) * batch.loss_weights).sum() / 2


def test_a_resume_in_bfloat16_is_bit_for_bit_and_a_skipped_step_leaves_the_balance_alone(tmp_path):
    keys = {**SHORT, **MODELS["deepseek"], "moe_loss_coeff": 0.5, "moe_jitter_eps": 0.1, "precision": "bfloat16"}
    keys |= {"checkpoint_factor": 1, "moe_bias_update_rate": 0.001}
    with poisoning([2]):
        unbroken = train(tmp_path / "unbroken", **keys)
        for _ in range(2):
            resumed = train(tmp_path / "resumed", **keys, exit_interval=2)
    for run in (unbroken, resumed):  # the skipped step has no figures to compare
        lines = (run / "metrics.jsonl").read_text().splitlines()
        (run / "metrics.jsonl").write_text("".join(f"{line}\n" for line in lines if json.loads(line)["step"] != 2))
    assert_same_run(resumed, unbroken)
    first, second, third = (open_model(unbroken, step) for step in (1, 2, 3))
    name, choices = "blocks.1.mlp.router.bias", torch.tensor(first.progress.expert_choices[0])
    assert choices.sum() == 4 * 32 * 3
    assert torch.equal(first.read(name), 0.001 * (48 - choices).sign())
    assert torch.equal(second.read(name), first.read(name)) and not second.has(name, "exp_avg")
    assert first.progress.expert_choices == second.progress.expert_choices != third.progress.expert_choices


def test_a_users_objective_gets_the_same_router_losses(tmp_path):
    keys = {**SHORT, **MODELS["qwenmoe"], "train_iters": 2, "optimizer": {"type": "sgd", "params": {"lr": 0.1}}}
    own = train(tmp_path / "own", **keys, train_impl=f"{__name__}:Halved")
    assert_same_run(own, train(tmp_path / "usual", **keys), 1e-5)


def test_an_upcycled_model_starts_at_the_dense_ones_loss_and_resumes(tmp_path, capsys):
    dense = train(tmp_path / "dense", **SHORT)
    keys = {**SHORT, "load": dense, "finetune": True, "moe_num_experts": 4, "moe_top_k": 2, "eval_at_start": True}
    keys |= {"moe_first_layer": 1, "moe_shared_ffn_hidden_size": 8, "exit_interval": 2}
    for _ in range(2):
        sparse = train(tmp_path / "sparse", **keys)
    assert capsys.readouterr().err.count("each of 4 experts starts as a copy") == 1
    losses = metric(sparse, "valid/loss")
    assert losses[0] == pytest.approx(metric(dense, "valid/loss")[4], abs=1e-5)
    assert losses[4] < losses[0]
    assert not torch.equal(*tensors(sparse)["blocks.1.mlp.experts.up.weight"][:2])
    for more, text in [
        ({"moe_ffn_hidden_size": 8}, "are 128 wide"),
        ({"moe_use_bias": False}, "have biases"),
        ({"activation": "relu"}, "activation is gelu there"),
        ({"save": dense, "load": None}, "architecture differs"),
    ]:
        assert train_status(tmp_path / "refused", **{**keys, **more}) == 1
        assert text in capsys.readouterr().err


def test_muon_updates_each_expert_as_torch_updates_one_matrix(tmp_path):
    optimizer = {"type": "Muon", "params": {"lr": 0.01}}
    keys = {"train_iters": 1, "extra_save_iters": [0], "warmup": 0, "lr_decay_style": "constant", "weight_decay": 0}
    run = train(tmp_path / "run", **{**SHORT, **TOP_K, **keys}, optimizer=optimizer)
    name = "blocks.0.mlp.experts.down.weight"
    start, end = open_model(run, 0).read(name), open_model(run, 1)
    for before, after, gradient in zip(start, end.read(name), end.read(name, "momentum_buffer"), strict=True):
        matrix = torch.nn.Parameter(before.clone())
        matrix.grad = gradient
        torch.optim.Muon([matrix], lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
        assert (after - matrix).norm() < 0.05 * (matrix - before).norm()  # torch iterates in bfloat16
    assert end.has("blocks.0.mlp.router.weight", "exp_avg")


def test_the_load_is_recorded_and_a_collapse_is_named_once(tmp_path, capsys, monkeypatch):
    shut_out = torch.tensor([0.0] * 3 + [-9.0] * 5)
    monkeypatch.setattr(Router, "initial_value", lambda _, attribute, seed: shut_out if attribute == "bias" else None)
    run = train(tmp_path / "run", **SHORT, **TOP_K, moe_choice_bias=True)
    assert capsys.readouterr().out.count("routing has collapsed: 62%") == 1
    loads = [metric(run, f"expert_load/1/{expert}")[4] for expert in range(8)]
    assert loads == pytest.approx([8 / 3] * 3 + [0] * 5)
    figures = {name: metric(run, f"experts/{name}")[1] for name in ("max_load", "min_load", "idle_share", "z_loss")}
    assert figures == pytest.approx({"max_load": 8 / 3, "min_load": 0, "idle_share": 5 / 8, "z_loss": 4.35}, rel=0.03)
    assert metric(run, "experts/balance_loss")[1] == pytest.approx(1, abs=0.05)


def test_the_start_up_check_passes_in_bfloat16_and_finds_a_wrong_grouped_matmul(tmp_path, capsys, monkeypatch):
    keys = {**SHORT, **MODELS["deepseek"], "verify_fast_paths": True, "train_iters": 1, "precision": "bfloat16"}
    train(tmp_path / "correct", **keys)
    output = capsys.readouterr()
    assert "grouped experts" in output.out and "does without" not in output.err
    add = grouped_matmul._add_gradient
    monkeypatch.setattr(grouped_matmul, "_add_gradient", lambda total, rows, *rest: add(total, 0.8 * rows, *rest))
    train(tmp_path / "faulty", **keys)
    output = capsys.readouterr()
    assert "experts one by one" in output.out and "does without grouped matmuls" in output.err

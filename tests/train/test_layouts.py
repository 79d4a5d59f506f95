"""Every layout gives one process's answer, and continues any other's checkpoint."""

import re

import pytest
import torch
from safetensors.torch import load_file

from megatron.run.cli import main
from tests.support.layouts import LAYOUTS, MODELS, OPTIMIZER, Matrix, layout_keys
from tests.support.runs import assert_same_run, metric, poisoning, tensors, train, write_config

pytestmark = pytest.mark.xdist_group("layouts")

ON_TWO = [
    "pythia-dp",
    "llama-tp2",
    "gpt2-tp2-failing",
    "gpt2-tp2-sp",
    "llama-pp2",
    "gpt2-dp-wrong",
    "alibi-cp2",
    "llama-zero2",
    "llama-zero3-recompute",
    "pythia-offload1",
    "gpt2-offload3",
    "muon-dp",
    "llama-bf16",
    "llama-zero3-recompute-bf16",
    "llama-pp2-fp16",
    "starved-ep2",
    "moemuon-tp2-sp",
]
ON_FOUR = [
    "pythia-tp2-sp-pp2",
    "pythia-tp2-unfused",
    "gpt2-pp2",
    "llama-cp4",
    "llama-tp2-sp-cp2-offload2",
    "muon-tp2",
    "llama-tp2-pp2-bf16",
    "qwenmoe-ep2-zero2",
]
ON_THREE = ["muon-pp3"]

MOVED = {"optimizer": OPTIMIZER, "num_kv_heads": 2, "train_iters": 8, "exit_interval": 2, "eval_interval": 3}
EXPERTS = {**MODELS["deepseek"], "moe_loss_coeff": 0.5, "optimizer": OPTIMIZER, "verify_fast_paths": False}
EXPERTS |= {"train_iters": 3, "train_batch_size": 4, "train_micro_batch_size_per_gpu": None}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1, **LAYOUTS["tp2"], **LAYOUTS["sp"]}
POISONED = {"optimizer": OPTIMIZER, "train_iters": 15, "skip_steps": [[11, 13]], "train_batch_size": 4}
POISONED_LAYOUTS = ["tp2", "pp2", "zero3", "bf16", "tp2-zero3", "tp2-bf16"]
POISONED_ONCE = {**POISONED, "train_iters": 8, "eval_iters": 0}
START = {"train_iters": 1, "extra_save_iters": [0], "eval_iters": 0}


def job(folder, label, **keys):
    """Several jobs may share a run's folder, so each needs a file of its own."""
    return write_config(folder, **keys).rename(folder.with_name(f"{folder.name}-{label}.yml"))


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    """Three launches. The run `moved` goes from TP2 x PP2 to one process, to ZeRO-3 on three ranks, to two ranks."""
    matrix = Matrix(tmp_path_factory.mktemp("layouts"))
    folder, moved = matrix.folder, matrix.folder / "moved"
    first = job(moved, "first", **MOVED, **LAYOUTS["tp2"], **LAYOUTS["pp2"])
    experts = job(folder / "experts", "first", **EXPERTS, **LAYOUTS["ep4"], exit_interval=1)
    matrix.run(4, ON_FOUR, [first, experts, write_config(folder / "start", **START, **LAYOUTS["tp2"])])
    train(moved, **MOVED)
    matrix.run(3, ON_THREE, [job(moved, "third", **MOVED, **LAYOUTS["zero3"])])
    train(folder / "one-then-two", optimizer=OPTIMIZER, exit_interval=3)
    jobs = [
        job(moved, "last", **MOVED, **LAYOUTS["tp2"]),
        job(folder / "experts", "second", **EXPERTS, **LAYOUTS["ep2"], exit_interval=1),
        write_config(folder / "one-then-two", optimizer=OPTIMIZER),
        write_config(folder / "two-then-one", optimizer=OPTIMIZER, exit_interval=3),
        write_config(folder / "dropout", **DROPOUT),
        *[write_config(folder / "dropout-resumed", **DROPOUT, checkpoint_activations=True, exit_interval=3)] * 2,
        *[write_config(folder / "poisoned", **POISONED, exit_interval=12)] * 2,
        *[write_config(folder / f"poisoned-{name}", **POISONED_ONCE, **layout_keys(name)) for name in POISONED_LAYOUTS],
    ]
    matrix.run(2, ON_TWO, jobs)
    return matrix


@pytest.mark.parametrize(
    ("ranks", "case"), [(ranks, case) for ranks, cases in [(2, ON_TWO), (3, ON_THREE), (4, ON_FOUR)] for case in cases]
)
def test_a_layout_trains_as_one_process_does(matrix, ranks, case):
    matrix.check(ranks, case)


def test_a_run_moved_over_four_layouts_matches_an_unbroken_one_and_exports_from_each(matrix, tmp_path):
    unbroken = train(tmp_path / "unbroken", **{**MOVED, "exit_interval": None, "checkpoint_factor": 2})
    moved = matrix.folder / "moved"
    assert_same_run(moved, unbroken, 1e-5)
    torch.testing.assert_close(tensors(moved, "exp_avg"), tensors(unbroken, "exp_avg"), atol=1e-6, rtol=0)
    for step in (2, 4, 6, 8):
        exported = []
        for run in (moved, unbroken):
            output = tmp_path / f"{run.name}-{step}"
            arguments = ["--input_dir", str(run / f"global_step{step}"), "--output_dir", str(output)]
            assert main(["export", *arguments]) == 0
            exported.append(load_file(next(output.glob("*.safetensors"))))
        torch.testing.assert_close(*exported, atol=1e-5, rtol=0)


def test_one_rank_and_two_resume_each_other(matrix, tmp_path):
    unbroken = train(tmp_path / "unbroken", optimizer=OPTIMIZER)
    assert_same_run(matrix.folder / "one-then-two", unbroken, 1e-5)
    assert_same_run(train(matrix.folder / "two-then-one", optimizer=OPTIMIZER), unbroken, 1e-5)


def test_experts_move_from_four_ranks_to_two_and_to_one(matrix, tmp_path):
    assert_same_run(train(matrix.folder / "experts", **EXPERTS), train(tmp_path / "unbroken", **EXPERTS), 1e-5)


def test_sharded_dropout_survives_recomputation_and_resuming(matrix):
    assert_same_run(matrix.folder / "dropout-resumed", matrix.folder / "dropout", 1e-6)


def test_every_layout_starts_from_the_same_weights(matrix, tmp_path):
    alone = tensors(train(tmp_path / "alone", **START), iteration=0)
    torch.testing.assert_close(tensors(matrix.folder / "start", iteration=0), alone, atol=0, rtol=0)
    assert not torch.equal(*alone["blocks.0.mlp.up.weight"].chunk(2))


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(matrix, tmp_path, capsys):
    with poisoning([7]):
        alone = train(tmp_path / "alone", **POISONED)
    assert re.findall(r"step (\d+) is skipped", capsys.readouterr().out) == ["7", "11", "12", "13"]
    two = matrix.folder / "poisoned"
    skipped = metric(two, "train/skipped_steps")
    assert [skipped[step] for step in (6, 7, 10, 12, 15)] == [0, 1, 1, 3, 4]
    losses = metric(two, "train/loss")
    assert losses[7] is None
    assert not {11, 12, 13} & set(losses)
    assert losses[15] == pytest.approx(metric(alone, "train/loss")[15], abs=1e-5)
    torch.testing.assert_close(tensors(two), tensors(alone), atol=1e-5, rtol=0)


@pytest.mark.parametrize("layout", POISONED_LAYOUTS)
def test_every_layout_skips_such_a_step_together(matrix, tmp_path, layout):
    run = matrix.folder / f"poisoned-{layout}"
    skipped = metric(run, "train/skipped_steps")
    assert [skipped[step] for step in (6, 7, 8)] == [0, 1, 1]
    assert all(weight.isfinite().all() for weight in tensors(run).values())
    if "bf16" not in layout:
        with poisoning([7]):
            alone = train(tmp_path / "alone", **POISONED_ONCE)
        torch.testing.assert_close(tensors(run), tensors(alone), atol=1e-5, rtol=0)

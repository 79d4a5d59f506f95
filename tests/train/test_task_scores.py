"""Scores while training, the best checkpoint, and scoring every checkpoint afterwards."""

import json
import math
import os
import signal

import pytest
import torch

from megatron import api
from megatron.checkpoint.format import saved_steps
from megatron.checkpoint.opening import open_model
from megatron.infer.stages import OnRanks
from megatron.run.cli import main
from megatron.tracking.metrics_file import read_metrics
from tests.support.layouts import layout_keys
from tests.support.ranks import train_in_turn
from tests.support.runs import assert_same_run, metric, train, train_status, write_config
from tests.support.tasks import KINDS, write_tasks

pytest.importorskip("lm_eval", reason="needs the extra `eval`")

RUN = {"train_iters": 4, "checkpoint_factor": 2, "hidden_dropout": 0.1}
WORDS = ["e", " the", "zq", "t t"]


@pytest.fixture
def scoring(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it starts pip
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = [{"question": "It is" * n, "choices": WORDS, "label": n % 4, "passage": "a truth " * n} for n in range(1, 7)]
    folder = write_tasks(tmp_path / "tasks", rows)
    return RUN | {"eval_tasks": [folder / f"{name}.yaml" for name in KINDS], "eval_tasks_interval": 2}


def scores_in(folder):
    [curves] = read_metrics(folder / "metrics.jsonl").runs.values()
    return {(name, step): value for name in curves if name.startswith("eval/") for step, value in curves[name].items()}


def test_scores_are_those_of_the_checkpoints_and_change_nothing(scoring, tmp_path):
    layouts = ["tp2-sp", "pp2"]
    plain = [write_config(tmp_path / f"plain-{name}", **RUN, **layout_keys(name)) for name in layouts]
    train_in_turn(2, [*plain, *(write_config(tmp_path / name, **scoring, **layout_keys(name)) for name in layouts)])
    train(tmp_path / "plain-one", **RUN)
    train(tmp_path / "one", **scoring)
    for name in ["one", *layouts]:
        assert_same_run(tmp_path / name, tmp_path / f"plain-{name}")
        assert main(["eval", f"{tmp_path / name}.yml", "--all-checkpoints", "--output", f"{tmp_path / name}-all"]) == 0
        logged = scores_in(tmp_path / name)
        assert {("eval/choice/acc", 2), ("eval/rolling/bits_per_byte", 4), ("eval/free/exact_match", 4)} < set(logged)
        assert logged == pytest.approx(scores_in(tmp_path / f"{name}-all"), rel=1e-5)
    results = json.loads((tmp_path / "one-all" / "global_step2.json").read_text())["results"]
    assert results["rolling"]["bits_per_byte,none"] == pytest.approx(
        scores_in(tmp_path / "one")["eval/rolling/bits_per_byte", 2]
    )


@pytest.mark.extended
def test_the_healthy_checkpoints_of_a_diverged_run_can_be_scored(scoring, tmp_path):
    keys = scoring | {"eval_tasks_interval": None, "keep_best_checkpoint": None}
    run = train(tmp_path / "run", **keys, exit_interval=2)
    assert (
        train_status(
            run, **keys | {"lr": 1e12, "optimizer": None, "allow_config_change": True, "override_lr_scheduler": True}
        )
        == 1
    )
    assert main(["eval", f"{run}.yml", "--output", str(tmp_path / "last.json")]) == 1
    assert main(["eval", f"{run}.yml", "--all-checkpoints", "--output", str(tmp_path / "all")]) == 0
    assert {step for _, step in scores_in(tmp_path / "all")} == {2}


def test_requests_may_be_longer_than_the_window_and_the_training_samples(scoring, tmp_path, capsys):
    keys = {"seq_length": 8, "max_position_embeddings": 64, "sliding_window_width": 8}
    keys |= {"eval_tasks": scoring["eval_tasks"][1:2], "keep_best_checkpoint": "eval/rolling/bits_per_byte"}
    run = train(tmp_path / "run", **scoring | keys | {"train_iters": 2})

    assert "warning" not in capsys.readouterr().err and open_model(run / "best").progress.step == 2
    model, tokenizer = api.load(run, attention_backend="plain")
    passages = ["a truth " * n for n in range(1, 7)]
    nats = 0
    for passage in passages:
        ids = torch.tensor([tokenizer.eod_id, *tokenizer.encode(passage)])
        nats += torch.nn.functional.cross_entropy(model(ids[:-1]), ids[1:], reduction="sum").item()
    expected = nats / math.log(2) / len("".join(passages))
    assert len(ids) > 9 and metric(run, "eval/rolling/bits_per_byte")[2] == pytest.approx(expected, rel=1e-5)
    assert main(["eval", f"{run}.yml", "--output", str(tmp_path / "results.json")]) == 0
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert results["rolling"]["bits_per_byte,none"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"eval_num_fewshot": 50}, "`eval_num_fewshot`"),
        ({"seq_length": 6, "max_position_embeddings": 6}, "`max_gen_toks`"),
    ],
)
def test_a_task_that_cannot_be_scored_is_refused_before_the_first_step(scoring, tmp_path, capsys, keys, words):
    assert train_status(tmp_path / "run", **scoring | keys) == 1
    assert words in capsys.readouterr().err and not saved_steps(tmp_path / "run")


def test_scoring_that_a_stop_cut_short_runs_at_the_restart(scoring, tmp_path, monkeypatch):
    logits = OnRanks.logits
    with monkeypatch.context() as patch:
        patch.setattr(OnRanks, "logits", lambda *given: os.kill(os.getpid(), signal.SIGUSR1) or logits(*given))
        train_status(tmp_path / "run", **scoring)
    assert saved_steps(tmp_path / "run") == [2] and not metric(tmp_path / "run", "eval/choice/acc")
    keys = {"keep_best_checkpoint": "eval/rolling/bits_per_byte"}
    assert list(metric(train(tmp_path / "run", **scoring, **keys), "eval/choice/acc")) == [2, 4]
    assert open_model(tmp_path / "run" / "best").progress.step == 4


def test_the_best_checkpoint_outlives_pruning_and_a_restart(tmp_path):
    # The rate climbs until it does harm.
    keys = {"optimizer": {"params": {"lr": 0.6}}, "warmup": 1, "train_iters": 12, "eval_interval": 1}
    keys |= {"keep_last_n_checkpoints": 1, "checkpoint_factor": 5, "keep_best_checkpoint": "valid/loss"}
    train(tmp_path / "run", **keys, exit_interval=8)
    losses = metric(run := train(tmp_path / "run", **keys), "valid/loss")
    best = min(losses, key=losses.get)
    assert best < 8 and saved_steps(run) == [best, 12] and open_model(run / "best").progress.step == best
    recorded = json.loads((run / "best.json").read_text())
    assert recorded.items() >= {"version": 1, "step": best, "metric": "valid/loss", "value": losses[best]}.items()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"eval_tasks": None}, "needs `eval_tasks`"),
        (layout_keys("zero3"), "--all-checkpoints"),
        ({"keep_best_checkpoint": "eval/choice/accuracy"}, "the run has eval/choice/acc"),
    ],
)
def test_mistakes_are_named(scoring, tmp_path, capsys, keys, words):
    assert train_status(tmp_path / "run", **scoring | keys) == 1
    assert words in capsys.readouterr().err

"""Scores while training, the best checkpoint, and scoring every checkpoint afterwards."""

import json
import os
import signal

import pytest

from megatron.checkpoint import open_model
from megatron.checkpoint.folders import saved_steps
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


def test_a_stop_during_scoring_is_made_up_for(scoring, tmp_path, monkeypatch):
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
    assert json.loads((run / "best.json").read_text()) == {
        "version": 1,
        "step": best,
        "metric": "valid/loss",
        "value": losses[best],
    }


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

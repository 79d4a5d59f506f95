"""`deepy average`."""

import shutil

import pytest
import torch

from megatron import api
from megatron.run.cli import main
from tests.support.hf_models import export, load_strictly, logit_gap, native_checkpoint, random_model, some_tokens
from tests.support.runs import ROOT, metric, tensors, train
from tests.support.text_tools import chat_tokenizer


def average(*arguments):
    return main(["average", *map(str, arguments)])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("averaged") / "run", train_iters=3, checkpoint_factor=1)


def test_the_mean_is_a_model_like_any_other(run, tmp_path):
    mean = tmp_path / "mean"
    assert average(run, "--last", 2, "--weights", 1, 3, "--output", mean) == 0
    earlier, later = tensors(run, iteration=2), tensors(run)
    torch.testing.assert_close(tensors(mean), {name: earlier[name] / 4 + 3 * later[name] / 4 for name in later})
    export(mean, tmp_path / "hf")
    assert main(["inspect", str(mean)]) == 0
    assert logit_gap(api.load(mean)[0], load_strictly(tmp_path / "hf"), some_tokens(30)) < 1e-5
    assert "`run/global_step3` | 0.75" in (tmp_path / "hf" / "README.md").read_text()
    assert list(metric(train(tmp_path / "more", load=mean, train_iters=2), "train/loss")) == [1, 2]

    assert average(tmp_path / "hf", mean, "--output", tmp_path / "again") == 0
    torch.testing.assert_close(tensors(tmp_path / "again"), tensors(mean))


def test_mistakes_write_nothing(run, tmp_path, capsys):
    native_checkpoint(tmp_path / "other")
    for arguments, words in {
        (run,): "two models or more",
        (run, "--last", 4): "holds 3 checkpoints",
        (run, run / "global_step3"): "named twice",
        (run, "--last", 2, "--weights", 1): "needs 2 numbers",
        (run, "--last", 2, "--weights", 1, "nan"): "needs 2 numbers",
        (run, tmp_path / "other"): "one architecture",
    }.items():
        assert average(*arguments, "--output", tmp_path / "mean") == 1
        assert words in capsys.readouterr().err and not (tmp_path / "mean").exists()
    assert average(run, "--last", 2, "--output", tmp_path / "other") == 1


def test_last_skips_the_steps_that_a_rollback_abandoned(tmp_path):
    run = train(tmp_path / "run", train_iters=4, extra_save_iters=[1, 3], exit_interval=3)
    train(run, train_iters=4, extra_save_iters=[2], iteration=1, weight_decay=0.3)
    assert (run / "global_step3").is_dir()
    assert average(run, "--last", 3, "--output", tmp_path / "mean") == 0
    steps = [tensors(run, iteration=step) for step in (1, 2, 4)]
    expected = {name: sum(step[name] for step in steps) / 3 for name in steps[0]}
    torch.testing.assert_close(tensors(tmp_path / "mean"), expected)


def test_only_related_models_are_averaged(run, tmp_path, refused):
    apart = train(tmp_path / "apart", train_iters=1, seed=7)
    tuned = [train(tmp_path / f"tuned{seed}", load=run, finetune=True, train_iters=1, seed=seed) for seed in (1, 2)]
    assert average(*tuned, "--output", tmp_path / "soup") == 0
    # Neither a Hugging Face model nor a tuned one says which seed it began with.
    for other in (run, tuned[0], export(run, tmp_path / "hf")):
        assert "--allow-unrelated" in refused("average", apart, other, "--output", tmp_path / "mean")
    assert not (tmp_path / "mean").exists()
    assert average(apart, run, "--output", tmp_path / "mean", "--allow-unrelated") == 0


def test_tokens_that_share_an_id_are_not_mixed(tmp_path, refused):
    for name in ("one", "two"):
        chat_tokenizer(tmp_path / name, None, special=[f"<{name}>"])
        random_model("llama", vocab_size=2060).save_pretrained(tmp_path / name)
    assert "'<one>'" in refused("average", tmp_path / "one", tmp_path / "two", "--output", tmp_path / "mean")


def test_a_weight_of_no_dimensions(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    keys = {"mlp_config": [[["squared_relu:SquaredRelu"], 2]], "train_iters": 2, "checkpoint_factor": 1}
    run = train(tmp_path / "run", **keys)
    assert average(run, "--last", 2, "--trust-code", "--output", tmp_path / "mean") == 0
    earlier, later = tensors(run, iteration=1), tensors(run)
    assert any(value.dim() == 0 for value in later.values())
    torch.testing.assert_close(tensors(tmp_path / "mean"), {name: (earlier[name] + later[name]) / 2 for name in later})


def test_a_mean_that_was_killed_as_it_moved_in_is_written_again(run, tmp_path, refused):
    mean = tmp_path / "mean"
    assert average(run, "--last", 2, "--output", mean) == 0
    expected = tensors(mean)
    assert "already there" in refused("average", run, "--last", 3, "--output", mean)
    assert "manifest.json" in refused("export", "--model", run, "--output_dir", mean)
    (mean / "manifest.json").unlink()
    assert average(run, "--last", 2, "--output", mean) == 0
    torch.testing.assert_close(tensors(mean), expected)
    damaged = shutil.copytree(run / "global_step3", tmp_path / "copy", ignore=shutil.ignore_patterns("*.json", "exp*"))
    assert "already there" in refused("average", run, "--last", 2, "--output", damaged)

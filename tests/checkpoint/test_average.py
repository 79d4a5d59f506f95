"""`deepy average`."""

import pytest
import torch

from megatron import api
from megatron.run.cli import main
from tests.support.hf_models import export, load_strictly, logit_gap, native_checkpoint, some_tokens
from tests.support.runs import metric, tensors, train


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

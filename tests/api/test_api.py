"""Deepy from a script: the same results as the commands, and nothing left behind."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers

from megatron import api
from megatron.run.cli import main
from tests.support.runs import ROOT, TINY, metric, write_config


def global_state():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(), torch.get_num_threads()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("api") / "run"
    return folder, api.train(**TINY, save=folder)


def test_the_public_names_are_those_of_the_manual():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert api.__all__ == ["UserError", "check", "export", "generate", "load", "train"]
    assert all(f"`api.{name}" in manual for name in api.__all__)


def test_training_returns_the_metrics_that_the_command_logs(trained, tmp_path):
    assert main(["train", str(write_config(tmp_path / "command"))]) == 0
    for name in ("train/loss", "valid/loss", "test/loss"):
        assert trained[1][name] == metric(tmp_path / "command", name)


def test_each_call_on_a_preset_gets_a_run_of_its_own(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = {"hidden_size": 16, "ffn_hidden_size": 16, "seq_length": 16, "num_workers": 0, "eval_iters": 0}
    small |= {"train_iters": 3, "log_interval": 1}
    calls = [{"lr": 1e-3}, {"lr": 1e-2}, {"lr": 1e-2, "num_layers": 1}, {"lr": 1e-2, "train_iters": 2}]
    calls[0] |= {"num_kv_heads": 2}
    calls += [{"lr": 1e-3}]  # a run that goes on would take the missing key from the first call's checkpoint
    losses = [api.train("tiny", **small | keys)["train/loss"] for keys in calls]
    assert losses == [api.train("tiny", **small | keys, save=None)["train/loss"] for keys in calls]
    assert "runs/tiny-5" in capsys.readouterr().err
    assert api.train("tiny", **small | calls[1])["train/loss"] == losses[1]
    assert "nothing is left to train" in capsys.readouterr().err and len(list(tmp_path.glob("runs/*"))) == 5
    with pytest.raises(api.UserError, match="lr"):
        api.train("tiny", **small, lr=0.5, save="runs/tiny")


def test_runs_that_share_a_log_dir_get_their_own_curves(tmp_path):
    def losses(save, seed, **more):
        keys = TINY | {"train_iters": 2, "train_batch_size": 2, "log_dir": tmp_path / "logs"}
        return api.train(**keys, save=save and tmp_path / save, seed=seed, **more)["train/loss"]

    assert list(losses("first", 1, exit_interval=1)) == [1]
    second = losses("second", 2)
    first = losses("first", 1)
    assert first != second and list(first) == [1, 2]
    assert losses(None, 1) == first and losses(None, 2) == second
    assert losses("first", 1) == first and losses("second", 2) == second


def test_a_loaded_model_gives_its_exports_logits_and_text(trained, tmp_path):
    model, tokenizer = api.load(trained[0])
    exported = transformers.AutoModelForCausalLM.from_pretrained(api.export(trained[0], tmp_path / "hf"))
    ids = tokenizer.encode("It is a truth")
    assert isinstance(ids, list)
    expected = exported(torch.tensor([ids])).logits
    torch.testing.assert_close(model(torch.tensor([ids])), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(model(ids), expected[0], atol=1e-5, rtol=0)
    torch.testing.assert_close(api.load(tmp_path / "hf")[0](ids), expected[0], atol=1e-5, rtol=0)
    continued = exported.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0, len(ids) :]
    text = api.generate(trained[0], "It is a truth", maximum_tokens=8)
    assert text == tokenizer.decode(continued.tolist())
    assert api.generate(trained[0], ["She", "It is a truth"], maximum_tokens=8)[1] == text


def test_a_loaded_model_is_a_plain_module(trained):
    model, _ = api.load(trained[0])
    ids, seen = torch.tensor([[5, 6, 7]]), []
    model.blocks["1"].register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        losses.append(torch.nn.functional.cross_entropy(model(ids)[0], ids[0]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]
    assert seen == [(1, 3, 32)] * 2


def test_check_returns_what_the_command_prints(capsys):
    assert main(["check", "tiny", "--set=num_layers=3", "--world-size=2", "--gpu-memory=40", "--json"]) == 0
    assert api.check("tiny", num_layers=np.int64(3), world_size=2, gpu_memory=40) == json.loads(capsys.readouterr().out)
    assert api.check("tiny", save="a 😀: #2")["config"]["save"] == "a 😀: #2"


def test_no_process_group_or_seed_is_left_behind(tmp_path):
    before, had_group = global_state(), dist.is_initialized()
    api.train(**TINY | {"train_iters": 1}, save=tmp_path / "run", hidden_dropout=0.1)
    with torch.no_grad():
        assert list(api.train(**TINY | {"train_iters": 1})["train/loss"]) == [1]
    api.load(tmp_path / "run")
    api.generate(tmp_path / "run", "It", temperature=1, maximum_tokens=2)
    with pytest.raises(api.UserError, match="diverged"):
        api.train(**TINY | {"optimizer": {"type": "SGD", "params": {"lr": 1e9}}}, save=tmp_path / "bad")
    assert global_state() == before
    assert dist.is_initialized() == had_group


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.train("tiny", num_layer=2), "^`num_layer`.*num_layers"),
        (lambda: api.generate(torch.nn.Identity(), "It"), "by its folder"),
        (lambda: api.train({"num_layers": 2}), r"Pass a dict as \*\*keys"),
        (lambda: api.train("tiny", train_impl=object()), "`train_impl` cannot be a config's value"),
        (lambda: api.check("tiny", world_size=0), "`world_size`"),
        (lambda: api.load("./no/such/run"), "no/such/run"),
        (lambda: api.generate("./run", [[1, 2]]), "must be text"),
        (lambda: api.export("./run", "out", precision="int8"), "`precision`"),
    ],
)
def test_a_mistake_raises(call, message):
    with pytest.raises(api.UserError, match=message):
        call()


def test_a_mistake_that_only_the_ranks_meet_raises_too(tmp_path):
    with pytest.raises(api.UserError, match=r"one sample|too (small|few)"):
        (tmp_path / "short.txt").write_text("Hi.")
        api.train(**TINY | {"data_path": tmp_path / "short.txt"}, save=tmp_path / "run", num_gpus=2)


def test_the_notebook_runs(tmp_path):
    cells = json.loads((ROOT / "examples" / "tour.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code += "\nimport torch.distributed\nassert not torch.distributed.is_initialized()"
    shortened = code.replace("STEPS = 200", "STEPS = 4")
    assert shortened != code
    result = subprocess.run([sys.executable, "-c", shortened], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "runs" / "tour-hf" / "config.json").exists()

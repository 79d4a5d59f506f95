"""Users' own objectives, mixers and feed-forwards, as the examples write them."""

import sys

import pytest
import torch

from examples.focal_loss import FocalLoss
from examples.squared_relu import SquaredRelu
from megatron import api
from megatron.config import custom
from megatron.run.cli import main
from tests.support.layouts import OPTIMIZER, layout_keys
from tests.support.ranks import train_in_turn
from tests.support.runs import ROOT, TINY, assert_same_run, metric, tensors, train, write_config

pytestmark = pytest.mark.xdist_group("custom code")

COMMON = {"optimizer": OPTIMIZER, "document_masking": True}
OBJECTIVE = {**COMMON, "train_impl": "examples.focal_loss:FocalLoss", "objective_options": {"gamma": 3}}
ALL_THREE = {
    **OBJECTIVE,
    "attention_config": ["examples.gated_convolution:GatedConvolution", "global"],
    "mixer_options": {"taps": 3},
    "mlp_config": "examples.squared_relu:SquaredRelu",
}
FAULTY = "tests.api.faulty_layers:"


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("custom") / "alone", **ALL_THREE)


def test_the_examples_match_one_process_under_three_layouts_across_resumes(alone, tmp_path):
    jobs = []
    for layout in ("pp2", "zero3-recompute", "zero2"):
        keys = {key: value for key, value in layout_keys(layout).items() if key != "mlp_tile_tokens"}
        jobs.append(write_config(tmp_path / "moved", **ALL_THREE, **keys, exit_interval=2).rename(tmp_path / layout))
    jobs += [write_config(tmp_path / name, **OBJECTIVE, **layout_keys(name)) for name in ("tp2-sp", "cp2")]
    train_in_turn(2, jobs)
    assert_same_run(tmp_path / "moved", alone, 1e-5)
    name = "objective/cross_entropy"
    torch.testing.assert_close(metric(tmp_path / "moved", name), metric(alone, name), atol=1e-5, rtol=0)
    reference = train(tmp_path / "objective", **OBJECTIVE)
    assert_same_run(tmp_path / "tp2-sp", reference, 1e-5)
    assert_same_run(tmp_path / "cp2", reference, 1e-5)


def test_a_step_is_that_of_plain_torch_on_the_same_loss(tmp_path, monkeypatch):
    batches, call = [], FocalLoss.__call__
    monkeypatch.setattr(FocalLoss, "__call__", lambda *arguments: batches.append(arguments[2]) or call(*arguments))
    sgd = {"optimizer": {"type": "SGD", "params": {"lr": 1.0}}, "weight_decay": 0, "gradient_clipping": 0, "warmup": 0}
    keys = {**sgd, "train_iters": 1, "lr_decay_style": "constant", "extra_save_iters": [0], "document_masking": False}
    run = train(tmp_path / "run", **ALL_THREE | keys)
    model, _ = api.load(run, iteration=0)
    del batches[:-6]  # those of the check before training
    tokens, labels = (torch.cat([getattr(batch, name) for batch in batches]) for name in ("tokens", "labels"))
    log_probs = model(tokens).log_softmax(-1).gather(-1, labels.unsqueeze(-1))
    loss = -((1 - log_probs.exp()) ** 3 * log_probs).mean()
    loss.backward()
    assert metric(run, "train/loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    stepped = {name: weight.detach() - weight.grad for name, weight in model.canonical_parameters().items()}
    torch.testing.assert_close(tensors(run), stepped, atol=1e-5, rtol=0)


def test_a_custom_model_generates_alike_with_and_without_a_cache_and_is_counted(alone):
    prompts, keys = ["It is a truth", "She"], {"maximum_tokens": 8, "temperature": 1, "trust_code": True}
    assert api.generate(alone, prompts, **keys) == api.generate(alone, prompts, **keys, recompute=True)
    weights = sum(tensor.numel() for tensor in tensors(alone).values())
    assert api.check(**TINY | ALL_THREE)["parameters"] == weights


def test_code_that_only_a_checkpoint_names_is_imported_only_if_allowed(alone, tmp_path, monkeypatch, refused):
    modules = ["examples.gated_convolution", "examples.squared_relu", "examples.focal_loss"]
    monkeypatch.setattr(custom, "_allowed", set())
    for module in modules:
        monkeypatch.delitem(sys.modules, module, raising=False)
    (tmp_path / "text.txt").write_text("It is a truth.")
    generate = ["generate", "--model", str(alone), "--prompt", "It", "--set=maximum_tokens=2"]
    score = ["score", "--model", str(alone), "--input", str(tmp_path / "text.txt"), "--output", str(tmp_path / "s")]
    tuning = write_config(tmp_path / "tuned", load=alone, finetune=True)
    for command in (generate, score, ["train", tuning], ["check", tuning]):
        assert "trust_code" in refused(*command), command
    assert "layers of your own" in refused("export", "--input_dir", alone, "--output_dir", tmp_path / "hf")
    with pytest.raises(api.UserError, match="trust_code"):
        api.load(alone)
    assert main(["inspect", str(alone)]) == main(["inspect", str(alone), "--step=1"]) == 0
    assert not set(modules) & set(sys.modules)
    assert main([*score, "--trust-code"]) == 0
    monkeypatch.setattr(custom, "_allowed", set())
    assert main([*generate, "--set=trust_code=true"]) == 0
    assert set(modules) & set(sys.modules) == set(modules[:2])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention_config": FAULTY + "SeesAhead"}, "later tokens"),
        ({"attention_config": FAULTY + "CrossesDocuments", "document_masking": True}, "earlier documents"),
        ({"attention_config": FAULTY + "WrapsRound"}, "later tokens"),
        ({"attention_config": FAULTY + "SeesAheadInValidation"}, "outside training"),
        ({"mlp_config": FAULTY + "HiddenState"}, "state that changes in training"),
        ({"mlp_config": FAULTY + "AlwaysDrops"}, "changes from call to call"),
        ({"mlp_config": FAULTY + "UnlistedWeight"}, "nn.ModuleList"),
        ({"mlp_config": "examples.gated_convolution:GatedConvolution"}, "`forward(self, hidden)`"),
        ({"train_impl": FAULTY + "Mean"}, "Return the sum"),
        ({"train_impl": FAULTY + "WorstSample"}, "compares_samples = True"),
        ({"train_impl": FAULTY + "ShiftsAgain"}, "shifted already"),
        ({"mlp_config": FAULTY + "CrossesDocuments"}, "only a mixer may"),
        ({"attention_config": FAULTY + "MixesSamples"}, "other samples"),
        ({"attention_config": FAULTY + "WrongShape"}, "its input's shape"),
        ({"mlp_config": FAULTY + "IdleWeight"}, "`idle` gets no gradient"),
        ({"mlp_config": FAULTY + "RunningState"}, "a checkpoint would lose"),
        ({"mlp_config": FAULTY + "Missing"}, "has no Missing"),
        ({"mlp_config": "no_such_module:Class"}, "no_such_module"),
        ({"mlp_config": FAULTY + "Mixer", "mlp_options": {"widht": 2}}, "widht"),
        ({"mlp_config": FAULTY + "Mixer", "model_parallel_size": 2}, "model_parallel_size"),
        ({"train_impl": FAULTY + "PerToken"}, "as one number"),
        ({"train_impl": FAULTY + "Detached"}, "has no gradient"),
    ],
)
def test_a_mistake_in_a_class_is_named_before_any_update(keys, message, tmp_path, refused):
    assert message in refused("train", write_config(tmp_path / "run", **keys))
    assert not list(tmp_path.glob("run/global_step*"))


def test_an_objective_may_compare_samples_on_purpose_or_in_an_undivided_step(tmp_path):
    train(tmp_path / "meant", train_impl=FAULTY + "WorstSampleOnPurpose", train_iters=1, train_batch_size=4)
    train(tmp_path / "whole", train_impl=FAULTY + "WorstSample", train_iters=1, train_batch_size=2)


def test_a_mixer_that_knows_no_documents_never_sees_padding(tmp_path):
    run = train(tmp_path / "run", attention_config=FAULTY + "CrossesDocuments")
    model, ids = api.load(run)[0], torch.tensor([[9, 9, 5, 6, 7]])
    behind_padding = model.hidden_states(ids, segment_ids=torch.tensor([[0, 0, 1, 1, 1]]))[:, 2:]
    torch.testing.assert_close(behind_padding, model.hidden_states(ids[:, 2:]))


def test_a_resume_with_other_options_is_refused(alone, refused):
    assert "mixer_options" in refused("train", write_config(alone, **ALL_THREE | {"mixer_options": {"taps": 4}}))


class Renamed(SquaredRelu):
    pass


def test_a_renamed_class_resumes(alone, tmp_path, capsys):
    train(tmp_path / "run", **ALL_THREE, exit_interval=3)
    keys = ALL_THREE | {"mlp_config": f"{__name__}:Renamed"}
    assert main(["train", str(write_config(tmp_path / "run", **keys))]) == 1
    assert "`allow_config_change: true`" in capsys.readouterr().err
    assert_same_run(train(tmp_path / "run", **keys, allow_config_change=True), alone)
    assert "the classes in `mlp_config` are taken for those of" in capsys.readouterr().err

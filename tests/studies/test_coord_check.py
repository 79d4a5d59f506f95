"""The coordinate check passes muP, and would not pass the standard parametrisation."""

import re

import pytest

from megatron.model.init import MupScaling
from megatron.run.cli import main
from tests.support.runs import write_config

EXTENDED = pytest.mark.extended
MUON = {"type": "Muon", "params": {"lr": 0.01}}
EXPERTS = {"moe_num_experts": 4, "moe_top_k": 2, "moe_router_type": "topk", "moe_ffn_hidden_size": 32}


def check(folder, capsys, **keys):
    config = write_config(folder / "run", **{"train_batch_size": 2, "optimizer": {"params": {"lr": 0.01}}} | keys)
    status = main(["coord-check", str(config), "--widths", "32", "256", "-o", str(folder / "check.png")])
    assert (folder / "check.png").exists() and not (folder / "run").exists()
    return status, [float(slope) for slope in re.findall(r"width\^(-?[0-9.]+)", capsys.readouterr().out)]


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param({}, id="adam"),
        pytest.param({"optimizer": MUON, "no_weight_tying": True}, id="muon"),
        pytest.param(EXPERTS, id="experts", marks=EXTENDED),
        pytest.param({"attention_config": ["mamba", "gated_delta_net"]}, id="recurrent", marks=EXTENDED),
    ],
)
def test_changes_keep_their_size_under_mup_alone(tmp_path, capsys, keys):
    status, (scaled, standard) = check(tmp_path, capsys, init_method="small_init", **keys)
    assert status == 0 and abs(scaled) <= 0.25 and standard > 0.4


def test_rates_that_are_not_scaled_fail_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("megatron.engine.optimizers.mup_scaling", lambda *_: MupScaling(1, 1, 1))
    assert check(tmp_path, capsys)[0] == 1

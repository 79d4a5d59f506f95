"""A model with every kind of mixer in each layout, against one process."""

import pytest

from tests.support.layouts import COMMON, OPTIMIZER, Matrix, layout_keys
from tests.support.ranks import train_in_turn
from tests.support.recurrent import MODELS
from tests.support.runs import assert_same_run, train, write_config

HYBRID = {**MODELS["hybrid"], "recurrence_span_tokens": 20, "document_masking": True}
VARIANTS = {
    "hybrid": HYBRID,
    "muon": {**HYBRID, "optimizer": {**OPTIMIZER, "type": "Muon"}, "document_masking": False, "gpt_j_residual": True},
    "mamba": {**MODELS["mamba"], "num_attention_heads": 1},
}
LAYOUTS = ["dp", "tp2", "pp2", "zero2", "zero3", "offload3", "tp2-sp-recompute", "selective", "tp2-bf16", "zero3-fp16"]
EXTENDED = [*(f"hybrid-{layout}" for layout in LAYOUTS), "muon-tp2", "muon-zero2", "mamba-tp2"]


class RecurrentMatrix(Matrix):
    def keys(self, case):
        model, _, layouts = case.partition("-")
        return {**COMMON, **self.data, **VARIANTS[model], **layout_keys(layouts)}


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(["hybrid-tp2-sp"], id="usual"),
        pytest.param(EXTENDED, id="extended", marks=pytest.mark.extended),
        pytest.param(
            ["hybrid-tp2-sp-selective-compiled"], id="compiled", marks=[pytest.mark.extended, pytest.mark.compiled]
        ),
    ],
)
def test_a_layout_trains_recurrent_layers_as_one_process_does(cases, tmp_path, subtests):
    matrix = RecurrentMatrix(tmp_path)
    matrix.run(2, cases)
    for case in cases:
        with subtests.test(case):
            matrix.check(2, case)


@pytest.mark.extended
def test_a_recurrent_run_resumes_under_other_layouts(tmp_path):
    keys = {**HYBRID, "optimizer": OPTIMIZER, "train_iters": 6, "exit_interval": 2, "verify_fast_paths": False}
    for layout in ("tp2", "zero3"):
        train_in_turn(2, [write_config(tmp_path / "moved", **keys, **layout_keys(layout))])
    reference = train(tmp_path / "reference", **keys | {"exit_interval": None})
    assert_same_run(train(tmp_path / "moved", **keys | {"exit_interval": None}), reference, tolerance=1e-5)

"""A model with every kind of mixer in each layout, against one process."""

import pytest

from tests.support.layouts import COMMON, OPTIMIZER, Matrix, layout_keys
from tests.support.ranks import fast_paths_of, keeping_findings
from tests.support.recurrent import MODELS
from tests.support.runs import assert_same_run, metric, train, write_config

HYBRID = {**MODELS["hybrid"], "recurrence_span_tokens": 20, "document_masking": True}
VARIANTS = {
    "hybrid": HYBRID,
    "muon": {**HYBRID, "optimizer": {**OPTIMIZER, "type": "Muon"}, "document_masking": False, "gpt_j_residual": True},
    "mamba": {**MODELS["mamba"], "num_attention_heads": 1},
}
CASES = [
    *(f"hybrid-{layout}" for layout in ("tp2-sp", "pp2", "zero2", "zero3-recompute", "tp2-selective-bf16")),
    "muon-tp2",
    "mamba-tp2",
]
MOVED = {**HYBRID, "optimizer": OPTIMIZER, "exit_interval": 2, "verify_fast_paths": False}

pytestmark = pytest.mark.extended


class RecurrentMatrix(Matrix):
    def keys(self, case):
        model, _, layouts = case.partition("-")
        return {**COMMON, **self.data, **VARIANTS[model], **layout_keys(layouts)}


def test_a_layout_trains_recurrent_layers_as_one_process_does_and_resumes_another_s(tmp_path, subtests):
    matrix = RecurrentMatrix(tmp_path)
    legs = [
        write_config(tmp_path / layout, save=tmp_path / "moved", **MOVED, **layout_keys(layout))
        for layout in ("tp2", "zero3")
    ]
    matrix.run(2, CASES, legs)
    for case in CASES:
        with subtests.test(case):
            matrix.check(2, case)
    moved, reference = (train(tmp_path / name, **MOVED | {"exit_interval": None}) for name in ("moved", "reference"))
    assert_same_run(moved, reference, tolerance=1e-5)


@pytest.mark.compiled
def test_compiled_recurrent_blocks_pass_the_start_up_check_in_bfloat16(tmp_path):
    keys = {**HYBRID, "attention_config": ["mamba", "gated_delta_net", "rwkv"], "num_layers": 3, "pos_emb": "none"}
    keys |= {"precision": "bfloat16", "checkpoint_activations": True, "train_iters": 3}
    with keeping_findings(tmp_path / "found", rank=0):
        compiled = train(tmp_path / "compiled", compile=True, **keys)
    problems = fast_paths_of(tmp_path / "found")
    assert {"compiled blocks", "recurrence in chunks"} <= problems.keys() and not any(problems.values())
    eager = train(tmp_path / "eager", verify_fast_paths=False, **keys)
    assert metric(compiled, "train/loss") == pytest.approx(metric(eager, "train/loss"), abs=0.02)

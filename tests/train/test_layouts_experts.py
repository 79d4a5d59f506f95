"""A mixture of experts gives one process's answer in every layout, and continues under another expert size."""

import pytest

from megatron.checkpoint.stored import WEIGHTS, Progress
from megatron.checkpoint.writer import Fragment, RunDescription, save_checkpoint
from megatron.config.root import build_config
from megatron.model import LanguageModel
from megatron.parallel.host_group import HostGroup
from tests.support.layouts import LAYOUTS, MODELS, OPTIMIZER, Matrix
from tests.support.runs import TINY, assert_same_run, metric, tensors, train, write_config

pytestmark = pytest.mark.xdist_group("experts")

USUAL = {
    2: ["starved-ep2", "qwenmoe-zero3", "sinkhorn-cp2", "moemuon-tp2-sp"],
    4: ["qwenmoe-ep2-zero2", "starved-tp2-ep2"],
}
EXTENDED = {
    2: [
        *("qwenmoe-dp", "qwenmoe-tp2", "qwenmoe-pp2", "qwenmoe-ep2-selective", "qwenmoe-cp2-ep2", "qwenmoe-offload2"),
        *("deepseek-zero3-recompute", "deepseek-offload1", "deepseek-tp2", "deepseek-ep2-zero2", "deepseek-ep2-wrong"),
        *("sinkhorn-ep2", "sinkhorn-tp2-sp", "moemuon-dp", "moemuon-offload1"),
        *("allchosen-ep2-bf16", "allchosen-ep2-fp16", "allchosen-zero3-fp16", "allchosen-zero3-bf16"),
        *("allchosen-offload2-fp16", "allchosen-offload1-bf16", "allchosen-pp2-fp16"),
    ],
    4: [
        *("starved-ep4", "qwenmoe-ep2-pp2", "deepseek-ep2-overlap", "deepseek-tp2-pp2", "qwenmoe-tp2-sp-ep2-recompute"),
        *("sinkhorn-tp2-ep2", "sinkhorn-cp2-ep4", "moemuon-ep2", "moemuon-tp2-ep2", "qwenmoe-tp2-zero3"),
    ],
}
COMPILED = ["qwenmoe-tp2-sp-compiled", "deepseek-selective-compiled", "sinkhorn-cp2-compiled", "qwenmoe-ep2-compiled"]
MOVED = {**MODELS["deepseek"], "moe_loss_coeff": 0.5, "optimizer": OPTIMIZER, "exit_interval": 2}


class ExpertMatrix(Matrix):
    """In the model `starved`, no token ever chooses the second half of the experts."""

    def __init__(self, folder):
        super().__init__(folder)
        config = build_config({**TINY, **MODELS["deepseek"], "padded_vocab_size": 515})[0]
        model = LanguageModel(config.model).initialize(0)
        for layer in ("1", "2"):
            model.blocks[layer].mlp.router.bias[4:] = -9
        weights, specs = model.canonical_parameters(), model.shard_specs()
        fragments = [Fragment(name, specs[name], 0, {WEIGHTS: value.flatten()}) for name, value in weights.items()]
        save_checkpoint(
            folder / "start", fragments, Progress(0, 0, 12, 0), RunDescription(config.to_flat()), HostGroup()
        )

    def keys(self, case):
        start = {"load": self.folder / "start", "finetune": True} if "starved" in case else {}
        return super().keys(case.replace("starved", "deepseek")) | start


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    """The run `moved` goes from four expert ranks to two, and then to one process."""
    matrix = ExpertMatrix(tmp_path_factory.mktemp("experts"))
    for ranks in (4, 2):
        matrix.run(ranks, USUAL[ranks], [write_config(matrix.folder / "moved", **MOVED, **LAYOUTS[f"ep{ranks}"])])
    train(matrix.folder / "moved", **MOVED)
    return matrix


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    matrix = ExpertMatrix(tmp_path_factory.mktemp("more-experts"))
    for ranks, cases in EXTENDED.items():
        matrix.run(ranks, cases)
    return matrix


def each(cases):
    return pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks in cases for case in cases[ranks]])


def check(matrix, ranks, case):
    matrix.check(ranks, case)
    folder, reference = matrix.folder / f"{ranks}-{case}", matrix.reference(case.split("-")[0])
    tolerance = 2e-2 if "16" in case else 1e-5
    for name in ("experts/max_load", "experts/balance_loss", "experts/z_loss", "expert_load/1/3"):
        assert metric(folder, name) == pytest.approx(metric(reference, name), rel=tolerance) != {}
    if "starved" in case:
        assert min(metric(folder, "experts/idle_share").values()) >= 0.5
        assert not tensors(folder, "weights")["blocks.1.mlp.router.bias"][4:].gt(-8).any()


@each(USUAL)
def test_a_layout_trains_experts_as_one_process_does(matrix, ranks, case):
    check(matrix, ranks, case)


def test_a_run_resumes_under_other_expert_sizes(matrix, tmp_path):
    assert_same_run(matrix.folder / "moved", train(tmp_path / "unbroken", **{**MOVED, "exit_interval": None}), 1e-5)


@pytest.mark.extended
@each(EXTENDED)
def test_so_does_every_other_layout(extended, ranks, case):
    check(extended, ranks, case)


@pytest.mark.extended
@pytest.mark.compiled
def test_so_do_compiled_blocks(tmp_path):
    matrix = ExpertMatrix(tmp_path)
    matrix.run(2, COMPILED)
    for case in COMPILED:
        check(matrix, 2, case)

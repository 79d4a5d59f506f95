"""The full matrix of layouts for mixtures of experts. test_layouts.py has a few of them."""

import pytest

from tests.support.layouts import Matrix

pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("experts")]

CASES = {
    2: [
        *("qwenmoe-zero3", "sinkhorn-cp2"),
        *("qwenmoe-dp", "qwenmoe-tp2", "qwenmoe-pp2", "qwenmoe-ep2-selective", "qwenmoe-cp2-ep2", "qwenmoe-offload2"),
        *("deepseek-zero3-recompute", "deepseek-offload1", "deepseek-tp2", "deepseek-ep2-zero2", "deepseek-ep2-wrong"),
        *("sinkhorn-ep2", "sinkhorn-tp2-sp", "moemuon-dp", "moemuon-offload1"),
        *("allchosen-ep2-bf16", "allchosen-ep2-fp16", "allchosen-zero3-fp16", "allchosen-zero3-bf16"),
        *("allchosen-offload2-fp16", "allchosen-offload1-bf16", "allchosen-pp2-fp16"),
    ],
    4: [
        "starved-tp2-ep2",
        *("starved-ep4", "qwenmoe-ep2-pp2", "deepseek-ep2-overlap", "deepseek-tp2-pp2", "qwenmoe-tp2-sp-ep2-recompute"),
        *("sinkhorn-tp2-ep2", "sinkhorn-cp2-ep4", "moemuon-ep2", "moemuon-tp2-ep2", "qwenmoe-tp2-zero3"),
    ],
}
COMPILED = ["qwenmoe-tp2-sp-compiled", "deepseek-selective-compiled", "sinkhorn-cp2-compiled", "qwenmoe-ep2-compiled"]


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    matrix = Matrix(tmp_path_factory.mktemp("experts"))
    for ranks, cases in CASES.items():
        matrix.run(ranks, cases)
    return matrix


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks, cases in CASES.items() for case in cases])
def test_a_layout_trains_experts_as_one_process_does(matrix, ranks, case):
    matrix.check(ranks, case)


@pytest.mark.compiled
def test_compiled_blocks_train_experts_as_one_process_does(tmp_path):
    matrix = Matrix(tmp_path)
    matrix.run(2, COMPILED)
    for case in COMPILED:
        matrix.check(2, case)

"""The fuller matrix, for `make test-extended`."""

import pytest

from tests.support.layouts import Matrix

pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("layouts")]

MODELS = ["pythia", "llama", "gpt2", "alibi"]
TWO = ["dp", "tp2", "tp2-sp", "pp2", "cp2", "zero2", "zero3", "offload1", "offload2", "offload3", "overlap"]
FOUR = ["tp2-pp2", "tp2", "pp2", "cp4", "tp2-cp2-selective", "pp2-cp2", "cp2-zero2", "tp2-sp-zero3-recompute"]
HALF = ["dp", "tp2-sp", "pp2", "cp2", "zero2", "zero3", "offload1", "offload2", "offload3"]
CASES = {
    2: [
        *(f"{model}-{layout}" for model in MODELS for layout in TWO),
        *(f"llama-{layout}-{precision}" for layout in HALF for precision in ("bf16", "fp16")),
        *(f"muon-{layout}" for layout in ("tp2", "pp2", "zero2", "offload2", "bf16")),
    ],
    3: ["pythia-pp3", "muon-pp3-bf16", "muon-pp3-fp16"],
    4: [*(f"{model}-{layout}" for model in MODELS for layout in FOUR), "muon-tp2-pp2", "llama-tp2-bf16"],
    8: ["pythia-tp2-pp2", "llama-tp2-sp-pp2", "gpt2-tp2-pp2-cp2", "llama-tp2-cp2-zero3", "llama-tp2-pp2-bf16"],
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    matrix, done = Matrix(tmp_path_factory.mktemp("matrix")), set()

    def launch(ranks):
        if ranks not in done:
            done.add(ranks)
            matrix.run(ranks, CASES[ranks])
        return matrix

    return launch


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks, cases in CASES.items() for case in cases])
def test_a_layout_trains_as_one_process_does(launched, ranks, case):
    launched(ranks).check(ranks, case)

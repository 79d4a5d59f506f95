"""Compiled blocks, a GPU's default, in each layout. torch's releases differ most here."""

import pytest

from tests.support.layouts import Matrix

pytestmark = [pytest.mark.extended, pytest.mark.compiled, pytest.mark.xdist_group("layouts")]

CASES = {
    1: ["pythia-compiled", "llama-compiled"],
    2: [
        *(f"pythia-{layout}-compiled" for layout in ("tp2", "tp2-sp-selective", "pp2", "cp2", "zero3-recompute")),
        "llama-tp2-sp-compiled",
        "gpt2-zero2-selective-compiled",
    ],
}


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    matrix = Matrix(tmp_path_factory.mktemp("compiled"))
    for ranks, cases in CASES.items():
        matrix.run(ranks, cases)
    return matrix


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks, cases in CASES.items() for case in cases])
def test_a_compiled_layout_trains_as_one_eager_process_does(matrix, ranks, case):
    matrix.check(ranks, case)

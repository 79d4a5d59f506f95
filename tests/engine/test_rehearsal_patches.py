"""The rehearsal in benchmarks/ patches the engine by name, and needs a CUDA build to run in full."""

from benchmarks.rehearsal.stand_ins import standing_in


def test_every_patched_name_exists():
    with standing_in(ranks=1):
        pass

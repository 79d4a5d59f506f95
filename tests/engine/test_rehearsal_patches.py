"""benchmarks/ patches the engine and recognises kernels by name, and needs a CUDA build to run in full."""

import inspect
import re

import pytest

from benchmarks.kernel_times import kind_of
from benchmarks.rehearsal import patches


def test_every_patched_name_exists():
    with patches.patch_for_null_driver(ranks=1):
        pass


def test_the_names_patched_for_several_ranks_exist():
    # That branch starts NCCL, so its source is read instead.
    patched = re.findall(r'patch\.object\((\w+), "(\w+)"', inspect.getsource(patches))
    assert ("worker", "Watchdog") in patched
    for owner, name in patched:
        assert hasattr(getattr(patches, owner), name), f"{owner}.{name}"


def test_the_benchmarks_know_the_triton_kernels_by_name():
    pytest.importorskip("triton")
    from benchmarks.rehearsal.roofline import HANDWRITTEN_KERNELS
    from megatron.kernels import triton_cross_entropy, triton_pointwise

    kinds = {}
    for module, kind in ((triton_cross_entropy, "loss"), (triton_pointwise, "pointwise")):
        kinds |= dict.fromkeys(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", inspect.getsource(module)), kind)
    assert {name: kind_of(name) for name in kinds} == kinds
    for name, (kind, _) in HANDWRITTEN_KERNELS.items():
        assert kinds[name] == kind

"""Deepy's own GPU kernels: their values, and that they build for each generation of GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

triton = pytest.importorskip("triton")

from megatron.kernels import triton_cross_entropy, triton_grouped, triton_pointwise  # noqa: E402

POINTERS = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.int64: "*i64"}
POINTERS[torch.int32] = "*i32"
pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


def check_values(*arguments, **variables):
    # A process of its own, because the interpreter must be chosen before Triton is imported.
    script = Path(__file__).parents[1] / "support" / "triton_values.py"
    subprocess.run([sys.executable, script, *arguments], env=os.environ | variables, check=True)


def test_the_kernels_match_their_references_in_the_interpreter():
    check_values(TRITON_INTERPRET="1")


@pytest.mark.extended
@pytest.mark.compiled
def test_the_kernels_match_their_references_in_compiled_blocks():
    check_values("--compiled", TRITON_INTERPRET="1")


@pytest.mark.gpu
def test_the_kernels_match_their_references_on_a_gpu():
    check_values()
    check_values("--compiled")


@given(st.integers(1, 300_000))
def test_three_pieces_cover_a_row(width):
    first, second, third = pieces = triton_cross_entropy.pieces_of(width)
    assert all(piece.bit_count() == 1 for piece in pieces)
    assert first <= width <= first + second + third <= 1.15 * width + 2


def launch_at_real_sizes(dtype):
    """Pythia's and Qwen2's shapes."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    columns, weights = empty(512, dtype=torch.int64), empty(512, dtype=torch.float32)
    for width in (50304, 151936):
        triton_cross_entropy.triton_cross_entropy(empty(512, width), columns, weights, None, 0.0)
    triton_pointwise.gelu_gradients(empty(512, 3072), empty(512, 3072), False)
    quarter, whole = ([empty(1, 512, 1, pairs, dtype=torch.float32)] * 2 for pairs in (8, 64))
    triton_pointwise.apply_rope_(empty(1, 512, 12, 3, 64), *quarter)
    triton_pointwise.join_gradients(*[empty(1, 512, 12, 64)] * 3, *quarter)
    triton_pointwise.split_with_rope(empty(1, 512, 2, 8, 128), *whole)
    ends = empty(64, dtype=torch.int32)
    triton_grouped.grouped_mm(empty(4096, 3584), empty(64, 2560, 3584).mT, ends)
    triton_grouped.grouped_mm(empty(4096, 3584).T, empty(4096, 2560), ends)


@pytest.mark.parametrize("capability", [75, 80, 90])
def test_every_kernel_builds_without_spilling(capability, tmp_path, monkeypatch):
    built = {}

    def build(kernel, *values, grid, warmup, num_warps=4, **named):
        given = dict(zip(kernel.arg_names, values, strict=False)) | named
        fixed = {it.name: given[it.name] for it in kernel.params if it.is_constexpr or given[it.name] is None}
        types, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
        for index, name in enumerate(kernel.arg_names):
            if name not in fixed:
                value = given[name]
                types[name] = (
                    POINTERS[value.dtype] if torch.is_tensor(value) else {int: "i32", float: "fp32"}[type(value)]
                )
                if torch.is_tensor(value) or (types[name] == "i32" and value % 16 == 0):
                    aligned[index,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, types, fixed, aligned)
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        binary = tmp_path / "kernel.cubin"
        binary.write_bytes(triton.compile(source, target, {"num_warps": num_warps}).asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary], text=True
        )
        built[kernel.__name__] = built.get(kernel.__name__, 0) + int(re.search(r"STACK:(\d+)", usage)[1])

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", build)
    monkeypatch.setattr(triton_grouped, "_has_tensor_cores", lambda device: capability >= 80)
    launch_at_real_sizes(torch.bfloat16 if capability >= 80 else torch.float16)
    modules = triton_cross_entropy, triton_grouped, triton_pointwise
    assert built == {name: 0 for module in modules for name in vars(module) if name.endswith("_kernel")}

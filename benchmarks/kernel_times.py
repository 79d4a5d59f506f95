"""Breaks a GPU step's time down by kernel, from the trace that `profile: true` writes."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

# The first pattern that a kernel's name matches gives its kind.
KINDS = {
    "attention": r"sdpa|fmha|flash|flex_attention|cudnn::",
    "matmuls": r"nvjet|gemm|cutlass|cublas|rows_kernel|stack_kernel",
    "loss": r"row_kernel",
    "pointwise": r"^triton_|^(rope|regroup|gelu_backward)_kernel",
    "copies": r"^Mem(cpy|set)",
    "optimizer and other": r"",
}


@dataclass(frozen=True)
class KernelTime:
    """The total over all launches of one kernel. gpu-results.json stores these fields by name."""

    name: str
    kind: str
    launches: int
    milliseconds: float


def read_kernel_times(trace: Path) -> list[KernelTime]:
    """Return the time of each kernel in a Chrome trace, slowest first."""
    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in json.loads(trace.read_bytes())["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            microseconds[event["name"]] += event["dur"]
            launches[event["name"]] += 1
    return [KernelTime(name, kind_of(name), launches[name], time / 1e3) for name, time in microseconds.most_common()]


def kind_of(name: str) -> str:
    """Return the key of `KINDS` under which a kernel is reported."""
    # Inductor names a kernel after neighbouring operators, so a pointwise kernel's name can mention attention.
    if re.match(r"triton_(poi|red|per|for)_", name):
        return "pointwise"
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))


def milliseconds_by_kind(kernels: list[KernelTime]) -> dict[str, float]:
    return {kind: sum(kernel.milliseconds for kernel in kernels if kernel.kind == kind) for kind in KINDS}

"""Where a step's time goes on a GPU, from the trace that `profile: true` writes."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

# The first pattern that a kernel's name matches gives its kind.
KINDS = {
    "attention": r"sdpa|fmha|flash|flex_attention|cudnn::",
    "products": r"nvjet|gemm|cutlass|cublas|product_kernel",
    "loss": r"row_kernel",
    "pointwise": r"^triton_|^(rope|regroup|gelu_backward)_kernel",
    "copies": r"^Mem(cpy|set)",
    "optimizer and other": r"",
}


@dataclass(frozen=True)
class KernelTime:
    name: str
    kind: str
    launches: int
    milliseconds: float


def kernel_times(trace: Path) -> list[KernelTime]:
    """The slowest first."""
    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in json.loads(trace.read_bytes())["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            microseconds[event["name"]] += event["dur"]
            launches[event["name"]] += 1
    return [KernelTime(name, kind_of(name), launches[name], time / 1e3) for name, time in microseconds.most_common()]


def kind_of(name: str) -> str:
    # Inductor names a kernel after the operators around it, attention among them.
    if re.match(r"triton_(poi|red|per|for)_", name):
        return "pointwise"
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))


def by_kind(kernels: list[KernelTime]) -> dict[str, float]:
    return {kind: sum(kernel.milliseconds for kernel in kernels if kernel.kind == kind) for kind in KINDS}

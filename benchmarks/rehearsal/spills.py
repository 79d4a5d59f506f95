"""Finds the compiled Triton kernels that spill registers to memory."""

import json
import re
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rehearsal.null_driver import cuda_packages


@dataclass(frozen=True, order=True)
class Spill:
    kernel: str
    capability: int
    spilled_bytes: int
    registers: int
    shared_bytes: int


def unavoidable_spills(kernel_cache: Path) -> list[Spill]:
    """Of each kernel that spills in every candidate, the one that spills least. Only a GPU knows which would run."""
    candidates = defaultdict(list)
    for binary in (kernel_cache / "triton").rglob("*.cubin"):
        usage = _resource_usage(binary)
        candidates[usage.capability, _origin(binary, kernel_cache)].append(usage)
    return sorted({least for least in map(min, candidates.values()) if least.spilled_bytes})


def _origin(binary: Path, kernel_cache: Path) -> Path:
    """What a kernel's candidates share. The name will not do, because kernels of other shapes have it too."""
    files = re.findall(r'\.file\s+\d+ "(.+?)"', binary.with_suffix(".ptx").read_text())
    # Inductor writes a file for each kernel. A hand-written one has no candidates: each of its variants runs.
    return next((file for file in map(Path, files) if file.is_relative_to(kernel_cache.resolve())), binary)


def _resource_usage(binary: Path) -> Spill:
    cuobjdump = cuda_packages() / "triton/backends/nvidia/bin/cuobjdump"
    report = subprocess.check_output([cuobjdump, "--dump-resource-usage", binary], text=True)
    usage = {resource: int(amount) for resource, amount in re.findall(r"(REG|STACK):(\d+)", report)}
    metadata = json.loads(binary.with_suffix(".json").read_text())
    return Spill(binary.stem, metadata["target"]["arch"], usage["STACK"], usage["REG"], metadata["shared"])

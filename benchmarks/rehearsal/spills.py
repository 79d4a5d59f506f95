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
    """The resource usage of one compiled kernel."""

    kernel: str
    capability: int
    spilled_bytes: int
    registers: int
    shared_bytes: int


def find_unavoidable_spills(kernel_cache: Path) -> list[Spill]:
    """Return the best autotuning candidate of each kernel whose candidates all spill.

    The best one is the one that spills least. Only timing on a GPU could tell which candidate would run.
    """
    candidates = defaultdict(list)
    for binary in (kernel_cache / "triton").rglob("*.cubin"):
        usage = _read_resource_usage(binary)
        candidates[usage.capability, _candidate_group(binary, kernel_cache)].append(usage)
    best_candidates = {min(usages) for usages in candidates.values()}
    return sorted(usage for usage in best_candidates if usage.spilled_bytes)


def _candidate_group(binary: Path, kernel_cache: Path) -> Path:
    """Return the path that identifies a kernel across its candidates. Kernels of different shapes share names."""
    files = re.findall(r'\.file\s+\d+ "(.+?)"', binary.with_suffix(".ptx").read_text())
    # Inductor writes a file for each kernel. A hand-written one has no candidates: each of its variants runs.
    for file in map(Path, files):
        if file.is_relative_to(kernel_cache.resolve()):
            return file
    return binary


def _read_resource_usage(binary: Path) -> Spill:
    cuobjdump = cuda_packages() / "triton/backends/nvidia/bin/cuobjdump"
    report = subprocess.check_output([cuobjdump, "--dump-resource-usage", binary], text=True)
    usage = {resource: int(amount) for resource, amount in re.findall(r"(REG|STACK):(\d+)", report)}
    metadata = json.loads(binary.with_suffix(".json").read_text())
    return Spill(binary.stem, metadata["target"]["arch"], usage["STACK"], usage["REG"], metadata["shared"])

"""Rehearses one case, in a process of its own: torch keeps memory, so only a process's first peak is right."""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.harness import ROOT, RunFailed
from benchmarks.rehearsal.estimate import Estimate


@dataclass(frozen=True)
class Rehearsal:
    """Of one steady step on rank 0, unless a field says otherwise."""

    case: str
    gpu: str
    ranks: int
    estimate: Estimate | None
    triton_launches: int
    torch_kernels: int
    """Without those of cuBLAS, cuDNN and NCCL."""
    syncs: dict[str, int]
    """How often the host waits for the device, by file:line."""
    collectives: dict[str, int]
    peak_gib: float
    """Allocated through torch, so without the scratch space of cuDNN and NCCL."""
    graphs: int
    """Of the whole run."""
    graph_breaks: dict[str, int]
    """Of the whole run, by reason."""
    path: str = ""
    """The run's `path:` line, without that word."""
    notes: tuple[str, ...] = ()
    """The run's `note:` lines, likewise."""


REHEARSAL_JSON = TypeAdapter(Rehearsal)
OF_THE_SETUP = re.compile(r"@/random")


def rehearse(
    case: str,
    gpu: str = "h100",
    ranks: int = 1,
    *,
    estimate: bool = True,
    kernel_cache: Path | None = None,
    seconds: float | None = None,
) -> Rehearsal:
    """`case` is a preset followed by KEY=VALUE words, in which @ stands for a temporary folder.

    Cases that share a `kernel_cache` compile less. Never use it on a real GPU: autotuning here picks at random.
    """
    with tempfile.TemporaryDirectory() as folder:
        result, cache = Path(folder, "rehearsal.json"), Path(kernel_cache or folder).resolve()
        command = [sys.executable, "-m", "benchmarks.rehearsal.watched_run", case, gpu, str(ranks), str(result)]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
            "COLUMNS": "10000",  # the run must not wrap the lines that are read here
        }
        try:
            process = subprocess.run(
                command + ["--estimate"] * estimate,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise RunFailed("out of time") from None
        if process.returncode or not result.exists():
            raise RunFailed(f"{process.stdout[-4000:].strip()}\n(exit status {process.returncode})")
        counted = REHEARSAL_JSON.validate_json(result.read_bytes())
    output = process.stdout.replace(folder, "@")
    notes = tuple(note for note in _lines_after("note: ", output) if not OF_THE_SETUP.search(note))
    return replace(counted, path="; ".join(_lines_after("path: ", output)), notes=notes)


def _lines_after(label: str, output: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(line.removeprefix(label) for line in output.splitlines() if line.startswith(label)))

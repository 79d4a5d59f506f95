"""Rehearses one case in a subprocess. torch holds on to memory, so only the first peak in a process is accurate."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from benchmarks.harness import RunFailed, lines_with_prefix, subprocess_env
from benchmarks.rehearsal.estimate import Estimate


@dataclass(frozen=True)
class Rehearsal:
    """The counts for one steady-state step on rank 0, unless a field says otherwise. `--json` prints these fields."""

    case: str
    gpu: str
    ranks: int
    estimate: Estimate | None
    triton_launches: int
    torch_kernels: int
    """Launches of torch's own kernels, which excludes those of cuBLAS, cuDNN and NCCL."""
    syncs: dict[str, int]
    """How often the host waits for the device, by file:line."""
    collectives: dict[str, int]
    peak_gib: float
    """The peak in torch's allocator, which excludes the workspaces of cuDNN and NCCL."""
    graphs: int
    """Graphs compiled in the whole run."""
    graph_breaks: dict[str, int]
    """Graph breaks in the whole run, by reason."""
    path: str = ""
    """The run's `path:` line, without the prefix."""
    notes: tuple[str, ...] = ()
    """The run's `note:` lines, without the prefix."""


REHEARSAL_JSON = TypeAdapter(Rehearsal)
RANDOM_DATA_PATH = "@/random"
"""Notes that mention this path are about the rehearsal's own dataset, and are dropped."""


def rehearse(
    case: str,
    gpu: str = "h100",
    ranks: int = 1,
    *,
    estimate: bool = True,
    kernel_cache: Path | None = None,
    timeout: float | None = None,
) -> Rehearsal:
    """Rehearse `case`: a preset followed by KEY=VALUE words, in which @ stands for a temporary folder.

    Cases that share a `kernel_cache` compile less. Never use that cache on a real GPU, because autotuning on the null
    driver picks at random.
    """
    with tempfile.TemporaryDirectory() as folder:
        result_path = Path(folder, "rehearsal.json")
        command = [sys.executable, "-m", "benchmarks.rehearsal.watched_run", case, gpu, str(ranks), str(result_path)]
        if estimate:
            command.append("--estimate")
        cache = Path(kernel_cache or folder).resolve()
        env = subprocess_env() | {
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
        }
        try:
            process = subprocess.run(
                command,
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            raise RunFailed("out of time") from None
        if process.returncode or not result_path.exists():
            raise RunFailed(f"{process.stdout[-4000:].strip()}\n(exit status {process.returncode})")
        rehearsal = REHEARSAL_JSON.validate_json(result_path.read_bytes())
    output = process.stdout.replace(folder, "@")
    notes = tuple(note for note in _unique_lines(output, "note: ") if RANDOM_DATA_PATH not in note)
    return replace(rehearsal, path="; ".join(_unique_lines(output, "path: ")), notes=notes)


def _unique_lines(output: str, prefix: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(lines_with_prefix(output, prefix)))

"""Runs `deepy train` as a user does, and reads what it recorded."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron.data.indexed import IndexedWriter

ROOT = Path(__file__).resolve().parents[1]
RANDOM_IDS = 512
REHEARSAL = "DEEPY_BENCHMARK_REHEARSAL"
"""With this variable set, every job runs on the null GPU."""


class RunFailed(Exception):
    pass


def gist(output: str) -> str:
    """The line of a failed job's output that most likely says why."""
    lines = output.splitlines()
    errors = [line for line in lines if "error" in line.lower() and not output.endswith("(out of time)")]
    return (errors or lines)[-1][-300:]


class Job:
    """`python -m module`, in a process that starts now and goes no further than its imports until `run` is called."""

    def __init__(self, module: str, arguments: Sequence[object], variables: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (`run` closes it)
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.turn", module, *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            # Lines are read from the output, so it must not wrap them.
            env={**os.environ, "PYTHONPATH": path, "COLUMNS": "10000", "PYTHONUNBUFFERED": "1", **(variables or {})},
        )
        self.peak_resident_gib = 0.0
        """Of the largest process, from its start to its end."""

    def run(self, seconds: float | None = None) -> str:
        """Returns the output. After `seconds` the process is killed."""
        assert self._process.stdin is not None
        with self._process.stdin, suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        limit = threading.Timer(seconds or 0, os.kill, [self._process.pid, signal.SIGKILL])
        if seconds is not None:
            limit.start()
        _, status, usage = os.wait4(self._process.pid, 0)
        out_of_time = limit.finished.is_set()
        limit.cancel()
        self._process.returncode, self.peak_resident_gib = os.waitstatus_to_exitcode(status), usage.ru_maxrss / 2**20
        with self._log:
            self._log.seek(0)
            output = self._log.read()
        if status:
            ending = "out of time" if out_of_time else f"exit status {self._process.returncode}"
            raise RunFailed(f"{output[-6000:].strip()} ({ending})")
        return output


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]
    output: str
    peak_resident_gib: float

    def curve(self, name: str) -> dict[int, float]:
        return {record["step"]: record[name] for record in self.records if record.get(name) is not None}

    def last(self, name: str) -> float:
        return list(self.curve(name).values())[-1]

    def lines(self, label: str) -> list[str]:
        """What follows `label` in the lines that begin with it."""
        return [line.removeprefix(label) for line in self.output.splitlines() if line.startswith(label)]


class Training:
    """A `deepy train` that waits for its turn. `keys` win over the preset's, and None unsets one."""

    def __init__(
        self, folder: Path, keys: Mapping[str, Any], preset: str | None, variables: Mapping[str, str] | None = None
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._metrics = folder / "metrics.jsonl"
        arguments = ["train", *([preset] if preset else []), *as_flags({"save": None, **keys, "log_dir": folder})]
        self._job = Job("megatron.run", arguments, variables)

    def run(self, seconds: float | None = None) -> Run:
        output = self._job.run(seconds)
        records = [json.loads(line) for line in self._metrics.read_text().splitlines()]
        return Run(records, output, self._job.peak_resident_gib)


def train(folder: Path, keys: Mapping[str, Any], preset: str | None = None) -> Run:
    """The logs go to `folder`."""
    return Training(folder, keys, preset).run()


def as_flags(keys: Mapping[str, Any]) -> list[str]:
    return [f"--set={key}={json.dumps(value, default=str)}" for key, value in keys.items()]


def random_data(folder: Path, document_length: int, documents: int) -> dict[str, Any]:
    """The keys that train on random tokens. Speed and memory do not depend on which tokens they are."""
    tokens = np.random.default_rng(0).integers(1, RANDOM_IDS, (documents, document_length))
    tokens[:, -1] = 0
    with IndexedWriter(folder / "random", np.uint16) as writer:
        writer.add_many(tokens.ravel(), [document_length] * documents)
    return {"data_path": folder / "random", "split": "1", "tokenizer_type": "CharLevelTokenizer", "eval_iters": 0}

"""Runs `deepy train` and other modules in subprocesses, as a user would, and reads back their output and metrics."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron.data.indexed import IndexedWriter

ROOT = Path(__file__).resolve().parents[1]
RANDOM_VOCAB_SIZE = 512
"""Random training data uses the token ids below this."""
REHEARSAL = "DEEPY_BENCHMARK_REHEARSAL"
"""When this environment variable is set, every job runs on the null driver instead of a GPU."""


class RunFailed(Exception):
    """A subprocess failed or ran out of time. The message holds the end of its output."""


class Job:
    """A `python -m module` subprocess that starts at once, but waits after its imports until `run` is called."""

    def __init__(self, module: str, arguments: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (`run` closes it)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.preload", module, *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**subprocess_env(), "PYTHONUNBUFFERED": "1", **(env or {})},
        )
        self.peak_resident_gib = 0.0
        """The peak resident memory of the job's largest process, over its whole life. `run` sets it."""

    def run(self, timeout: float | None = None) -> str:
        """Let the job run to its end, and return its output. It is killed after `timeout` seconds."""
        assert self._process.stdin is not None
        with self._process.stdin, suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")

        kill_timer = threading.Timer(timeout or 0, os.kill, [self._process.pid, signal.SIGKILL])
        if timeout is not None:
            kill_timer.start()
        _, status, usage = os.wait4(self._process.pid, 0)  # unlike Popen.wait, this reports the peak memory
        timed_out = kill_timer.finished.is_set()
        kill_timer.cancel()
        self._process.returncode = os.waitstatus_to_exitcode(status)
        self.peak_resident_gib = usage.ru_maxrss / 2**20

        with self._log:
            self._log.seek(0)
            output = self._log.read()
        if status:
            reason = "out of time" if timed_out else f"exit status {self._process.returncode}"
            raise RunFailed(f"{output[-6000:].strip()} ({reason})")
        return output


@dataclass(frozen=True)
class Run:
    """The result of a finished `deepy train`."""

    records: list[dict[str, Any]]
    """The lines of its metrics.jsonl."""
    output: str
    peak_resident_gib: float

    def curve(self, metric: str) -> dict[int, float]:
        """Return a metric's values by step."""
        return {record["step"]: record[metric] for record in self.records if record.get(metric) is not None}

    def last(self, metric: str) -> float:
        return list(self.curve(metric).values())[-1]

    def lines(self, prefix: str) -> list[str]:
        """Return the output lines that start with `prefix`, without it."""
        return lines_with_prefix(self.output, prefix)


class TrainingJob:
    """A `Job` for `deepy train` that logs to `folder`. `keys` override the preset's, and None unsets a key."""

    def __init__(
        self, folder: Path, keys: Mapping[str, Any], preset: str | None, env: Mapping[str, str] | None = None
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._metrics_path = folder / "metrics.jsonl"
        arguments = ["train"]
        if preset:
            arguments.append(preset)
        arguments += as_flags({"save": None, **keys, "log_dir": folder})
        self._job = Job("megatron.run", arguments, env)

    def run(self, timeout: float | None = None) -> Run:
        output = self._job.run(timeout)
        records = [json.loads(line) for line in self._metrics_path.read_text().splitlines()]
        return Run(records, output, self._job.peak_resident_gib)


def train(folder: Path, keys: Mapping[str, Any], preset: str | None = None) -> Run:
    """Run `deepy train` to its end, with its logs in `folder`."""
    return TrainingJob(folder, keys, preset).run()


def write_random_data(folder: Path, document_length: int, num_documents: int) -> dict[str, Any]:
    """Write a dataset of random tokens, and return the config keys that train on it.

    Speed and memory do not depend on which tokens a model reads.
    """
    tokens = np.random.default_rng(0).integers(1, RANDOM_VOCAB_SIZE, (num_documents, document_length))
    tokens[:, -1] = 0  # the end-of-document token
    with IndexedWriter(folder / "random", np.uint16) as writer:
        writer.add_many(tokens.ravel(), [document_length] * num_documents)
    return {"data_path": folder / "random", "split": "1", "tokenizer_type": "CharLevelTokenizer", "eval_iters": 0}


def as_flags(keys: Mapping[str, Any]) -> list[str]:
    """Return config keys as `--set` flags."""
    return [f"--set={key}={json.dumps(value, default=str)}" for key, value in keys.items()]


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Parse `key=value` arguments, whose values are YAML."""
    import yaml

    keys = {}
    for override in overrides:
        key, _, value = override.partition("=")
        keys[key] = yaml.safe_load(value)
    return keys


def subprocess_env() -> dict[str, str]:
    """Return the environment for a subprocess that imports this checkout and whose output is parsed."""
    python_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    # With so many columns, Deepy never wraps a line.
    return {**os.environ, "PYTHONPATH": python_path, "COLUMNS": "10000"}


def lines_with_prefix(output: str, prefix: str) -> list[str]:
    """Return the lines of `output` that start with `prefix`, without it."""
    return [line.removeprefix(prefix) for line in output.splitlines() if line.startswith(prefix)]


def summarize_failure(output: str) -> str:
    """Return the line of a failed job's output that most likely gives the cause."""
    lines = output.splitlines()
    if not output.endswith("(out of time)"):
        lines = [line for line in lines if "error" in line.lower()] or lines
    return lines[-1][-300:]

"""metrics.jsonl: one JSON object per record, only ever appended to.

Every record names its run. The first one after each start also has `format` and `start_step`, which tells readers
that the run's earlier records past that step are superseded.

Puts a run's curves on an axis of tokens or time, and smooths them.
"""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from megatron.files import bom_encoding
from megatron.messages import UserError

FILE_NAME = "metrics.jsonl"
FORMAT = 1
_NOT_METRICS = ("step", "run", "time", "format", "start_step")

Curves = dict[str, dict[int, float]]
"""Values by metric and step. NaN stands for a value that was not finite."""


class MetricsWriter:
    def __init__(self, folder: Path, run_id: str, start_step: int, save: str | None = None) -> None:
        self._path = folder / FILE_NAME
        self._run_id = run_id
        self._opening: dict[str, object] = {"format": FORMAT, "start_step": start_step}
        if save:
            self._opening["save"] = save

    def record(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        record = {"step": step, **finite, "run": self._run_id, "time": round(time.time(), 3), **self._opening}
        self._append(json.dumps(record, allow_nan=False))
        self._opening = {}

    def take_over(self, folder: Path) -> None:
        """Copy the run's records from the file in another folder, unless this one has begun."""
        source = folder / FILE_NAME
        if self._path.exists() or not source.is_file():
            return
        own = [line.strip() for line in _lines(source) if (_parse(line) or {}).get("run") == self._run_id]
        if own:
            self._append("\n".join(own))

    def _append(self, lines: str) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            size = file.seek(0, os.SEEK_END)
            # A killed writer may have left half a line, which must not swallow this record.
            is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            separator = b"\n" if is_torn else b""
            file.write(separator + lines.encode() + b"\n")


@dataclass
class Metrics:
    runs: dict[str, Curves] = field(default_factory=dict)
    unreadable_lines: list[int] = field(default_factory=list)
    starts: dict[str, int] = field(default_factory=dict)
    """The earliest step from which each run has set out."""
    saves: dict[str, str] = field(default_factory=dict)
    """Each run's `save`, where the file is not in that folder."""


def read_metrics(path: Path) -> Metrics:
    """The curves of each run in a file, as they stand after all restarts."""
    metrics = Metrics()
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        record = _parse(line)
        if record is None:
            metrics.unreadable_lines.append(number)
            continue
        if record.get("format", FORMAT) != FORMAT:
            raise UserError(f"{path}:{number} has format {record['format']!r}. Upgrade Deepy to read it.")
        run = str(record.get("run", ""))
        curves = metrics.runs.setdefault(run, {})
        start = record.get("start_step")
        if isinstance(start, int | float):
            # A restart supersedes the records after its checkpoint. One from step 0 writes that step's again too.
            curves.update(_until(curves, start or -1))
            if isinstance(record.get("save"), str):
                metrics.saves[run] = record["save"]
            if isinstance(start, int):
                metrics.starts[run] = min(metrics.starts.get(run, start), start)
        for name, value in record.items():
            if name not in _NOT_METRICS and (value is None or isinstance(value, int | float)):
                curves.setdefault(name, {})[record["step"]] = math.nan if value is None else value
    return metrics


def _until(curves: Curves, last_step: float) -> Curves:
    return {name: {s: value for s, value in curve.items() if s <= last_step} for name, curve in curves.items()}


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = bom_encoding(file.read(4)) or "utf-8"
        with path.open(encoding=encoding, errors="replace") as text:
            yield from text
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _parse(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    step = record.get("step")
    if isinstance(step, float) and step.is_integer():
        step = int(step)
    if not isinstance(step, int):
        return None
    return {**record, "step": step}


Curve = Mapping[float, float]
AXIS_LABELS = {"step": "step", "tokens": "tokens", "time": "seconds of training"}
_SOURCES = {"tokens": "train/tokens", "time": "train/step_seconds"}


def convert_axis(axis: str, curves: Curves, label: str, start: int = 0) -> dict[str, Curve]:
    """The curves with `axis` in place of the step. `start` is the step at which the run's own clock begins."""
    if axis == "step":
        return {name: dict(curve.items()) for name, curve in curves.items()}
    source = curves.get(_SOURCES[axis])
    if not source:
        raise UserError(f"{label} has not recorded {_SOURCES[axis]}, which that axis needs. Use --x step.")
    steps, values = (np.array(column) for column in zip(*sorted(source.items()), strict=True))
    first_step = 0
    if axis == "time":
        # Each record has the mean seconds of the steps since the record before.
        values = np.cumsum(values * np.diff(steps, prepend=start))
        first_step = start
    steps = np.append(first_step, steps)
    values = np.append(0, values)
    # Steps between two records are interpolated, and those after the last are extrapolated at its pace.
    pace = (values[-1] - values[-2]) / max(steps[-1] - steps[-2], 1)

    def place(step: int) -> float:
        return float(np.interp(step, steps, values) + pace * max(step - steps[-1], 0))

    return {name: {place(step): value for step, value in curve.items()} for name, curve in curves.items()}


def smooth_curve(curve: Curve, weight: float) -> Curve:
    """A bias-corrected exponential moving average. A value that is not finite stays as it is."""
    total = 0.0
    count = 0.0
    result = {}
    for place, value in sorted(curve.items()):
        if math.isfinite(value):
            total = weight * total + value
            count = weight * count + 1
            result[place] = total / count
        else:
            result[place] = value
    return result

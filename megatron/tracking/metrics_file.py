"""Writes metrics.jsonl, and reads it back as curves.

The file has one JSON object per record, and is only ever appended to. Every record names its run. The first one after
each start also has `format` and `start_step`, which tells readers that the run's earlier records past that step are
superseded.
"""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.files import bom_encoding
from megatron.messages import UserError

FILE_NAME = "metrics.jsonl"
FORMAT = 1
_NOT_METRICS = ("step", "run", "time", "format", "start_step")

Curves = dict[str, dict[int, float]]
"""Values by metric and step. NaN stands for a value that was not finite."""


class MetricsWriter:
    """Appends one run's records to the file in `folder`. Other runs may share that file."""

    def __init__(self, folder: Path, run_id: str, start_step: int, save: str | None = None) -> None:
        self._path = folder / FILE_NAME
        self._run_id = run_id
        self._first_record_fields: dict[str, object] = {"format": FORMAT, "start_step": start_step}
        if save:
            self._first_record_fields["save"] = save

    def record(self, step: int, values: Mapping[str, float]) -> None:
        """Append a record. A value that is not finite is written as null."""
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        record = {"step": step, **finite, "run": self._run_id, "time": round(time.time(), 3)}
        self._append(json.dumps({**record, **self._first_record_fields}, allow_nan=False))
        self._first_record_fields = {}

    def copy_records_from(self, folder: Path) -> None:
        """Copy the run's records from the file in another folder, unless this writer's file exists already."""
        source = folder / FILE_NAME
        if self._path.exists() or not source.is_file():
            return
        own_lines = []
        for line in _read_lines(source):
            record = _parse_record(line)
            if record and record.get("run") == self._run_id:
                own_lines.append(line.strip())
        if own_lines:
            self._append("\n".join(own_lines))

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
    """The content of a metrics file. Each dictionary is keyed by run id."""

    runs: dict[str, Curves] = field(default_factory=dict)
    unreadable_lines: list[int] = field(default_factory=list)
    starts: dict[str, int] = field(default_factory=dict)
    """The earliest step at which each run has started."""
    saves: dict[str, str] = field(default_factory=dict)
    """Each run's `save`, where the file is not in that folder."""


def read_metrics(path: Path) -> Metrics:
    """Read the curves of each run in a file, as they stand after all restarts."""
    metrics = Metrics()
    for number, line in enumerate(_read_lines(path), 1):
        if not line.strip():
            continue
        record = _parse_record(line)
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
            curves.update(_truncate(curves, start or -1))
            if isinstance(record.get("save"), str):
                metrics.saves[run] = record["save"]
            if isinstance(start, int):
                metrics.starts[run] = min(metrics.starts.get(run, start), start)
        for name, value in record.items():
            if name not in _NOT_METRICS and (value is None or isinstance(value, int | float)):
                curves.setdefault(name, {})[record["step"]] = math.nan if value is None else value
    return metrics


def _truncate(curves: Curves, last_step: float) -> Curves:
    truncated = {}
    for name, curve in curves.items():
        truncated[name] = {step: value for step, value in curve.items() if step <= last_step}
    return truncated


def _read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = bom_encoding(file.read(4)) or "utf-8"
        with path.open(encoding=encoding, errors="replace") as text:
            yield from text
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _parse_record(line: str) -> dict[str, Any] | None:
    """Return the record on a line, or None unless it is a JSON object with an integer `step`."""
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

"""Reads text and JSON Lines files."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    file: str
    line: int


def read_records(path: str, *, text_split: str = "file") -> Iterator[Record]:
    text = Path(path).read_text(encoding="utf-8-sig")
    if path.endswith(".jsonl"):
        yield from (Record(json.loads(line), path, n) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        return
    separator = {"line": r"\n", "blank-line": r"\n\s*\n"}.get(text_split)
    parts = [part.strip("\n") for part in re.split(separator, text) if part.strip()] if separator else [text]
    yield from (Record({"text": part}, path, n) for n, part in enumerate(parts, 1))

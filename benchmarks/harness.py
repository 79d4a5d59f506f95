"""Runs `deepy train` as a user does, and reads what it recorded."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron.data.indexed import IndexedWriter

ROOT = Path(__file__).resolve().parents[1]
RANDOM_IDS = 512


@dataclass(frozen=True)
class Run:
    records: list[dict[str, Any]]
    output: str
    peak_resident_gib: float
    """Of the largest process, from its start to its end."""

    def curve(self, name: str) -> dict[int, float]:
        return {record["step"]: record[name] for record in self.records if record.get(name) is not None}

    def last(self, name: str) -> float:
        return list(self.curve(name).values())[-1]


class RunFailed(Exception):
    pass


def train(folder: Path, keys: Mapping[str, Any], preset: str | None = None) -> Run:
    """`keys` win over the preset's, and None unsets one. The logs go to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    settings = [f"--set={key}={json.dumps(value, default=str)}" for key, value in {**keys, "log_dir": folder}.items()]
    command = [sys.executable, str(ROOT / "deepy.py"), "train", *([preset] if preset else []), *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RunFailed(output[-2000:])
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return Run(records, output, usage.ru_maxrss / 2**20)


def random_data(folder: Path, document_length: int, documents: int) -> dict[str, Any]:
    """The keys that train on random tokens. Speed and memory do not depend on which tokens they are."""
    tokens = np.random.default_rng(0).integers(1, RANDOM_IDS, (documents, document_length))
    tokens[:, -1] = 0
    with IndexedWriter(folder / "random", np.uint16) as writer:
        writer.add_many(tokens.ravel(), [document_length] * documents)
    return {"data_path": folder / "random", "split": "1", "tokenizer_type": "CharLevelTokenizer", "eval_iters": 0}

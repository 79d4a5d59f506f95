"""Measures time and peak memory from a dataset on disk to its first samples, with the C++ and the numpy helpers.

    python -m benchmarks.indexing [--documents 10000000] [--shards 2000]

Each row runs in a process of its own. The token files are sparse, so they take next to no disk.
"""

import argparse
import multiprocessing
import os
import resource
import struct
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron.config.schema.data import DataConfig
from megatron.config.schema.training import TrainingConfig
from megatron.data.numpy_helpers import index_helpers
from megatron.data.position import DataPosition
from megatron.data.splits import build_splits
from megatron.tokenizer.backends import ByteTokenizer

SEQ_LENGTH = 2048
GLOBAL_BATCH = 256
OPEN_FILES = 256


@dataclass(frozen=True)
class Case:
    title: str
    data_keys: dict[str, Any]
    planned_tokens: int
    resume_fraction: float = 0
    """How much of the plan is already done."""


@dataclass(frozen=True)
class Cost:
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    """Above the resident memory after the imports."""


def write_sparse(prefix: Path, sizes: np.ndarray) -> str:
    """Write a dataset of two-byte tokens, all 0, in documents of the given `sizes`. Return its prefix."""
    ends = np.cumsum(sizes, dtype="<i8")
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as tokens:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(sizes), len(sizes) + 1))
        # Each document's size, its offset in bytes, and the document boundaries.
        for array in (sizes.astype("<i4"), 2 * (ends - sizes), np.arange(len(sizes) + 1, dtype="<i8")):
            index.write(array.data)
        tokens.truncate(2 * int(ends[-1]))
    return str(prefix)


def resident_megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def measure(case: Case, cache_dir: Path, compiled: bool) -> Cost:
    """Build the training split and read its first samples. This alters the process, so it needs one of its own."""
    if not compiled:
        # Importing the C++ helpers now fails, so the numpy ones are used.
        sys.modules["megatron.data.helpers"] = None  # type: ignore[assignment]
        index_helpers.cache_clear()
    os.environ["RANK"] = "1"  # Only the first rank prints notices.
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    config = DataConfig(seq_length=SEQ_LENGTH, split="1", data_cache_dir=str(cache_dir), **case.data_keys)
    steps = case.planned_tokens // (SEQ_LENGTH * GLOBAL_BATCH)
    start_step = int(steps * case.resume_fraction)
    training = TrainingConfig(train_iters=steps, eval_iters=0)
    position = DataPosition(start_step * GLOBAL_BATCH)

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    megabytes_before = resident_megabytes("VmRSS")
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    splits = build_splits(
        config, training, GLOBAL_BATCH, ByteTokenizer(), 512, position=position, start_step=start_step
    )
    for offset in range(8):
        splits.train[position.samples_consumed + offset]
    return Cost(
        wall_seconds=time.perf_counter() - wall_start,
        cpu_seconds=time.process_time() - cpu_start,
        peak_megabytes=resident_megabytes("VmHWM") - megabytes_before,
    )


def measure_in_subprocess(case: Case, cache_dir: Path, compiled: bool) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, case, cache_dir, compiled).result()


def write_cases(folder: Path, documents: int, shards: int) -> list[Case]:
    """Write the datasets to `folder`, and return the cases that read them."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 1000, documents)
    many = {"data_path": write_sparse(folder / "many", sizes)}
    one_epoch = int(sizes.sum() * 0.99)
    paths = [write_sparse(folder / f"shard{n}", rng.integers(1, 1000, 100)) for n in range(shards)]
    long = {"data_path": write_sparse(folder / "long", np.full(2**16 + 2**10, 2**16))}
    return [
        Case(f"{documents:,} documents, packed", many, one_epoch),
        Case(f"{documents:,} documents, pack_until_overflow", many | {"pack_impl": "pack_until_overflow"}, one_epoch),
        Case(f"{shards:,} shards", {"train_data_paths": paths}, shards * 50_000),
        Case("4.4e9 tokens in one file", long, 2**32),
        Case("1e13 tokens planned over 3 shards, at 90%", {"train_data_paths": paths[:3]}, 10**13, resume_fraction=0.9),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=10_000_000)
    parser.add_argument("--shards", type=int, default=2000)
    args = parser.parse_args()
    if index_helpers().__name__ != "megatron.data.helpers":
        sys.exit("Build the C++ helpers first: python setup.py build_ext --inplace")
    print(f"{'case':<46}{'helpers':<14}{'wall s':>8}{'CPU s':>8}{'to numpy':>10}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for number, case in enumerate(write_cases(folder, args.documents, args.shards)):
            # A first start hashes the files. This untimed run fills the page cache, so that no single row pays for it.
            measure_in_subprocess(case, folder / f"warm-up-{number}", compiled=True)
            costs = {}
            # The two C++ rows share a cache folder, so the second measures a restart.
            for label, compiled in (("numpy", False), ("C++", True), ("C++, again", True)):
                cost = measure_in_subprocess(case, folder / f"cache-{number}-{compiled}", compiled)
                costs[label] = cost
                speedup = costs["numpy"].cpu_seconds / cost.cpu_seconds
                print(
                    f"{case.title:<46}{label:<14}{cost.wall_seconds:>8.2f}{cost.cpu_seconds:>8.2f}"
                    f"{speedup:>9.1f}x{cost.peak_megabytes:>9.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()

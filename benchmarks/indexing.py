"""Time and peak memory from a dataset on disk to its first samples, with the C++ helpers and with their numpy twin.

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


def write_sparse(prefix: Path, sizes: np.ndarray) -> str:
    """A dataset of two-byte tokens, all 0."""
    ends = np.cumsum(sizes, dtype="<i8")
    with open(f"{prefix}.idx", "wb") as index, open(f"{prefix}.bin", "wb") as tokens:
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(sizes), len(sizes) + 1))
        for array in (sizes.astype("<i4"), 2 * (ends - sizes), np.arange(len(sizes) + 1, dtype="<i8")):
            index.write(array.data)
        tokens.truncate(2 * int(ends[-1]))
    return str(prefix)


def resident_megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def measure(data: dict[str, Any], tokens: int, resume_share: float, compiled: bool) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds, and peak megabytes above what the imports took."""
    if not compiled:
        sys.modules["megatron.data.helpers"] = None  # type: ignore[assignment]
        index_helpers.cache_clear()
    os.environ["RANK"] = "1"  # Only the first rank prints notices.
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    config = DataConfig(seq_length=SEQ_LENGTH, split="1", **data)
    steps = tokens // (SEQ_LENGTH * GLOBAL_BATCH)
    done = int(steps * resume_share)
    training, position = TrainingConfig(train_iters=steps, eval_iters=0), DataPosition(done * GLOBAL_BATCH)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, wall, cpu = resident_megabytes("VmRSS"), time.perf_counter(), time.process_time()
    train = build_splits(config, training, GLOBAL_BATCH, ByteTokenizer(), 512, position=position, start_step=done).train
    for offset in range(8):
        train[position.samples_consumed + offset]
    return time.perf_counter() - wall, time.process_time() - cpu, resident_megabytes("VmHWM") - before


def cases(folder: Path, documents: int, shards: int) -> list[tuple[str, dict[str, Any], int, float]]:
    """Title, data keys, planned tokens, and the share of the plan that is already done."""
    random = np.random.default_rng(0)
    sizes = random.integers(1, 1000, documents)
    many, one_epoch = {"data_path": write_sparse(folder / "many", sizes)}, int(sizes.sum() * 0.99)
    paths = [write_sparse(folder / f"shard{n}", random.integers(1, 1000, 100)) for n in range(shards)]
    long = {"data_path": write_sparse(folder / "long", np.full(2**16 + 2**10, 2**16))}
    return [
        (f"{documents:,} documents, packed", many, one_epoch, 0),
        (f"{documents:,} documents, pack_until_overflow", many | {"pack_impl": "pack_until_overflow"}, one_epoch, 0),
        (f"{shards:,} shards", {"train_data_paths": paths}, shards * 50_000, 0),
        ("4.4e9 tokens in one file", long, 2**32, 0),
        ("1e13 tokens planned over 3 shards, at 90%", {"train_data_paths": paths[:3]}, 10**13, 0.9),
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
        for number, (title, data, tokens, share) in enumerate(cases(folder, args.documents, args.shards)):
            # A first start hashes the files. Untimed, this fills the page cache, so that no row pays for that alone.
            warm_up = data | {"data_cache_dir": str(folder / f"warm-up-{number}")}
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                process.submit(measure, warm_up, tokens, share, True).result()
            twin_cpu = 0.0
            for label, compiled in (("numpy", False), ("C++", True), ("C++, again", True)):
                keys = data | {"data_cache_dir": str(folder / f"cache-{number}-{compiled}")}
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    wall, cpu, peak = process.submit(measure, keys, tokens, share, compiled).result()
                twin_cpu = twin_cpu or cpu
                print(f"{title:<46}{label:<14}{wall:>8.2f}{cpu:>8.2f}{twin_cpu / cpu:>9.1f}x{peak:>9.0f}", flush=True)


if __name__ == "__main__":
    main()

"""Measures how the time and memory of the tiny recurrent models grow with the sequence length.

    python -m benchmarks.recurrent_lengths

If both are linear, the time per token and the memory per added token stay constant.
"""

import argparse
import tempfile
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import train, write_random_data

PRESETS = ["tiny-mamba", "tiny-delta", "tiny-rwkv"]


def measure(preset: str, length: int) -> tuple[float, float]:
    """Return the microseconds per token in the fastest step, and the peak memory in MiB."""
    keys = {
        "seq_length": length,
        "max_position_embeddings": length,
        "train_micro_batch_size_per_gpu": 1,
        "train_iters": 4,
        "log_interval": 1,
        "padded_vocab_size": 2048,
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run = train(folder, keys | write_random_data(folder, length, 8), preset)
    best_rate = max(run.curve("train/tokens_per_second").values())
    return 1e6 / best_rate, 1024 * run.last("train/peak_memory_gib")


def format_figures(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.0f}" for value in values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 5120, 10240])
    args = parser.parse_args()
    for preset in args.presets:
        microseconds = {}
        peak_mib = {}
        for length in sorted(args.lengths):
            microseconds[length], peak_mib[length] = measure(preset, length)
        slopes = [1024 * (peak_mib[long] - peak_mib[short]) / (long - short) for short, long in pairwise(peak_mib)]
        print(
            f"{preset}: {format_figures(microseconds.values())} microseconds a token; "
            f"peaks of {format_figures(peak_mib.values())} MiB, or {format_figures(slopes)} KiB for a token",
            flush=True,
        )


if __name__ == "__main__":
    main()

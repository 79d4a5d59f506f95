"""How the time and memory of the tiny recurrent models grow with the length of a sample.

    python -m benchmarks.recurrent_lengths

If both are linear, the time for a token stays the same, and so does the memory that each further token takes.
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import random_data, train

PRESETS = ["tiny-mamba", "tiny-delta", "tiny-rwkv"]


def measure(preset: str, length: int) -> tuple[float, float]:
    """Microseconds for a token in the fastest step, and the peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        keys = {"seq_length": length, "max_position_embeddings": length, "train_micro_batch_size_per_gpu": 1}
        keys |= {"train_iters": 4, "log_interval": 1, "padded_vocab_size": 2048}
        run = train(Path(folder), keys | random_data(Path(folder), length, 8) | {"save": None}, preset)
    return 1e6 / max(run.curve("train/tokens_per_second").values()), 1024 * run.last("train/peak_memory_gib")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 5120, 10240])
    arguments = parser.parse_args()
    for preset in arguments.presets:
        found = {length: measure(preset, length) for length in sorted(arguments.lengths)}
        times = ", ".join(f"{time:.0f}" for time, _ in found.values())
        peaks = ", ".join(f"{peak:.0f}" for _, peak in found.values())
        slopes = ", ".join(f"{1024 * (found[b][1] - found[a][1]) / (b - a):.0f}" for a, b in pairwise(found))
        print(f"{preset}: {times} microseconds a token; peaks of {peaks} MiB, or {slopes} KiB for a token", flush=True)


if __name__ == "__main__":
    main()

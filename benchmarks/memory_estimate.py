"""Compares `deepy check`'s memory estimate with the peak of a real run on one GPU.

python benchmarks/memory_estimate.py [PRESET ...] [--set KEY=VALUE ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

DEEPY = [sys.executable, str(Path(__file__).resolve().parents[1] / "deepy.py")]
PRESETS = ["pythia/160M", "pythia/1-4B", "long/qwen2-1-5B-32K"]
TOLERANCE = 0.15
# The presets fix their vocabulary's size, so bytes stand in for any tokenizer.
SHORT_RUN = """\
data_path=preset:sample/austen.txt text_split=blank-line split=1 tokenizer_type=CharLevelTokenizer num_gpus=1
train_iters=3 train_batch_size=null gradient_accumulation_steps=2 eval_iters=0 log_interval=1"""


def compare(preset: str, overrides: list[str]) -> tuple[float, float]:
    """The estimate and the measured peak, in GiB."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [preset, *(f"--set={setting}" for setting in [*SHORT_RUN.split(), f"log_dir={folder}", *overrides])]
        plan = json.loads(subprocess.check_output([*DEEPY, "check", "--json", *arguments]))
        subprocess.run([*DEEPY, "train", *arguments], check=True, stdout=sys.stderr)
        records = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return plan["memory_gib"]["device"], max(record.get("train/peak_memory_gib", 0) for record in records)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--set", action="append", default=[], dest="overrides", metavar="KEY=VALUE")
    args = parser.parse_args()
    import torch

    if not torch.cuda.is_available():
        print("not measured: there is no GPU", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| preset | estimate, GiB | measured, GiB | ratio |\n|---|---|---|---|")
    errors = []
    for preset in args.presets:
        estimate, measured = compare(preset, args.overrides)
        errors.append(abs(estimate / measured - 1))
        print(f"| {preset} | {estimate:.1f} | {measured:.1f} | {estimate / measured:.2f} |", flush=True)
    return int(max(errors) > TOLERANCE)


if __name__ == "__main__":
    raise SystemExit(main())

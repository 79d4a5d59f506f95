"""Extends a real model to four times its length with YaRN, and prints its loss by position before and after.

    python -m benchmarks.extend_context [--model EleutherAI/pythia-70m] [--steps 6]

It trains on two of the shipped novels and validates on the third. All rows read the same samples.
"""

import argparse
import re
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, Run, train
from megatron.checkpoint.opening import open_model

FACTOR = 4
BY_POSITION = "valid/loss_by_position/"


def print_row(title: str, run: Run, step: int) -> None:
    """Print the validation loss at `step` for each range of positions."""
    record = next(record for record in run.records if record["step"] == step and "valid/loss" in record)
    losses = [f"{loss:.2f}" for name, loss in record.items() if name.startswith(BY_POSITION)]
    print(f"| {title} | {' | '.join(losses)} |", flush=True)


def write_splits(folder: Path) -> None:
    """Write the sample's last novel to valid.txt, and the others to train.txt."""
    text = (ROOT / "configs" / "sample" / "austen.txt").read_text(encoding="utf-8")
    titles = list(re.finditer(r"^.+\n+by\s+Jane Austen$", text, re.IGNORECASE | re.MULTILINE))
    boundary = titles[-1].start()
    (folder / "train.txt").write_text(text[:boundary], encoding="utf-8")
    (folder / "valid.txt").write_text(text[boundary:], encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    length = FACTOR * open_model(args.model).config.max_position_embeddings
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_splits(folder)
        common = {
            "load": args.model,
            "finetune": True,
            "seq_length": length,
            "train_data_paths": [folder / "train.txt"],
            "valid_data_paths": [folder / "valid.txt"],
            "train_batch_size": 1,
            "optimizer": {"type": "Adam", "params": {"lr": 2e-5, "betas": [0.9, 0.95]}},
            "warmup": 0.15,
            "eval_iters": 8,
            "eval_moving_window": True,  # the samples of the table in the docs
            "eval_position_buckets": 8,
            "num_gpus": 1,
        }
        # The only step is skipped, so this run validates the published weights.
        unchanged = {"max_position_embeddings": length, "train_iters": 1, "skip_steps": [1]}
        before = train(folder / "before", {**common, **unchanged})
        ranges = [name.removeprefix(BY_POSITION) for name in before.records[-1] if name.startswith(BY_POSITION)]
        print(f"| positions | {' | '.join(ranges)} |\n{'|---' * (len(ranges) + 1)}|")
        print_row("as published", before, 1)
        extended = {"rope_scaling": {"rope_type": "yarn", "factor": FACTOR}, "train_iters": args.steps}
        after = train(folder / "after", {**common, **extended, "eval_at_start": True})
        print_row("YaRN, no training", after, 0)
        print_row(f"YaRN, {args.steps} steps", after, args.steps)


if __name__ == "__main__":
    main()

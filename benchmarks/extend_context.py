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


def row(title: str, run: Run, step: int) -> None:
    record = next(record for record in run.records if record["step"] == step and "valid/loss" in record)
    losses = [f"{loss:.2f}" for name, loss in record.items() if name.startswith(BY_POSITION)]
    print(f"| {title} | {' | '.join(losses)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--steps", type=int, default=6)
    arguments = parser.parse_args()
    length = FACTOR * open_model(arguments.model).config.max_position_embeddings
    text = (ROOT / "configs" / "sample" / "austen.txt").read_text(encoding="utf-8")
    last_novel = [*re.finditer(r"^.+\n+by\s+Jane Austen$", text, re.IGNORECASE | re.MULTILINE)][-1].start()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.txt").write_text(text[:last_novel], encoding="utf-8")
        (folder / "valid.txt").write_text(text[last_novel:], encoding="utf-8")
        common = {
            "load": arguments.model,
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
        untouched = {"max_position_embeddings": length, "train_iters": 1, "skip_steps": [1]}
        before = train(folder / "before", {**common, **untouched})
        ranges = [name.removeprefix(BY_POSITION) for name in before.records[-1] if name.startswith(BY_POSITION)]
        print(f"| positions | {' | '.join(ranges)} |\n{'|---' * (len(ranges) + 1)}|")
        row("as published", before, 1)
        extended = {"rope_scaling": {"rope_type": "yarn", "factor": FACTOR}, "train_iters": arguments.steps}
        after = train(folder / "after", {**common, **extended, "eval_at_start": True})
        row("YaRN, no training", after, 0)
        row(f"YaRN, {arguments.steps} steps", after, arguments.steps)


if __name__ == "__main__":
    main()

"""Compares the output of `deepy generate` and `deepy score` with `transformers`, which runs the export on the CPU.

python -m benchmarks.gpu.reference EXPORT SAMPLES SCORES
"""

import json
import sys
from pathlib import Path

import pyarrow.parquet
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LOSS_TOLERANCE = 1e-4


@torch.no_grad()
def main(export: str, samples_path: str, scores_path: str) -> int:
    model = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(export)

    samples = [json.loads(line) for line in Path(samples_path).read_text().splitlines()]
    num_equal = 0
    for sample in samples:
        prompt = torch.tensor([tokenizer.encode(sample["context"])])
        ids = model.generate(prompt, max_new_tokens=sample["length"], do_sample=False)[0, prompt.shape[1] :]
        if tokenizer.decode(ids, skip_special_tokens=True) == sample["text"]:
            num_equal += 1

    errors = []
    for row in pyarrow.parquet.read_table(scores_path).to_pylist():
        ids = torch.tensor([[*tokenizer.encode(row["text"]), tokenizer.eos_token_id]])
        errors.append(abs(model(ids, labels=ids).loss.item() - row["loss"]))

    print(
        f"{num_equal} of {len(samples)} samples equal transformers', and {len(errors)} losses within {max(errors):.1e}"
    )
    passed = num_equal == len(samples) and all(error <= LOSS_TOLERANCE for error in errors)
    return 0 if passed else 1


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))

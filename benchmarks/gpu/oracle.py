"""Holds what `deepy generate` and `deepy score` wrote against `transformers`, running the export on the CPU.

python -m benchmarks.gpu.oracle EXPORT SAMPLES SCORES
"""

import json
import sys
from pathlib import Path

import pyarrow.parquet
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LOSS_TOLERANCE = 1e-4


@torch.no_grad()
def main(export: str, samples: str, scores: str) -> int:
    model = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(export)
    written = [json.loads(line) for line in Path(samples).read_text().splitlines()]
    equal = 0
    for sample in written:
        prompt = torch.tensor([tokenizer.encode(sample["context"])])
        ids = model.generate(prompt, max_new_tokens=sample["length"], do_sample=False)[0, prompt.shape[1] :]
        equal += tokenizer.decode(ids, skip_special_tokens=True) == sample["text"]
    errors = []
    for row in pyarrow.parquet.read_table(scores).to_pylist():
        ids = torch.tensor([[*tokenizer.encode(row["text"]), tokenizer.eos_token_id]])
        errors.append(abs(model(ids, labels=ids).loss.item() - row["loss"]))
    print(f"{equal} of {len(written)} samples equal transformers', and {len(errors)} losses within {max(errors):.1e}")
    return int(equal < len(written) or not all(error <= LOSS_TOLERANCE for error in errors))


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))

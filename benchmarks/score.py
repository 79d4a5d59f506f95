"""Times `deepy score` against a padded `transformers` loop, on the same prompts and responses.

    python -m benchmarks.score --input gsm8k_test.jsonl --prompt-field question --response-field answer

Each is timed from loading the model to its last loss, in fp32. The loop pads each batch to its longest sample.
The last row gives it Deepy's main advantage by sorting the samples first.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from pyarrow import parquet
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import megatron.jobs.scoring.job  # noqa: F401  (so that its import is not timed)
from megatron.data.indexed import IGNORED_LABEL
from megatron.run.cli import run_command
from megatron.text.examples import Example, ExampleEncoder, ExampleFormat
from megatron.text.readers import read_records
from megatron.tokenizer.pretrained import from_pretrained


@dataclass(frozen=True)
class Measurement:
    wall_seconds: float
    cpu_seconds: float
    losses: np.ndarray


@torch.inference_mode()
def score_with_transformers(name: str, examples: list[Example], order: list[int], batch_size: int) -> np.ndarray:
    """Return each example's mean loss, scoring them in padded batches in the given `order`."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    losses = np.empty(len(examples))
    embeddings = np.empty((len(examples), model.config.hidden_size))  # unused, but `deepy score` computes them too
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        token_rows = [torch.tensor(examples[row].tokens).long() for row in rows]
        label_rows = [torch.tensor(examples[row].labels).long() for row in rows]
        tokens = pad_sequence(token_rows, batch_first=True, padding_value=-1).to(device)
        labels = pad_sequence(label_rows, batch_first=True, padding_value=IGNORED_LABEL).to(device)
        mask = tokens >= 0
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        output = model(tokens * mask, attention_mask=mask, output_hidden_states=True, use_cache=False)
        token_losses = F.cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction="none")
        losses[rows] = (token_losses.view_as(targets).sum(1) / (targets != IGNORED_LABEL).sum(1)).cpu().numpy()
        embeddings[rows] = output.hidden_states[-1][range(len(rows)), mask.sum(1) - 1].cpu().numpy()
    return losses


def score_with_deepy(name: str, file: Path) -> np.ndarray:
    """Run `deepy score` in this process, and return each sample's loss."""
    output = file.with_name("scores")
    flags = ["--prompt-field", "prompt", "--response-field", "response", "--split", "test", "--num-gpus", "1"]
    with redirect_stdout(sys.stderr):
        if run_command("score", ["--model", name, "--input", str(file), "--output", str(output), *flags]):
            sys.exit(1)
    return parquet.read_table(output)["loss"].to_numpy()


def measure(score: Callable[[], np.ndarray]) -> Measurement:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    losses = score()
    return Measurement(time.perf_counter() - wall_start, time.process_time() - cpu_start, losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--input", required=True)
    parser.add_argument("--prompt-field", default="prompt")
    parser.add_argument("--response-field", default="response")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=8, help="of the transformers loop")
    args = parser.parse_args()

    example_format = ExampleFormat(prompt_field=args.prompt_field, response_field=args.response_field)
    encoder = ExampleEncoder(from_pretrained(args.model), example_format)
    records = read_records([args.input])
    examples = list(islice((example for record in records for example in encoder.encode(record)), args.samples))
    order = list(range(len(examples)))
    by_length = sorted(order, key=lambda row: len(examples[row].tokens))
    AutoModelForCausalLM.from_pretrained(args.model)  # downloads the model, and warms the disk cache for all rows
    num_tokens = sum(len(example.tokens) for example in examples)
    print(f"{args.model}, {len(examples)} samples, {num_tokens:,} tokens")
    print("| | wall s | CPU s | wall against Deepy | CPU against Deepy | largest difference in loss |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pairs.jsonl")
        with file.open("w") as pairs:
            for example in examples:
                print(json.dumps({"prompt": example.prompt, "response": example.response}), file=pairs)
        scorers: dict[str, Callable[[], np.ndarray]] = {
            "deepy score": partial(score_with_deepy, args.model, file),
            "transformers, padded": partial(score_with_transformers, args.model, examples, order, args.batch_size),
            "transformers, sorted": partial(score_with_transformers, args.model, examples, by_length, args.batch_size),
        }
        results = {}
        for name, score in scorers.items():
            result = measure(score)
            results[name] = result
            deepy = results["deepy score"]
            print(
                f"| {name} | {result.wall_seconds:.1f} | {result.cpu_seconds:.1f} "
                f"| {result.wall_seconds / deepy.wall_seconds:.2f}x | {result.cpu_seconds / deepy.cpu_seconds:.2f}x "
                f"| {abs(result.losses - deepy.losses).max():.1e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

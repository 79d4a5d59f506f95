"""`deepy score` against a padded `transformers` loop, on the same prompts and responses.

    python -m benchmarks.score --input gsm8k_test.jsonl --prompt-field question --response-field answer

Each side is timed from loading the model to its last loss, in fp32. The loop pads each batch to its longest sample.
The last row gives it Deepy's main advantage by sorting the samples first.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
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


@torch.inference_mode()
def padded_loop(name: str, examples: list[Example], order: list[int], batch_size: int) -> np.ndarray:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    losses, embeddings = np.empty(len(examples)), np.empty((len(examples), model.config.hidden_size))
    for start in range(0, len(order), batch_size):
        rows = order[start : start + batch_size]
        tokens = pad_sequence([torch.tensor(examples[row].tokens).long() for row in rows], True, -1).to(device)
        labels = pad_sequence([torch.tensor(examples[row].labels).long() for row in rows], True, IGNORED_LABEL).to(
            device
        )
        real, targets = tokens >= 0, F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        output = model(tokens * real, attention_mask=real, output_hidden_states=True, use_cache=False)
        each = F.cross_entropy(output.logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)
        losses[rows] = (each.sum(1) / (targets != IGNORED_LABEL).sum(1)).cpu().numpy()
        embeddings[rows] = output.hidden_states[-1][range(len(rows)), real.sum(1) - 1].cpu().numpy()
    return losses


def deepy_score(name: str, file: Path) -> np.ndarray:
    output = file.with_name("scores")
    flags = ["--prompt-field", "prompt", "--response-field", "response", "--split", "test", "--num-gpus", "1"]
    with redirect_stdout(sys.stderr):
        if run_command("score", ["--model", name, "--input", str(file), "--output", str(output), *flags]):
            sys.exit(1)
    return parquet.read_table(output)["loss"].to_numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--input", required=True)
    parser.add_argument("--prompt-field", default="prompt")
    parser.add_argument("--response-field", default="response")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=8, help="of the transformers loop")
    arguments = parser.parse_args()

    form = ExampleFormat(prompt_field=arguments.prompt_field, response_field=arguments.response_field)
    encoder = ExampleEncoder(from_pretrained(arguments.model), form)
    records = read_records([arguments.input])
    examples = list(islice((example for record in records for example in encoder.encode(record)), arguments.samples))
    order = list(range(len(examples)))
    by_length = sorted(order, key=lambda row: len(examples[row].tokens))
    AutoModelForCausalLM.from_pretrained(arguments.model)  # downloads, and warms the disk cache for both sides
    print(f"{arguments.model}, {len(examples)} samples, {sum(len(e.tokens) for e in examples):,} tokens")
    print(
        "| | wall s | CPU s | wall against Deepy | CPU against Deepy | largest difference in loss |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "pairs.jsonl")
        file.write_text("".join(json.dumps({"prompt": e.prompt, "response": e.response}) + "\n" for e in examples))
        contenders: dict[str, Callable[[], np.ndarray]] = {
            "deepy score": partial(deepy_score, arguments.model, file),
            "transformers, padded": partial(padded_loop, arguments.model, examples, order, arguments.batch_size),
            "transformers, sorted": partial(padded_loop, arguments.model, examples, by_length, arguments.batch_size),
        }
        results = []
        for name, run in contenders.items():
            wall, cpu, losses = -time.perf_counter(), -time.process_time(), run()
            wall, cpu = wall + time.perf_counter(), cpu + time.process_time()
            results.append((wall, cpu, losses))
            ratios = f"{wall / results[0][0]:.2f}x | {cpu / results[0][1]:.2f}x"
            print(
                f"| {name} | {wall:.1f} | {cpu:.1f} | {ratios} | {abs(losses - results[0][2]).max():.1e} |", flush=True
            )


if __name__ == "__main__":
    main()

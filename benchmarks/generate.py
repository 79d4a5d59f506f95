"""Batched greedy generation in Deepy against `transformers`, on the same prompts, in fp32 on the CPU.

    python -m benchmarks.generate --input gsm8k_test.jsonl --prompt-field question

Each side is timed from the prompts' tokens to the last new token, with its model loaded and warm. No row stops early,
so all sides do the same work. They take turns, and each one's best round counts. `transformers` runs with SDPA, under
inference mode and with each of its caches. --compile adds its compiled decoding, whose compiling is not timed.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, CompileConfig

from megatron.infer.generation import generate_tokens
from megatron.jobs.generate import TextGenerator
from megatron.jobs.loading import open_job
from megatron.plan.settings import settings_for
from megatron.text.readers import read_records

Prompts = list[list[int]]


@torch.inference_mode()
def their_tokens(model: Any, count: int, prompts: Prompts, **options: Any) -> Prompts:
    tokens = pad_sequence([torch.tensor(prompt) for prompt in prompts], True, -1, "left")
    real = tokens >= 0
    fixed = {"do_sample": False, "max_new_tokens": count, "eos_token_id": [], "pad_token_id": 0}
    return model.generate(tokens * real, attention_mask=real.long(), **fixed, **options)[:, tokens.shape[1] :].tolist()


def contenders(
    name: str, count: int, batch_size: int, compiled: bool
) -> tuple[Any, dict[str, Callable[[Prompts], Prompts]]]:
    """The tokenizer, and the sides."""
    job = open_job(settings_for("generate"), name)
    ours = TextGenerator.load(job, job.config.generation, batch_size).model
    rows = ours.config.vocab_rows
    theirs = partial(their_tokens, AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), count)
    sides: dict[str, Callable[[Prompts], Prompts]] = {
        # The last id stands in for an end token that does not come.
        "Deepy": partial(generate_tokens, ours, max_new_tokens=count, eod_id=rows - 1, vocab_size=rows),
        "transformers, dynamic cache": theirs,
        "transformers, static cache": partial(theirs, cache_implementation="static", disable_compile=True),
    }
    if compiled:
        config = CompileConfig(mode="default")
        config._compile_all_devices = True  # or else only a GPU compiles
        sides["transformers, compiled"] = partial(theirs, cache_implementation="static", compile_config=config)
    return job.tokenizer, sides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", required=True)
    parser.add_argument("--prompt-field", default="prompt")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="takes some minutes")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("this compares CPUs. Run it with CUDA_VISIBLE_DEVICES set to nothing.")

    tokenizer, sides = contenders(arguments.model, arguments.new_tokens, arguments.batch_size, arguments.compile)
    records = islice(read_records([arguments.input]), arguments.batch_size)
    prompts = [tokenizer.encode(record.text(arguments.prompt_field)) for record in records]
    results = {name: run(prompts) for name, run in sides.items()}  # and this warms them
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for _ in range(arguments.rounds):
        for name, run in sides.items():
            wall, cpu = time.perf_counter(), time.process_time()
            run(prompts)
            timings[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    best = {name: tuple(map(min, zip(*rounds, strict=True))) for name, rounds in timings.items()}
    print(
        f"{arguments.model}, {len(prompts)} prompts of up to {max(map(len, prompts))} tokens, "
        f"{arguments.new_tokens} new tokens each, {torch.get_num_threads()} threads"
    )
    print(
        "| | tokens/s | CPU s | wall against Deepy | CPU against Deepy | rows equal to Deepy's |\n" + "|---" * 6 + "|"
    )
    for name, (wall, cpu) in best.items():
        equal = sum(row == own for row, own in zip(results[name], results["Deepy"], strict=True))
        ratios = f"{wall / best['Deepy'][0]:.2f}x | {cpu / best['Deepy'][1]:.2f}x"
        print(f"| {name} | {sum(map(len, results[name])) / wall:.1f} | {cpu:.1f} | {ratios} | {equal} |")


if __name__ == "__main__":
    main()

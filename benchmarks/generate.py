"""Times batched greedy generation in Deepy against `transformers`, on the same prompts, in fp32 on the CPU.

    python -m benchmarks.generate --input gsm8k_test.jsonl --prompt-field question

Each variant is timed from the prompts' tokens to the last new token, with its model loaded and warm. No row stops
early, so all do the same work. They alternate, and each one's best round counts. `transformers` runs with SDPA, under
inference mode and with each of its caches. --compile adds its compiled decoding, whose compilation is not timed.
"""

import argparse
import math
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

TokenRows = list[list[int]]
GenerateFn = Callable[[TokenRows], TokenRows]
"""Takes a batch of prompts, and returns the new tokens of each."""


@torch.inference_mode()
def generate_with_transformers(model: Any, new_tokens: int, prompts: TokenRows, **options: Any) -> TokenRows:
    rows = [torch.tensor(prompt) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    mask = tokens >= 0
    output = model.generate(
        tokens * mask,
        attention_mask=mask.long(),
        do_sample=False,
        max_new_tokens=new_tokens,
        eos_token_id=[],
        pad_token_id=0,
        **options,
    )
    return output[:, tokens.shape[1] :].tolist()


def load_variants(name: str, new_tokens: int, batch_size: int, compiled: bool) -> tuple[Any, dict[str, GenerateFn]]:
    """Load the model in both libraries, and return its tokenizer and each variant's generation function."""
    job = open_job(settings_for("generate"), name)
    model = TextGenerator.load(job, job.config.generation, batch_size).model
    vocab_rows = model.config.vocab_rows
    hf_model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    hf_generate = partial(generate_with_transformers, hf_model, new_tokens)
    variants: dict[str, GenerateFn] = {
        # The last id serves as an end token that is never generated.
        "Deepy": partial(
            generate_tokens, model, max_new_tokens=new_tokens, eod_id=vocab_rows - 1, vocab_size=vocab_rows
        ),
        "transformers, dynamic cache": hf_generate,
        "transformers, static cache": partial(hf_generate, cache_implementation="static", disable_compile=True),
    }
    if compiled:
        config = CompileConfig(mode="default")
        config._compile_all_devices = True  # otherwise it compiles only on a GPU
        variants["transformers, compiled"] = partial(hf_generate, cache_implementation="static", compile_config=config)
    return job.tokenizer, variants


def time_variants(
    variants: dict[str, GenerateFn], prompts: TokenRows, rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each variant's lowest wall time and lowest CPU time over `rounds`, in seconds."""
    wall: dict[str, float] = {}
    cpu: dict[str, float] = {}
    for _ in range(rounds):
        for name, generate in variants.items():
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            generate(prompts)
            wall[name] = min(time.perf_counter() - wall_start, wall.get(name, math.inf))
            cpu[name] = min(time.process_time() - cpu_start, cpu.get(name, math.inf))
    return wall, cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", required=True)
    parser.add_argument("--prompt-field", default="prompt")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="takes some minutes")
    args = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("this compares CPUs. Run it with CUDA_VISIBLE_DEVICES set to nothing.")

    tokenizer, variants = load_variants(args.model, args.new_tokens, args.batch_size, args.compile)
    records = islice(read_records([args.input]), args.batch_size)
    prompts = [tokenizer.encode(record.text(args.prompt_field)) for record in records]
    outputs = {name: generate(prompts) for name, generate in variants.items()}  # this is also the warm-up
    wall, cpu = time_variants(variants, prompts, args.rounds)

    print(
        f"{args.model}, {len(prompts)} prompts of up to {max(map(len, prompts))} tokens, "
        f"{args.new_tokens} new tokens each, {torch.get_num_threads()} threads"
    )
    print("| | tokens/s | CPU s | wall against Deepy | CPU against Deepy | rows equal to Deepy's |")
    print("|---|---|---|---|---|---|")
    for name in wall:
        tokens_per_second = sum(map(len, outputs[name])) / wall[name]
        num_equal = sum(row == deepy_row for row, deepy_row in zip(outputs[name], outputs["Deepy"], strict=True))
        ratios = f"{wall[name] / wall['Deepy']:.2f}x | {cpu[name] / cpu['Deepy']:.2f}x"
        print(f"| {name} | {tokens_per_second:.1f} | {cpu[name]:.1f} | {ratios} | {num_equal} |")


if __name__ == "__main__":
    main()

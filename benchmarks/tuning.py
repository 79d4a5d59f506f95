"""Times LoRA and DPO in Deepy against TRL with PEFT, on the same examples, in fp32 on the CPU.

    python -m benchmarks.tuning --input gsm8k_test.jsonl --prompt-field question --response-field answer

A pair's rejected response is the next record's response. Both train adapters of rank 16 on all of the blocks'
matrices, with fused AdamW and no recomputation. Each has a process of its own, and its fastest epoch counts.
TRL runs with padded batches, and with one example at a time, which has no padding.
"""

import argparse
import json
import tempfile
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Job, train
from megatron.text.readers import read_records

LORA_RANK = 16
EXAMPLES_PER_STEP = 4
SEQ_LENGTH = 1024
FIELD_FLAGS = {"lora": ["--response-field=completion"], "dpo": ["--chosen-field=chosen", "--rejected-field=rejected"]}


def write_records(path: Path, args: argparse.Namespace) -> None:
    """Write the input as conversations that have the fields of both cases."""
    records = list(islice(read_records([args.input]), args.examples + 1))
    with path.open("w") as file:
        for record, following in pairwise(records):
            prompt = [{"role": "user", "content": record.text(args.prompt_field)}]
            chosen = [{"role": "assistant", "content": record.text(args.response_field)}]
            rejected = [{"role": "assistant", "content": following.text(args.response_field)}]
            example = {"prompt": prompt, "completion": chosen, "chosen": chosen, "rejected": rejected}
            print(json.dumps(example), file=file)


def fastest_epoch(end_times: list[float]) -> float:
    """Return the seconds of the fastest epoch after the first, given the time at which each ended."""
    return min(end - start for start, end in pairwise(end_times))


def time_deepy(case: str, source: Path, model: str, epochs: int) -> tuple[float, float]:
    """Return the seconds of Deepy's fastest epoch, and the peak memory in GiB."""
    folder = Path(tempfile.mkdtemp(dir=source.parent))
    flags = ["--input", source, "--vocab-file", model, "--output-prefix", folder / "data", "--prompt-field=prompt"]
    Job("megatron.run", ["preprocess", *flags, *FIELD_FLAGS[case]]).run()
    keys: dict[str, Any] = {
        "load": model,
        "lora_rank": LORA_RANK,
        "seq_length": SEQ_LENGTH,
        "split": "1",
        "eval_iters": 0,
        "train_epochs": epochs,
        "train_batch_size": EXAMPLES_PER_STEP,
        "log_interval": 1,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
    }
    if case == "dpo":
        keys |= {"train_impl": "dpo", "data_path": folder / "data", "train_micro_batch_size_per_gpu": 1}
    else:
        keys |= {"data_path": folder / "data_text_document", "label_data_path": folder / "data_text_label_document"}
        keys |= {"pack_impl": "unpacked", "train_micro_batch_size_per_gpu": 2}
    run = train(folder, keys)
    steps = [record for record in run.records if "train/loss" in record]
    steps_per_epoch = len(steps) // epochs
    end_times = [record["time"] for record in steps[steps_per_epoch - 1 :: steps_per_epoch]]
    return fastest_epoch(end_times), run.peak_resident_gib


def time_trl(case: str, source: Path, model: str, epochs: int, micro_batch: int) -> tuple[float, float]:
    """Return the seconds of TRL's fastest epoch, and the peak memory in GiB."""
    result_path = source.with_name("result.json")
    settings = {
        "case": case,
        "source": str(source),
        "model": model,
        "epochs": epochs,
        "rank": LORA_RANK,
        "micro_batch": micro_batch,
        "accumulation": EXAMPLES_PER_STEP // micro_batch,
        "result": str(result_path),
    }
    job = Job("benchmarks.trl_baseline", [json.dumps(settings)])
    job.run()
    return fastest_epoch(json.loads(result_path.read_text())), job.peak_resident_gib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=FIELD_FLAGS, default=list(FIELD_FLAGS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", required=True)
    parser.add_argument("--prompt-field", default="prompt")
    parser.add_argument("--response-field", default="response")
    parser.add_argument("--examples", type=int, default=8, help=f"a multiple of {EXAMPLES_PER_STEP}")
    parser.add_argument("--epochs", type=int, default=3, help="the first is not timed")
    args = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("this compares CPUs. Run it with CUDA_VISIBLE_DEVICES set to nothing.")
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "records.jsonl")
        write_records(source, args)
        for case in args.cases:
            results = {"Deepy": time_deepy(case, source, args.model, args.epochs)}
            for micro_batch in (1, EXAMPLES_PER_STEP):
                results[f"TRL, micro-batch {micro_batch}"] = time_trl(
                    case, source, args.model, args.epochs, micro_batch
                )
            deepy_seconds, _ = results["Deepy"]
            for name, (seconds, peak_gib) in results.items():
                ratio = seconds / deepy_seconds
                print(f"{case:<5}{name:<22}{seconds:>7.2f} s an epoch{ratio:>7.2f}x{peak_gib:>7.2f} GiB", flush=True)


if __name__ == "__main__":
    main()

"""LoRA and DPO in Deepy against TRL with PEFT, on the same examples, in fp32 on the CPU.

    python -m benchmarks.tuning --input gsm8k_test.jsonl --prompt-field question --response-field answer

A pair's rejected side is the next record's response. Both sides train adapters of rank 16 on all of the blocks'
matrices, with fused AdamW and no recomputation. Each side has a process of its own, and its fastest epoch counts.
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

RANK, STEP_EXAMPLES, LENGTH = 16, 4, 1024
FIELDS = {"lora": ["--response-field=completion"], "dpo": ["--chosen-field=chosen", "--rejected-field=rejected"]}


def write_records(path: Path, arguments: argparse.Namespace) -> None:
    records = list(islice(read_records([arguments.input]), arguments.examples + 1))
    with path.open("w") as file:
        for record, following in pairwise(records):
            prompt = [{"role": "user", "content": record.text(arguments.prompt_field)}]
            own, other = (
                [{"role": "assistant", "content": r.text(arguments.response_field)}] for r in (record, following)
            )
            print(json.dumps({"prompt": prompt, "completion": own, "chosen": own, "rejected": other}), file=file)


def time_deepy(case: str, source: Path, model: str, epochs: int) -> tuple[float, float]:
    """Seconds for an epoch, and the peak memory in GiB."""
    folder = Path(tempfile.mkdtemp(dir=source.parent))
    flags = ["--input", source, "--vocab-file", model, "--output-prefix", folder / "data", "--prompt-field=prompt"]
    Job("megatron.run", ["preprocess", *flags, *FIELDS[case]]).run()
    keys: dict[str, Any] = {"load": model, "lora_rank": RANK, "seq_length": LENGTH, "split": "1", "eval_iters": 0}
    keys |= {"train_epochs": epochs, "log_interval": 1, "optimizer": {"type": "Adam", "params": {"lr": 1e-4}}}
    if case == "dpo":
        keys |= {"train_impl": "dpo", "data_path": folder / "data", "train_micro_batch_size_per_gpu": 1}
    else:
        keys |= {"data_path": folder / "data_text_document", "label_data_path": folder / "data_text_label_document"}
        keys |= {"pack_impl": "unpacked", "train_micro_batch_size_per_gpu": 2}
    run = train(folder, keys | {"train_batch_size": STEP_EXAMPLES})
    steps = [record for record in run.records if "train/loss" in record]
    ends = [record["time"] for record in steps[len(steps) // epochs - 1 :: len(steps) // epochs]]
    return min(end - start for start, end in pairwise(ends)), run.peak_resident_gib


def time_trl(case: str, source: Path, model: str, epochs: int, micro_batch: int) -> tuple[float, float]:
    result = source.with_name("result.json")
    sizes = {"epochs": epochs, "rank": RANK, "micro_batch": micro_batch, "accumulation": STEP_EXAMPLES // micro_batch}
    names = {"case": case, "source": str(source), "model": model, "result": str(result)}
    job = Job("benchmarks.trl_baseline", [json.dumps(sizes | names)])
    job.run()
    return min(end - start for start, end in pairwise(json.loads(result.read_text()))), job.peak_resident_gib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=FIELDS, default=list(FIELDS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--input", required=True)
    parser.add_argument("--prompt-field", default="prompt")
    parser.add_argument("--response-field", default="response")
    parser.add_argument("--examples", type=int, default=8, help=f"a multiple of {STEP_EXAMPLES}")
    parser.add_argument("--epochs", type=int, default=3, help="the first is not timed")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("this compares CPUs. Run it with CUDA_VISIBLE_DEVICES set to nothing.")
    with tempfile.TemporaryDirectory() as scratch:
        write_records(source := Path(scratch, "records.jsonl"), arguments)
        for case in arguments.cases:
            job = case, source, arguments.model, arguments.epochs
            sides = {"Deepy": time_deepy(*job)}
            sides |= {f"TRL, micro-batch {size}": time_trl(*job, size) for size in (1, STEP_EXAMPLES)}
            for side, (seconds, memory) in sides.items():
                ratio = seconds / sides["Deepy"][0]
                print(f"{case:<5}{side:<22}{seconds:>7.2f} s an epoch{ratio:>7.2f}x{memory:>7.2f} GiB", flush=True)


if __name__ == "__main__":
    main()

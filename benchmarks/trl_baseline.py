"""The peer of benchmarks/tuning.py. It takes one JSON argument, and writes the time at which each epoch ended."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback


def main() -> None:
    job, ends = json.loads(sys.argv[1]), []

    class Clock(TrainerCallback):
        def on_epoch_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    name, fields = ("DPO", ["chosen", "rejected"]) if job["case"] == "dpo" else ("SFT", ["completion"])
    records = [json.loads(line) for line in Path(job["source"]).read_text().splitlines()]
    settings = getattr(trl, f"{name}Config")(
        str(Path(job["result"]).parent),
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=job["accumulation"],
        num_train_epochs=job["epochs"],
        learning_rate=1e-4,
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to=[],
    )
    getattr(trl, f"{name}Trainer")(
        AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, attn_implementation="sdpa"),
        args=settings,
        train_dataset=Dataset.from_list(records).select_columns(["prompt", *fields]),
        peft_config=peft.LoraConfig(r=job["rank"], lora_alpha=2 * job["rank"], target_modules="all-linear"),
        callbacks=[Clock()],
    ).train()
    Path(job["result"]).write_text(json.dumps(ends))


if __name__ == "__main__":
    main()

"""The baseline of benchmarks/tuning.py: TRL with PEFT.

It takes one JSON argument, and writes the time at which each epoch ended to a JSON file.
"""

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


class EpochTimer(TrainerCallback):
    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.end_times.append(time.perf_counter())


def main() -> None:
    job = json.loads(sys.argv[1])
    config_class: Any
    trainer_class: Any
    if job["case"] == "dpo":
        config_class = trl.DPOConfig
        trainer_class = trl.DPOTrainer
        columns = ["prompt", "chosen", "rejected"]
    else:
        config_class = trl.SFTConfig
        trainer_class = trl.SFTTrainer
        columns = ["prompt", "completion"]
    records = [json.loads(line) for line in Path(job["source"]).read_text().splitlines()]
    config = config_class(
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
    timer = EpochTimer()
    trainer = trainer_class(
        AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, attn_implementation="sdpa"),
        args=config,
        train_dataset=Dataset.from_list(records).select_columns(columns),
        peft_config=peft.LoraConfig(r=job["rank"], lora_alpha=2 * job["rank"], target_modules="all-linear"),
        callbacks=[timer],
    )
    trainer.train()
    Path(job["result"]).write_text(json.dumps(timer.end_times))


if __name__ == "__main__":
    main()

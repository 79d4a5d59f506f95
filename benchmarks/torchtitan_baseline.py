"""A peer of benchmarks/train.py: torchtitan 0.2's own trainer, with compiled blocks and loss, on a Llama shape.

Its Qwen3 model without the norms of queries and keys is a Llama. Its own Llama model turns positions with complex
numbers, which do not compile. On one GPU it runs under autocast, or as `fsdp` as it does on several.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.config import JobConfig
from torchtitan.models import qwen3
from torchtitan.models.llama3.infra.parallelize import apply_fsdp
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

from benchmarks.peer import Step, join_alone, time_steps


def build(job: dict[str, Any], device: torch.device) -> Step:
    shape, usual, sharded = job["config"], qwen3.get_train_spec(), "fsdp" in job["variant"]
    model = qwen3.Qwen3ModelArgs(
        dim=shape["hidden_size"],
        n_layers=shape["num_hidden_layers"],
        n_heads=shape["num_attention_heads"],
        n_kv_heads=shape["num_key_value_heads"],
        head_dim=shape["hidden_size"] // shape["num_attention_heads"],
        hidden_dim=shape["intermediate_size"],
        vocab_size=shape["vocab_size"],
        enable_weight_tying=shape["tie_word_embeddings"],
        qk_norm=False,
    )

    def parallelize(*arguments: Any) -> nn.Module:
        built = usual.parallelize_fn(*arguments)
        if sharded:
            apply_fsdp(built, init_device_mesh("cuda", (1,)), torch.bfloat16, torch.float32, False, False, "never")
        return built

    spared = dict.fromkeys(("build_dataloader_fn", "build_tokenizer_fn", "state_dict_adapter"))
    register_train_spec("peer", replace(usual, model_args={"peer": model}, parallelize_fn=parallelize, **spared))
    os.environ["LOCAL_RANK"] = "0"
    join_alone()
    trainer = Trainer(_config(job))
    if sharded:
        trainer.maybe_enable_amp = torch.autocast("cuda", enabled=False)
    trainer.step = 2  # it logs at step 1, and so waits for the device

    def step(batches: Tensor) -> None:
        # It counts the labels on the host, where its loader leaves them.
        labels = torch.ones(batches.shape, dtype=torch.int64, pin_memory=True)
        trainer.train_step(({"input": batch}, own) for batch, own in zip(batches, labels, strict=True))

    return step


def _config(job: dict[str, Any]) -> JobConfig:
    config = JobConfig()
    config.job.dump_folder = str(Path(job["result"]).parent)
    config.model.name = config.model.flavor = "peer"
    config.training.seq_len, config.training.local_batch_size = job["length"], job["micro_batch"]
    config.training.global_batch_size = job["micro_batch"] * job["accumulation"]
    config.optimizer.lr = 1e-4
    config.activation_checkpoint.mode = "none"
    config.compile.enable = True
    return config


if __name__ == "__main__":
    time_steps(build)

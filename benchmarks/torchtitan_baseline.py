"""A baseline for benchmarks/train.py: torchtitan 0.2's own trainer on a Llama shape, with compiled blocks and loss.

It uses torchtitan's Qwen3 model, which is a Llama once QK norm is off. torchtitan's own Llama applies RoPE with complex
numbers, which do not compile. The variant `torchtitan` runs under autocast, as torchtitan does on one GPU.
`torchtitan+fsdp` runs under FSDP, as it does on several.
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

from benchmarks.baseline_timing import TrainStep, init_single_rank_group, time_steps


def build_step(job: dict[str, Any], device: torch.device) -> TrainStep:
    hf_config = job["config"]
    qwen3_spec = qwen3.get_train_spec()
    use_fsdp = "fsdp" in job["variant"]
    model_args = qwen3.Qwen3ModelArgs(
        dim=hf_config["hidden_size"],
        n_layers=hf_config["num_hidden_layers"],
        n_heads=hf_config["num_attention_heads"],
        n_kv_heads=hf_config["num_key_value_heads"],
        head_dim=hf_config["hidden_size"] // hf_config["num_attention_heads"],
        hidden_dim=hf_config["intermediate_size"],
        vocab_size=hf_config["vocab_size"],
        enable_weight_tying=hf_config["tie_word_embeddings"],
        qk_norm=False,
    )

    def parallelize(*arguments: Any) -> nn.Module:
        model = qwen3_spec.parallelize_fn(*arguments)
        if use_fsdp:
            apply_fsdp(model, init_device_mesh("cuda", (1,)), torch.bfloat16, torch.float32, False, False, "never")
        return model

    spec = replace(
        qwen3_spec,
        model_args={"baseline": model_args},
        parallelize_fn=parallelize,
        build_dataloader_fn=None,
        build_tokenizer_fn=None,
        state_dict_adapter=None,
    )
    register_train_spec("baseline", spec)
    os.environ["LOCAL_RANK"] = "0"
    init_single_rank_group()
    trainer = Trainer(_build_job_config(job))
    if use_fsdp:
        trainer.maybe_enable_amp = torch.autocast("cuda", enabled=False)
    trainer.step = 2  # at step 1 the trainer logs, which waits for the device

    def step(batches: Tensor) -> None:
        # The trainer counts the labels on the host, where its own loader leaves them.
        labels = torch.ones(batches.shape, dtype=torch.int64, pin_memory=True)
        trainer.train_step(({"input": batch}, target) for batch, target in zip(batches, labels, strict=True))

    return step


def _build_job_config(job: dict[str, Any]) -> JobConfig:
    config = JobConfig()
    config.job.dump_folder = str(Path(job["result"]).parent)
    config.model.name = "baseline"
    config.model.flavor = "baseline"
    config.training.seq_len = job["length"]
    config.training.local_batch_size = job["micro_batch"]
    config.training.global_batch_size = job["micro_batch"] * job["accumulation"]
    config.optimizer.lr = 1e-4
    config.activation_checkpoint.mode = "none"
    config.compile.enable = True
    return config


if __name__ == "__main__":
    time_steps(build_step)

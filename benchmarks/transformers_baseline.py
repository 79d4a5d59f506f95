"""A baseline for benchmarks/train.py: a `transformers` model with every setting that makes it faster.

It trains under DeepSpeed ZeRO-1, with no data loader and no logging. A variant is a list of options joined by "+":

    compiled     compile each layer and the loss
    cudnn        use cuDNN's attention
    liger        use Liger's kernels
    no-engine    train in a plain loop under autocast, without DeepSpeed
    fp32-sum     accumulate gradients in fp32
    grouped_mm   run the experts as grouped matmuls
    mambapy      use mamba.py's scan
"""

import os
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils

from benchmarks.baseline_timing import TrainStep, init_single_rank_group, time_steps


def head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).flatten(0, 1).float(), labels.flatten())


class ModelWithLoss(nn.Module):
    """A randomly initialised causal language model whose forward pass returns its loss."""

    def __init__(self, job: dict[str, Any], device: torch.device) -> None:
        super().__init__()
        self.use_liger = "liger" in job["variant"]
        options = job["variant"].split("+")
        config = AutoConfig.for_model(**job["config"], use_cache=False)
        kernels = {"experts_implementation": "grouped_mm" if "grouped_mm" in options else "eager"}
        if config.model_type == "mamba":
            config.use_mambapy = "mambapy" in options
        else:
            kernels["attn_implementation"] = "sdpa"
        with device:
            self.model = AutoModelForCausalLM.from_config(config, **kernels)
        if self.use_liger:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(self.model)
        if job["recompute"]:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.head_loss = head_loss
        if "compiled" in job["variant"]:
            self.head_loss = torch.compile(head_loss)
            for layer in self.model.base_model.layers:
                layer.compile()

    def forward(self, tokens: Tensor) -> Tensor:
        if self.use_liger:
            return self.model(input_ids=tokens, labels=tokens).loss
        hidden = self.model.base_model(input_ids=tokens).last_hidden_state
        return self.head_loss(hidden, self.model.get_output_embeddings().weight, tokens.roll(-1, 1))


def build_deepspeed_step(job: dict[str, Any], model: ModelWithLoss, optimizer: torch.optim.Optimizer) -> TrainStep:
    import deepspeed  # imported here, so that it does not add to the plain loop's memory

    os.environ["LOCAL_RANK"] = "0"
    deepspeed.ops.__compatible_ops__ = {}
    init_single_rank_group()
    config = {
        "train_micro_batch_size_per_gpu": job["micro_batch"],
        "gradient_accumulation_steps": job["accumulation"],
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": min(500_000_000, model.model.num_parameters())},
        "bf16": {"enabled": job["bfloat16"], "check_grad_overflow": False, "immediate_grad_update": True},
        "timers": {"throughput": {"enabled": False}},
    }
    if "fp32-sum" in job["variant"]:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(batches: Tensor) -> None:
        for batch in batches:
            engine.backward(engine(batch))
            engine.step()

    return step


def build_plain_step(job: dict[str, Any], model: ModelWithLoss, optimizer: torch.optim.Optimizer) -> TrainStep:
    def step(batches: Tensor) -> None:
        for batch in batches:
            with torch.autocast(batch.device.type, torch.bfloat16, enabled=job["bfloat16"]):
                loss = model(batch) / len(batches)
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def build_step(job: dict[str, Any], device: torch.device) -> TrainStep:
    # No sample is packed, and checking for that would wait for the device in every forward pass.
    masking_utils.find_packed_sequence_indices = lambda positions: None
    model = ModelWithLoss(job, device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.95), fused=True)
    if "no-engine" in job["variant"]:
        step = build_plain_step(job, model, optimizer)
    else:
        step = build_deepspeed_step(job, model, optimizer)

    def step_with_attention_backend(batches: Tensor) -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if "cudnn" in job["variant"] else nullcontext():
            step(batches)

    return step_with_attention_backend


if __name__ == "__main__":
    time_steps(build_step)

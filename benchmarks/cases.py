"""The shapes and batches on which training is timed, each with its peers and its target."""

from dataclasses import dataclass, field
from typing import Any

from megatron.config.build import RunConfig, build_config
from megatron.config.loading import read_settings


@dataclass(frozen=True)
class Case:
    preset: str
    length: int
    micro_batch: int
    accumulation: int
    peers: tuple[str, ...]
    """Variants of `transformers_baseline`, or of `torchtitan_baseline` where they begin with that name."""
    keys: dict[str, Any] = field(default_factory=dict)
    windows: int = 4
    window_steps: int = 2
    target: float | None = None
    """Deepy's speed over the fastest peer's."""
    family: str | None = None
    """The peer's `model_type`, unless it is GPT-NeoX, Llama or Qwen2."""

    @property
    def steps(self) -> int:
        return self.windows * self.window_steps

    @property
    def step_tokens(self) -> int:
        return self.length * self.micro_batch * self.accumulation

    @property
    def deepy_keys(self) -> dict[str, Any]:
        return {
            "seq_length": self.length,
            "max_position_embeddings": self.length,
            "train_batch_size": None,
            "train_micro_batch_size_per_gpu": self.micro_batch,
            "gradient_accumulation_steps": self.accumulation,
            "train_iters": self.steps,
            "log_interval": self.window_steps,
            "save": None,
            "checkpoint_factor": None,
            "model_parallel_size": 1,
            "pipe_parallel_size": 1,
            "zero_optimization": {"stage": 1},
            "checkpoint_activations": False,
            "num_gpus": 1,
            **self.keys,
        }

    @property
    def config(self) -> RunConfig:
        return build_config({**read_settings([self.preset]).values, **self.deepy_keys})[0]


ON_CPU = ("compiled", "compiled+no-engine")
COMPILED = ("compiled+cudnn", "compiled+cudnn+fp32-sum")
PEERS_OPTIMIZER = {"type": "Adam", "params": {"lr": 1e-4, "betas": [0.9, 0.95]}}
SIX_SMOLLM2_BLOCKS = {
    "num_layers": 6,
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_kv_heads": 3,
    "ffn_hidden_size": 1536,
    "padded_vocab_size": 50304,
    "no_weight_tying": False,
    "optimizer": PEERS_OPTIMIZER,
}
LLAMA_1B = {
    "num_layers": 16,
    "hidden_size": 2048,
    "ffn_hidden_size": 8192,
    "document_masking": False,
}
SMALL = {"num_layers": 2, "hidden_size": 384, "num_attention_heads": 6, "padded_vocab_size": 8192}
# As in OLMoE: 8 of 64 experts, each half as wide as the stream.
EXPERTS = {
    **SMALL,
    "moe_num_experts": 64,
    "moe_top_k": 8,
    "moe_ffn_hidden_size": 192,
    "use_qk_layernorm": True,
    # At the preset's rate, random tokens would soon go to a few experts, whose larger products are faster.
    "optimizer": PEERS_OPTIMIZER,
    "min_lr": 1e-4,
}
FEWER_EXPERTS = {**EXPERTS, "moe_num_experts": 32, "moe_top_k": 4}
DELTA_NET = {**SMALL, "ffn_hidden_size": 1024}
WITH_EXPERTS = ("no-engine+grouped_mm", "compiled+no-engine+grouped_mm")
RECURRENT = ("no-engine", "compiled+no-engine")
RECOMPUTE = {"checkpoint_activations": True, "mlp_tile_tokens": 16384}
KEEP_ATTENTION = {**RECOMPUTE, "recompute_granularity": "selective", "checkpoint_in_cpu": True}
OFFLOAD = {**RECOMPUTE, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}}}

CASES = {
    "cpu": Case("pythia/14M", 512, 4, 2, ON_CPU, {"precision": "fp32"}, 4, 1, 1.2),
    "cpu-bf16": Case("pythia/14M", 512, 4, 2, ON_CPU, {"precision": "bfloat16"}, 4, 1, 1.2),
    "cpu-smol": Case("modern", 512, 4, 1, ON_CPU, {**SIX_SMOLLM2_BLOCKS, "precision": "fp32"}, 4, 1, 1.2),
    "cpu-smol-bf16": Case("modern", 512, 4, 1, ON_CPU, {**SIX_SMOLLM2_BLOCKS, "precision": "bfloat16"}, 4, 1, 1.2),
    "cpu-moe": Case("tiny-moe", 512, 4, 1, WITH_EXPERTS, EXPERTS, 10, 1, 1.3, "qwen3_moe"),
    "cpu-moe-32": Case("tiny-moe", 512, 4, 1, WITH_EXPERTS, FEWER_EXPERTS, 10, 1, 1.3, "qwen3_moe"),
    "cpu-mamba": Case("tiny-mamba", 512, 2, 1, ("no-engine+mambapy", "compiled+no-engine"), SMALL, 4, 1, 1.3, "mamba"),
    "cpu-delta": Case("tiny-delta", 512, 4, 1, RECURRENT, DELTA_NET, 4, 1, 1.3, "qwen3_5_text"),
    "160m": Case("pythia/160M", 2048, 32, 1, COMPILED, window_steps=8, target=1.2),
    "1.4b": Case("pythia/1-4B", 2048, 8, 4, COMPILED, target=1.12),
    "1.4b-fp8": Case("pythia/1-4B", 2048, 8, 4, COMPILED, {"fp8": True}, target=1.4),
    "qwen2-1.5b": Case("qwen2/1-5B", 4096, 2, 8, (*COMPILED, "liger+cudnn"), target=1.1),
    "olmoe": Case("olmoe/1B-7B", 4096, 2, 4, ("compiled+cudnn+grouped_mm",), {"num_layers": 6}, 4, 2, 1.3, "olmoe"),
    "llama-1b": Case("llama3/8B", 4096, 2, 4, ("torchtitan", "torchtitan+fsdp", COMPILED[0]), LLAMA_1B),
    "qwen2-1.5b-128k": Case("qwen2/1-5B", 131072, 1, 1, ("liger+cudnn",), KEEP_ATTENTION, 2, 1, 1.1),
    "qwen2-7b-32k": Case("qwen2/7B", 32768, 1, 1, (), OFFLOAD, 2, 1),
}

"""The model shapes and batch sizes on which training is timed, each with its baselines and its target speedup."""

from dataclasses import dataclass, field
from typing import Any

from megatron.config.build import RunConfig, build_config
from megatron.config.loading import read_settings


@dataclass(frozen=True)
class Case:
    """One training workload on one device. Steps are timed in `windows` groups of `window_steps` each."""

    preset: str
    length: int
    micro_batch: int
    accumulation: int
    baselines: tuple[str, ...]
    """Variants of `transformers_baseline`, or of `torchtitan_baseline` if they start with "torchtitan"."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Config keys that override the preset's."""
    windows: int = 4
    window_steps: int = 2
    target: float | None = None
    """The goal for Deepy's speed over the fastest baseline's."""
    family: str | None = None
    """The baseline's `model_type`. GPT-NeoX, Llama and Qwen2 are inferred from the config."""

    @property
    def steps(self) -> int:
        return self.windows * self.window_steps

    @property
    def step_tokens(self) -> int:
        return self.length * self.micro_batch * self.accumulation

    @property
    def deepy_keys(self) -> dict[str, Any]:
        """The config keys with which `deepy train` runs this case."""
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
        config, _ = build_config({**read_settings([self.preset]).values, **self.deepy_keys})
        return config


CPU_BASELINES = ("compiled", "compiled+no-engine")
GPU_BASELINES = ("compiled+cudnn", "compiled+cudnn+fp32-sum")
MOE_BASELINES = ("no-engine+grouped_mm", "compiled+no-engine+grouped_mm")

BASELINE_OPTIMIZER = {"type": "Adam", "params": {"lr": 1e-4, "betas": [0.9, 0.95]}}
SIX_SMOLLM2_BLOCKS = {
    "num_layers": 6,
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_kv_heads": 3,
    "ffn_hidden_size": 1536,
    "padded_vocab_size": 50304,
    "no_weight_tying": False,
    "optimizer": BASELINE_OPTIMIZER,
}
LLAMA_1B = {
    "num_layers": 16,
    "hidden_size": 2048,
    "ffn_hidden_size": 8192,
    "document_masking": False,
}
SMALL = {"num_layers": 2, "hidden_size": 384, "num_attention_heads": 6, "padded_vocab_size": 8192}
# As in OLMoE: 8 of 64 experts, each half as wide as the residual stream.
EXPERTS = {
    **SMALL,
    "moe_num_experts": 64,
    "moe_top_k": 8,
    "moe_ffn_hidden_size": 192,
    "use_qk_layernorm": True,
    # At the preset's rate, random tokens would soon go to a few experts, whose larger matmuls are faster.
    "optimizer": BASELINE_OPTIMIZER,
    "min_lr": 1e-4,
}
FEWER_EXPERTS = {**EXPERTS, "moe_num_experts": 32, "moe_top_k": 4}
DELTA_NET = {**SMALL, "ffn_hidden_size": 1024}
RECOMPUTE = {"checkpoint_activations": True, "mlp_tile_tokens": 16384}
KEEP_ATTENTION = {**RECOMPUTE, "recompute_granularity": "selective", "checkpoint_in_cpu": True}
OFFLOAD = {**RECOMPUTE, "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}}}


def _cpu_case(
    preset: str,
    keys: dict[str, Any],
    *,
    baselines: tuple[str, ...] = CPU_BASELINES,
    micro_batch: int = 4,
    accumulation: int = 1,
    windows: int = 4,
    target: float = 1.2,
    family: str | None = None,
) -> Case:
    """Return a case small enough for a CPU: 512 tokens per sample, and one step per window."""
    return Case(
        preset, 512, micro_batch, accumulation, baselines, keys, windows, window_steps=1, target=target, family=family
    )


CASES = {
    "cpu": _cpu_case("pythia/14M", {"precision": "fp32"}, accumulation=2),
    "cpu-bf16": _cpu_case("pythia/14M", {"precision": "bfloat16"}, accumulation=2),
    "cpu-smol": _cpu_case("modern", {**SIX_SMOLLM2_BLOCKS, "precision": "fp32"}),
    "cpu-smol-bf16": _cpu_case("modern", {**SIX_SMOLLM2_BLOCKS, "precision": "bfloat16"}),
    "cpu-moe": _cpu_case("tiny-moe", EXPERTS, baselines=MOE_BASELINES, windows=10, target=1.3, family="qwen3_moe"),
    "cpu-moe-32": _cpu_case(
        "tiny-moe", FEWER_EXPERTS, baselines=MOE_BASELINES, windows=10, target=1.3, family="qwen3_moe"
    ),
    "cpu-mamba": _cpu_case(
        "tiny-mamba",
        SMALL,
        baselines=("no-engine+mambapy", "compiled+no-engine"),
        micro_batch=2,
        target=1.3,
        family="mamba",
    ),
    "cpu-delta": _cpu_case(
        "tiny-delta", DELTA_NET, baselines=("no-engine", "compiled+no-engine"), target=1.3, family="qwen3_5_text"
    ),
    "160m": Case(
        "pythia/160M", length=2048, micro_batch=32, accumulation=1, baselines=GPU_BASELINES, window_steps=8, target=1.2
    ),
    "1.4b": Case("pythia/1-4B", length=2048, micro_batch=8, accumulation=4, baselines=GPU_BASELINES, target=1.12),
    "1.4b-fp8": Case(
        "pythia/1-4B",
        length=2048,
        micro_batch=8,
        accumulation=4,
        baselines=GPU_BASELINES,
        keys={"fp8": True},
        target=1.4,
    ),
    "qwen2-1.5b": Case(
        "qwen2/1-5B", length=4096, micro_batch=2, accumulation=8, baselines=(*GPU_BASELINES, "liger+cudnn"), target=1.1
    ),
    "olmoe": Case(
        "olmoe/1B-7B",
        length=4096,
        micro_batch=2,
        accumulation=4,
        baselines=("compiled+cudnn+grouped_mm",),
        keys={"num_layers": 6},
        target=1.3,
        family="olmoe",
    ),
    "llama-1b": Case(
        "llama3/8B",
        length=4096,
        micro_batch=2,
        accumulation=4,
        baselines=("torchtitan", "torchtitan+fsdp", "compiled+cudnn"),
        keys=LLAMA_1B,
    ),
    "qwen2-1.5b-128k": Case(
        "qwen2/1-5B",
        length=131072,
        micro_batch=1,
        accumulation=1,
        baselines=("liger+cudnn",),
        keys=KEEP_ATTENTION,
        windows=2,
        window_steps=1,
        target=1.1,
    ),
    "qwen2-7b-32k": Case(
        "qwen2/7B", length=32768, micro_batch=1, accumulation=1, baselines=(), keys=OFFLOAD, windows=2, window_steps=1
    ),
}

"""One run of one side of a comparison. It is made ready at once, and takes the device only when it is called."""

import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.harness import Job, Training, random_data
from benchmarks.kernel_times import KernelTime, kernel_times
from megatron.checkpoint.huggingface.config import write_config
from megatron.checkpoint.huggingface.families import FAMILIES


@dataclass(frozen=True)
class Timing:
    rates: list[float]
    """Tokens a second, in each window of steps. The first holds the compilation."""
    peak_gib: float
    host_gib: float
    remarks: list[str] = field(default_factory=list)
    """The path that ran, and any that it did without."""
    kernels: list[KernelTime] = field(default_factory=list)
    """Of one more step, after the timed ones."""

    @property
    def rate(self) -> float:
        return statistics.median(self.rates[1:] or self.rates)


Side = Callable[[float | None], Timing]
"""Takes the most seconds that it may run."""


def deepy_side(case: Case, folder: Path, variables: dict[str, str], profile: bool) -> Side:
    keys = case.deepy_keys | random_data(folder, case.length, 4 * case.micro_batch * case.accumulation)
    if profile:
        keys |= {"profile": True} | dict.fromkeys(("train_iters", "profile_step_start"), case.steps + 1)
        keys["profile_step_stop"] = case.steps + 1
    training = Training(folder, keys, case.preset, variables)

    def run(seconds: float | None) -> Timing:
        result = training.run(seconds)
        return Timing(
            rates=list(result.curve("train/tokens_per_second").values())[: case.windows],
            peak_gib=result.last("train/peak_memory_gib"),
            host_gib=result.peak_resident_gib,
            remarks=result.lines("path: ") + [note for note in result.lines("note: ") if "does without" in note],
            kernels=kernel_times(next(folder.glob("profile-*.json"))) if profile else [],
        )

    return run


def peer_side(case: Case, variant: str, folder: Path, variables: dict[str, str]) -> Side:
    result = folder / "result.json"
    module = "torchtitan_baseline" if variant.startswith("torchtitan") else "transformers_baseline"
    job = Job(f"benchmarks.{module}", [json.dumps(peer_job(case, variant) | {"result": str(result)})], variables)

    def run(seconds: float | None) -> Timing:
        job.run(seconds)
        return Timing(**json.loads(result.read_text()), host_gib=job.peak_resident_gib)

    return run


def peer_job(case: Case, variant: str) -> dict[str, Any]:
    """All that a peer is told."""
    model, compute = case.config.model, case.config.compute
    shape = {
        "model_type": "gpt_neox" if not model.gated else "qwen2" if model.use_bias_in_attn_linear else "llama",
        "vocab_size": model.vocab_rows,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.mlp_width,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.kv_heads,
        "max_position_embeddings": case.length,
        "tie_word_embeddings": not model.no_weight_tying,
    }
    if case.family:
        shape = write_config(FAMILIES[case.family], model)
    sizes = {name: getattr(case, name) for name in ("length", "micro_batch", "accumulation", "windows", "window_steps")}
    choices = {"recompute": compute.checkpoint_activations, "bfloat16": compute.precision == "bfloat16"}
    return {"config": shape, "variant": variant, **sizes, **choices}

"""The config that `deepy doctor` trains: the user's, or a small model that suits the device. It needs no torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron.config.build import RunConfig
from megatron.config.layout import BatchPlan, count_replicas
from megatron.config.loading import Settings
from megatron.config.schema.compute import Precision
from megatron.config.schema.model import ModelConfig
from megatron.plan.summary import model_with_vocabulary, resolve_for_planning

# The default model has every part for which there is a fast path. On a GPU it is Pythia-160M.
_ARCHITECTURE = {"pos_emb": "rotary", "rotary_pct": 0.25, "gpt_j_residual": True, "no_weight_tying": True}
_CPU_SIZES = {
    "num_layers": 4,
    "hidden_size": 128,
    "num_attention_heads": 8,
    "padded_vocab_size": 4096,
    "seq_length": 256,
}
_GPU_SIZES = {"num_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "padded_vocab_size": 50304}
_DEFAULT_SEQ_LENGTH = 2048
_DEFAULT_MICRO_BATCH = 4
_HANG_TIMEOUT_MINUTES = 10


def doctor_config(settings: Settings, gpu_precision: Precision | None = None) -> tuple[RunConfig, list[str]]:
    """Return the config to check, and the notices about it. `gpu_precision` is the GPU's fastest, or None on a CPU."""
    given = settings.values
    defaults: dict[str, Any] = {"hang_timeout_minutes": _HANG_TIMEOUT_MINUTES}
    required_keys = {key for key, field in ModelConfig.model_fields.items() if field.is_required()}
    names_a_model = required_keys <= given.keys() or "load" in given
    if not names_a_model:
        defaults |= _default_model(given, gpu_precision)
    run = resolve_for_planning(replace(settings, values=defaults | given))

    notices = list(run.notices)
    if run.tokenizer is None:
        # The last notice would ask for a tokenizer, which the doctor needs only for its size.
        notices = notices[:-1]
    data = run.config.data
    seq_length = data.seq_length or min(run.config.model.max_position_embeddings, _DEFAULT_SEQ_LENGTH)
    sections = {
        "model": model_with_vocabulary(run.config, notices),
        "data": data.model_copy(update={"seq_length": seq_length}),
    }
    return run.config.model_copy(update=sections), notices


def short_plan(config: RunConfig, world_size: int) -> BatchPlan:
    """Return a batch with the run's own micro-batch size, and just enough steps to accumulate and fill a pipeline."""
    training = config.training
    replicas = count_replicas(config.parallel, world_size)
    derived_micro_batch = (training.train_batch_size or 0) // replicas // (training.gradient_accumulation_steps or 1)
    micro_batch = training.train_micro_batch_size_per_gpu or derived_micro_batch or _DEFAULT_MICRO_BATCH
    accumulation = 2 * config.parallel.stages
    return BatchPlan(micro_batch * accumulation * replicas, micro_batch, accumulation, replicas)


def _default_model(given: Mapping[str, Any], gpu_precision: Precision | None) -> dict[str, Any]:
    keys: dict[str, Any] = _ARCHITECTURE | (_GPU_SIZES if gpu_precision else _CPU_SIZES)
    keys["seq_length"] = given.get("seq_length", keys.get("seq_length", _DEFAULT_SEQ_LENGTH))
    keys["max_position_embeddings"] = keys["seq_length"]
    if gpu_precision and not given.keys() & {"precision", "fp16", "bf16", "tf32"}:
        keys["precision"] = gpu_precision
    return keys

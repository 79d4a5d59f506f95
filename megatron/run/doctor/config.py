"""The model and layout that the doctor tries: the user's, or a small one that suits the device."""

from dataclasses import replace
from typing import Any

from megatron.config.build import RunConfig
from megatron.config.layout import BatchPlan, count_replicas
from megatron.config.loading import Settings
from megatron.config.schema.compute import Precision
from megatron.config.schema.model import ModelConfig
from megatron.plan.summary import model_with_vocabulary, resolve_for_planning

# It has every part for which there is a fast path. On a GPU it is Pythia-160M.
_COMMON = {"pos_emb": "rotary", "rotary_pct": 0.25, "gpt_j_residual": True, "no_weight_tying": True}
_ON_CPU = {"num_layers": 4, "hidden_size": 128, "num_attention_heads": 8, "padded_vocab_size": 4096, "seq_length": 256}
_ON_GPU = {"num_layers": 12, "hidden_size": 768, "num_attention_heads": 12, "padded_vocab_size": 50304}
_USUAL_LENGTH, _USUAL_MICRO_BATCH = 2048, 4
_PATIENCE_MINUTES = 10


def doctor_config(settings: Settings, gpu_precision: Precision | None = None) -> tuple[RunConfig, list[str]]:
    """`gpu_precision` is the fastest that the GPU has, and None on a CPU. The list holds notices."""
    given = settings.values
    defaults: dict[str, Any] = {"hang_timeout_minutes": _PATIENCE_MINUTES}
    shape = {key for key, field in ModelConfig.model_fields.items() if field.is_required()}
    own_model = not shape <= given.keys() and "load" not in given
    if own_model:
        defaults |= _COMMON | (_ON_GPU if gpu_precision else _ON_CPU)
        defaults["seq_length"] = given.get("seq_length", defaults.get("seq_length", _USUAL_LENGTH))
        defaults["max_position_embeddings"] = defaults["seq_length"]
        if gpu_precision and not given.keys() & {"precision", "fp16", "bf16", "tf32"}:
            defaults["precision"] = gpu_precision
    run = resolve_for_planning(replace(settings, values=defaults | given))
    model, data = run.config.model, run.config.data
    length = data.seq_length or min(model.max_position_embeddings, _USUAL_LENGTH)
    # The last notice would ask for a tokenizer, which the doctor needs only for its size.
    notices = run.notices[: -1 if run.tokenizer is None else None]
    sections = {
        "model": model_with_vocabulary(run.config, notices),
        "data": data.model_copy(update={"seq_length": length}),
    }
    return run.config.model_copy(update=sections), notices


def short_plan(config: RunConfig, world_size: int) -> BatchPlan:
    """The run's own micro-batch, and only as many of them as it takes to accumulate and to fill a pipeline."""
    training, replicas = config.training, count_replicas(config.parallel, world_size)
    share = (training.train_batch_size or 0) // replicas // (training.gradient_accumulation_steps or 1)
    micro_batch = training.train_micro_batch_size_per_gpu or share or _USUAL_MICRO_BATCH
    accumulation = 2 * config.parallel.stages
    return BatchPlan(micro_batch * accumulation * replicas, micro_batch, accumulation, replicas)

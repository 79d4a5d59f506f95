"""Finds the model that a generation or evaluation job names, and loads it into this process.

A job takes the same config files as training does. `open_job` drops the keys that only training reads, resolves the
rest against the stored model, and reads the model's own generation config.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import ValidationError

from megatron.checkpoint.origin import flatten_ids
from megatron.checkpoint.provenance import generation_config
from megatron.checkpoint.stored import StoredModel
from megatron.config.loading import Settings
from megatron.config.schema.base import FastPath
from megatron.config.schema.inference import GenerationConfig
from megatron.config.schema.model import TuningKeys
from megatron.config.schema.objectives import objective_spec
from megatron.config.schema.parallel import LaunchConfig, ParallelConfig
from megatron.config.schema.run import RunConfig, keys_with
from megatron.config.schema.training import OptimizerConfig, ScheduleConfig
from megatron.infer.stages import inference_compute_config, load_on_devices
from megatron.kernels.device import DTYPES, has_tf32
from megatron.messages import UserError, exhausted_memory, notice
from megatron.model import LanguageModel
from megatron.plan.resolve import resolve_run
from megatron.tokenizer.base import Tokenizer

DEFAULT_BATCH_SIZE = 8
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p")

_LAYOUT_KEYS = ("model_parallel_size", "pipe_parallel_size", "context_parallel_size", "num_gpus", "num_nodes")
_TRAINING_SECTIONS = (ParallelConfig, LaunchConfig, OptimizerConfig, ScheduleConfig, TuningKeys)
_TRAINING_KEYS = {key for section in _TRAINING_SECTIONS for key in section.model_fields}

# Deepy's key for each setting of a `generation_config.json` that it follows.
_KEYS_BY_HF_NAME = {
    **{key: key for key in SAMPLING_KEYS},
    "repetition_penalty": "repetition_penalty",
    "prompt_line_break": "prompt_line_break",
    "max_new_tokens": "maximum_tokens",
}
_HF_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50}
# The other settings that change the text, each with the value at which it does not.
_UNSUPPORTED_HF_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("top_h", "penalty_alpha", "dola_layers", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    "token_healing": False,
}


@dataclass(frozen=True)
class GenerationDefaults:
    """A model's `generation_config.json`, in terms of Deepy's keys."""

    bos_id: int
    """What an empty prompt starts with."""
    end_ids: frozenset[int]
    banned_ids: tuple[int, ...]
    do_sample: bool
    """If false, the sampling keys among `keys` have no effect."""
    keys: Mapping[str, Any]
    ignored: tuple[str, ...]
    """Settings that Deepy lacks, or whose values it cannot use."""

    @classmethod
    def read(cls, content: Mapping[str, Any], eod_id: int, vocab_rows: int) -> "GenerationDefaults":
        def valid_ids(name: str) -> list[int]:
            return [token for token in flatten_ids(content.get(name)) if 0 <= token < vocab_rows]

        ignored = [
            name for name, neutral in _UNSUPPORTED_HF_SETTINGS.items() if content.get(name) not in (None, [], neutral)
        ]
        keys = dict(_HF_SAMPLING_DEFAULTS)
        for name in sorted(_KEYS_BY_HF_NAME.keys() & content.keys()):
            try:
                validated = GenerationConfig.model_validate({_KEYS_BY_HF_NAME[name]: content[name]})
            except ValidationError:
                ignored.append(name)
            else:
                keys |= validated.model_dump(exclude_unset=True)
        bos_ids = valid_ids("bos_token_id")
        return cls(
            bos_id=bos_ids[0] if bos_ids else eod_id,
            end_ids=frozenset({eod_id, *valid_ids("eos_token_id")}),
            banned_ids=tuple(valid_ids("suppress_tokens")),
            do_sample=bool(content.get("do_sample") and keys["temperature"]),
            keys=keys,
            ignored=tuple(ignored),
        )

    def updates_for(self, config: GenerationConfig, given_keys: Collection[str]) -> dict[str, Any]:
        """Return the defaults that change `config`. The user's keys win, and `temperature: 0` turns sampling off."""
        asks_for_greedy = "temperature" in given_keys and config.temperature == 0
        skipped = set(given_keys)
        if asks_for_greedy or not self.do_sample:
            skipped.update(SAMPLING_KEYS)
        return {key: value for key, value in self.keys.items() if key not in skipped and value != getattr(config, key)}


@dataclass(frozen=True)
class InferenceJob:
    """A stored model with its tokenizer and the settings to run it with. No weights are read until `load`."""

    config: RunConfig
    given_keys: frozenset[str]
    """The keys that the user set, as opposed to defaults."""
    stored: StoredModel
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    batch_size: int
    devices: int = 1

    def load(self) -> LanguageModel:
        """Load the weights onto the GPU, or the CPU if there is none, and report the keys that do not apply there."""
        compute = self.config.compute
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        precision = compute.precision
        if device.type == "cpu" and precision == "fp16" and not compute.fp16_on_cpu:
            notice("there is no GPU, so this runs on the CPU, with fp32 in place of fp16.")
            precision = "fp32"
        if has_tf32(device):
            torch.backends.cuda.matmul.allow_tf32 = compute.tf32
        elif compute.tf32:
            notice("ignored (this device does not have it): tf32")
        training_only = keys_with(FastPath.TRAINING)
        # `reversed` gives the order fused_kernels, compile, fp8.
        ignored = [key for key, value in reversed(list(compute)) if value and key in training_only]
        if ignored:
            notice(f"ignored (only for training): {', '.join(ignored)}")
        return load_on_devices(
            self.stored, device, self.devices, DTYPES[precision], self.config.model, inference_compute_config(compute)
        )

    def require_lm_head(self) -> None:
        if self.config.model.reward_head:
            raise UserError(f"{self.stored.source} is a reward model, which writes no text. `deepy score` runs it.")

    def resolve_generation_config(self) -> GenerationConfig:
        """Return the user's generation keys, with the model's own defaults for the rest, and report those."""
        updates = self.defaults.updates_for(self.config.generation, self.given_keys)
        if updates:
            listed = ", ".join(f"{key}={value}" for key, value in updates.items())
            notice(f"the model's generation config gives {listed}. --set overrides each.")
        return self.config.generation.model_copy(update=updates)


def open_job(
    settings: Settings, model: str | None = None, batch_size: int | None = None, devices: int = 1
) -> InferenceJob:
    """Open the model that `model` names, or else the settings' `save` or `load`."""
    if batch_size is not None and batch_size < 1:
        raise UserError(f"--batch_size must be at least 1, not {batch_size}.")
    given = settings.values
    if devices == 1:
        _report_ignored_layout(given)

    precomputing = given.get("text_gen_type") == "precompute"
    values = _inference_values(given)
    if precomputing:
        # The reference is the model that the run began as, with any new tokens, however far the run has come.
        values |= {"save": None, "finetune": True}
    if model:
        values |= {"save": None, "load": model}
    folder = values.get("save") or values.get("load")
    if not folder:
        raise UserError("no model is named. Add --model, or a config file with `save` or `load`.")

    run = resolve_run(replace(settings, values=values), need_tokenizer=False, to_train=precomputing)
    if run.stored is None:
        raise UserError(f"{folder} has no checkpoint yet. Train first, or name another model with --model.")
    if run.tokenizer is None:
        raise UserError(
            f"there is no tokenizer for {run.stored.source}: {run.notices[-1]}\n"
            "Name one, as in --set tokenizer_type=HFTokenizer --set vocab_file=tokenizer.json"
        )
    for text in run.notices:
        notice(text)

    content = generation_config(run.stored, run.tokenizer)
    defaults = GenerationDefaults.read(content, run.tokenizer.eod_id, run.stored.config.vocab_rows)
    if defaults.ignored:
        notice(f"ignored (in the model's generation config): {', '.join(defaults.ignored)}")
    batch_size = batch_size or run.config.training.train_micro_batch_size_per_gpu or DEFAULT_BATCH_SIZE
    return InferenceJob(run.config, frozenset(given), run.stored, run.tokenizer, defaults, batch_size, devices)


@contextmanager
def explain_out_of_memory(
    gpu_hint: str = "Lower --batch_size, or add --set precision=bf16 or --devices 2.",
    host_hint: str = "Lower --batch_size or `maximum_tokens`.",
) -> Iterator[None]:
    """Turn an out-of-memory error into a `UserError` that ends with the hint for that memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        memory = exhausted_memory(error)
        if memory == "GPU":
            raise UserError(f"the GPU is out of memory. {gpu_hint}") from None
        if memory:
            raise UserError(f"there is not enough memory. {host_hint}") from None
        raise


def _report_ignored_layout(given: Mapping[str, Any]) -> None:
    parallel = [f"`{key}: {given[key]}`" for key in _LAYOUT_KEYS if isinstance(given.get(key), int) and given[key] > 1]
    if parallel:
        notice(f"this runs in one process on one device, in spite of {' and '.join(parallel)}. --devices takes more.")


def _inference_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's keys without those of training, which could otherwise draw notices or errors."""
    values = {key: value for key, value in given.items() if key not in _TRAINING_KEYS}
    values["override_lr_scheduler"] = True  # so that the run's schedule draws no notice
    values["keep_best_checkpoint"] = None
    values["eval_tasks_interval"] = None
    if objective_spec(given.get("train_impl")).datasets:  # the data keys depend on it
        values["train_impl"] = given["train_impl"]
    return values

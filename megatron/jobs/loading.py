"""Finds a model, loads it into this process, and generates from it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from megatron.checkpoint.provenance import generation_config
from megatron.checkpoint.stored import StoredModel
from megatron.config.loading import Settings
from megatron.config.schema.base import FastPath
from megatron.config.schema.compute import ComputeConfig
from megatron.config.schema.inference import GenerationConfig
from megatron.config.schema.model import TuningKeys
from megatron.config.schema.objectives import objective_spec
from megatron.config.schema.parallel import LaunchConfig, ParallelConfig
from megatron.config.schema.run import RunConfig, keys_with
from megatron.config.schema.training import OptimizerConfig, ScheduleConfig
from megatron.infer.stages import load_on_devices
from megatron.jobs.generate import Completion, GenerationDefaults, TextGenerator
from megatron.kernels.device import DTYPES, has_tf32
from megatron.kernels.linear import PackedLinear, gains_from_packing
from megatron.messages import UserError, exhausted_memory, notice
from megatron.model import LanguageModel
from megatron.model.head import Head
from megatron.parallel.layers import SplitLinear
from megatron.plan.resolve import resolve_run
from megatron.text.conversations import Conversation
from megatron.tokenizer.base import Tokenizer

DEFAULT_BATCH_SIZE = 8
_LARGEST_BATCH = 2**16
_SPLITS = ("model_parallel_size", "pipe_parallel_size", "context_parallel_size", "num_gpus", "num_nodes")
_TRAINING_PATHS = sorted(keys_with(FastPath.TRAINING))
_INFERENCE_PATHS = keys_with(FastPath.TRAINING_AND_INFERENCE)
_TRAINING_SECTIONS = (ParallelConfig, LaunchConfig, OptimizerConfig, ScheduleConfig, TuningKeys)
_TRAINING_KEYS = {key for section in _TRAINING_SECTIONS for key in section.model_fields}


@dataclass(frozen=True)
class InferenceJob:
    config: RunConfig
    given_keys: frozenset[str]
    stored: StoredModel
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    batch_size: int
    devices: int = 1

    def load(self) -> LanguageModel:
        wanted = self.config.compute
        device, precision = torch.device("cuda" if torch.cuda.is_available() else "cpu"), wanted.precision
        if device.type == "cpu" and precision == "fp16" and not wanted.fp16_on_cpu:
            notice("there is no GPU, so this runs on the CPU, with fp32 in place of fp16.")
            precision = "fp32"
        if has_tf32(device):
            torch.backends.cuda.matmul.allow_tf32 = wanted.tf32
        elif wanted.tf32:
            notice("ignored (this device does not have it): tf32")
        if ignored := [key for key in _TRAINING_PATHS if getattr(wanted, key)]:
            notice(f"ignored (only for training): {', '.join(ignored)}")
        dtype, compute = DTYPES[precision], inference_compute_config(wanted)
        return load_on_devices(self.stored, device, self.devices, dtype, self.config.model, compute)

    def require_head(self) -> None:
        if self.config.model.reward_head:
            raise UserError(f"{self.stored.source} is a reward model, which writes no text. `deepy score` runs it.")

    def sampler(self, config: GenerationConfig, rows: int = 1) -> TextGenerator:
        """`rows` is the number of prompts that it will take at a time."""
        self.require_head()
        model = self.load()
        for layer in (module for module in model.modules() if isinstance(module, SplitLinear | Head)):
            if self.config.compute.fast_products and gains_from_packing(layer.weight, rows):
                layer.kernel = PackedLinear(layer.weight, rows)
                layer.weight = torch.nn.Parameter(layer.weight.new_empty(0))  # frees the first copy
        return TextGenerator(model, self.tokenizer, config, self.defaults, self.config.training.seed)


def inference_compute_config(compute: ComputeConfig) -> ComputeConfig:
    return ComputeConfig(**{key: getattr(compute, key) for key in _INFERENCE_PATHS})


def open_job(
    settings: Settings, model: str | None = None, batch_size: int | None = None, devices: int = 1
) -> InferenceJob:
    """`model` stands in for `save` and `load`. No weights are read yet."""
    if batch_size is not None and batch_size < 1:
        raise UserError(f"--batch_size must be at least 1, not {batch_size}.")
    given = settings.values
    splits = [f"`{key}: {given[key]}`" for key in _SPLITS if isinstance(given.get(key), int) and given[key] > 1]
    if splits and devices == 1:
        notice(f"this runs in one process on one device, in spite of {' and '.join(splits)}. --devices takes more.")
    values = {key: value for key, value in given.items() if key not in _TRAINING_KEYS}
    values["override_lr_scheduler"] = True  # so that the run's schedule draws no notice
    values["keep_best_checkpoint"] = values["eval_tasks_interval"] = None
    if objective_spec(given.get("train_impl")).datasets:  # the data keys depend on it
        values["train_impl"] = given["train_impl"]
    precomputing = given.get("text_gen_type") == "precompute"
    if precomputing:  # the reference is the start, with any new tokens, however far the run has come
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
    batch_size = batch_size or run.config.training.train_micro_batch_size_per_gpu or DEFAULT_BATCH_SIZE
    content = generation_config(run.stored, run.tokenizer)
    defaults = GenerationDefaults.read(content, run.tokenizer.eod_id, run.stored.config.vocab_rows)
    if defaults.unused:
        notice(f"ignored (in the model's generation config): {', '.join(defaults.unused)}")
    return InferenceJob(run.config, frozenset(given), run.stored, run.tokenizer, defaults, batch_size, devices)


def sampling_config(job: InferenceJob) -> GenerationConfig:
    """The user's keys, with the model's own defaults for the rest."""
    if taken := job.defaults.beside(job.config.generation, job.given_keys):
        pairs = ", ".join(f"{key}={value}" for key, value in taken.items())
        notice(f"the model's generation config gives {pairs}. --set overrides each.")
    return job.config.generation.model_copy(update=taken)


def generate(
    job: InferenceJob, config: GenerationConfig, prompts: Sequence[str | Conversation], labels: Sequence[str] = ()
) -> Iterator[Completion]:
    """One sample for each prompt. All are checked before the first is continued. `labels` name them in errors."""
    if min(job.batch_size, len(prompts)) > _LARGEST_BATCH:
        raise UserError(f"a batch holds at most {_LARGEST_BATCH:,} prompts. Lower --batch_size.")
    with explain_out_of_memory():
        sampler = job.sampler(config, min(job.batch_size, len(prompts)))
        for number, prompt in enumerate(prompts):
            sampler.encode(prompt, labels[number] if labels else f"prompt {number + 1}")
        for start in range(0, len(prompts), job.batch_size):
            yield from sampler.complete(prompts[start : start + job.batch_size])


@contextmanager
def explain_out_of_memory(
    on_gpu: str = "Lower --batch_size, or add --set precision=bf16 or --devices 2.",
    on_host: str = "Lower --batch_size or `maximum_tokens`.",
) -> Iterator[None]:
    """The arguments are the remedies."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        memory = exhausted_memory(error)
        if memory == "GPU":
            raise UserError(f"the GPU is out of memory. {on_gpu}") from None
        if memory:
            raise UserError(f"there is not enough memory. {on_host}") from None
        raise

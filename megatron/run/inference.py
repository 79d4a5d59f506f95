"""What `deepy generate` and `deepy eval` share: finding the model, and putting it on one device."""

import argparse
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from megatron.checkpoint import StoredModel, load_model
from megatron.checkpoint.generation_config import generation_config
from megatron.config.compute import ComputeConfig
from megatron.config.optimizer import OptimizerConfig, ScheduleConfig
from megatron.config.parallel import LaunchConfig, ParallelConfig
from megatron.config.root import RunConfig
from megatron.infer.defaults import ModelDefaults
from megatron.kernels.capabilities import has_tf32
from megatron.launch import current_rank
from megatron.messages import UserError, notice
from megatron.model import LanguageModel
from megatron.plan.resolve import resolve_run
from megatron.run.arguments import add_config_arguments, settings_from
from megatron.tokenizer import Tokenizer

_DEFAULT_BATCH_SIZE = 8
_DTYPES = {"fp32": torch.float32, "bfloat16": torch.bfloat16, "fp16": torch.float16}
_SPLITS = ("model_parallel_size", "pipe_parallel_size", "context_parallel_size", "num_gpus", "num_nodes")
_TRAINING_PATHS = ("fused_kernels", "compile", "fp8")
_TRAINING_KEYS = {
    key for section in (ParallelConfig, LaunchConfig, OptimizerConfig, ScheduleConfig) for key in section.model_fields
}


@dataclass(frozen=True)
class InferenceJob:
    config: RunConfig
    given_keys: frozenset[str]
    stored: StoredModel
    tokenizer: Tokenizer
    defaults: ModelDefaults
    batch_size: int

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
        compute = ComputeConfig(attention_backend=wanted.attention_backend, fast_products=wanted.fast_products)
        return load_model(self.stored, device, _DTYPES[precision], self.config.model, compute)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--model", help="a run, a checkpoint or a Hugging Face model, in place of `save` and `load`")
    parser.add_argument(
        "--batch_size",
        "--batch-size",
        type=int,
        metavar="N",
        help=f"sequences at a time (default: train_micro_batch_size_per_gpu, or else {_DEFAULT_BATCH_SIZE})",
    )


def is_spare_rank() -> bool:
    """True in all but the first of the processes that torchrun or srun started."""
    rank = current_rank()
    return rank is not None and rank.rank > 0


def open_job(args: argparse.Namespace) -> InferenceJob:
    if args.batch_size is not None and args.batch_size < 1:
        raise UserError(f"--batch_size must be at least 1, not {args.batch_size}.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # samples and tables hold characters that a locale may lack
        sys.stdout.reconfigure(errors="backslashreplace")
    settings = settings_from(args)
    given = settings.values
    if splits := [f"`{key}: {given[key]}`" for key in _SPLITS if isinstance(given.get(key), int) and given[key] > 1]:
        notice(f"this runs in one process on one device, in spite of {' and '.join(splits)}.")
    values = {key: value for key, value in given.items() if key not in _TRAINING_KEYS}
    values["override_lr_scheduler"] = True  # so that the run's schedule draws no notice
    if args.model:
        values |= {"save": None, "load": args.model}
    folder = values.get("save") or values.get("load")
    if not folder:
        raise UserError("no model is named. Add --model, or a config file with `save` or `load`.")
    run = resolve_run(replace(settings, values=values), need_tokenizer=False, to_train=False)
    if run.stored is None:
        raise UserError(f"{folder} has no checkpoint yet. Train first, or name another model with --model.")
    if run.tokenizer is None:
        raise UserError(
            f"there is no tokenizer for {run.stored.source}: {run.notices[-1]}\n"
            "Name one, as in --set tokenizer_type=HFTokenizer --set vocab_file=tokenizer.json"
        )
    for text in run.notices:
        notice(text)
    batch_size = args.batch_size or run.config.training.train_micro_batch_size_per_gpu or _DEFAULT_BATCH_SIZE
    content = generation_config(run.stored, run.tokenizer)
    defaults = ModelDefaults.read(content, run.tokenizer.eod_id, run.stored.config.vocab_rows)
    if defaults.unused:
        notice(f"ignored (in the model's generation config): {', '.join(defaults.unused)}")
    return InferenceJob(run.config, frozenset(given), run.stored, run.tokenizer, defaults, batch_size)


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError("the GPU is out of memory. Lower --batch_size, or add --set precision=bf16.") from None
    except (MemoryError, RuntimeError) as error:
        # torch has no class of its own for these.
        if isinstance(error, RuntimeError) and not re.search("can't allocate memory|overflow", str(error)):
            raise
        raise UserError("there is not enough memory. Lower --batch_size or `maximum_tokens`.") from None

"""Train, check, load, sample from and export models in a script or a notebook.

    from megatron import api

    curves = api.train("tiny", train_iters=50, save="runs/script")
    print(api.generate("runs/script", "Elizabeth was", temperature=0.7))

Invalid input raises `UserError`, with the message that the command would print. docs/python.md has more examples.
"""

# The functions import what they need themselves, so that `check` needs no torch, and `train` can configure torch's
# allocator before torch is loaded.

import gc
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from megatron.config.layout import MAX_RANKS
from megatron.config.loading import Settings
from megatron.messages import UserError, notice
from megatron.paths import is_url, local_name, local_path
from megatron.plan.settings import settings_for

if TYPE_CHECKING:
    from torch import nn

    from megatron.tokenizer.base import Tokenizer

__all__ = ["UserError", "check", "export", "generate", "load", "train"]

_Name = str | os.PathLike[str]
# Keywords from other libraries, each with what to do instead.
_FOREIGN_KEYWORDS = {
    "device": "Deepy takes a GPU if there is one. Move a loaded model with `model.to(device)`.",
    "max_new_tokens": "Deepy calls it `maximum_tokens`.",
}
# Keys that only make sense for a run that already has checkpoints.
_RESUME_KEYS = (
    "cooldown_iters",
    "override_lr_scheduler",
    "use_checkpoint_lr_scheduler",
    "allow_config_change",
    "allow_data_change",
)


@contextmanager
def _errors_without_set_flag() -> Iterator[None]:
    """Take `--set` out of error messages, since a caller of these functions wrote keywords."""
    try:
        yield
    except UserError as error:
        raise UserError(re.sub(r"(?m)^( *)--set: ", r"\1", str(error))) from None


@_errors_without_set_flag()
def train(*configs: _Name, **keys: Any) -> dict[str, dict[int, float]]:
    """Train a model, or resume its run, as `deepy train` does.

    With several devices, this starts one process for each and waits for them. An interrupt saves a checkpoint and
    raises `KeyboardInterrupt`, and the same call then resumes from it.

    Args:
        configs: YAML files, or names of presets such as "tiny".
        keys: Config keys, which override the files as `--set` does. A dict replaces a whole block. To change one nested
            key, write `**{"optimizer.params.lr": 1e-3}`.

    Returns:
        This run's metrics as `{name: {step: value}}`, such as `curves["valid/loss"][100]`.
    """
    from megatron.launch.ranks import current_rank
    from megatron.plan.save_folder import read_run_curves
    from megatron.train import job

    rank = current_rank()
    if rank is not None and rank.world_size > 1:
        raise UserError("`api.train` starts its own ranks. Under torchrun or srun, run `deepy train` or train.py.")
    settings = _settings("train", configs, keys)
    if _saves_to_preset_folder(settings):
        keys["save"] = _choose_save_folder(configs, keys, settings.values["save"])
        settings = _settings("train", configs, keys)
    save = settings.values.get("save")
    log_dir = settings.values.get("log_dir")
    with tempfile.TemporaryDirectory() as scratch:
        if not (save or log_dir):
            log_dir = scratch  # the metrics must be written somewhere, to be returned
            keys["log_dir"] = scratch
        # Without `save`, this run is recognised as the one that is new in `log_dir`, which other runs may share.
        earlier_runs = set() if save else set(_runs_logged_in(log_dir))
        status = job.train(_config_names(configs), _overrides(keys))
        gc.collect()  # the engine's parts refer to each other, and would keep their memory
        if status:
            raise KeyboardInterrupt  # any other failure has raised
        if save:
            return read_run_curves(_resolve_folder(save), log_dir and _resolve_folder(log_dir))
        new_runs = [curves for run, curves in _runs_logged_in(log_dir).items() if run not in earlier_runs]
        return new_runs[-1] if new_runs else {}


@_errors_without_set_flag()
def check(
    *configs: _Name, world_size: int | None = None, gpu_memory: float | None = None, **keys: Any
) -> dict[str, Any]:
    """Validate a config and estimate the run's size and memory, as `deepy check` does. Nothing is trained.

    Args:
        configs: YAML files, or names of presets.
        world_size: The number of ranks to plan for. By default, the config's, or else the fewest that it needs.
        gpu_memory: The memory of one GPU in GiB, to learn whether the run fits.
        keys: Config keys, as for `train`.

    Returns:
        The fields that `deepy check --json` prints.
    """
    from megatron.plan import summary

    if world_size is not None and not (isinstance(world_size, int) and 1 <= world_size <= MAX_RANKS):
        raise UserError(f"`world_size` must be a whole number from 1 to {MAX_RANKS}, not {world_size!r}.")
    if gpu_memory is not None and not (isinstance(gpu_memory, int | float) and 0 < gpu_memory < float("inf")):
        raise UserError(f"`gpu_memory` must be a number of GiB, such as 80, not {gpu_memory!r}.")
    return summary.check(_settings("check", configs, keys), world_size, gpu_memory).as_json()


@_errors_without_set_flag()
def load(name: _Name, **keys: Any) -> "tuple[nn.Module, Tokenizer]":
    """Load a model and its tokenizer.

    Args:
        name: A Deepy or GPT-NeoX run, one step's folder, or a Hugging Face folder or hub id.
        keys: Config keys, such as `precision="bf16"`, or `iteration=N` for one step of a run.

    Returns:
        `(model, tokenizer)`. The model is an ordinary torch module in eval mode, on the GPU if there is one.
        `model(ids)` gives logits: [sequence, vocabulary] for a list of ids, and [batch, sequence, vocabulary] for a
        batch. The vocabulary includes the embedding's padding rows.
    """
    from megatron.jobs.loading import open_job
    from megatron.parallel.randomness import preserve_torch_state

    # The fast matmuls have no second derivative, and torch's transforms cannot see through them.
    job = open_job(_settings("generate", (), {"fast_products": False, **keys}), _model_name(name))
    with preserve_torch_state():
        return job.load(), job.tokenizer


@overload
def generate(name: _Name, prompts: str, **keys: Any) -> str: ...
@overload
def generate(name: _Name, prompts: Sequence[str], **keys: Any) -> list[str]: ...
@_errors_without_set_flag()
def generate(name: _Name, prompts: str | Sequence[str], **keys: Any) -> str | list[str]:
    """Continue one prompt, or each of several. Every call loads the model, so pass all prompts at once.

    Args:
        name: A model, as for `load`.
        prompts: A text, or a list of texts.
        keys: Config keys, such as `temperature`, `top_p` and `maximum_tokens`.

    Returns:
        The generated text without its prompt, or a list of such texts.
    """
    from megatron.jobs import generate as generation
    from megatron.jobs.loading import open_job
    from megatron.jobs.prompts import number_prompts
    from megatron.parallel.randomness import preserve_torch_state

    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not all(isinstance(text, str) for text in texts):
        raise UserError("a prompt must be text. To go on from token ids, use `load`.")
    command_keys = sorted(keys.keys() & {"text_gen_type", "sample_input_file", "sample_output_file", "num_samples"})
    if command_keys:
        raise UserError(
            f"`{command_keys[0]}` is only for `deepy generate`. Here the prompts are given, and the texts returned."
        )
    job = open_job(_settings("generate", (), keys), _model_name(name))
    with preserve_torch_state():
        samples = generation.generate(job, job.resolve_generation_config(), number_prompts(texts))
        continuations = [sample.text for sample in samples]
    return continuations[0] if isinstance(prompts, str) else continuations


def export(
    name: _Name,
    output_dir: _Name,
    *,
    iteration: int | None = None,
    precision: Literal["fp32", "bf16", "fp16"] | None = None,
    adapter: bool = False,
    transformers_only: bool = False,
) -> Path:
    """Write a model in Hugging Face's format, as `deepy export` does.

    Args:
        name: A model, as for `load`.
        output_dir: The folder to write.
        iteration: The step of a run to export. By default, the latest.
        precision: The dtype of the written weights. By default, as trained or stored.
        adapter: Write a LoRA run's adapters in PEFT's format, instead of merging them into the model.
        transformers_only: Export the model even if llama.cpp would compute it differently.

    Returns:
        The path of `output_dir`.
    """
    from megatron.checkpoint import exporting
    from megatron.checkpoint.huggingface.writer import ExportOptions
    from megatron.kernels.device import DTYPES

    if precision is not None and precision not in DTYPES:
        raise UserError(f"`precision` must be one of {', '.join(DTYPES)}, not {precision!r}.")
    if iteration is not None and not isinstance(iteration, int):
        raise UserError(f"`iteration` must be a step's number, not {iteration!r}.")
    dtype = DTYPES[precision] if precision else None
    options = ExportOptions(dtype=dtype, adapter=adapter, transformers_only=transformers_only)
    exporting.export(_model_name(name), os.fspath(output_dir), options, iteration)
    return local_path(os.fspath(output_dir))


def _settings(command: str, configs: Sequence[_Name], keys: Mapping[str, Any]) -> Settings:
    return settings_for(command, _config_names(configs), _overrides(keys))


def _model_name(name: object) -> str:
    if not isinstance(name, str | os.PathLike):
        raise UserError(f"name the model by its folder or hub id, and not by a {type(name).__name__}.")
    return os.fspath(name)


def _config_names(configs: Sequence[_Name]) -> list[str]:
    for name in configs:
        if not isinstance(name, str | os.PathLike):
            raise UserError(f"a config is a file or a preset, not a {type(name).__name__}. Pass a dict as **keys.")
    return [os.fspath(name) for name in configs]


def _overrides(keys: Mapping[str, Any]) -> list[str]:
    """Turn keywords into `--set` values. Ranks are other processes, so every value must travel as text."""
    overrides = []
    for key, value in keys.items():
        if key in _FOREIGN_KEYWORDS:
            raise UserError(f"`{key}` is not a key. {_FOREIGN_KEYWORDS[key]}")
        try:
            overrides.append(f"{key}={json.dumps(value, default=_to_json_value)}")
        except TypeError as error:
            raise UserError(f"`{key}` cannot be a config's value: {error}.") from None
    return overrides


def _to_json_value(value: Any) -> Any:
    """Convert a value that JSON has no type for. A class becomes its `module:name`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        if "<locals>" in value.__qualname__:
            raise TypeError(f"{value.__name__} is defined inside a function. Move it to the top of its file")
        return f"{value.__module__}:{value.__qualname__}"
    if hasattr(value, "tolist"):  # numpy's and torch's numbers
        return value.tolist()
    raise TypeError(f"it holds an instance of {type(value).__name__}. Pass numbers, text, lists, dicts or a class")


def _saves_to_preset_folder(settings: Settings) -> bool:
    """Return whether `save` comes from a shipped preset, and the call does not ask to resume the run there."""
    from megatron.plan.continuation import preset_of

    if not (settings.values.get("save") and preset_of(settings, "save")):
        return False
    return settings.values.get("iteration") is None and not any(settings.values.get(key) for key in _RESUME_KEYS)


def _choose_save_folder(configs: Sequence[_Name], keys: Mapping[str, Any], save: str) -> str:
    """Return the first of `save`, `save-2` and so on that is free or holds this call's run."""
    from megatron.plan.save_folder import checkpoints_in

    folder = save
    number = 1
    while checkpoints_in(folder) and not _holds_same_run(_settings("train", configs, {**keys, "save": folder})):
        number += 1
        folder = f"{save}-{number}"
    if folder != save:
        notice(f"{save} holds a run with other settings, so this one is in {folder}. `save` chooses a folder.")
    return folder


def _holds_same_run(settings: Settings) -> bool:
    """Return whether `save` holds the run that these settings describe. One that is only made longer is the same."""
    from megatron.config.schema.training import LENGTH_KEYS
    from megatron.plan.continuation import changed_settings
    from megatron.plan.resolve import resolve_run
    from megatron.plan.resuming import omitted_keys

    try:
        run = resolve_run(settings)
    except UserError:
        return False  # another architecture, say. A mistake in the call is raised again by training
    assert run.stored is not None
    changes = changed_settings(run.config, run.stored) | omitted_keys(settings, run)
    for key, (old, new) in changes.items():
        is_extension = key in LENGTH_KEYS and old and new and new > old
        if not is_extension:
            return False
    return True


def _resolve_folder(folder: object) -> str:
    name = str(folder)
    return name if is_url(name) else local_name(name)


def _runs_logged_in(log_dir: object) -> dict[str, dict[str, dict[int, float]]]:
    from megatron.plan.save_folder import local_run_folder
    from megatron.tracking.metrics_file import FILE_NAME, read_metrics

    path = local_run_folder(_resolve_folder(log_dir)) / FILE_NAME
    return read_metrics(path).runs if path.is_file() else {}

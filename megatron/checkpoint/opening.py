"""`open_model`: detects the format of whatever names a model, and opens it as a StoredModel."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.checkpoint.format import MANIFEST, find_step_folder, step_folder
from megatron.checkpoint.huggingface.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHT_FILES,
    CONFIG,
    WEIGHT_FILES,
    previous_output,
)
from megatron.checkpoint.huggingface.peft_reader import BASE_FOLDER, PeftModel, read_adapter_config
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.neox.reader import NeoXCheckpoint
from megatron.checkpoint.neox.weights import is_neox_folder
from megatron.checkpoint.reader import BucketCheckpoint, DeepyCheckpoint
from megatron.checkpoint.retention import last_healthy_step, resolve_best_alias
from megatron.checkpoint.stored import StoredModel
from megatron.messages import UserError, notice
from megatron.paths import local_path
from megatron.storage.bucket import BucketPath, StoragePath, storage_path
from megatron.storage.cache import fetch_folder
from megatron.tokenizer.repository import HUB_NAME, Repository

_VALID_NAMES = "a run's folder, one of its global_step folders, or a Hugging Face folder or hub id"
_RUN_LIKE_NAME = re.compile(r"global_step\d+$|^checkpoints?(/|$)")


class DivergedError(UserError):
    """A run was named without a step, and its latest checkpoint, `folder`, has diverged."""

    def __init__(self, text: str, folder: StoragePath) -> None:
        super().__init__(text)
        self.folder = folder


def open_model(
    name: str | Path,
    iteration: int | None = None,
    *,
    fallback: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    allow_diverged: bool = False,
) -> StoredModel:
    """Open a model in any format. Its weights are read later, on demand.

    Args:
        name: A Deepy or GPT-NeoX run, one `global_step<n>` folder of either, `<run>/best`, or a Hugging Face model or
            PEFT adapter. It may be on a disk, in a bucket or on the hub.
        iteration: The step of a run to open. The default is the latest.
        fallback: Flat config keys that describe a GPT-NeoX checkpoint without a configs/ folder.
        overrides: Flat config keys that correct those of a GPT-NeoX checkpoint.
        allow_diverged: Whether to accept diverged weights even if their step was not named.
    """
    path = storage_path(name)
    try:
        stored = _open(str(name), path, iteration, fallback or {}, overrides or {})
    except OSError as error:
        raise UserError(f"{error.filename or name} cannot be read: {error.strerror}.") from None

    progress = stored.progress
    if iteration is not None and (progress is None or progress.step != iteration):
        if progress:
            found = f"step {progress.step}"
        else:
            found = "one model, without steps"
        raise UserError(f"step {iteration} was asked for, and {stored.source} holds {found}. Remove `iteration`.")
    if progress and progress.diverged:
        folder = storage_path(stored.source)
        is_step_named = iteration is not None or folder.name == path.name
        _report_divergence(folder, progress.step, allowed=allow_diverged or is_step_named)
    return stored


def _report_divergence(folder: StoragePath, step: int, allowed: bool) -> None:
    text = f"the weights of {folder} have diverged."
    healthy_step = last_healthy_step(folder.parent, step)
    if healthy_step is not None:
        text += f" The last healthy checkpoint is {step_folder(folder.parent, healthy_step)}."
    if not allowed:
        raise DivergedError(f"{text}\nName the step that you mean: by its folder, or with `iteration`.", folder)
    notice(f"warning: {text}")


def _open(
    name: str, path: StoragePath, iteration: int | None, fallback: Mapping[str, Any], overrides: Mapping[str, Any]
) -> StoredModel:
    path = resolve_best_alias(path)
    if isinstance(path, BucketPath):
        return _open_in_bucket(find_step_folder(path, iteration) or path, fallback, overrides)
    if not path.exists():
        if _could_be_hub_id(name):
            return _open_huggingface(Repository(name, on_hub=True))
        hint = "" if path.is_absolute() else f" Relative paths start at {Path.cwd()}."
        raise UserError(f"the model {name} does not exist.{hint} Name {_VALID_NAMES}.")
    if not path.is_dir():
        raise UserError(f"{name} is a file. Name {_VALID_NAMES}.")

    folder = find_step_folder(path, iteration) or path
    # Weights without a manifest are a damaged checkpoint, which the reader reports.
    if (folder / MANIFEST).is_file() or any(folder.glob("weights-*.safetensors")):
        return DeepyCheckpoint(folder)
    if is_neox_folder(folder):
        return NeoXCheckpoint(folder, fallback, overrides)
    if (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file():
        return _open_huggingface(Repository(str(folder)))
    raise _no_model_error(folder)


def _open_in_bucket(folder: BucketPath, fallback: Mapping[str, Any], overrides: Mapping[str, Any]) -> StoredModel:
    """Read a Deepy checkpoint in place. Download any other model to the cache first."""
    names = folder.names()
    if MANIFEST in names or any(name.startswith("weights-") for name in names):
        return BucketCheckpoint(folder)
    is_huggingface = CONFIG in names or ADAPTER_CONFIG in names
    is_neox = any(name.endswith("model_states.pt") for name in names)
    local_copy = None
    if is_huggingface or is_neox:
        local_copy = fetch_folder(folder)
    if not local_copy:
        folder.require_bucket()
        raise _no_model_error(folder)
    stored = _open(str(local_copy), local_copy, None, fallback, overrides)
    stored.source = str(folder)
    return stored


def _open_huggingface(repository: Repository) -> StoredModel:
    """Open a model, or a PEFT adapter together with its base model."""
    if not repository.find(ADAPTER_CONFIG):
        return HuggingFaceModel(repository)
    if repository.find(CONFIG) and not any(map(repository.find, ADAPTER_WEIGHT_FILES)):
        return HuggingFaceModel(repository)
    adapter_config = read_adapter_config(repository)
    # As in transformers, a whole model beside the adapter is its base. A trainer may also leave just a config.json.
    if repository.find(CONFIG) and any(map(repository.find, WEIGHT_FILES)):
        return PeftModel(repository, adapter_config, base=repository)
    return PeftModel(repository, adapter_config, base=_find_adapter_base(repository, adapter_config))


def _find_adapter_base(adapter: Repository, adapter_config: Mapping[str, Any]) -> Repository:
    base = adapter_config["base_model_name_or_path"]
    names_bundled_base = Path(base).name == BASE_FOLDER and Path(base).is_absolute()
    if names_bundled_base and BASE_FOLDER in previous_output(adapter.folder):
        base = str(adapter.folder / BASE_FOLDER)  # the adapter's folder may have moved since the export
    if local_path(base).is_dir():
        return Repository(base, on_hub=False)
    if not _could_be_hub_id(base):
        raise UserError(
            f"{adapter.name} is an adapter for {base}, which is not there. Correct that in {ADAPTER_CONFIG}."
        )
    revision = adapter_config.get("revision")
    if revision:
        base = f"{base}@{revision}"
    return Repository(base, on_hub=True)


def _could_be_hub_id(name: str) -> bool:
    """Return whether `name` has the form of a hub id, and does not look like a mistyped local path."""
    owner, slash, _ = name.partition("/")
    if slash and Path(owner).is_dir():
        return False
    return bool(HUB_NAME.fullmatch(name)) and not _RUN_LIKE_NAME.search(name)


def _no_model_error(folder: StoragePath) -> UserError:
    return UserError(f"{folder} holds no model: no global_step folder, {MANIFEST} or {CONFIG}. Name {_VALID_NAMES}.")

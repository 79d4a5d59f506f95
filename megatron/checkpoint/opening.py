"""Turns whatever names a model into a StoredModel."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.checkpoint.best import read_best
from megatron.checkpoint.folders import find_step_folder, step_folder
from megatron.checkpoint.huggingface.files import ADAPTER_CONFIG, CONFIG, WEIGHT_FILES, written_earlier
from megatron.checkpoint.huggingface.peft_reader import ADAPTER_FILES, BASE_FOLDER, AdaptedModel, read_adapter_config
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.manifest import MANIFEST
from megatron.checkpoint.neox.reader import NeoXCheckpoint
from megatron.checkpoint.neox.weights import is_neox_folder
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.reader import BucketCheckpoint, DeepyCheckpoint
from megatron.checkpoint.retention import best_folder, last_healthy_step
from megatron.checkpoint.stored import StoredModel, unwrap_views
from megatron.messages import UserError, notice
from megatron.paths import local_path
from megatron.storage.bucket import BucketPath, StoragePath, list_folder, storage_path
from megatron.storage.cache import fetch_folder
from megatron.tokenizer.repository import HUB_NAME, Repository

_KINDS = "a run's folder, one of its global_step folders, or a Hugging Face folder or hub id"


class DivergedError(UserError):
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
    """`name` is a Deepy or GPT-NeoX run folder, one step's folder of either, or a Hugging Face folder or hub id.

    The flat config keys in `fallback` describe a GPT-NeoX checkpoint that has no configs/ folder, and those in
    `overrides` correct one that has. Other models need neither.

    Unless `allow_diverged`, weights that have diverged must be named by their step.
    """
    path = storage_path(name)
    try:
        stored = _open(str(name), path, iteration, fallback or {}, overrides or {})
    except OSError as error:
        raise UserError(f"{error.filename or name} cannot be read: {error.strerror}.") from None
    if iteration is not None and (stored.progress is None or stored.progress.step != iteration):
        holds = f"step {stored.progress.step}" if stored.progress else "one model, without steps"
        raise UserError(f"step {iteration} was asked for, and {stored.source} holds {holds}. Remove `iteration`.")
    if stored.progress and stored.progress.diverged:
        is_named = iteration is not None or storage_path(stored.source).name == path.name
        _report_divergence(storage_path(stored.source), stored.progress.step, allowed=allow_diverged or is_named)
    return stored


def _report_divergence(folder: StoragePath, step: int, allowed: bool) -> None:
    sound = last_healthy_step(folder.parent, step)
    other = "" if sound is None else f" The last healthy checkpoint is {step_folder(folder.parent, sound)}."
    text = f"the weights of {folder} have diverged.{other}"
    if not allowed:
        raise DivergedError(f"{text}\nName the step that you mean: by its folder, or with `iteration`.", folder)
    notice(f"warning: {text}")


def origin_of(stored: StoredModel) -> Origin | None:
    """The Hugging Face model that this one is, or was trained from."""
    if isinstance(stored := unwrap_views(stored), HuggingFaceModel):
        return stored.origin
    return stored.manifest.origin if isinstance(stored, DeepyCheckpoint) else None


def _open(
    name: str, path: StoragePath, iteration: int | None, fallback: Mapping[str, Any], overrides: Mapping[str, Any]
) -> StoredModel:
    if path.name == "best" and not list_folder(path) and (best := read_best(path.parent)):
        path = best_folder(path.parent, best)
    if isinstance(path, BucketPath):
        return _open_in_bucket(find_step_folder(path, iteration) or path, fallback, overrides)
    if not path.exists():
        if _could_be_hub_id(name):
            return _of_hugging_face(Repository(name, on_hub=True))
        start = "" if path.is_absolute() else f" Relative paths start at {Path.cwd()}."
        raise UserError(f"the model {name} does not exist.{start} Name {_KINDS}.")
    if not path.is_dir():
        raise UserError(f"{name} is a file. Name {_KINDS}.")
    folder = find_step_folder(path, iteration) or path
    if (folder / MANIFEST).is_file() or any(folder.glob("weights-*.safetensors")):
        return DeepyCheckpoint(folder)
    if is_neox_folder(folder):
        return NeoXCheckpoint(folder, fallback, overrides)
    if (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file():
        return _of_hugging_face(Repository(str(folder)))
    raise UserError(f"{folder} holds no model: no global_step folder, {MANIFEST} or {CONFIG}. Name {_KINDS}.")


def _open_in_bucket(folder: BucketPath, fallback: Mapping[str, Any], overrides: Mapping[str, Any]) -> StoredModel:
    """Deepy's own checkpoints are read in place. Other models are fetched."""
    names = folder.names()
    if MANIFEST in names or any(name.startswith("weights-") for name in names):
        return BucketCheckpoint(folder)
    is_model = {CONFIG, ADAPTER_CONFIG} & set(names) or any(name.endswith("model_states.pt") for name in names)
    if not (copy := fetch_folder(folder) if is_model else None):
        folder.require_bucket()
        raise UserError(f"{folder} holds no model: no global_step folder, {MANIFEST} or {CONFIG}. Name {_KINDS}.")
    stored = _open(str(copy), copy, None, fallback, overrides)
    stored.source = str(folder)
    return stored


def _of_hugging_face(files: Repository) -> StoredModel:
    if not files.find(ADAPTER_CONFIG) or (files.find(CONFIG) and not any(map(files.find, ADAPTER_FILES))):
        return HuggingFaceModel(files)
    content = read_adapter_config(files)
    # As in transformers. A trainer may also leave a config.json without weights beside its adapter.
    if files.find(CONFIG) and any(map(files.find, WEIGHT_FILES)):
        return AdaptedModel(files, content, files)
    base = content["base_model_name_or_path"]
    names_own_base = Path(base).name == BASE_FOLDER and Path(base).is_absolute()
    if names_own_base and BASE_FOLDER in written_earlier(files.folder):
        base = str(files.folder / BASE_FOLDER)  # the adapter's folder may have moved
    if not (local_path(base).is_dir() or _could_be_hub_id(base)):
        raise UserError(f"{files.name} is an adapter for {base}, which is not there. Correct that in {ADAPTER_CONFIG}.")
    on_hub, revision = not local_path(base).is_dir(), content.get("revision")
    return AdaptedModel(files, content, Repository(f"{base}@{revision}" if on_hub and revision else base, on_hub))


def _could_be_hub_id(name: str) -> bool:
    """Not so a path into a folder that is here, nor a name that only a run would have."""
    owner, slash, _ = name.partition("/")
    local = (slash and Path(owner).is_dir()) or re.search(r"global_step\d+$|^checkpoints?(/|$)", name)
    return bool(HUB_NAME.fullmatch(name)) and not local

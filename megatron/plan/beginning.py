"""The model that a run began from. Every checkpoint records it, since `load` may later name or hold another."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from megatron.checkpoint.folders import named_latest, step_folder
from megatron.config.training import CheckpointConfig

if TYPE_CHECKING:
    from megatron.checkpoint import StoredModel

_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt")


def loads_itself(keys: CheckpointConfig) -> bool:
    """GPT-NeoX's configs repeat `save` in `load`, which only says to resume."""
    return bool(keys.load and keys.save and _full_name(keys.load) == _full_name(keys.save))


def describe_load(keys: CheckpointConfig) -> dict[str, str] | None:
    if not keys.load or loads_itself(keys):
        return None
    return {"name": _full_name(keys.load), "mark": _mark(keys.load, keys.iteration)}


def beginning_of(stored: "StoredModel") -> Mapping[str, str] | None:
    """None for a run that began from new weights. Not every checkpoint has a mark, but all have their keys."""
    if stored.progress and stored.progress.stretches:
        return stored.progress.began_from
    keys = CheckpointConfig(load=stored.settings.get("load"), save=stored.settings.get("save"))
    if not keys.load or loads_itself(keys):
        return None
    return {"name": _full_name(keys.load), "mark": ""}


def earlier_load(keys: CheckpointConfig, stored: "StoredModel") -> str | None:
    """The `load` of the checkpoint's run, spelt as in `keys` if that is the same model."""
    if keys.load == stored.settings.get("load"):
        return keys.load
    began = beginning_of(stored)
    if began is None:
        return None
    given = describe_load(keys)
    if given and (given["name"] == began["name"] or (given["mark"] and given["mark"] == began["mark"])):
        return keys.load
    return began["name"]


def load_has_moved_on(keys: CheckpointConfig, stored: "StoredModel") -> bool:
    """Whether `load` has the name that it had, and other weights, as when its run has been trained further."""
    began = beginning_of(stored)
    given = describe_load(keys)
    if not (began and given and began["mark"] and given["mark"]):
        return False
    return given["name"] == began["name"] and given["mark"] != began["mark"]


def _full_name(name: str) -> str:
    path = os.path.expanduser(name)
    is_local = os.path.exists(path) or path.startswith((".", "/"))
    return os.path.realpath(path) if is_local else name.rstrip("/")


def _mark(load: str, iteration: int | None) -> str:
    """Tells the models on a disk apart without reading their weights. Empty for any other."""
    folder = Path(load).expanduser()
    try:
        if iteration is not None and step_folder(folder, iteration).is_dir():
            folder = step_folder(folder, iteration)
        elif latest := named_latest(folder):
            folder = folder / latest
        if (folder / "manifest.json").is_file():
            description = (folder / "manifest.json").read_bytes()  # it has every file's checksum
        else:
            files = [path for path in sorted(folder.iterdir()) if path.suffix in _WEIGHT_ENDINGS]
            description = os.fsencode("".join(f"{p.name} {p.stat().st_size} {p.stat().st_mtime_ns}\n" for p in files))
    except OSError:
        return ""
    return hashlib.sha256(description).hexdigest() if description else ""

"""Where a checkpoint comes from: the model that its run began from, and the steps that lead to it.

Every checkpoint records these, since `load` may later name or hold another model, and a run may go back.
"""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.checkpoint.folders import find_step_folder, named_latest, step_folder, steps_up_to_latest
from megatron.config.training import CheckpointConfig
from megatron.plan.save_folder import read_identity
from megatron.storage.place import Place

if TYPE_CHECKING:
    from megatron.checkpoint import StoredModel

_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt")


def loads_itself(keys: CheckpointConfig) -> bool:
    """GPT-NeoX's configs repeat `save` in `load`, which only says to resume."""
    return bool(keys.load and keys.save and _full_name(keys.load) == _full_name(keys.save))


def describe_load(keys: CheckpointConfig) -> dict[str, Any] | None:
    if not keys.load or loads_itself(keys):
        return None
    return {"name": _full_name(keys.load), "mark": _mark(keys.load, keys.iteration), "finetune": keys.finetune}


def beginning_of(stored: "StoredModel") -> Mapping[str, Any] | None:
    """None for a run that began from new weights. Not every checkpoint has a mark, but all have their keys."""
    if stored.progress and stored.progress.stretches:
        return stored.progress.began_from
    keys = CheckpointConfig(load=stored.settings.get("load"), save=stored.settings.get("save"))
    if not keys.load or loads_itself(keys):
        return None
    return {"name": _full_name(keys.load), "mark": "", "finetune": stored.settings.get("finetune", False)}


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


def earlier_finetune(keys: CheckpointConfig, stored: "StoredModel") -> bool:
    """The `finetune` of the checkpoint's run, or that of `keys` if it makes no difference."""
    began = beginning_of(stored)
    if began is None or keys.finetune == stored.settings.get("finetune"):
        return keys.finetune
    return bool(began.get("finetune"))


def load_has_moved_on(keys: CheckpointConfig, stored: "StoredModel") -> bool:
    """Whether `load` has the name that it had, and other weights, as when its run has been trained further."""
    began = beginning_of(stored)
    given = describe_load(keys)
    if not (began and given and began["mark"] and given["mark"]):
        return False
    return given["name"] == began["name"] and given["mark"] != began["mark"]


def steps_of_run(run: Place) -> list[int]:
    """The saved steps that lead to the latest one, without those of stretches that the run went back from."""
    # Imported late, because a manifest needs torch.
    from megatron.checkpoint.manifest import MANIFEST, UnreadableError, read_manifest
    from megatron.checkpoint.pruning import leads_to, mark_of

    steps = steps_up_to_latest(run)
    latest = find_step_folder(run)
    if latest is None or not (latest / MANIFEST).is_file():
        return steps
    last = read_manifest(latest).progress
    identity = read_identity(run)
    kept = identity.kept if identity else ()
    leading = []
    went_back_to = None
    for step in steps:
        folder = step_folder(run, step)
        # GPT-NeoX's checkpoints have no manifest, and a damaged one is reported when it is opened.
        with suppress(UnreadableError):
            progress = read_manifest(folder).progress
            if not leads_to(progress, last):
                continue
            # Without stretches, run.json tells: going back keeps the step that it goes to, and all later ones.
            if not progress.stretches and mark_of(folder) in kept and mark_of(latest) not in kept:
                if went_back_to is not None:
                    continue
                went_back_to = step
        leading.append(step)
    return leading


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

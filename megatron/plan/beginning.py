"""Where a checkpoint comes from: the model that its run began from, and the steps that lead to it.

Every checkpoint records these, since `load` may later name or hold another model, and a run may go back.
"""

import hashlib
import io
import os
from collections.abc import Mapping
from contextlib import redirect_stderr, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.checkpoint.best import read_best
from megatron.checkpoint.folders import find_step_folder, named_latest, step_folder, steps_up_to_latest
from megatron.config.training import CheckpointConfig
from megatron.messages import UserError
from megatron.plan.save_folder import read_identity
from megatron.storage.place import BucketPath, Place, names_in, place
from megatron.tokenizer.repository import HUB_NAME, Repository

if TYPE_CHECKING:
    from megatron.checkpoint import StoredModel
    from megatron.parallel.host_group import HostGroup

_ENDINGS = (".safetensors", ".bin", ".pt", "config.json")


def loads_itself(keys: CheckpointConfig) -> bool:
    """GPT-NeoX's configs repeat `save` in `load`, which only says to resume."""
    return bool(keys.load and keys.save and _full_name(keys.load) == _full_name(keys.save))


def describe_load(keys: CheckpointConfig, ranks: "HostGroup") -> dict[str, Any] | None:
    """All ranks call this. Each reads a share of the weights, unless a manifest has their checksums."""
    if not keys.load or loads_itself(keys):
        return None
    return {
        "name": _full_name(keys.load),
        "mark": ranks.gather(_mark(keys.load, keys.iteration) if ranks.rank == 0 else "")[0],
        "weights": _weights_digest(keys.load, keys.iteration, ranks),
        "finetune": keys.finetune,
    }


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
    if not keys.load or loads_itself(keys):
        return began["name"]
    if _full_name(keys.load) == began["name"]:
        return keys.load
    # No other model is downloaded only to be compared.
    is_here = os.path.isdir(os.path.expanduser(keys.load))
    return keys.load if is_here and _holds_same_model(keys.load, keys.iteration, began) else began["name"]


def earlier_finetune(keys: CheckpointConfig, stored: "StoredModel") -> bool:
    """The `finetune` of the checkpoint's run, or that of `keys` if it makes no difference."""
    began = beginning_of(stored)
    if began is None or keys.finetune == stored.settings.get("finetune"):
        return keys.finetune
    return bool(began.get("finetune"))


def load_has_moved_on(keys: CheckpointConfig, stored: "StoredModel") -> bool:
    """Whether `load` has the name that it had, and other weights, as when its run has been trained further."""
    began = beginning_of(stored)
    if not (began and keys.load and _full_name(keys.load) == began["name"]):
        return False
    return _holds_same_model(keys.load, keys.iteration, began) is False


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


def _holds_same_model(load: str, iteration: int | None, began: Mapping[str, Any]) -> bool | None:
    """None where that cannot be told, as when the model is gone."""
    if not (began["mark"] and (mark := _mark(load, iteration))):
        return None
    if mark == began["mark"]:
        return True
    if not began.get("weights"):
        return False
    # A copy, or a commit that changed only the model card, has another mark and the same weights.
    try:
        return _known_digest(load, iteration, mark) == began["weights"]
    except UserError:
        return None


@lru_cache(maxsize=8)
def _known_digest(load: str, iteration: int | None, mark: str) -> str:
    """`mark` outdates a remembered result."""
    return _weights_digest(load, iteration)


def _weights_digest(load: str, iteration: int | None, ranks: "HostGroup | None" = None) -> str:
    """Empty for a Deepy checkpoint, whose mark stands for its content."""
    from megatron.checkpoint import open_model
    from megatron.checkpoint.identity import model_digest
    from megatron.checkpoint.reader import DeepyCheckpoint

    with redirect_stderr(io.StringIO()):  # the run has given these notes as it began
        stored = open_model(load, iteration, allow_diverged=True)
    return "" if isinstance(stored, DeepyCheckpoint) else model_digest(stored, ranks)


def _mark(load: str, iteration: int | None) -> str:
    """Changes when the model does, and takes no reading of weights. Empty for one that cannot be reached."""
    try:
        folder = place(load)
        if folder.name == "best" and not names_in(folder) and (best := read_best(folder.parent)):
            from megatron.checkpoint.pruning import best_folder

            folder = best_folder(folder.parent, best)
        if isinstance(folder, Path) and not folder.exists():
            return str(Repository(load, on_hub=True).commit) if HUB_NAME.fullmatch(load) else ""
        if iteration is not None and names_in(step_folder(folder, iteration)):
            folder = step_folder(folder, iteration)
        elif latest := named_latest(folder):
            folder = folder / latest
        description = _describe_files(folder)
    except (OSError, UserError):
        return ""
    return hashlib.sha256(description).hexdigest() if description else ""


def _describe_files(folder: Place) -> bytes:
    if (folder / "manifest.json").is_file():
        return (folder / "manifest.json").read_bytes()  # it has every file's checksum
    if isinstance(folder, BucketPath):
        stamps = {name: (stamp.size, stamp.version) for name, stamp in folder.files().items()}
    else:
        stamps = {path.name: (path.stat().st_size, str(path.stat().st_mtime_ns)) for path in folder.iterdir()}
    lines = (f"{name} {size} {time}\n" for name, (size, time) in sorted(stamps.items()) if name.endswith(_ENDINGS))
    return os.fsencode("".join(lines))

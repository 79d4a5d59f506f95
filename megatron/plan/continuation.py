"""Where a checkpoint comes from: the model that its run began from, and the steps that lead to it.

Every checkpoint records these, since `load` may later name or hold another model, and a run may go back.

How a config differs from the one that a checkpoint was trained with.

Every key is compared, a new one too, unless its field is marked `Affects.NOTHING`.
"""

import hashlib
import io
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.checkpoint.format import find_step_folder, read_latest, step_folder, steps_up_to_latest
from megatron.checkpoint.retention import read_best
from megatron.config.architecture import architecture_differences
from megatron.config.build import RunConfig
from megatron.config.loading import Settings
from megatron.config.schema.base import Affects
from megatron.config.schema.inference import EvaluationConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import DOTTED_KEYS, PATH_KEYS, keys_with
from megatron.config.schema.training import CheckpointConfig, ScheduleConfig
from megatron.messages import UserError
from megatron.paths import presets_dir
from megatron.plan.save_folder import read_identity
from megatron.storage.bucket import BucketPath, StoragePath, list_folder, storage_path
from megatron.tokenizer.repository import HUB_NAME, Repository

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel
    from megatron.parallel.mesh import HostGroup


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


def recorded_load(stored: "StoredModel") -> Mapping[str, Any] | None:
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
    began = recorded_load(stored)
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
    began = recorded_load(stored)
    if began is None or keys.finetune == stored.settings.get("finetune"):
        return keys.finetune
    return bool(began.get("finetune"))


def load_has_moved_on(keys: CheckpointConfig, stored: "StoredModel") -> bool:
    """Whether `load` has the name that it had, and other weights, as when its run has been trained further."""
    began = recorded_load(stored)
    if not (began and keys.load and _full_name(keys.load) == began["name"]):
        return False
    return _holds_same_model(keys.load, keys.iteration, began) is False


def steps_of_run(run: StoragePath) -> list[int]:
    """The saved steps that lead to the latest one, without those of stretches that the run went back from."""
    # Imported late, because a manifest needs torch.
    from megatron.checkpoint.format import MANIFEST, UnreadableCheckpointError, read_manifest
    from megatron.checkpoint.retention import is_ancestor, manifest_digest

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
        with suppress(UnreadableCheckpointError):
            progress = read_manifest(folder).progress
            if not is_ancestor(progress, last):
                continue
            # Without stretches, run.json tells: going back keeps the step that it goes to, and all later ones.
            if not progress.stretches and manifest_digest(folder) in kept and manifest_digest(latest) not in kept:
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
    from megatron.checkpoint.opening import open_model
    from megatron.checkpoint.reader import DeepyCheckpoint
    from megatron.checkpoint.stored import model_digest

    with redirect_stderr(io.StringIO()):  # the run has given these notes as it began
        stored = open_model(load, iteration, allow_diverged=True)
    return "" if isinstance(stored, DeepyCheckpoint) else model_digest(stored, ranks)


def _mark(load: str, iteration: int | None) -> str:
    """Changes when the model does, and takes no reading of weights. Empty for one that cannot be reached."""
    try:
        folder = storage_path(load)
        if folder.name == "best" and not list_folder(folder) and (best := read_best(folder.parent)):
            from megatron.checkpoint.retention import best_folder

            folder = best_folder(folder.parent, best)
        if isinstance(folder, Path) and not folder.exists():
            return str(Repository(load, on_hub=True).commit) if HUB_NAME.fullmatch(load) else ""
        if iteration is not None and list_folder(step_folder(folder, iteration)):
            folder = step_folder(folder, iteration)
        elif latest := read_latest(folder):
            folder = folder / latest
        description = _describe_files(folder)
    except (OSError, UserError):
        return ""
    return hashlib.sha256(description).hexdigest() if description else ""


def _describe_files(folder: StoragePath) -> bytes:
    if (folder / "manifest.json").is_file():
        return (folder / "manifest.json").read_bytes()  # it has every file's checksum
    if isinstance(folder, BucketPath):
        stamps = {name: (stamp.size, stamp.version) for name, stamp in folder.files().items()}
    else:
        stamps = {path.name: (path.stat().st_size, str(path.stat().st_mtime_ns)) for path in folder.iterdir()}
    lines = (f"{name} {size} {time}\n" for name, (size, time) in sorted(stamps.items()) if name.endswith(_ENDINGS))
    return os.fsencode("".join(lines))


Changes = dict[str, tuple[Any, Any]]
"""The checkpoint's value and the config's, by dotted key."""

_NO_EFFECT_KEYS = keys_with(Affects.NOTHING)
RATE_KEYS = keys_with(Affects.LEARNING_RATE)
START_KEYS = keys_with(Affects.START)
MICRO_BATCH_KEYS = keys_with(Affects.MICRO_BATCH)
EVALUATION_KEYS = keys_with(Affects.EVALUATION)
SCHEDULE_KEYS = tuple(key for key in ScheduleConfig.model_fields if key in RATE_KEYS)
LENGTH_KEYS = ("train_iters", "train_epochs", "train_tokens")
# These decide which weights a run comes to, and not what loss given weights have.
_UPDATE_KEYS = RATE_KEYS | START_KEYS | MICRO_BATCH_KEYS | keys_with(Affects.UPDATES)
# By preset and key, the values that earlier releases shipped. Add to this when you change a preset's numbers.
_EARLIER_PRESETS: dict[tuple[str, str], tuple[Any, ...]] = {("qwen2/57B-A14B.yml", "moe_loss_coeff"): (0.001,)}


def preset_of(settings: Settings, key: str) -> str | None:
    """The shipped file that gives this key its value, if one does."""
    file = settings.origins.get(key, "").rpartition(":")[0]
    if not file or key not in settings.values:
        return None
    path = Path(file).resolve()
    presets = presets_dir().resolve()
    return path.relative_to(presets).as_posix() if path.is_relative_to(presets) else None


def with_earlier_presets(settings: Settings, stored: "StoredModel") -> Settings:
    """A run goes on with the values that its preset had when it began."""
    earlier = {
        key: stored.settings[key]
        for (preset, key), values in _EARLIER_PRESETS.items()
        if stored.settings.get(key) in values and preset_of(settings, key) == preset
    }
    return replace(settings, values=settings.values | earlier)


def changed_settings(config: RunConfig, stored: "StoredModel") -> Changes:
    """Whatever makes the config give another result than the checkpoint's run."""
    now = config.to_flat()
    before = dict(stored.settings)
    ignored = set(_NO_EFFECT_KEYS)
    # One function has several spellings, so the architecture is compared by its meaning.
    ignored |= ModelConfig.model_fields.keys() - ModelConfig.training_only_keys()
    if now["train_batch_size"]:
        ignored |= MICRO_BATCH_KEYS
        if stored.progress:
            before["train_batch_size"] = stored.progress.global_batch
    else:
        ignored.add("train_batch_size")  # the checkpoint's batch holds
    if not (now["eval_tasks_interval"] or before.get("eval_tasks_interval")):
        ignored |= EvaluationConfig.model_fields.keys()
    if before.get("distributed_backend") == "gloo":
        # A CPU has no TF32, and trains fp16 as fp32. The checkpoint records what ran.
        ignored.add("tf32")
        if now["precision"] == "fp16" and not now["fp16_on_cpu"] and before.get("precision") == "fp32":
            ignored.add("precision")
    if now["precision"] != "fp16" or before.get("precision") != "fp16":
        ignored.add("fp16")
    if loads_itself(config.checkpoint):
        ignored |= START_KEYS
    before["load"] = earlier_load(config.checkpoint, stored)
    before["finetune"] = earlier_finetune(config.checkpoint, stored)
    changes = dict(_differences({key: before[key] for key in now if key in before and key not in ignored}, now))
    rows = config.model.padded_vocab_size or stored.config.padded_vocab_size
    return changes | architecture_differences(
        stored.config, config.model.model_copy(update={"padded_vocab_size": rows})
    )


def all_changes(config: RunConfig, stored: "StoredModel") -> list[str]:
    return format_changes(changed_settings(config, stored))


def format_changes(changes: Changes) -> list[str]:
    return [f"{key} {old} -> {new}" for key, (old, new) in changes.items()]


def without_keys(changes: Changes, keys: Collection[str]) -> Changes:
    """A block's name stands for all keys in it."""
    return {key: pair for key, pair in changes.items() if key not in keys and key.partition(".")[0] not in keys}


def has_same_training_loss(config: RunConfig, stored: "StoredModel") -> bool:
    """Whether the losses of the steps to come can be compared with those before the checkpoint."""
    rounding = keys_with(Affects.ROUNDING)
    return not without_keys(changed_settings(config, stored), {*_UPDATE_KEYS, *EVALUATION_KEYS, *rounding})


def evaluation_digest(config: RunConfig, validation: str | None) -> str:
    """Stands for all that a metric of given weights depends on. `validation` stands for the samples."""
    unrelated = _NO_EFFECT_KEYS | _UPDATE_KEYS
    settings = {key: value for key, value in config.to_flat().items() if key not in unrelated}
    return hashlib.sha256(json.dumps([validation, settings], sort_keys=True).encode()).hexdigest()[:32]


def describe_changes(config: RunConfig, stored: "StoredModel") -> list[str]:
    """A notice, if training will not go on as it did. Data and validation have notices of their own."""
    changes = without_keys(
        changed_settings(config, stored), {*START_KEYS, *MICRO_BATCH_KEYS, *EVALUATION_KEYS, *PATH_KEYS}
    )
    if config.schedule.override_lr_scheduler or config.schedule.cooldown_iters:
        changes = without_keys(changes, RATE_KEYS)
    return [f"these differ from the checkpoint's: {', '.join(format_changes(changes))}."] if changes else []


def is_restart(config: RunConfig, latest: "StoredModel") -> bool:
    """Whether the run has already gone back to `iteration` with these settings, and made `latest` since.

    A scheduler that requeues a job repeats its command, and that must not undo the job's work.
    """
    return (
        latest.settings.get("iteration") == config.checkpoint.iteration
        and not (latest.progress and latest.progress.diverged)
        and not without_keys(changed_settings(config, latest), {*START_KEYS, *MICRO_BATCH_KEYS, *EVALUATION_KEYS})
    )


def with_stored_schedule(config: RunConfig, stored: "StoredModel") -> RunConfig:
    """For `use_checkpoint_lr_scheduler`."""
    before = {key: stored.settings[key] for key in SCHEDULE_KEYS if key in stored.settings}
    if not before.get("lr_decay_iters") and (steps := planned_steps(stored)):
        before["lr_decay_iters"] = max(int(steps * (before.get("lr_decay_fraction") or 1)), 1)
    schedule = config.schedule.model_copy(update={"warmup_iters": None, **before, "cooldown_iters": None})
    config = with_peak(config, stored_peak(stored, config.optimizer.optimizer.params.lr))
    return config.model_copy(update={"schedule": schedule})


def with_peak(config: RunConfig, rate: float) -> RunConfig:
    choice = config.optimizer.optimizer
    choice = choice.model_copy(update={"params": choice.params.model_copy(update={"lr": rate})})
    return config.model_copy(update={"optimizer": config.optimizer.model_copy(update={"optimizer": choice})})


def stored_schedule(stored: "StoredModel") -> ScheduleConfig:
    return ScheduleConfig(**{key: stored.settings[key] for key in SCHEDULE_KEYS if key in stored.settings})


def planned_steps(stored: "StoredModel") -> int | None:
    return (stored.progress and stored.progress.train_iters) or stored.settings.get("train_iters")


def stored_peak(stored: "StoredModel", default: float) -> float:
    return float(dict(stored.settings.get("optimizer") or {}).get("params", {}).get("lr", default))


def _differences(
    before: Mapping[str, Any], now: Mapping[str, Any], block: str = ""
) -> Iterator[tuple[str, tuple[Any, Any]]]:
    # Deepy's own keys are all recorded, so one that is missing did not exist yet. Users' options may come and go.
    added = [key for key in now if key not in before and block and block + key not in DOTTED_KEYS]
    for key in [*before, *added]:
        old = before.get(key)
        new = now.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from _differences(old, new, f"{block}{key}.")
        elif old != new:
            yield block + key, (old, new)

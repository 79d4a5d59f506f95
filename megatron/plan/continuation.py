"""Compare a config with the one that a checkpoint was trained with.

Every key is compared, a new one too, unless its field is marked `Affects.NOTHING`. The other `Affects` markers sort the
changes into kinds, and `megatron.plan.resuming` decides which kinds a run may continue with.

`load` is compared by the model that it holds, since the same name may later hold another model, and the same model may
move. For that, every checkpoint records the model that its run began from, in `Progress.began_from`.
"""

import hashlib
import io
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron.checkpoint.format import MANIFEST, read_latest, step_folder
from megatron.checkpoint.retention import resolve_best_alias
from megatron.config.architecture import architecture_differences
from megatron.config.loading import Settings
from megatron.config.schema.base import Affects
from megatron.config.schema.inference import EvaluationConfig
from megatron.config.schema.model import ModelConfig
from megatron.config.schema.run import DOTTED_KEYS, PATH_KEYS, RunConfig, keys_with
from megatron.config.schema.training import CheckpointConfig
from megatron.messages import UserError
from megatron.paths import presets_dir
from megatron.plan.save_folder import read_identity
from megatron.storage.bucket import BucketPath, StoragePath, list_folder, storage_path
from megatron.tokenizer.repository import HUB_NAME, Repository

if TYPE_CHECKING:
    from megatron.checkpoint.stored import StoredModel
    from megatron.parallel.mesh import HostGroup

Changes = dict[str, tuple[Any, Any]]
"""The checkpoint's value and the config's, by dotted key."""

RATE_KEYS = keys_with(Affects.LEARNING_RATE)
START_KEYS = keys_with(Affects.START)
MICRO_BATCH_KEYS = keys_with(Affects.MICRO_BATCH)
EVALUATION_KEYS = keys_with(Affects.EVALUATION)
_NO_EFFECT_KEYS = keys_with(Affects.NOTHING)
# These decide which weights a run arrives at, but not the loss of given weights.
_UPDATE_KEYS = RATE_KEYS | START_KEYS | MICRO_BATCH_KEYS | keys_with(Affects.UPDATES)

# By preset and key, the values that earlier releases shipped. Add to this when you change a preset's numbers.
_EARLIER_PRESETS: dict[tuple[str, str], tuple[Any, ...]] = {("qwen2/57B-A14B.yml", "moe_loss_coeff"): (0.001,)}
_MODEL_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", "config.json")


def changed_settings(config: RunConfig, stored: "StoredModel") -> Changes:
    """Return every difference that would make the config give another result than the checkpoint's run."""
    new = config.to_flat()
    old = dict(stored.settings)
    ignored = _keys_not_compared(config, new, old)
    if new["train_batch_size"] and stored.progress:
        old["train_batch_size"] = stored.progress.global_batch  # its config may have left the size to be derived
    old["load"] = _stored_load(config.checkpoint, stored)
    old["finetune"] = _stored_finetune(config.checkpoint, stored)
    compared = {key: old[key] for key in new if key in old and key not in ignored}
    changes = dict(_differences(compared, new))

    vocab_rows = config.model.padded_vocab_size or stored.config.padded_vocab_size
    model = config.model.model_copy(update={"padded_vocab_size": vocab_rows})
    return changes | architecture_differences(stored.config, model)


def format_changes(changes: Changes) -> list[str]:
    return [f"{key} {old} -> {new}" for key, (old, new) in changes.items()]


def without_keys(changes: Changes, keys: Collection[str]) -> Changes:
    """Return the changes to other keys than `keys`, in which a block's name stands for all keys in the block."""
    return {key: pair for key, pair in changes.items() if key not in keys and key.partition(".")[0] not in keys}


def describe_changes(config: RunConfig, stored: "StoredModel") -> list[str]:
    """Return a notice if training will not continue as it did. Data and validation have notices of their own."""
    ignored = {*START_KEYS, *MICRO_BATCH_KEYS, *EVALUATION_KEYS, *PATH_KEYS}
    if config.schedule.override_lr_scheduler or config.schedule.cooldown_iters:
        ignored |= RATE_KEYS
    changes = without_keys(changed_settings(config, stored), ignored)
    if not changes:
        return []
    return [f"these differ from the checkpoint's: {', '.join(format_changes(changes))}."]


def has_same_training_loss(config: RunConfig, stored: "StoredModel") -> bool:
    """Return whether the losses of the coming steps can be compared with those before the checkpoint."""
    unrelated = {*_UPDATE_KEYS, *EVALUATION_KEYS, *keys_with(Affects.ROUNDING)}
    return not without_keys(changed_settings(config, stored), unrelated)


def evaluation_digest(config: RunConfig, validation: str | None) -> str:
    """Return a hash of all that a metric depends on, apart from the weights. `validation` is the samples' digest."""
    unrelated = _NO_EFFECT_KEYS | _UPDATE_KEYS
    settings = {key: value for key, value in config.to_flat().items() if key not in unrelated}
    return hashlib.sha256(json.dumps([validation, settings], sort_keys=True).encode()).hexdigest()[:32]


def is_restart(config: RunConfig, latest: "StoredModel") -> bool:
    """Return whether the run has already rolled back to `iteration` with these settings, and saved `latest` since.

    A scheduler that requeues a job repeats its command, and that must not undo the job's work.
    """
    return (
        latest.settings.get("iteration") == config.checkpoint.iteration
        and not (latest.progress and latest.progress.diverged)
        and not without_keys(changed_settings(config, latest), {*START_KEYS, *MICRO_BATCH_KEYS, *EVALUATION_KEYS})
    )


def _keys_not_compared(config: RunConfig, new: Mapping[str, Any], old: Mapping[str, Any]) -> set[str]:
    ignored = set(_NO_EFFECT_KEYS)
    # One architecture has several spellings, so `architecture_differences` compares these keys.
    ignored |= ModelConfig.model_fields.keys() - ModelConfig.training_only_keys()
    if new["train_batch_size"]:
        ignored |= MICRO_BATCH_KEYS  # they only divide the global batch
    else:
        ignored.add("train_batch_size")  # the run keeps the checkpoint's batch size
    if not (new["eval_tasks_interval"] or old.get("eval_tasks_interval")):
        ignored |= EvaluationConfig.model_fields.keys()
    if old.get("distributed_backend") == "gloo":
        # A CPU has no TF32, and trains fp16 as fp32. The checkpoint records what really ran.
        ignored.add("tf32")
        if new["precision"] == "fp16" and not new["fp16_on_cpu"] and old.get("precision") == "fp32":
            ignored.add("precision")
    if new["precision"] != "fp16" or old.get("precision") != "fp16":
        ignored.add("fp16")  # the block that configures loss scaling
    if loads_itself(config.checkpoint):
        ignored |= START_KEYS
    return ignored


def _differences(
    old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield the dotted key and both values of each difference, recursing into blocks."""
    # A checkpoint records all of Deepy's own keys, so one that it lacks did not exist yet and is no change.
    # The options of users' classes, which are inside blocks, can really be added.
    added = [key for key in new if key not in old and prefix and prefix + key not in DOTTED_KEYS]
    for key in [*old, *added]:
        old_value = old.get(key)
        new_value = new.get(key)
        if isinstance(old_value, Mapping) and isinstance(new_value, Mapping):
            yield from _differences(old_value, new_value, f"{prefix}{key}.")
        elif old_value != new_value:
            yield prefix + key, (old_value, new_value)


# Presets


def preset_of(settings: Settings, key: str) -> str | None:
    """Return the shipped file that gives this key its value, if one does."""
    file = settings.origins.get(key, "").rpartition(":")[0]
    if not file or key not in settings.values:
        return None
    path = Path(file).resolve()
    presets = presets_dir().resolve()
    if path.is_relative_to(presets):
        return path.relative_to(presets).as_posix()
    return None


def with_earlier_presets(settings: Settings, stored: "StoredModel") -> Settings:
    """Return the settings with the values that their preset had when the checkpoint's run began."""
    values = dict(settings.values)
    for (preset, key), earlier_values in _EARLIER_PRESETS.items():
        if stored.settings.get(key) in earlier_values and preset_of(settings, key) == preset:
            values[key] = stored.settings[key]
    return replace(settings, values=values)


# The model that a run began from


def loads_itself(keys: CheckpointConfig) -> bool:
    """Return whether `load` names the same folder as `save`. In GPT-NeoX's configs, that only says to resume."""
    if not (keys.load and keys.save):
        return False
    return os.path.realpath(os.path.expanduser(keys.load)) == os.path.realpath(os.path.expanduser(keys.save))


def is_iteration_of_load(keys: CheckpointConfig) -> bool:
    """Return whether `iteration` names the step of `load` that the run began from, rather than a step of its own."""
    if not (keys.load and keys.save) or loads_itself(keys):
        return False
    identity = read_identity(storage_path(keys.save))
    return identity is not None and identity.load_iteration == keys.iteration


def describe_load(keys: CheckpointConfig, ranks: "HostGroup") -> dict[str, Any] | None:
    """Return `Progress.began_from` for a new run, or None if it starts from scratch.

    All ranks must call this. Each hashes a share of the weights, unless a manifest has their checksums.
    """
    if not keys.load or loads_itself(keys):
        return None
    fingerprint = ""
    if ranks.rank == 0:
        fingerprint = _fingerprint_files(keys.load, keys.iteration)
    return {
        "name": _canonical_name(keys.load),
        "mark": ranks.gather(fingerprint)[0],
        "weights": _hash_weights(keys.load, keys.iteration, ranks),
        "finetune": keys.finetune,
    }


def recorded_load(stored: "StoredModel") -> Mapping[str, Any] | None:
    """Return what `describe_load` gave for the checkpoint's run, or None if that began from scratch."""
    if stored.progress and stored.progress.stretches:
        return stored.progress.began_from
    # Older checkpoints have no such record, but they do have their keys.
    keys = CheckpointConfig(load=stored.settings.get("load"), save=stored.settings.get("save"))
    if not keys.load or loads_itself(keys):
        return None
    return {"name": _canonical_name(keys.load), "mark": "", "finetune": stored.settings.get("finetune", False)}


def load_has_changed(keys: CheckpointConfig, stored: "StoredModel") -> bool:
    """Return whether `load` has its old name but other weights, as when its own run has been trained further."""
    record = recorded_load(stored)
    if not (record and keys.load and _canonical_name(keys.load) == record["name"]):
        return False
    return _holds_recorded_model(keys.load, keys.iteration, record) is False


def _stored_load(keys: CheckpointConfig, stored: "StoredModel") -> str | None:
    """Return the `load` of the checkpoint's run, spelt as in `keys` if both name the same model."""
    if keys.load == stored.settings.get("load"):
        return keys.load
    record = recorded_load(stored)
    if record is None:
        return None
    if not keys.load or loads_itself(keys):
        return record["name"]
    if _canonical_name(keys.load) == record["name"]:
        return keys.load
    is_local = os.path.isdir(os.path.expanduser(keys.load))  # no model is downloaded just to be compared
    if is_local and _holds_recorded_model(keys.load, keys.iteration, record):
        return keys.load
    return record["name"]


def _stored_finetune(keys: CheckpointConfig, stored: "StoredModel") -> bool:
    """Return the `finetune` of the checkpoint's run, or that of `keys` where it makes no difference."""
    record = recorded_load(stored)
    if record is None or keys.finetune == stored.settings.get("finetune"):
        return keys.finetune
    return bool(record.get("finetune"))


def _canonical_name(name: str) -> str:
    """Return the real path of a local model, or else its hub id or URL."""
    path = os.path.expanduser(name)
    is_local = os.path.exists(path) or path.startswith((".", "/"))
    if is_local:
        return os.path.realpath(path)
    return name.rstrip("/")


def _holds_recorded_model(load: str, iteration: int | None, record: Mapping[str, Any]) -> bool | None:
    """Return whether `load` holds the model of `record`, or None if that is unknown, as when the model is gone."""
    if not record["mark"]:
        return None
    fingerprint = _fingerprint_files(load, iteration)
    if not fingerprint:
        return None
    if fingerprint == record["mark"]:
        return True
    if not record.get("weights"):
        return False
    # A copy, or a commit that changed only the model card, has another fingerprint but the same weights.
    try:
        return _hash_weights_cached(load, iteration, fingerprint) == record["weights"]
    except UserError:
        return None


@lru_cache(maxsize=8)
def _hash_weights_cached(load: str, iteration: int | None, fingerprint: str) -> str:
    """`fingerprint` is only part of the cache key, so that changed files are hashed again."""
    return _hash_weights(load, iteration)


def _hash_weights(load: str, iteration: int | None, ranks: "HostGroup | None" = None) -> str:
    """Return a hash of the model, or "" for a Deepy checkpoint, whose fingerprint already covers its content."""
    from megatron.checkpoint.opening import open_model
    from megatron.checkpoint.reader import DeepyCheckpoint
    from megatron.checkpoint.stored import model_digest

    with redirect_stderr(io.StringIO()):  # the run printed the model's notices when it began
        stored = open_model(load, iteration, allow_diverged=True)
    if isinstance(stored, DeepyCheckpoint):
        return ""
    return model_digest(stored, ranks)


def _fingerprint_files(load: str, iteration: int | None) -> str:
    """Return a value that changes when the model does, without reading its weights. "" if it cannot be reached."""
    try:
        folder = resolve_best_alias(storage_path(load))
        if isinstance(folder, Path) and not folder.exists():
            if HUB_NAME.fullmatch(load):
                return str(Repository(load, on_hub=True).commit)
            return ""
        if iteration is not None and list_folder(step_folder(folder, iteration)):
            folder = step_folder(folder, iteration)
        else:
            latest = read_latest(folder)
            if latest:
                folder = folder / latest
        description = _describe_files(folder)
    except (OSError, UserError):
        return ""
    if description:
        return hashlib.sha256(description).hexdigest()
    return ""


def _describe_files(folder: StoragePath) -> bytes:
    """Return a Deepy checkpoint's manifest, which has checksums, or else the size and version of each model file."""
    if (folder / MANIFEST).is_file():
        return (folder / MANIFEST).read_bytes()
    if isinstance(folder, BucketPath):
        files = {name: (info.size, info.version) for name, info in folder.files().items()}
    else:
        files = {path.name: (path.stat().st_size, str(path.stat().st_mtime_ns)) for path in folder.iterdir()}
    lines = []
    for name, (size, version) in sorted(files.items()):
        if name.endswith(_MODEL_FILE_SUFFIXES):
            lines.append(f"{name} {size} {version}\n")
    return os.fsencode("".join(lines))

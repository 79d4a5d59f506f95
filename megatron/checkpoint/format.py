"""Deepy's checkpoint format: the layout of a run's folder, and each checkpoint's manifest.

    <run>/
      latest                        the name of the checkpoint to resume from
      global_step<n>/
        manifest.json               see `Manifest`
        <kind>-<rank>.safetensors   fp32 tensors of one kind (weights, exp_avg, ...) that one rank owned
        tokenizer/
        configs/                    the YAML files as they were given
      global_step<n>.replaced<k>/   an older checkpoint of step n, set aside when the step was saved again

Ranks write their shards without gathering. The manifest says which `Piece` of each tensor is in which file, so a
checkpoint can be read under any parallel layout. GPT-NeoX also uses `latest` and `global_step<n>`, so the functions
that list steps work on its runs too.

The fields of the classes here are stored by name. docs/checkpoints.md specifies them for users.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidationError

from megatron.checkpoint.origin import Origin
from megatron.messages import UserError, notice
from megatron.storage.bucket import BucketPath, StoragePath, list_folder

FORMAT = "deepy-checkpoint"
VERSION = 1

LATEST = "latest"
MANIFEST = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
UNFINISHED_PREFIX = ".unfinished-"
"""On a disk, marks a folder that is being written or deleted. The next save removes it."""
INCOMPLETE_SUFFIX = ".incomplete"
"""In a bucket, a folder is not a checkpoint while a file with its name and this suffix exists."""

_STEP_FOLDER = re.compile(r"global_step(\d+)")
_STEP_OR_REPLACED_FOLDER = re.compile(r"global_step(\d+)(\.replaced\d+)?")

_PathT = TypeVar("_PathT", bound=StoragePath)


class UnreadableCheckpointError(UserError):
    """The checkpoint was found, but is damaged or in a newer format."""


@dataclass(frozen=True)
class Progress:
    """The training state that a checkpoint holds besides its tensors."""

    step: int
    samples_consumed: int
    global_batch: int
    optimizer_steps: int
    """The number of updates that were applied, which Adam's bias correction uses."""
    skipped_steps: int = 0
    data_position: Mapping[str, Any] | None = None
    loss_scaler: Mapping[str, float] | None = None
    train_iters: int | None = None
    """The planned number of steps, also under `train_epochs`."""
    warmup: float | None = None
    """The `warmup` in force, which is less than the config's in a run that was extended."""
    schedule_pace: tuple[int, int, float, float] | None = None
    """The position in the LR schedule, if a new batch size has changed the number of steps."""
    validation: str | None = None
    """A digest of the validation samples."""
    diverged: bool = False
    """Whether these weights' loss is not finite, is far worse than a uniform guess, or has collapsed."""
    expert_choices: Sequence[Sequence[int]] | None = None
    """For each MoE layer, how often each expert was chosen in the last step. The next load-balancing loss uses it."""
    risen: bool = False
    """Whether the loss is clearly above the run's minimum."""
    losses: Mapping[str, Any] | None = None
    """The loss history from which `risen` and `diverged` are decided."""
    temporary: bool = False
    """Whether this is an autosave, which the next checkpoint replaces."""
    stretches: Sequence[tuple[int, str]] = ()
    """The segments of training that lead here, as (step after which it began, id). Each rollback begins a new one."""
    began_from: Mapping[str, Any] | None = None
    """The model in `load` that the run started from: its `name`, a fingerprint of its files (`mark`), a digest of
    its `weights` unless it is a Deepy checkpoint, and `finetune`."""

    @property
    def stretch(self) -> str | None:
        """The id of the segment of training in which this checkpoint was saved."""
        return self.stretches[-1][1] if self.stretches else None


class Piece(BaseModel):
    """The part of a tensor that one rank wrote.

    Take the slice `start:stop` along `dim` (the tensor- or expert-parallel shard), or the whole tensor if `dim` is
    None. Flatten it. The piece is the `count` elements from `offset` (the ZeRO partition).
    """

    model_config = ConfigDict(frozen=True)

    rank: int
    dim: int | None = None
    start: int = 0
    stop: int = 0
    offset: int = 0
    count: int
    crc32: tuple[int, ...] = ()
    """One checksum for each of the tensor's kinds, so that a piece can be verified without the rest of its file."""


class TensorEntry(BaseModel):
    shape: tuple[int, ...]
    kinds: tuple[str, ...]
    """What is stored for this parameter, such as `weights` and `exp_avg`. All kinds are split into the same pieces."""
    pieces: list[Piece]


class FileEntry(BaseModel):
    bytes: int
    sha256: str


class Stage(BaseModel):
    """One training run that the weights have been through."""

    model_config = ConfigDict(frozen=True)

    objective: str
    start: str | None = None
    """In the first stage, the model that it started from. None for random weights."""
    steps: int
    tokens: int
    data: dict[str, int] = {}
    """The number of tokens from each dataset, by file name."""


class Manifest(BaseModel):
    """The content of `manifest.json`. The file also has `sha256`, a checksum of all these fields."""

    format: str = FORMAT
    version: int = VERSION
    progress: Progress
    config: dict[str, Any]
    """Every config key of the run, including defaults."""
    tensors: dict[str, TensorEntry]
    files: dict[str, FileEntry]
    """By path relative to the checkpoint's folder."""
    origin: Origin | None = None
    history: tuple[Stage, ...] = ()
    """The runs before this one, oldest first."""
    needs: tuple[str, ...] = ()
    """The model keys that are not at their default. A release that lacks one would compute a different function."""
    averaged: dict[str, float] = {}
    """The models that this one is the average of, with their weights. `progress` is then a placeholder."""

    def to_json(self) -> str:
        content = self.model_dump(mode="json")
        if not self.averaged:
            del content["averaged"]
        return json.dumps({**content, "sha256": _content_digest(content)}, indent=1)


def read_manifest(folder: StoragePath) -> Manifest:
    """Read and verify the manifest of a checkpoint, or raise `UnreadableCheckpointError`."""
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damage_error(folder, MANIFEST, f"cannot be read ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise damage_error(folder, MANIFEST, "is not a Deepy manifest")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise UnreadableCheckpointError(
            f"{folder} has checkpoint format {version}, and this Deepy reads up to {VERSION}. Upgrade Deepy."
        )
    checksum = content.pop("sha256", None)
    if checksum != _content_digest(content):
        raise damage_error(folder, MANIFEST, "does not match its own checksum")
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        raise damage_error(folder, MANIFEST, f"is malformed at {error.errors()[0]['loc']}") from None
    for name in manifest.files:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise damage_error(folder, MANIFEST, "names a file outside its folder")
    return manifest


def tensor_file(kind: str, rank: int) -> str:
    """Return the name of the file in which `rank` stores its tensors of `kind`."""
    return f"{kind}-{rank:05d}.safetensors"


def describe_file(path: StoragePath) -> FileEntry:
    """Read a whole file, and return its size and checksum."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
        return FileEntry(bytes=file.tell(), sha256=digest)


def damage_error(folder: StoragePath, file: str, problem: str) -> UnreadableCheckpointError:
    """Return the error for a damaged `file`, which points the user to the previous checkpoint."""
    hint = _previous_checkpoint_hint(folder)
    return UnreadableCheckpointError(f"the checkpoint {folder} is damaged: {file} {problem}.\n{hint}")


def step_folder(run: _PathT, step: int) -> _PathT:
    return cast(_PathT, run / f"global_step{step}")


def incomplete_marker(folder: BucketPath) -> BucketPath:
    """Return the file whose presence says that `folder` is being written or deleted."""
    return folder.parent / f"{folder.name}{INCOMPLETE_SUFFIX}"


def saved_steps(run: StoragePath) -> list[int]:
    """Return the steps that have a complete checkpoint, in ascending order."""
    return _steps_of(_complete_folders(run))


def read_latest(run: StoragePath) -> str | None:
    """Return the folder name in the run's `latest` file, or None if there is no such file."""
    path = run / LATEST
    if not path.is_file():
        return None
    return path.read_bytes().decode("utf-8-sig", "replace").strip()


def find_step_folder(run: _PathT, iteration: int | None = None) -> _PathT | None:
    """Return the folder of step `iteration`, by default the latest one. Return None if the run has no checkpoint."""
    # Read before the listing, so that a concurrent save cannot make `latest` name a folder that was not listed.
    latest = read_latest(run) if iteration is None else None
    folders = _complete_folders(run)
    steps = _steps_of(folders)

    if latest is not None:
        if latest in folders:
            return cast(_PathT, run / latest)
        if steps:
            hint = f"Set iteration: {steps[-1]} to use the newest one."
        else:
            hint = "Remove it to start afresh."
        raise UserError(f"{run / LATEST} names {latest[:60]!r}, which is not a checkpoint there. {hint}")
    if not steps:
        return None
    if iteration is None:
        if len(steps) > 1:
            notice(
                f"{run} has no `{LATEST}` file, so its highest step is used: {steps[-1]}. `iteration` picks another."
            )
        return step_folder(run, steps[-1])
    if iteration not in steps:
        raise UserError(f"{run} has no checkpoint of step {iteration}. It has steps {', '.join(map(str, steps))}.")
    return step_folder(run, iteration)


def steps_up_to_latest(run: StoragePath) -> list[int]:
    """Return the saved steps up to the one that `latest` names. Higher ones are left over from before a rollback."""
    folder = find_step_folder(run)
    match = _STEP_OR_REPLACED_FOLDER.fullmatch(folder.name) if folder else None
    if match is None:
        return []
    return [step for step in saved_steps(run) if step <= int(match[1])]


def _complete_folders(run: StoragePath) -> set[str]:
    names = set(list_folder(run))
    folders = set()
    for name in names:
        if not _STEP_OR_REPLACED_FOLDER.fullmatch(name) or name + INCOMPLETE_SUFFIX in names:
            continue
        if isinstance(run, BucketPath) or (run / name).is_dir():
            folders.add(name)
    return folders


def _steps_of(folders: set[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_STEP_FOLDER.fullmatch, folders) if match)


def _previous_checkpoint_hint(folder: StoragePath) -> str:
    match = _STEP_FOLDER.fullmatch(folder.name)
    earlier = [step for step in saved_steps(folder.parent) if match and step < int(match[1])]
    if not earlier:
        return "There is no earlier checkpoint beside it. Restore it from a copy."
    previous = step_folder(folder.parent, earlier[-1])
    return f"The previous checkpoint is {previous}. To go on from there, add: --set iteration={earlier[-1]}"


def _content_digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

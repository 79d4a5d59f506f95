"""Saves a Deepy checkpoint atomically, to a disk or a bucket. format.py describes the files.

Each rank writes the fragments that it owns, with no gathering of tensors. Rank 0 then writes the manifest and
publishes the checkpoint, so a kill or a full disk at any point leaves the previous checkpoint in use.

- On a disk, the ranks write into a hidden staging folder, which is synced and renamed. `latest` is replaced last.
- A bucket has no rename. Every change to a folder there first creates a marker file beside it, and removes the marker
  last. Readers ignore a folder that has a marker.

A run that has rolled back saves steps that already exist. The old checkpoint is then kept as `.replaced<k>`.
"""

import errno
import hashlib
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron.checkpoint.format import (
    INCOMPLETE_SUFFIX,
    LATEST,
    MANIFEST,
    TOKENIZER_FOLDER,
    UNFINISHED_PREFIX,
    FileEntry,
    Manifest,
    Piece,
    Progress,
    Stage,
    TensorEntry,
    describe_file,
    incomplete_marker,
    read_latest,
    read_manifest,
    step_folder,
    tensor_file,
)
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.retention import begin_bucket_rewrite, remove_from_bucket
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.parallel.layers import ShardSpec
from megatron.parallel.mesh import HostGroup
from megatron.paths import cache_dir
from megatron.storage.bucket import BucketError, BucketPath, StoragePath, confirm_lease
from megatron.tokenizer.base import Tokenizer

# The errors of file systems that do not support fsync, as SMB does not for folders.
_FSYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES)

RankIndex = dict[str, Any]
"""The manifest's `files` and `tensors` for what one rank wrote, as plain JSON values that ranks can exchange."""


class SaveError(UserError):
    """A save failed. It is raised on all ranks, and earlier checkpoints are untouched."""


@dataclass(frozen=True)
class Fragment:
    """The part of one parameter that this rank saves: a flat range of its slice, with the optimizer state."""

    name: str
    spec: ShardSpec
    offset: int
    """Where the range starts in the flattened slice."""
    tensors: Mapping[str, Tensor]
    """By kind. All are flat, and of equal length."""

    @property
    def count(self) -> int:
        return next(iter(self.tensors.values())).numel()

    def snapshot(self) -> "Fragment":
        """Return a copy in host memory, which can be written while training continues."""
        return replace(self, tensors={kind: tensor.to("cpu", copy=True) for kind, tensor in self.tensors.items()})


@dataclass(frozen=True)
class RunDescription:
    """What every checkpoint of a run holds besides its tensors and its progress."""

    settings: Mapping[str, Any]
    tokenizer: Tokenizer | None = None
    config_files: Mapping[str, str] = field(default_factory=dict)
    """The text of each YAML file, by path."""
    origin: Origin | None = None
    history: tuple[Stage, ...] = ()


@dataclass(frozen=True)
class _SaveGroup:
    """Runs the phases of a save in lockstep. If a phase fails on any rank, all ranks raise SaveError."""

    ranks: HostGroup | None
    destination: StoragePath

    @property
    def rank(self) -> int:
        return self.ranks.rank if self.ranks else 0

    def run_on_all(self, action: Callable[[], Any]) -> list[Any]:
        """Run `action` on every rank, and return all ranks' results."""
        try:
            outcome = {"value": action()}
        except (OSError, SafetensorError, BucketError) as error:
            outcome = {"error": f"{str(error).rstrip('.')} (rank {self.rank})"}
        outcomes = self.ranks.gather(outcome) if self.ranks else [outcome]
        for outcome in outcomes:
            if "error" in outcome:
                raise SaveError(
                    f"could not save {self.destination}: {outcome['error']}. Earlier checkpoints are untouched."
                )
        return [outcome["value"] for outcome in outcomes]

    def run_on_first(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0, and return its result on every rank."""
        return self.run_on_all(action if self.rank == 0 else lambda: None)[0]


def save_checkpoint(
    run: Path,
    fragments: Sequence[Fragment],
    progress: Progress,
    description: RunDescription,
    ranks: HostGroup,
) -> Path:
    """Save a checkpoint in `run`, and return its folder. Every rank must call this, and must see the same `run`."""
    final = step_folder(run, progress.step)
    staging = run / f"{UNFINISHED_PREFIX}{final.name}"
    group = _SaveGroup(ranks, final)
    try:
        group.run_on_first(lambda: _create_staging(run, staging))
        indexes = group.run_on_all(lambda: _write_fragments(staging, fragments, ranks.rank))
        group.run_on_first(lambda: _publish(staging, final, build_manifest(staging, indexes, progress, description)))
    except SaveError:
        if ranks.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)
        raise
    return final


def save_to_bucket(
    run: BucketPath, fragments: Sequence[Fragment], progress: Progress, description: RunDescription, ranks: HostGroup
) -> BucketPath:
    """Save a checkpoint in a bucket, and return its folder. Every rank must call this.

    Each rank stages its files in its own cache folder and uploads them, so no shared file system is needed.
    """
    final = step_folder(run, progress.step)
    run_digest = hashlib.sha256(run.url.encode()).hexdigest()[:16]
    staging = cache_dir() / "uploads" / f"{run_digest}-{ranks.rank}"
    group = _SaveGroup(ranks, final)

    def write_tensors() -> RankIndex:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        return _write_fragments(staging, fragments, ranks.rank)

    def write_manifest(indexes: list[RankIndex]) -> None:
        manifest = build_manifest(staging, indexes, progress, description)
        (staging / MANIFEST).write_bytes(manifest.to_json().encode())

    try:
        indexes = group.run_on_all(write_tensors)
        group.run_on_first(lambda: write_manifest(indexes))
        files = []
        for path in sorted(staging.rglob("*")):
            if path.is_file() and path != staging / MANIFEST:
                files.append(path.relative_to(staging).as_posix())
        _upload(staging, files, final, group)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return final


def copy_to_bucket(folder: Path, run: BucketPath, ranks: HostGroup | None = None) -> BucketPath:
    """Upload a checkpoint from a disk. With `ranks`, all must call this and see `folder`. They split its files."""
    final = run / folder.name
    files = sorted(read_manifest(folder).files)
    if ranks:
        files = files[ranks.rank :: ranks.size]
    _upload(folder, files, final, _SaveGroup(ranks, final))
    return final


def build_manifest(staging: Path, indexes: list[RankIndex], progress: Progress, run: RunDescription) -> Manifest:
    """Write the tokenizer and config files into `staging`, and return a manifest of those and all ranks' files."""
    files: dict[str, FileEntry] = {}
    tensors: dict[str, TensorEntry] = {}
    for index in indexes:
        for name, content in index["files"].items():
            files[name] = FileEntry(**content)
        for name, content in index["tensors"].items():
            entry = TensorEntry.model_validate(content)
            if name in tensors:
                tensors[name].pieces.extend(entry.pieces)
            else:
                tensors[name] = entry
    for name, entry in tensors.items():
        if sum(piece.count for piece in entry.pieces) != math.prod(entry.shape):
            raise RuntimeError(f"the ranks' pieces of {name} do not add up to the tensor")

    if run.tokenizer is not None:
        (staging / TOKENIZER_FOLDER).mkdir()
        run.tokenizer.save(staging / TOKENIZER_FOLDER)
    for number, (name, text) in enumerate(run.config_files.items()):
        (staging / "configs").mkdir(exist_ok=True)
        (staging / "configs" / f"{number}-{Path(name).name}").write_text(text, encoding="utf-8")
    for path in sorted(staging.glob("*/**/*")):  # everything in the subfolders
        if path.is_file():
            files[path.relative_to(staging).as_posix()] = _sync_and_describe(path)

    return Manifest(
        progress=progress,
        config=dict(run.settings),
        tensors=tensors,
        files=files,
        origin=run.origin,
        history=run.history,
        needs=_non_default_model_keys(run.settings),
    )


def _non_default_model_keys(settings: Mapping[str, Any]) -> tuple[str, ...]:
    training_only = ModelConfig.training_only_keys()
    keys = []
    for key, model_field in ModelConfig.model_fields.items():
        if key in settings and key not in training_only and settings[key] != model_field.default:
            keys.append(key)
    return tuple(keys)


def _write_fragments(staging: Path, fragments: Sequence[Fragment], rank: int) -> RankIndex:
    """Write one safetensors file for each kind of tensor that this rank owns."""
    if not staging.is_dir():
        raise OSError(f"{staging} is not visible here; `save` must be on a file system that all nodes share")
    files = {}
    checksums = {}
    for kind in sorted({kind for fragment in fragments for kind in fragment.tensors}):
        path = staging / tensor_file(kind, rank)
        checksums[kind] = _write_tensor_file(path, fragments, kind)
        # safetensors writes through a private temporary file, which teammates could not read.
        with suppress(OSError):  # an SMB mount sets the modes itself
            path.chmod(staging.stat().st_mode & 0o666)
        files[path.name] = _sync_and_describe(path).model_dump()

    tensors = {}
    for fragment in fragments:
        spec = fragment.spec
        kinds = tuple(sorted(fragment.tensors))
        piece = Piece(
            rank=rank,
            dim=spec.dim,
            start=spec.start,
            stop=spec.stop,
            offset=fragment.offset,
            count=fragment.count,
            crc32=tuple(checksums[kind][fragment.name] for kind in kinds),
        )
        tensors[fragment.name] = TensorEntry(shape=spec.shape, kinds=kinds, pieces=[piece]).model_dump(mode="json")
    return {"files": files, "tensors": tensors}


def _write_tensor_file(path: Path, fragments: Sequence[Fragment], kind: str) -> dict[str, int]:
    """Write the tensors of one kind, and return their CRC-32s. Only one kind is copied from the device at a time."""
    tensors = {fragment.name: _to_host_fp32(fragment, kind) for fragment in fragments if kind in fragment.tensors}
    save_file(tensors, path)
    return {name: zlib.crc32(tensor.numpy().data) for name, tensor in tensors.items()}


def _to_host_fp32(fragment: Fragment, kind: str) -> Tensor:
    # Through numpy, because safetensors refuses tensors that are views of one buffer, as all of ZeRO's are.
    flat = torch.from_numpy(fragment.tensors[kind].detach().float().cpu().contiguous().numpy())
    if fragment.count == fragment.spec.local_size:
        return flat.view(fragment.spec.local_shape)
    return flat


def _create_staging(run: Path, staging: Path) -> None:
    for leftover in run.glob(f"{UNFINISHED_PREFIX}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir(parents=True)


def _publish(staging: Path, final: Path, manifest: Manifest) -> None:
    """Write the manifest, rename `staging` to `final`, and point `latest` at it, syncing after each of these."""
    manifest_bytes = manifest.to_json().encode()
    (staging / MANIFEST).write_bytes(manifest_bytes)
    subfolders = [path for path in staging.iterdir() if path.is_dir()]
    for path in [staging / MANIFEST, *subfolders, staging]:
        _sync(path)

    # Written before the renames, so that nothing after this point needs space on the disk.
    new_latest = final.parent / f".{LATEST}.new"
    new_latest.write_bytes(final.name.encode())
    _sync(new_latest)

    if _has_manifest(final, manifest_bytes):
        final.rename(final.with_name(f"{UNFINISHED_PREFIX}copy-{final.name}"))  # the next save deletes it
    elif final.exists():
        final.rename(final.with_name(_replaced_name(final.name, lambda name: final.with_name(name).exists())))
    staging.rename(final)
    _sync(final.parent)
    new_latest.replace(final.parent / LATEST)
    _sync(final.parent)


def _has_manifest(folder: StoragePath, manifest_bytes: bytes) -> bool:
    """Return whether `folder` already holds the checkpoint with this manifest."""
    return (folder / MANIFEST).is_file() and (folder / MANIFEST).read_bytes() == manifest_bytes


def _replaced_name(name: str, is_taken: Callable[[str], bool]) -> str:
    number = 1
    while is_taken(f"{name}.replaced{number}"):
        number += 1
    return f"{name}.replaced{number}"


def _sync_and_describe(path: Path) -> FileEntry:
    _sync(path)
    return describe_file(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _FSYNC_UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _upload(folder: Path, files: Iterable[str], final: BucketPath, group: _SaveGroup) -> None:
    """Upload this rank's `files` from `folder`. Rank 0 then uploads the manifest and publishes the checkpoint."""

    def upload_files() -> None:
        for name in files:
            (final / name).upload(folder / name)

    def publish() -> None:
        confirm_lease(final.parent)
        (final / MANIFEST).upload(folder / MANIFEST)
        incomplete_marker(final).unlink()
        (final.parent / LATEST).write_bytes(final.name.encode())

    needs_upload = group.run_on_first(lambda: _prepare_upload(final, (folder / MANIFEST).read_bytes()))
    if needs_upload:
        group.run_on_all(upload_files)
    group.run_on_first(publish)


def _prepare_upload(final: BucketPath, manifest_bytes: bytes) -> bool:
    """Clear `final` and mark it incomplete. Return False instead if it already holds this checkpoint, undamaged."""
    run = final.parent
    confirm_lease(run)
    for name in run.names():  # what killed saves have left
        if name.startswith("global_step") and name.endswith(INCOMPLETE_SUFFIX):
            remove_from_bucket(run / name.removesuffix(INCOMPLETE_SUFFIX))
    # The run may be saving this step again because its first copy is damaged.
    if _has_manifest(final, manifest_bytes) and _is_intact(final):
        return False
    if final.names():
        _set_aside_in_bucket(final)
    begin_bucket_rewrite(final)
    return True


def _is_intact(folder: BucketPath) -> bool:
    for name, entry in read_manifest(folder).files.items():
        if not (folder / name).is_file() or describe_file(folder / name) != entry:
            return False
    return True


def _set_aside_in_bucket(folder: BucketPath) -> None:
    """Copy a checkpoint to `.replaced<k>`. `latest` follows the copy, so that it always names a complete checkpoint."""
    run = folder.parent
    taken = run.names()
    copy = run / _replaced_name(folder.name, lambda name: name in taken)
    incomplete_marker(copy).touch()
    for name in folder.files():
        (copy / name).copy_from(folder / name)
    incomplete_marker(copy).unlink()
    if read_latest(run) in (folder.name, None):
        (run / LATEST).write_bytes(copy.name.encode())

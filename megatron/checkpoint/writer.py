"""Writes a Deepy checkpoint. Each rank writes what it owns, and the folder appears only once it is whole.

Puts a checkpoint into a bucket, where nothing can be renamed.

A folder does not count while a marker stands beside it. So every change sets the marker first, and removes it last.
"""

import errno
import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from megatron.checkpoint.folders import INCOMPLETE_SUFFIX, LATEST, UNFINISHED_PREFIX, read_latest, step_folder
from megatron.checkpoint.manifest import (
    MANIFEST,
    TOKENIZER_FOLDER,
    FileEntry,
    Manifest,
    Piece,
    Stage,
    TensorEntry,
    describe_file,
    read_manifest,
    tensor_file,
)
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.stored import Progress
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.parallel.layers import ShardSpec
from megatron.parallel.mesh import HostGroup
from megatron.paths import cache_dir
from megatron.storage.bucket import BucketError, BucketPath, StoragePath, confirm_lease
from megatron.tokenizer.base import Tokenizer

# What file systems answer when they have no such thing as a sync, as SMB has none for folders.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EPERM, errno.EACCES)


class SaveError(UserError):
    """Raised on all ranks alike. Earlier checkpoints are untouched."""


@dataclass(frozen=True)
class Fragment:
    """The flat range of this rank's slice of a parameter that this rank owns, with its optimizer state."""

    name: str
    spec: ShardSpec
    offset: int
    tensors: Mapping[str, Tensor]
    """By kind, each flat and of equal length."""

    @property
    def count(self) -> int:
        return next(iter(self.tensors.values())).numel()

    def snapshot(self) -> "Fragment":
        """A copy on the host, which later steps leave alone."""
        return replace(self, tensors={kind: tensor.to("cpu", copy=True) for kind, tensor in self.tensors.items()})


@dataclass(frozen=True)
class RunDescription:
    """What every checkpoint of a run holds beside its tensors."""

    settings: Mapping[str, Any]
    tokenizer: Tokenizer | None = None
    config_files: Mapping[str, str] = field(default_factory=dict)
    origin: Origin | None = None
    history: tuple[Stage, ...] = ()


@dataclass(frozen=True)
class Together:
    """The steps of a save. If one fails on any rank, all raise."""

    ranks: HostGroup | None
    final: StoragePath

    def each(self, action: Callable[[], Any]) -> list[Any]:
        try:
            result = {"value": action()}
        except (OSError, SafetensorError, BucketError) as error:
            result = {"error": f"{str(error).rstrip('.')} (rank {self._rank})"}
        results = self.ranks.gather(result) if self.ranks else [result]
        if errors := [result["error"] for result in results if "error" in result]:
            raise SaveError(f"could not save {self.final}: {errors[0]}. Earlier checkpoints are untouched.")
        return [result["value"] for result in results]

    def first(self, action: Callable[[], Any]) -> Any:
        return self.each(action if self._rank == 0 else lambda: None)[0]

    @property
    def _rank(self) -> int:
        return self.ranks.rank if self.ranks else 0


def save_checkpoint(
    run: Path,
    fragments: Sequence[Fragment],
    progress: Progress,
    description: RunDescription,
    ranks: HostGroup,
) -> Path:
    """Every rank must call this. `run` must be on a file system that they share."""
    final = step_folder(run, progress.step)
    staging, together = run / f"{UNFINISHED_PREFIX}{final.name}", Together(ranks, final)
    try:
        together.first(lambda: _prepare(run, staging))
        parts = together.each(lambda: write_fragments(staging, fragments, ranks.rank))
        together.first(lambda: _publish(staging, final, describe_folder(staging, parts, progress, description)))
    except SaveError:
        if ranks.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)
        raise
    return final


def _prepare(run: Path, staging: Path) -> None:
    for leftover in run.glob(f"{UNFINISHED_PREFIX}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir(parents=True)


def write_fragments(staging: Path, fragments: Sequence[Fragment], rank: int) -> dict[str, Any]:
    if not staging.is_dir():
        raise OSError(f"{staging} is not visible here; `save` must be on a file system that all nodes share")
    files, checksums = {}, {}
    for kind in sorted({kind for fragment in fragments for kind in fragment.tensors}):
        path = staging / tensor_file(kind, rank)
        save_file(values := {part.name: _storable(part, kind) for part in fragments if kind in part.tensors}, path)
        checksums[kind] = {name: zlib.crc32(value.numpy().data) for name, value in values.items()}
        del values  # before the next kind is copied from the device
        # safetensors writes through a private temporary file, which teammates could not read.
        with suppress(OSError):  # an SMB mount sets the modes itself
            path.chmod(staging.stat().st_mode & 0o666)
        files[path.name] = _seal(path).model_dump()
    tensors = {}
    for fragment in fragments:
        spec, kinds = fragment.spec, tuple(sorted(fragment.tensors))
        piece = Piece(
            rank=rank,
            dim=spec.dim,
            start=spec.start,
            stop=spec.stop,
            offset=fragment.offset,
            count=fragment.count,
            crc32=tuple(checksums[kind][fragment.name] for kind in kinds),
        )
        entry = TensorEntry(shape=spec.shape, kinds=kinds, pieces=[piece])
        tensors[fragment.name] = entry.model_dump(mode="json")
    return {"files": files, "tensors": tensors}


def _storable(fragment: Fragment, kind: str) -> Tensor:
    # Through numpy, because safetensors refuses tensors that are views of one buffer, as ZeRO's all are.
    flat = torch.from_numpy(fragment.tensors[kind].detach().float().cpu().contiguous().numpy())
    return flat.view(fragment.spec.local_shape) if fragment.count == fragment.spec.local_size else flat


def describe_folder(staging: Path, parts: list[dict[str, Any]], progress: Progress, run: RunDescription) -> Manifest:
    """Adds the tokenizer and the configs to it. `parts` has the files and tensors that each rank wrote."""
    files = {name: FileEntry(**entry) for part in parts for name, entry in part["files"].items()}
    tensors: dict[str, TensorEntry] = {}
    for part in parts:
        for name, content in part["tensors"].items():
            entry = TensorEntry.model_validate(content)
            if tensors.setdefault(name, entry) is not entry:
                tensors[name].pieces.extend(entry.pieces)
    for name, entry in tensors.items():
        if sum(piece.count for piece in entry.pieces) != torch.Size(entry.shape).numel():
            raise RuntimeError(f"the ranks' pieces of {name} do not add up to the tensor")
    if run.tokenizer is not None:
        (staging / TOKENIZER_FOLDER).mkdir()
        run.tokenizer.save(staging / TOKENIZER_FOLDER)
    for number, (name, text) in enumerate(run.config_files.items()):
        (staging / "configs").mkdir(exist_ok=True)
        (staging / "configs" / f"{number}-{Path(name).name}").write_text(text, encoding="utf-8")
    for path in sorted(staging.glob("*/**/*")):
        if path.is_file():
            files[path.relative_to(staging).as_posix()] = _seal(path)
    return Manifest(
        progress=progress,
        config=dict(run.settings),
        tensors=tensors,
        files=files,
        origin=run.origin,
        history=run.history,
        needs=_needed_keys(run.settings),
    )


def _needed_keys(settings: Mapping[str, Any]) -> tuple[str, ...]:
    fields, idle = ModelConfig.model_fields, ModelConfig.training_only_keys()
    return tuple(key for key in fields if key in settings and key not in idle and settings[key] != fields[key].default)


def _publish(staging: Path, final: Path, manifest: Manifest) -> None:
    text = manifest.to_json()
    (staging / MANIFEST).write_bytes(text.encode())
    for path in [staging / MANIFEST, *(path for path in staging.iterdir() if path.is_dir()), staging]:
        _sync(path)
    # Written first, so that nothing after this point needs space on the disk.
    pointer = final.parent / f".{LATEST}.new"
    pointer.write_bytes(final.name.encode())
    _sync(pointer)
    if final.exists():
        _set_aside(final, identical=(final / MANIFEST).is_file() and (final / MANIFEST).read_bytes() == text.encode())
    staging.rename(final)
    _sync(final.parent)
    pointer.replace(final.parent / LATEST)
    _sync(final.parent)


def _set_aside(folder: Path, identical: bool) -> None:
    """A run that went back to an earlier step meets its old checkpoints again. They are kept under another name."""
    if identical:
        folder.rename(folder.with_name(f"{UNFINISHED_PREFIX}copy-{folder.name}"))
        return
    names = (folder.with_name(f"{folder.name}.replaced{number}") for number in count(1))
    folder.rename(next(name for name in names if not name.exists()))


def _seal(path: Path) -> FileEntry:
    _sync(path)
    return describe_file(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def save_to_bucket(
    run: BucketPath, fragments: Sequence[Fragment], progress: Progress, description: RunDescription, ranks: HostGroup
) -> BucketPath:
    """Every rank must call this. Each writes its files into its own cache, and uploads them from there."""
    final = step_folder(run, progress.step)
    staging = cache_dir() / "uploads" / f"{hashlib.sha256(run.url.encode()).hexdigest()[:16]}-{ranks.rank}"
    together = Together(ranks, final)

    def write() -> dict:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        return write_fragments(staging, fragments, ranks.rank)

    def describe() -> None:
        (staging / MANIFEST).write_bytes(describe_folder(staging, parts, progress, description).to_json().encode())

    try:
        parts = together.each(write)
        together.first(describe)
        files = (path.relative_to(staging).as_posix() for path in sorted(staging.rglob("*")) if path.is_file())
        _upload(staging, [name for name in files if name != MANIFEST], final, together)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return final


def copy_to_bucket(folder: Path, run: BucketPath, ranks: HostGroup | None = None) -> BucketPath:
    """The ranks share the files of a checkpoint that they all see. Without `ranks`, this process sends them all."""
    final, files = run / folder.name, sorted(read_manifest(folder).files)
    _upload(folder, files[ranks.rank :: ranks.size] if ranks else files, final, Together(ranks, final))
    return final


def remove_from_bucket(folder: BucketPath) -> None:
    _marker(folder).touch()
    _empty(folder)
    _marker(folder).unlink()


def _upload(folder: Path, files: Iterable[str], final: BucketPath, together: Together) -> None:
    def send() -> None:
        for name in files:
            (final / name).upload(folder / name)

    def publish() -> None:
        confirm_lease(final.parent)
        (final / MANIFEST).upload(folder / MANIFEST)
        _marker(final).unlink()
        (final.parent / LATEST).write_bytes(final.name.encode())

    if together.first(lambda: _make_room(final, (folder / MANIFEST).read_bytes())):
        together.each(send)
    together.first(publish)


def _make_room(final: BucketPath, manifest: bytes) -> bool:
    """False if this very checkpoint is there already."""
    confirm_lease(run := final.parent)
    for name in run.names():
        if name.startswith("global_step") and name.endswith(INCOMPLETE_SUFFIX):
            remove_from_bucket(run / name.removesuffix(INCOMPLETE_SUFFIX))
    if (final / MANIFEST).is_file() and (final / MANIFEST).read_bytes() == manifest and _is_whole(final):
        return False
    if final.names():
        _set_aside_in_bucket(final)
    _marker(final).touch()
    _empty(final)
    return True


def _is_whole(folder: BucketPath) -> bool:
    """A run may be saving a step again because its first copy is damaged."""
    files = read_manifest(folder).files.items()
    return all((folder / name).is_file() and describe_file(folder / name) == entry for name, entry in files)


def _set_aside_in_bucket(folder: BucketPath) -> None:
    """A run that went back meets its old checkpoints again. `latest` follows the copy, so that it names a whole one."""
    run, taken = folder.parent, folder.parent.names()
    copy = run / next(name for number in count(1) if (name := f"{folder.name}.replaced{number}") not in taken)
    _marker(copy).touch()
    for name in folder.files():
        (copy / name).copy_from(folder / name)
    _marker(copy).unlink()
    if read_latest(run) in (folder.name, None):
        (run / LATEST).write_bytes(copy.name.encode())


def _empty(folder: BucketPath) -> None:
    # The manifest goes first, for a reader that names this very folder.
    for name in sorted(folder.files(), key=lambda name: name != MANIFEST):
        (folder / name).unlink()


def _marker(folder: BucketPath) -> BucketPath:
    return folder.parent / f"{folder.name}{INCOMPLETE_SUFFIX}"

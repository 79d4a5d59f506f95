"""Puts a checkpoint into a bucket, where nothing can be renamed.

A folder does not count while a marker stands beside it. So every change sets the marker first, and removes it last.
"""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from megatron.checkpoint.folders import INCOMPLETE, LATEST, named_latest, step_folder
from megatron.checkpoint.manifest import MANIFEST, describe_file, read_manifest
from megatron.checkpoint.stored import Progress
from megatron.checkpoint.writer import Fragment, RunDescription, Together, describe_folder, write_fragments
from megatron.parallel.host_group import HostGroup
from megatron.paths import cache_dir
from megatron.storage.lease import confirm
from megatron.storage.place import BucketPath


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


def remove(folder: BucketPath) -> None:
    _marker(folder).touch()
    _empty(folder)
    _marker(folder).unlink()


def _upload(folder: Path, files: Iterable[str], final: BucketPath, together: Together) -> None:
    def send() -> None:
        for name in files:
            (final / name).upload(folder / name)

    def publish() -> None:
        confirm(final.parent)
        (final / MANIFEST).upload(folder / MANIFEST)
        _marker(final).unlink()
        (final.parent / LATEST).write_bytes(final.name.encode())

    if together.first(lambda: _make_room(final, (folder / MANIFEST).read_bytes())):
        together.each(send)
    together.first(publish)


def _make_room(final: BucketPath, manifest: bytes) -> bool:
    """False if this very checkpoint is there already."""
    confirm(run := final.parent)
    for name in run.names():
        if name.startswith("global_step") and name.endswith(INCOMPLETE):
            remove(run / name.removesuffix(INCOMPLETE))
    if (final / MANIFEST).is_file() and (final / MANIFEST).read_bytes() == manifest and _is_whole(final):
        return False
    if final.names():
        _set_aside(final)
    _marker(final).touch()
    _empty(final)
    return True


def _is_whole(folder: BucketPath) -> bool:
    """A run may be saving a step again because its first copy is damaged."""
    files = read_manifest(folder).files.items()
    return all((folder / name).is_file() and describe_file(folder / name) == entry for name, entry in files)


def _set_aside(folder: BucketPath) -> None:
    """A run that went back meets its old checkpoints again. `latest` follows the copy, so that it names a whole one."""
    run, taken = folder.parent, folder.parent.names()
    copy = run / next(name for number in count(1) if (name := f"{folder.name}.replaced{number}") not in taken)
    _marker(copy).touch()
    for name in folder.files():
        (copy / name).copy_from(folder / name)
    _marker(copy).unlink()
    if named_latest(run) in (folder.name, None):
        (run / LATEST).write_bytes(copy.name.encode())


def _empty(folder: BucketPath) -> None:
    # The manifest goes first, for a reader that names this very folder.
    for name in sorted(folder.files(), key=lambda name: name != MANIFEST):
        (folder / name).unlink()


def _marker(folder: BucketPath) -> BucketPath:
    return folder.parent / f"{folder.name}{INCOMPLETE}"

"""Which of a run's checkpoints are kept: pruning, the best checkpoint, and the last healthy one.

A checkpoint is healthy if its loss has neither risen nor diverged (see `Progress`). After a rollback, a run's folder
holds checkpoints of several branches of training. `is_ancestor` tells which of them lead to the newest one.

`best.json` in the run's folder names the checkpoint with the best value of a metric. Its fields are `BestRecord`'s.
"""

import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from megatron.checkpoint.format import (
    MANIFEST,
    UNFINISHED_PREFIX,
    Manifest,
    Progress,
    UnreadableCheckpointError,
    describe_file,
    incomplete_marker,
    read_manifest,
    saved_steps,
    step_folder,
)
from megatron.files import read_json
from megatron.messages import UserError
from megatron.storage.bucket import BucketPath, StoragePath, list_folder, write_atomically
from megatron.storage.cache import fetch_file

BEST_FILE = "best.json"
_BEST_VERSION = 1


class BestRecord(BaseModel):
    """The content of `best.json`."""

    version: int = _BEST_VERSION
    step: int
    metric: str
    value: float
    stretch: str | None = None
    """The checkpoint's `Progress.stretch`, since a run that rolls back may save the same step again."""
    measured: str | None = None
    """A digest of the samples and settings with which `value` was measured."""


def prune(
    run: StoragePath, step: int, keep_last: int | None, kept_steps: Collection[int], kept_digests: Collection[str]
) -> None:
    """Delete the checkpoints that saving `step` has made obsolete: earlier autosaves, and all but the last `keep_last`.

    The best and the last healthy checkpoint stay, as do `kept_steps` and those whose `manifest_digest` is in
    `kept_digests`. Only Deepy's own checkpoints are deleted, and none from after `step`.
    """
    obsolete = _obsolete_steps(run, step, keep_last)
    if not obsolete:
        return
    best = read_best(run)
    protected = {*kept_steps, last_healthy_step(run, step)}
    if best is not None:
        protected.add(best.step)
    for old_step in obsolete:
        folder = step_folder(run, old_step)
        # A checkpoint that cannot be read or renamed stays.
        with suppress(OSError, UserError):
            if old_step not in protected and manifest_digest(folder) not in kept_digests:
                _remove_checkpoint(folder, old_step)


def manifest_digest(folder: StoragePath) -> str:
    """Return an id that tells a checkpoint from any other, including a later one of the same step."""
    return describe_file(folder / MANIFEST).sha256


def manifest_digests_from(run: StoragePath, step: int) -> set[str]:
    """Return the `manifest_digest` of each Deepy checkpoint at or after `step`."""
    digests = set()
    for saved_step in saved_steps(run):
        folder = step_folder(run, saved_step)
        if saved_step >= step and (folder / MANIFEST).is_file():
            digests.add(manifest_digest(folder))
    return digests


def is_ancestor(earlier: Progress, later: Progress) -> bool:
    """Return whether training passed through `earlier` on its way to `later`.

    This is false for a checkpoint of another run, or of a branch that a rollback abandoned.
    """

    def segments_up_to_earlier(progress: Progress) -> list[str]:
        return [segment_id for start, segment_id in progress.stretches if start < earlier.step]

    return earlier.step <= later.step and segments_up_to_earlier(earlier) == segments_up_to_earlier(later)


def last_healthy_step(run: StoragePath, step: int) -> int | None:
    """Return the newest healthy checkpoint up to `step`. If there is none, return the newest that has not diverged."""
    newest = None
    fallback = None
    for saved_step, manifest in _manifests_newest_first(run, step):
        progress = manifest.progress
        newest = newest or progress
        if progress.diverged or not is_ancestor(progress, newest):
            continue
        if _is_healthy(progress):
            return saved_step
        if fallback is None:
            fallback = saved_step
    return fallback


def rollback_hint(run: StoragePath, step: int) -> str:
    """Return the advice for a run that has diverged by `step`."""
    healthy_step = last_healthy_step(run, step)
    if healthy_step is None:
        return "No checkpoint is from before that. Start again in a new `save`, with a lower learning rate."
    folder = step_folder(run, healthy_step)
    return f"The last healthy checkpoint is {folder}. To go on from there, add: --set iteration={healthy_step}"


def read_best(run: StoragePath) -> BestRecord | None:
    """Read the run's `best.json`, or return None if it has none."""
    path = run / BEST_FILE
    if not path.is_file():
        return None
    content = read_json(fetch_file(path))
    if content.get("version") != _BEST_VERSION:
        raise UserError(f"{path} has format {content.get('version')!r}. Upgrade Deepy to read it.")
    try:
        return BestRecord.model_validate(content)
    except ValidationError:
        raise UserError(f"{path} is damaged. Remove it, and the run keeps its best checkpoint from now on.") from None


def write_best(run: StoragePath, best: BestRecord) -> None:
    write_atomically(run / BEST_FILE, best.model_dump_json().encode())


def best_folder(run: StoragePath, best: BestRecord) -> StoragePath:
    """Return the folder of the best checkpoint. After a rollback, it may have been set aside as `.replaced<k>`."""
    usual = step_folder(run, best.step)
    replaced = [run / name for name in list_folder(run) if name.startswith(f"{usual.name}.replaced")]
    for folder in [usual, *replaced]:
        with suppress(UnreadableCheckpointError):
            if read_manifest(folder).progress.stretch == best.stretch:
                return folder
    return usual


def resolve_best_alias(path: StoragePath) -> StoragePath:
    """Resolve `<run>/best` to the run's best checkpoint, unless such a folder exists. Other paths are unchanged."""
    if path.name != "best" or list_folder(path):
        return path
    best = read_best(path.parent)
    if best is None:
        return path
    return best_folder(path.parent, best)


def remove_from_bucket(folder: BucketPath) -> None:
    """Delete a checkpoint in a bucket. Its marker hides it until the last file is gone."""
    begin_bucket_rewrite(folder)
    incomplete_marker(folder).unlink()


def begin_bucket_rewrite(folder: BucketPath) -> None:
    """Mark a checkpoint in a bucket as incomplete, and delete its files. The caller removes the marker."""
    incomplete_marker(folder).touch()
    # The manifest goes first, for a reader that names this folder directly and so never sees the marker.
    for name in sorted(folder.files(), key=lambda name: name != MANIFEST):
        (folder / name).unlink()


def _obsolete_steps(run: StoragePath, step: int, keep_last: int | None) -> list[int]:
    obsolete = []
    newest = None
    num_kept = 0
    for saved_step, manifest in _manifests_newest_first(run, step):
        progress = manifest.progress
        newest = newest or progress
        if progress.temporary:
            if saved_step < step:
                obsolete.append(saved_step)
        elif keep_last is None:
            if saved_step < step and _is_healthy(progress):
                break  # saving this one already deleted the autosaves before it
        elif num_kept < keep_last and is_ancestor(progress, newest):
            num_kept += 1
        elif saved_step not in (manifest.config.get("extra_save_iters") or ()):
            obsolete.append(saved_step)
    return obsolete


def _remove_checkpoint(folder: StoragePath, step: int) -> None:
    if isinstance(folder, BucketPath):
        remove_from_bucket(folder)
        return
    # Rename first, so that a kill never leaves half a checkpoint under a checkpoint's name.
    hidden = folder.rename(folder.with_name(f"{UNFINISHED_PREFIX}pruned-{step}"))
    shutil.rmtree(hidden, ignore_errors=True)


def _is_healthy(progress: Progress) -> bool:
    return not (progress.diverged or progress.risen)


def _manifests_newest_first(run: StoragePath, step: int) -> Iterator[tuple[int, Manifest]]:
    """Yield the step and manifest of each readable Deepy checkpoint up to `step`."""
    for saved_step in reversed(saved_steps(run)):
        if saved_step > step:
            continue
        try:
            manifest = read_manifest(step_folder(run, saved_step))
        except UnreadableCheckpointError:
            continue
        yield saved_step, manifest

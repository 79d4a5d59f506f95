"""Which of a run's checkpoints are deleted, and which must be spared."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress

from megatron.checkpoint import writer
from megatron.checkpoint.best import BestRecord, read_best
from megatron.checkpoint.folders import UNFINISHED_PREFIX, saved_steps, step_folder
from megatron.checkpoint.manifest import MANIFEST, Manifest, UnreadableCheckpointError, describe_file, read_manifest
from megatron.checkpoint.stored import Progress
from megatron.messages import UserError
from megatron.storage.bucket import BucketPath, StoragePath, list_folder


def prune(
    run: StoragePath, step: int, keep_last: int | None, kept_steps: Collection[int], kept_marks: Collection[str]
) -> None:
    """Once `step` is saved: the temporary checkpoints before it, and all others but the last `keep_last`.

    Only Deepy's own checkpoints are deleted, and none from after `step`.
    """
    outdated = list(_outdated_steps(run, step, keep_last))
    if not outdated:
        return
    best = read_best(run)
    spared = {*kept_steps, last_healthy_step(run, step), best and best.step}
    for old in outdated:
        folder = step_folder(run, old)
        # One that cannot be read or renamed stays.
        with suppress(OSError, UserError):
            if not (old in spared or manifest_digest(folder) in kept_marks):
                _remove(folder, old)


def _outdated_steps(run: StoragePath, step: int, keep_last: int | None) -> Iterator[int]:
    newest = None
    counted = 0
    for old, manifest in _newest_first(run, step):
        progress = manifest.progress
        newest = newest or progress
        if progress.temporary:
            if old < step:
                yield old
        elif keep_last is None:
            if old < step and _is_sound(progress):
                return  # its own save deleted the temporary ones before it
        elif counted < keep_last and is_ancestor(progress, newest):
            counted += 1
        elif old not in (manifest.config.get("extra_save_iters") or ()):
            yield old


def _remove(folder: StoragePath, step: int) -> None:
    if isinstance(folder, BucketPath):
        writer.remove_from_bucket(folder)
    else:
        # Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
        shutil.rmtree(folder.rename(folder.with_name(f"{UNFINISHED_PREFIX}pruned-{step}")), ignore_errors=True)


def manifest_digest(folder: StoragePath) -> str:
    """Names a checkpoint, in a way that tells it from a later one of the same step."""
    return describe_file(folder / MANIFEST).sha256


def manifest_digests_from(run: StoragePath, step: int) -> set[str]:
    return {manifest_digest(step_folder(run, later)) for later in _own_steps(run) if later >= step}


def is_ancestor(earlier: Progress, later: Progress) -> bool:
    """False for a checkpoint of a stretch that the run went back from, or of another run."""

    def before_it(progress: Progress) -> list[str]:
        return [name for start, name in progress.stretches if start < earlier.step]

    return earlier.step <= later.step and before_it(earlier) == before_it(later)


def best_folder(run: StoragePath, best: BestRecord) -> StoragePath:
    """A run that went back may have saved the same step again, and set the best one aside."""
    usual = step_folder(run, best.step)
    set_aside = [run / name for name in list_folder(run) if name.startswith(f"{usual.name}.replaced")]
    for folder in [usual, *set_aside]:
        with suppress(UnreadableCheckpointError):
            if read_manifest(folder).progress.stretch == best.stretch:
                return folder
    return usual


def last_healthy_step(run: StoragePath, step: int) -> int | None:
    """The newest checkpoint, up to `step`, from before the loss rose. Or else the newest that has not diverged."""
    newest = None
    fallback = None
    for old, manifest in _newest_first(run, step):
        progress = manifest.progress
        newest = newest or progress
        if progress.diverged or not is_ancestor(progress, newest):
            continue
        if _is_sound(progress):
            return old
        if fallback is None:
            fallback = old
    return fallback


def _is_sound(progress: Progress) -> bool:
    return not (progress.diverged or progress.risen)


def rollback_hint(run: StoragePath, step: int) -> str:
    """The remedy for a run that has diverged by `step`."""
    if (sound := last_healthy_step(run, step)) is None:
        return "No checkpoint is from before that. Start again in a new `save`, with a lower learning rate."
    return (
        f"The last healthy checkpoint is {step_folder(run, sound)}. To go on from there, add: --set iteration={sound}"
    )


def _own_steps(run: StoragePath) -> list[int]:
    return [step for step in saved_steps(run) if (step_folder(run, step) / MANIFEST).is_file()]


def _newest_first(run: StoragePath, step: int) -> Iterator[tuple[int, Manifest]]:
    """Deepy's readable checkpoints up to `step`."""
    for old in reversed(saved_steps(run)):
        if old <= step:
            with suppress(UnreadableCheckpointError):
                yield old, read_manifest(step_folder(run, old))

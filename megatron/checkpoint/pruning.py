"""Which of a run's checkpoints `keep_last_n_checkpoints` deletes, and which it must spare."""

import shutil
from collections.abc import Collection
from contextlib import suppress

from megatron.checkpoint import uploading
from megatron.checkpoint.best import read_best
from megatron.checkpoint.folders import UNFINISHED, saved_steps, step_folder
from megatron.checkpoint.manifest import MANIFEST, UnreadableError, describe_file, read_manifest
from megatron.messages import UserError
from megatron.storage.place import BucketPath, Place


def prune(run: Place, step: int, keep_last: int, kept_steps: Collection[int], kept_marks: Collection[str]) -> None:
    """Only Deepy's own checkpoints, and none from after `step`."""
    best = read_best(run)
    spared = {*kept_steps, last_sound_step(run, step), best and best.step}
    for old in [old for old in _own_steps(run) if old <= step][:-keep_last]:
        folder = step_folder(run, old)
        # One that cannot be read or renamed stays.
        with suppress(OSError, UserError):
            if not (old in spared or _mark(folder) in kept_marks or _was_saved_as_extra(folder, old)):
                _remove(folder, old)


def _remove(folder: Place, step: int) -> None:
    if isinstance(folder, BucketPath):
        uploading.remove(folder)
    else:
        # Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name.
        shutil.rmtree(folder.rename(folder.with_name(f"{UNFINISHED}pruned-{step}")), ignore_errors=True)


def marks_from(run: Place, step: int) -> set[str]:
    """Names the checkpoints from `step` on, in a way that tells each from a later one of the same step."""
    return {_mark(step_folder(run, later)) for later in _own_steps(run) if later >= step}


def last_sound_step(run: Place, step: int) -> int | None:
    """The newest checkpoint, up to `step`, whose weights have not diverged."""
    for old in reversed([old for old in _own_steps(run) if old <= step]):
        with suppress(UnreadableError):
            if not read_manifest(step_folder(run, old)).progress.diverged:
                return old
    return None


def offer_sound(run: Place, step: int) -> str:
    """The remedy for a run that has diverged by `step`."""
    if (sound := last_sound_step(run, step)) is None:
        return "No checkpoint is from before that. Start again in a new `save`, with a lower learning rate."
    return f"The last sound checkpoint is {step_folder(run, sound)}. To go on from there, add: --set iteration={sound}"


def _own_steps(run: Place) -> list[int]:
    return [step for step in saved_steps(run) if (step_folder(run, step) / MANIFEST).is_file()]


def _mark(folder: Place) -> str:
    return describe_file(folder / MANIFEST).sha256


def _was_saved_as_extra(folder: Place, step: int) -> bool:
    return step in (read_manifest(folder).config.get("extra_save_iters") or ())

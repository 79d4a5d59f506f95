"""A run's folder: `global_step<n>` folders and a `latest` file. Deepy and GPT-NeoX lay it out alike."""

import re
from typing import TypeVar, cast

from megatron.messages import UserError, notice
from megatron.storage.bucket import BucketPath, StoragePath, list_folder

LATEST = "latest"
UNFINISHED_PREFIX = ".unfinished-"
INCOMPLETE_SUFFIX = ".incomplete"
"""In a bucket, a folder does not count while a file with this ending stands beside it."""
_STEP_FOLDER = re.compile(r"global_step(\d+)")
_SET_ASIDE = re.compile(r"global_step(\d+)(\.replaced\d+)?")
_Run = TypeVar("_Run", bound=StoragePath)


def step_folder(run: _Run, step: int) -> _Run:
    return cast(_Run, run / f"global_step{step}")


def saved_steps(run: StoragePath) -> list[int]:
    return _steps_of(_whole_folders(run))


def _steps_of(folders: set[str]) -> list[int]:
    return sorted(int(match[1]) for match in map(_STEP_FOLDER.fullmatch, folders) if match)


def _whole_folders(run: StoragePath) -> set[str]:
    names = set(list_folder(run))
    whole = {name for name in names if _SET_ASIDE.fullmatch(name) and name + INCOMPLETE_SUFFIX not in names}
    return whole if isinstance(run, BucketPath) else {name for name in whole if (run / name).is_dir()}


def read_latest(run: StoragePath) -> str | None:
    return (run / LATEST).read_bytes().decode("utf-8-sig", "replace").strip() if (run / LATEST).is_file() else None


def find_step_folder(run: _Run, iteration: int | None = None) -> _Run | None:
    """The folder of `iteration`, or else the one that `latest` names. None if the run has no checkpoint."""
    # Read before the listing, so that a save in between cannot make it name a folder that was not listed.
    name = read_latest(run) if iteration is None else None
    steps = _steps_of(folders := _whole_folders(run))
    if name is not None:
        if name not in folders:
            remedy = f"Set iteration: {steps[-1]} to use the newest one." if steps else "Remove it to start afresh."
            raise UserError(f"{run / LATEST} names {name[:60]!r}, which is not a checkpoint there. {remedy}")
        return cast(_Run, run / name)
    if not steps:
        return None
    if iteration is not None and iteration not in steps:
        raise UserError(f"{run} has no checkpoint of step {iteration}. It has steps {', '.join(map(str, steps))}.")
    if iteration is None and len(steps) > 1:
        notice(f"{run} has no `{LATEST}` file, so its highest step is used: {steps[-1]}. `iteration` picks another.")
    return step_folder(run, steps[-1] if iteration is None else iteration)


def steps_up_to_latest(run: StoragePath) -> list[int]:
    """Later ones are left from before the run went back."""
    latest = (folder := find_step_folder(run)) and _SET_ASIDE.fullmatch(folder.name)
    return [step for step in saved_steps(run) if latest and step <= int(latest[1])]


def offer_previous(folder: StoragePath) -> str:
    """The remedy for a checkpoint that cannot be read."""
    match = _STEP_FOLDER.fullmatch(folder.name)
    earlier = [step for step in saved_steps(folder.parent) if match and step < int(match[1])]
    if not earlier:
        return "There is no earlier checkpoint beside it. Restore it from a copy."
    previous = step_folder(folder.parent, earlier[-1])
    return f"The previous checkpoint is {previous}. To go on from there, add: --set iteration={earlier[-1]}"

"""A run's folder: `global_step<n>` folders and a `latest` file. Deepy and GPT-NeoX lay it out alike."""

import re
from pathlib import Path

from megatron.messages import UserError, notice

LATEST = "latest"
UNFINISHED = ".unfinished-"
_STEP_FOLDER = re.compile(r"global_step(\d+)")


def step_folder(run: Path, step: int) -> Path:
    return run / f"global_step{step}"


def saved_steps(run: Path) -> list[int]:
    names = (path.name for path in run.iterdir() if path.is_dir()) if run.is_dir() else ()
    return sorted(int(match[1]) for match in map(_STEP_FOLDER.fullmatch, names) if match)


def find_step_folder(run: Path, iteration: int | None = None) -> Path | None:
    """The folder of `iteration`, or else the one that `latest` names. None if the run has no checkpoint."""
    steps = saved_steps(run)
    if iteration is None and (run / LATEST).is_file():
        name = (run / LATEST).read_text("utf-8-sig", "replace").strip()
        match = _STEP_FOLDER.fullmatch(name)
        if match is None or int(match[1]) not in steps:
            remedy = f"Set iteration: {steps[-1]} to use the newest one." if steps else "Remove it to start afresh."
            raise UserError(f"{run / LATEST} names {name[:60]!r}, which is not a checkpoint there. {remedy}")
        return run / name
    if not steps:
        return None
    if iteration is not None and iteration not in steps:
        raise UserError(f"{run} has no checkpoint of step {iteration}. It has steps {', '.join(map(str, steps))}.")
    if iteration is None and len(steps) > 1:
        notice(f"{run} has no `{LATEST}` file, so its highest step is used: {steps[-1]}. `iteration` picks another.")
    return step_folder(run, steps[-1] if iteration is None else iteration)


def steps_up_to_latest(run: Path) -> list[int]:
    """Later ones are left from before the run went back."""
    latest = find_step_folder(run)
    return [step for step in saved_steps(run) if latest and step <= int(latest.name.removeprefix("global_step"))]


def offer_previous(folder: Path) -> str:
    """The remedy for a checkpoint that cannot be read."""
    match = _STEP_FOLDER.fullmatch(folder.name)
    earlier = [step for step in saved_steps(folder.parent) if match and step < int(match[1])]
    if not earlier:
        return "There is no earlier checkpoint beside it. Restore it from a copy."
    previous = step_folder(folder.parent, earlier[-1])
    return f"The previous checkpoint is {previous}. To go on from there, add: --set iteration={earlier[-1]}"

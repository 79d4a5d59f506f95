"""Finds and loads the tasks of lm-evaluation-harness."""

import fnmatch
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from megatron.config.report import suggestion
from megatron.messages import UserError


def load_tasks(
    names: Sequence[str], folders: Sequence[str], metadata: Mapping[str, Any]
) -> tuple[TaskManager, list[Any]]:
    """A name is a task, group or tag, a pattern of those, or a task's YAML file. `folders` hold more tasks.

    `metadata` goes to the tasks that make their own data.
    """
    for folder in folders:
        if not Path(folder).is_dir():
            raise UserError(f"--include_path {folder} is not a folder.")
    manager = TaskManager(include_path=list(folders), include_defaults=False, metadata=dict(metadata))
    # Indexing the harness's own thousands of tasks takes a while, so it is done only where they may be meant.
    if not all(name in manager.all_subtasks or _is_file(name) for name in names):
        manager = TaskManager(include_path=list(folders), metadata=dict(metadata))
    found = list(dict.fromkeys(match for name in names for match in _matches(name, manager)))
    try:
        loaded = manager.load(found)
    except Exception as error:  # a task's file, its code and its dataset can each raise anything
        reason = (str(error).strip() or "no reason given").splitlines()[0]
        raise UserError(
            f"lm-evaluation-harness could not load {', '.join(names)}: {type(error).__name__}: {reason}\n"
            "Check the task's YAML file, and that its dataset is there or can be downloaded."
        ) from None
    if unsafe := [name for name, task in loaded["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
        raise UserError(f"{unsafe[0]} runs code that the model writes. Export the model, and run lm-eval in a sandbox.")
    members = {member for children in loaded["group_map"].values() for member in children}
    return manager, [item for name, item in (loaded["groups"] | loaded["tasks"]).items() if name not in members]


def _is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) and Path(name).is_file()


def _matches(name: str, manager: TaskManager) -> list[str]:
    if matches := [name] if _is_file(name) else fnmatch.filter(manager.all_tasks, name):
        return matches
    raise UserError(
        f"there is no task {name!r}.{suggestion(name, manager.all_tasks)}\n"
        "`lm-eval ls tasks` lists the harness's own. --include_path adds a folder of valid .yaml task files."
    )


def named_scores(results: Mapping[str, Any]) -> tuple[dict[str, float], list[str]]:
    """The harness's results as `eval/<task>/<metric>`, and those of the names of which more is better."""
    scores, rising = {}, []
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, comma, answer_filter = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, Real):
                name = f"eval/{task}/{metric}" + f"/{answer_filter}" * (answer_filter != "none")
                scores[name] = float(value)
                rising += [name] * bool(results["higher_is_better"].get(task, {}).get(metric))
    return scores, rising

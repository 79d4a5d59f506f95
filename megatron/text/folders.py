"""The files below a folder or a glob, with every folder visited once however links lead to it."""

import glob
import json
import os
import re
from collections import deque
from pathlib import Path

from megatron.messages import UserError, notice
from megatron.text.file_names import split_by_name

# The folders of a run, of scores and of a map, by names that they all have. The last two repeat their input.
_OUTPUTS = (("run.json", "metrics.jsonl"), ("run.json", "latest"), ("_scores.json",), ("report.md", "map.png", "site"))


def files_below(root: str, split: str = "train") -> list[str]:
    """Sorted by path. Of a folder that `datasets` saved, only the files that hold the rows of `split`."""
    files: list[str] = []
    settled: list[Path] = []
    for folder in sorted(_folders_below(root)):
        if any(Path(folder).is_relative_to(above) for above in settled):
            continue
        if (saved := _saved_dataset(folder, split)) is not None:
            files += saved
            settled.append(Path(folder))
        else:
            files += [path for path in _entries(folder) if not os.path.isdir(path)]
    return sorted(files)


def matches(pattern: str) -> list[str]:
    """As `glob`, whose own `**` follows a circle of links until the path is too long."""
    deep = re.fullmatch(r"(.*?/)??\*\*(?:/(.*))?", pattern, re.DOTALL)
    if deep is None:
        return sorted(glob.glob(pattern))
    roots = glob.glob(deep[1]) if deep[1] else [""]
    if not deep[2]:
        return sorted(root or "." for root in roots)
    folders = [folder for root in roots for folder in _folders_below(root)]
    return sorted({path for folder in folders for path in matches(os.path.join(glob.escape(folder), deep[2]))})


def is_output(folder: str) -> bool:
    """Whether another command has written this folder, which may lie among the data."""
    return any(all(os.path.exists(os.path.join(folder, name)) for name in names) for names in _OUTPUTS)


def _entries(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in sorted(os.listdir(folder or ".")) if not name.startswith(".")]
    except OSError as error:
        if os.path.basename(folder) == "lost+found":
            return []
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}. Allow that, or move it.") from None


def _folders_below(root: str) -> list[str]:
    # A link to a folder above would lead back here, and bring in all the neighbours.
    seen = set(map(str, Path(os.path.realpath(root)).parents))
    waiting, found, repeated = deque([root]), [], []
    while waiting:
        folder = waiting.popleft()
        if (real := os.path.realpath(folder)) in seen:
            repeated.append(folder)
            continue
        seen.add(real)
        found.append(folder)
        for path in filter(os.path.isdir, _entries(folder)):  # links wait, so that a folder keeps its own name
            if is_output(path):
                continue
            waiting.append(path) if os.path.islink(path) else waiting.appendleft(path)
    if repeated:
        notice(f"links that would repeat a folder are not followed: {', '.join(repeated[:5])}")
    return found


def _saved_dataset(folder: str, wanted: str) -> list[str] | None:
    """The data files of a folder that `save_to_disk` wrote. The results of `map` are cached beside them."""
    if splits := _listed(folder, "dataset_dict.json", "splits"):
        if "train" not in splits and len(splits) > 1:
            raise UserError(
                f"{folder} has the splits {', '.join(map(str, splits))}, and none is called train.\n"
                f"Name the one to read, as in {os.path.join(folder, str(splits[0]))}."
            )
        chosen = "train" if "train" in splits else os.path.basename(str(splits[0]))
        if wanted != "train":
            held_out = [name for name in map(str, splits) if split_by_name(name) in ("valid", "test")]
            held_out.sort(key=lambda name: split_by_name(name) != wanted)
            chosen = os.path.basename(held_out[0]) if held_out else chosen
        elif others := [os.path.join(folder, str(split)) for split in splits if split != chosen]:
            notice(f"of {folder} only the split train is read. To read another, name it: {', '.join(others[:5])}")
        folder = os.path.join(folder, chosen)
    names = [entry.get("filename") for entry in _listed(folder, "state.json", "_data_files") if isinstance(entry, dict)]
    if splits and not names:
        raise UserError(f"{folder} has no state.json that lists its data. Save or copy the dataset again.")
    files = [os.path.join(folder, os.path.basename(str(name))) for name in names]
    others = [path for path in _entries(folder) if path not in files] if files else []
    if others := [path for path in others if os.path.basename(path) not in ("state.json", "dataset_info.json")]:
        notice(
            f"{len(others)} of the files in {folder} are not listed in its state.json, and are left out: {others[0]}"
        )
    return files or None


def _listed(folder: str, file: str, key: str) -> list:
    """Nothing if the file is absent, or is another program's."""
    path = Path(folder, file)
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}\nSave or copy the dataset again, or name its files.") from None
    return content[key] if isinstance(content, dict) and isinstance(content.get(key), list) else []

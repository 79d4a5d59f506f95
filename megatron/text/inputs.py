"""From what the user typed to a list of files, each with documents of its own."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from megatron.data.indexed import DESCRIPTION_END
from megatron.data.position import FORMAT_VERSION
from megatron.messages import UserError, notice
from megatron.paths import local_name
from megatron.text.file_names import (
    COMPRESSED,
    FORMAT_OF_EXTENSION,
    compression_suffix,
    extension,
    files_of_split,
    stem,
)
from megatron.text.folders import files_below, is_output, matches
from megatron.text.streams import HEAD_BYTES, decompress, explaining_failures

STANDARD_INPUT = "-"
HUB_PREFIX = "hf:"

FORMATS = ("text", "json", "csv", "tsv", "parquet", "arrow")
# What lies beside the data in a downloaded or saved dataset.
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_MAP_CACHE = re.compile(r"cache-\w+\.arrow")  # the rows of a `datasets` folder again, after `map` or `filter`
_SPLIT_V1 = re.compile(r"(?<![a-z])(?:(train)|test|validation|valid|val|dev|eval)(?![a-z])(-\d{5}-of-\d{5}[^./]*)?")


def find_inputs(names: Sequence[str], split: str = "train", version: int = FORMAT_VERSION) -> list[str]:
    """Expand comma-separated lists, folders and globs. Each folder and glob gives the files of `split`, sorted.

    A file is read once, by however many ways it is reached. Only a name that is given again is read again.
    `version` is a run's `Source.version`.
    """
    parts = separate(names)
    if not parts:
        raise UserError("No input is named.")
    expanded = {part: _expand(part, split, version) for part in dict.fromkeys(parts)}
    owners = {file: part for part, files in reversed(expanded.items()) for file in files}
    kept = _without_repeats(list(dict.fromkeys(file for files in expanded.values() for file in files)))
    if again := [part for part, times in Counter(parts).items() if times > 1]:
        notice(f"{again[0]} is named more than once, and is read each time.")
    return [file for part in parts for file in expanded[part] if file in kept and owners[file] == part]


def separate(names: Sequence[str]) -> list[str]:
    parts = [part for name in names for part in ([name] if os.path.exists(name) else name.split(","))]
    return [part if os.path.exists(part) else part.strip() for part in parts if part.strip()]


def refuse_splits_from_shell(names: Sequence[str], files: list[str]) -> None:
    """A shell turns `data/*` into names in sorted order, and those may as well have been typed."""
    names = list(names)
    by_letters = sorted(names, key=lambda name: re.sub(r"[\W_]", "", name).lower())  # as most locales sort
    if len(names) < 2 or not all(map(os.path.exists, names)) or names not in (sorted(names), by_letters):
        return
    if os.path.commonpath(map(os.path.abspath, names)) == os.path.abspath(names[0]):
        return  # a folder and files in it, which no glob gives
    root = os.path.commonpath([os.path.dirname(os.path.abspath(name)) for name in names])
    training = set(files_of_split(files, root, "train"))
    if held_out := [file for file in files if file not in training]:
        raise UserError(
            f"{held_out[0]} is named as held-out data, and would be read together with {min(training)}.\n"
            "Leave it out, or put a glob in quotes, which does that. To read all, join their names with commas."
        )


def _expand(name: str, split: str, version: int) -> list[str]:
    if name == STANDARD_INPUT or name.startswith(HUB_PREFIX):
        return [name]
    path = local_name(name)
    found = [path] if os.path.exists(path) else [match for match in matches(path) if not is_output(match)]
    if not found:
        raise UserError(f"The input {name} does not exist. Relative paths start at {Path.cwd()}.")
    files = []
    for match in found:
        files += _files_in(match, split, version) if os.path.isdir(match) else [match]
    files = [file for file in dict.fromkeys(files) if not file.endswith(DESCRIPTION_END)]
    if version == 1 or files == [path]:
        return files
    root = path if os.path.exists(path) else os.path.dirname(re.split(r"[*?[]", path)[0])
    own = files_of_split(files, root, split)
    if (others := sorted(set(files) - set(own))) and split == "train":
        notice(f"{len(others):,} held-out files of {name} are not read: {', '.join(others[:5])}. To read one, name it.")
    return own


def _files_in(folder: str, split: str, version: int) -> list[str]:
    files = files_below(folder, "train" if version == 1 else split)
    data = [f for f in files if extension(f) in FORMAT_OF_EXTENSION or f.lower().endswith(COMPRESSED)]
    data = [f for f in data if not _NOT_DATA.fullmatch(os.path.basename(f))]
    if not data:
        raise UserError(
            f"The folder {folder} has no file that ends in {', '.join(FORMAT_OF_EXTENSION)}.\n"
            f"To read other files, name them with a glob, such as '{os.path.join(folder, '*')}'."
        )
    if others := sorted(set(files) - set(data)):
        notice(f"{len(others)} of the files in {folder} are not taken for data: {', '.join(others[:5])}")
    return _without_held_out_v1(data, folder) if version == 1 else data


def _without_held_out_v1(files: list[str], folder: str) -> list[str]:
    """Version 1 leaves out only the shards that `datasets` names, beside those of `train`."""
    names = {file: os.path.relpath(file, folder).lower() for file in files}
    training = {file for file, name in names.items() if any(word for word, _ in _SPLIT_V1.findall(name))}
    shapes = {_SPLIT_V1.sub("*", names[file]) for file in training}
    held_out = {file for file, name in names.items() if file not in training and _SPLIT_V1.sub("*", name) in shapes}
    shards = {f for f in held_out if f.endswith(".arrow") or re.search(r"-\d{5}-of-\d{5}", os.path.basename(f))}
    return [file for file in files if file not in shards]


def _without_repeats(files: list[str]) -> set[str]:
    """Less links to the same file, compressed copies, and what `datasets` has cached."""
    by_identity: dict[object, str] = {}
    by_stem: dict[str, list[str]] = {}
    with_rows = {os.path.dirname(file) for file in files if file.endswith(".arrow") and not _is_map_cache(file)}
    repeats: dict[str, str] = {}
    for file in sorted(
        filter(os.path.isfile, files), key=lambda file: (os.path.islink(file), len(compression_suffix(file)))
    ):
        status = os.stat(file)  # some network file systems number no file
        first = by_identity.setdefault((status.st_dev, status.st_ino or os.path.realpath(file)), file)
        namesakes = by_stem.setdefault(os.path.abspath(stem(file)), [])
        if first != file:
            repeats[file] = first
        elif _is_map_cache(file) and os.path.dirname(file) in with_rows:
            repeats[file] = "the rows beside it"
        elif twin := next((other for other in namesakes if _same_content(file, other)), None):
            repeats[file] = twin
        else:
            namesakes.append(file)
    if repeats:
        shown = "; ".join(f"{file} repeats {first}" for file, first in list(repeats.items())[:3])
        notice(f"{len(repeats):,} of the input files are left out: {shown}.")
    return set(files) - set(repeats)


def _is_map_cache(file: str) -> bool:
    return _MAP_CACHE.fullmatch(os.path.basename(file)) is not None


def _same_content(first: str, second: str) -> bool:
    if extension(first) != extension(second):
        return False
    with explaining_failures(f"{first} or {second}"), open(first, "rb") as one, open(second, "rb") as other:
        streams = decompress(first, one)[1], decompress(second, other)[1]
        while (block := streams[0].read(HEAD_BYTES)) == streams[1].read(HEAD_BYTES):
            if not block:
                return True
    return False

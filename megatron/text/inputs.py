"""From what the user typed to a list of files, each with documents of its own."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from megatron.config.paths import local_name
from megatron.data.indexed import DESCRIPTION_END
from megatron.messages import UserError, notice
from megatron.text.folders import files_below, matches
from megatron.text.streams import HEAD_BYTES, decompress, explaining_failures

STANDARD_INPUT = "-"
HUB_PREFIX = "hf:"

FORMATS = ("text", "json", "csv", "tsv", "parquet", "arrow")
_BY_EXTENSION = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_COMPRESSED = (".gz", ".zst", ".zstd", ".bz2", ".xz")
# What lies beside the data in a downloaded or saved dataset.
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_MAP_CACHE = re.compile(r"cache-\w+\.arrow")  # the rows of a `datasets` folder again, after `map` or `filter`
_SPLIT = re.compile(r"(?<![a-z])(?:(train)|test|validation|valid|val|dev|eval)(?![a-z])(-\d{5}-of-\d{5}[^./]*)?")


def find_inputs(names: Sequence[str]) -> list[str]:
    """Expand comma-separated lists, folders and globs. Each folder and glob is taken in sorted order.

    A file is read once, by however many ways it is reached. Only a name that is given again is read again.
    """
    parts = [part for name in names for part in ([name] if os.path.exists(name) else name.split(","))]
    parts = [part if os.path.exists(part) else part.strip() for part in parts if part.strip()]
    if not parts:
        raise UserError("No input is named.")
    expanded = {part: _expand(part) for part in dict.fromkeys(parts)}
    owners = {file: part for part, files in reversed(expanded.items()) for file in files}
    kept = _without_repeats(list(dict.fromkeys(file for files in expanded.values() for file in files)))
    if again := [part for part, times in Counter(parts).items() if times > 1]:
        notice(f"{again[0]} is named more than once, and is read each time.")
    return [file for part in parts for file in expanded[part] if file in kept and owners[file] == part]


def _expand(name: str) -> list[str]:
    if name == STANDARD_INPUT or name.startswith(HUB_PREFIX):
        return [name]
    path = local_name(name)
    found = [path] if os.path.exists(path) else matches(path)
    if not found:
        raise UserError(f"The input {name} does not exist. Relative paths start at {Path.cwd()}.")
    _warn_of_held_out(_held_out(found, "."))
    files = (file for match in found for file in (_files_in(match) if os.path.isdir(match) else [match]))
    return [file for file in dict.fromkeys(files) if not file.endswith(DESCRIPTION_END)]


def _files_in(folder: str) -> list[str]:
    files = files_below(folder)
    data = [f for f in files if _extension(f) in _BY_EXTENSION or f.lower().endswith(_COMPRESSED)]
    data = [f for f in data if not _NOT_DATA.fullmatch(os.path.basename(f))]
    if not data:
        raise UserError(
            f"The folder {folder} has no file that ends in {', '.join(_BY_EXTENSION)}.\n"
            f"To read other files, name them with a glob, such as '{os.path.join(folder, '*')}'."
        )
    if others := sorted(set(files) - set(data)):
        notice(f"{len(others)} of the files in {folder} are not taken for data: {', '.join(others[:5])}")
    held_out = _held_out(data, folder)
    # Only the names that `datasets` gives its files say for certain that they are a split.
    certain = {f for f in held_out if f.endswith(".arrow") or re.search(r"-\d{5}-of-\d{5}", os.path.basename(f))}
    if certain:
        notice(f"of {folder} only the split train is read. To read another, name its files, such as {min(certain)}")
    _warn_of_held_out(held_out - certain)
    return [file for file in data if file not in certain]


def _warn_of_held_out(paths: set[str]) -> None:
    if paths:
        notice(f"warning: {min(paths)} is read together with the training data. To hold it out, name the other files.")


def _held_out(files: list[str], folder: str) -> set[str]:
    """The files named like another, but for `test` or `validation` in the place of `train`."""
    names = {file: os.path.relpath(file, folder).lower() for file in files}
    training = {file for file, name in names.items() if any(word for word, _ in _SPLIT.findall(name))}
    shapes = {_SPLIT.sub("*", names[file]) for file in training}
    return {file for file, name in names.items() if file not in training and _SPLIT.sub("*", name) in shapes}


def _without_repeats(files: list[str]) -> set[str]:
    """Less links to the same file, compressed copies, and what `datasets` has cached."""
    by_identity: dict[object, str] = {}
    by_stem: dict[str, list[str]] = {}
    with_rows = {os.path.dirname(file) for file in files if file.endswith(".arrow") and not _is_map_cache(file)}
    repeats: dict[str, str] = {}
    for file in sorted(filter(os.path.isfile, files), key=lambda file: (os.path.islink(file), len(_suffix(file)))):
        status = os.stat(file)  # some network file systems number no file
        first = by_identity.setdefault((status.st_dev, status.st_ino or os.path.realpath(file)), file)
        namesakes = by_stem.setdefault(_stem(file), [])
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
    if alike := next((namesakes for namesakes in by_stem.values() if len(namesakes) > 1), None):
        notice(f"warning: {alike[0]} and {alike[1]} are both read. If they hold the same documents, name only one.")
    return set(files) - set(repeats)


def _is_map_cache(file: str) -> bool:
    return _MAP_CACHE.fullmatch(os.path.basename(file)) is not None


def _stem(file: str) -> str:
    """The path less its compression and format. Any other ending, such as a shard's number, is part of the name."""
    path = os.path.abspath(_uncompressed(file))
    return os.path.splitext(path)[0] if format_by_name(file) else path


def _same_content(first: str, second: str) -> bool:
    if _extension(first) != _extension(second):
        return False
    with explaining_failures(f"{first} or {second}"), open(first, "rb") as one, open(second, "rb") as other:
        streams = decompress(first, one)[1], decompress(second, other)[1]
        while (block := streams[0].read(HEAD_BYTES)) == streams[1].read(HEAD_BYTES):
            if not block:
                return True
    return False


def _suffix(name: str) -> str:
    """That of the compression, if any."""
    return next((suffix for suffix in _COMPRESSED if name.lower().endswith(suffix)), "")


def _uncompressed(name: str) -> str:
    return name[: len(name) - len(_suffix(name))]


def _extension(name: str) -> str:
    return Path(_uncompressed(name).lower()).suffix


def format_by_name(name: str) -> str | None:
    return _BY_EXTENSION.get(_extension(name))

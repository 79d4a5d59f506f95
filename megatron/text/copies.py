"""Finds input files that hold the same records in another format, such as `a.jsonl` and `a.parquet`."""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from megatron.messages import UserError, notice
from megatron.text.file_names import FORMAT_OF_EXTENSION, SHARD, format_by_name, stem
from megatron.text.records import BadRecord, Record, fold

Read = Callable[[list[str]], Iterable[Record | BadRecord]]

# A download often keeps each format in a folder of its own.
_FORMAT_FOLDERS = {"data", "raw", *(ending[1:] for ending in FORMAT_OF_EXTENSION)}


class _Content(NamedTuple):
    """Of one file, or of all shards of one."""

    files: list[str]
    records: np.ndarray
    """The distinct hashes of the records."""
    text: bytes
    """A hash of all text, however it is divided into records."""


def without_copies(files: list[str], read: Read, fields: Sequence[str], named: Collection[str]) -> list[str]:
    """Only files of one name are compared. `named` are those that the user has named one by one."""
    namesakes: dict[tuple[str, ...], dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for file in dict.fromkeys(files):
        if format_by_name(file) and os.path.isfile(file):
            folder, name = os.path.split(os.path.abspath(file))
            key = (*(part for part in Path(folder).parts if part not in _FORMAT_FOLDERS), SHARD.sub("", stem(name)))
            namesakes[key][folder, name.removeprefix(stem(name)).lower()].append(file)
    copies: dict[str, str] = {}
    for versions in namesakes.values():
        if len({ending for _, ending in versions}) > 1:
            contents = (_content(group, read, fields) for group in versions.values())
            copies |= _copies([content for content in contents if content is not None], named)
    if copies:
        shown = "; ".join(f"{copy} repeats {first}" for copy, first in list(copies.items())[:3])
        notice(f"{len(copies):,} of the input files are left out: {shown}.")
    return [file for file in files if file not in copies]


def _copies(contents: list[_Content], named: Collection[str]) -> dict[str, str]:
    """Each file whose records another has too, and that one. Records win over plain text, and more over fewer."""
    kept: list[_Content] = []
    copies: dict[str, str] = {}
    for content in sorted(contents, key=lambda one: (format_by_name(one.files[0]) == "text", -len(one.records))):
        for other in kept:
            shared = np.isin(content.records, other.records, assume_unique=True)
            if content.text == other.text or shared.all():
                copies |= dict.fromkeys(content.files, other.files[0])
                break
            if shared.mean() > 0.5 and not (content.files[0] in named and other.files[0] in named):
                raise UserError(
                    f"{content.files[0]} and {other.files[0]} share {shared.mean():.0%} of their records, and each has "
                    "some of its own.\nMove one away. To read both in full, name the files one by one."
                )
        else:
            kept.append(content)
    return copies


def _content(files: list[str], read: Read, fields: Sequence[str]) -> _Content | None:
    """None if the files cannot be read. The reading proper then says why."""
    hashes = array("Q")
    whole = xxhash.xxh3_128()
    wanted = set(map(fold, fields))
    try:
        for record in read(files):
            if isinstance(record, BadRecord):
                continue
            values = {fold(key): value for key, value in record.fields.items()}
            used = {key: values[key] for key in wanted & values.keys()} or values
            # Formats differ in their line ends, and in how they write numbers and missing values.
            text = "".join("".join(_leaves(used)).split()).encode(errors="backslashreplace")
            if text:
                hashes.append(xxhash.xxh3_64_intdigest(text))
                whole.update(text)
    except UserError:
        return None
    return _Content(files, np.unique(np.array(hashes, np.uint64)), whole.digest()) if hashes else None


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list):
        for entry in value:
            yield from _leaves(entry)
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif value is not None:
        yield str(value)

"""Finds input files that hold the same records in another format, such as `a.jsonl` and `a.parquet`.

Reads records from whatever files the user has.
"""

import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from megatron.messages import UserError, notice
from megatron.text import formats, inputs, records, streams
from megatron.text.inputs import FORMAT_OF_EXTENSION, SHARD, format_by_name, stem
from megatron.text.records import BadRecord, Record, fold_case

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
    wanted = set(map(fold_case, fields))
    try:
        for record in read(files):
            if isinstance(record, BadRecord):
                continue
            values = {fold_case(key): value for key, value in record.fields.items()}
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


Chunk = Iterable[Record | BadRecord]  # about a megabyte of records; can be pickled

_CHUNK_RECORDS = 4096
_HEAVY_CHARACTERS = records.CHUNK_CHARACTERS * 5 // 4


@dataclass(frozen=True)
class ReadOptions:
    text_split: str | None = None  # by default a text file is one record
    encoding: str | None = None
    format: str | None = None
    fields: tuple[str, ...] = ("text",)  # the fields that will be asked for; they mark a CSV's header
    other_fields: bool = True  # false allows a reader to leave out the rest
    quoting: str | None = None  # by default told from the file


def read_records(
    names: Sequence[str], options: ReadOptions | None = None, on_bad: Callable[[BadRecord], None] | None = None
) -> Iterator[Record]:
    """Every record of the named files, folders, globs and datasets, in order. Without `on_bad`, a bad one raises."""
    for chunk in Reader(names, options or ReadOptions()).chunks():
        for record in chunk:
            if isinstance(record, Record):
                yield record
            elif on_bad is None:
                raise record
            else:
                on_bad(record)


def is_heavy(chunk: Chunk) -> bool:
    """Whether a chunk has a record so long that tokenising it takes much more memory than usual."""
    if isinstance(chunk, formats.JsonLines):
        return len(chunk.text) > _HEAVY_CHARACTERS
    return (
        sum(records.total_length(record.fields) for record in chunk if isinstance(record, Record)) > _HEAVY_CHARACTERS
    )


def distinct_files(files: list[str], options: ReadOptions, named: Sequence[str] = ()) -> list[str]:
    """Less those that are copies in another format."""
    by_line = replace(options, text_split="line")  # so that no file is held in memory whole

    def read(some: list[str]) -> Iterator[Record | BadRecord]:
        for chunk in Reader.of_files(some, by_line).chunks():
            yield from chunk

    return without_copies(files, read, options.fields, named)


class Reader:
    def __init__(self, names: Sequence[str], options: ReadOptions) -> None:
        files = inputs.find_inputs(names)
        inputs.refuse_splits_from_shell(names, files)
        self._start(distinct_files(files, options, inputs.split_input_names(names)), options)

    @classmethod
    def of_files(cls, files: list[str], options: ReadOptions) -> "Reader":
        """A reader of exactly these."""
        reader = cls.__new__(cls)
        reader._start(files, options)
        return reader

    def of(self, files: list[str]) -> "Reader":
        """A reader of only these of its files."""
        return self.of_files(files, self._options)

    def _start(self, files: list[str], options: ReadOptions) -> None:
        self.files = files
        self.text_files: list[str] = []  # those met so far
        self.whole_text_files: list[str] = []  # those of them that became one record each
        self._options = options
        self._sizes = [os.path.getsize(file) if os.path.isfile(file) else None for file in self.files]
        self._total_bytes = 0 if None in self._sizes else sum(size or 0 for size in self._sizes)
        self._finished_bytes = 0
        self._open_file: BinaryIO | None = None

    def share_read(self) -> float | None:
        """None when the size of the input is unknown."""
        position = 0
        with suppress(OSError, ValueError):
            position = self._open_file.tell() if self._open_file else 0
        return min(1.0, (self._finished_bytes + position) / self._total_bytes) if self._total_bytes else None

    def chunks(self) -> Iterator[Chunk]:
        pending: list[Record | BadRecord] = []
        size = 0
        for item in self._items():
            if not isinstance(item, formats.JsonLines):
                try:
                    size += records.total_length(item.fields) if isinstance(item, Record) else 0
                except RecursionError:  # in a table. JSON was measured when it was parsed.
                    assert isinstance(item, Record)
                    item = item.error(records.too_deep())
                pending.append(item)
                if size < records.CHUNK_CHARACTERS and len(pending) < _CHUNK_RECORDS:
                    continue
            if pending:
                yield pending
                pending, size = [], 0
            if isinstance(item, formats.JsonLines):
                yield item
        if pending:
            yield pending

    def _items(self) -> Iterator[Record | BadRecord | formats.JsonLines]:
        for file, size in zip(self.files, self._sizes, strict=True):
            if file.startswith(inputs.HUB_PREFIX):
                yield from formats.read_hub_dataset(file)
                continue
            piped = file == inputs.STANDARD_INPUT
            name = "standard input" if piped else file
            with (
                streams.explaining_failures(name),
                nullcontext(sys.stdin.buffer) if piped else open(file, "rb") as self._open_file,
            ):
                yield from self._read(name, self._open_file)
            self._finished_bytes += size or 0

    def _read(self, name: str, stream: BinaryIO) -> Iterator[Record | BadRecord | formats.JsonLines]:
        options = self._options
        head, stream = streams.decompress(name, stream)
        kind = streams.format_by_signature(name, head) or options.format or format_by_name(name)
        if kind in ("parquet", "arrow"):
            yield from formats.read_table(stream, head, name, kind, () if options.other_fields else options.fields)
            return
        start, text = streams.decode(name, head, stream, options.encoding)
        if kind in ("csv", "tsv"):
            usual = "," if kind == "csv" else "\t"
            yield from formats.read_csv(text, start, name, options.fields, usual, options.quoting)
        elif kind == "json" or (kind is None and formats.looks_like_json(start)):
            read = formats.read_json_lines if formats.is_line_by_line(start) else formats.read_json_values
            yield from read(text, name)
        elif kind == "text" and not options.format and formats.looks_like_json(start):
            raise UserError(f"{name} is named as text but holds JSON. Say which it is: --format json or --format text.")
        else:
            bare_gzip = kind is None and name.lower().endswith(".gz")
            split = options.text_split or (formats.RAW_LINES if bare_gzip else "file")
            self.text_files.append(name)
            if split == "file":
                self.whole_text_files.append(name)
            yield from formats.read_text(text, name, split)

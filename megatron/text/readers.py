"""Reading records from any mix of files, folders, globs and Hugging Face datasets.

`read_records` yields one record at a time. `Reader.chunks` yields them in picklable chunks, for worker processes.
`inputs` finds the files, `streams` opens each one, and `formats` parses it.
"""

import os
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from megatron.messages import UserError
from megatron.text import formats, inputs, records, streams
from megatron.text.formats import JsonLines
from megatron.text.inputs import SHARD_NUMBER
from megatron.text.records import TOO_DEEP_MESSAGE, BadRecord, Record, fold_case, total_length
from megatron.text.streams import FORMAT_OF_EXTENSION, format_by_name, strip_extensions

Chunk = Iterable[Record | BadRecord]
"""About a megabyte of records. It can be pickled."""

_MAX_CHUNK_RECORDS = 4096
# A chunk ends with the record that fills it, so only a very long record takes it this far past the usual size.
_OVERSIZED_CHUNK_CHARACTERS = records.CHUNK_CHARACTERS * 5 // 4
# A download often keeps each format in its own folder.
_FORMAT_FOLDERS = {"data", "raw", *(extension[1:] for extension in FORMAT_OF_EXTENSION)}


@dataclass(frozen=True)
class ReadOptions:
    """How to parse the input files. An option that is None is detected, or has its default."""

    text_split: str | None = None
    """One of `formats.TEXT_SPLITS`. By default a plain text file is one record."""
    encoding: str | None = None
    format: str | None = None
    fields: tuple[str, ...] = ("text",)
    """The fields that the caller will read. They identify the header of a CSV file."""
    other_fields: bool = True
    """If False, a parser may leave out all other fields."""
    quoting: str | None = None


def read_records(
    names: Sequence[str], options: ReadOptions | None = None, on_bad: Callable[[BadRecord], None] | None = None
) -> Iterator[Record]:
    """Yield every record of the named inputs, in order. A bad record is passed to `on_bad`, or else raised."""
    for chunk in Reader(names, options or ReadOptions()).chunks():
        for record in chunk:
            if isinstance(record, Record):
                yield record
            elif on_bad is None:
                raise record
            else:
                on_bad(record)


class Reader:
    """Reads a list of files in order, and tracks how far it has come."""

    def __init__(self, names: Sequence[str], options: ReadOptions, *, expand: bool = True) -> None:
        """With `expand`, folders, globs and lists are expanded, and duplicate and held-out files are dropped."""
        if expand:
            files = inputs.find_inputs(names)
            inputs.validate_shell_glob(names, files)
            self.files = distinct_files(files, options, inputs.split_input_names(names))
        else:
            self.files = list(names)
        self.options = options
        self.text_files: list[str] = []
        """The plain text files that have been opened so far."""
        self.whole_text_files: list[str] = []
        """Those of `text_files` that were read as a single record."""

        self._sizes = [os.path.getsize(file) if os.path.isfile(file) else None for file in self.files]
        self._total_bytes = 0  # unknown if any input is a pipe or a hub dataset
        if None not in self._sizes:
            self._total_bytes = sum(filter(None, self._sizes))
        self._finished_bytes = 0
        self._open_file: BinaryIO | None = None

    @classmethod
    def of_files(cls, files: list[str], options: ReadOptions) -> "Reader":
        """Return a reader of exactly these files."""
        return cls(files, options, expand=False)

    def fraction_read(self) -> float | None:
        """Return the fraction of the input's bytes that has been read, or None if its size is unknown."""
        if not self._total_bytes:
            return None
        position = 0
        if self._open_file:
            with suppress(OSError, ValueError):  # it may be closed already
                position = self._open_file.tell()
        return min(1.0, (self._finished_bytes + position) / self._total_bytes)

    def chunks(self) -> Iterator[Chunk]:
        """Yield all records, in order, grouped into chunks."""
        pending: list[Record | BadRecord] = []
        num_characters = 0
        for item in self._read_files():
            if isinstance(item, JsonLines):  # this is a chunk already
                if pending:
                    yield pending
                    pending = []
                    num_characters = 0
                yield item
                continue
            if isinstance(item, Record):
                try:
                    num_characters += total_length(item.fields)
                except RecursionError:  # only in a table: JSON was checked when it was parsed
                    item = item.error(TOO_DEEP_MESSAGE)
            pending.append(item)
            if num_characters >= records.CHUNK_CHARACTERS or len(pending) >= _MAX_CHUNK_RECORDS:
                yield pending
                pending = []
                num_characters = 0
        if pending:
            yield pending

    def _read_files(self) -> Iterator[Record | BadRecord | JsonLines]:
        for file, size in zip(self.files, self._sizes, strict=True):
            if file.startswith(inputs.HUB_PREFIX):
                yield from formats.read_hub_dataset(file)
                continue
            is_stdin = file == inputs.STANDARD_INPUT
            name = "standard input" if is_stdin else file
            with (
                streams.explain_read_errors(name),
                nullcontext(sys.stdin.buffer) if is_stdin else open(file, "rb") as stream,
            ):
                self._open_file = stream
                yield from self._read_stream(name, stream)
            self._finished_bytes += size or 0

    def _read_stream(self, name: str, stream: BinaryIO) -> Iterator[Record | BadRecord | JsonLines]:
        """Parse one file. Magic bytes decide its format, or else the options, its name, and last its content."""
        options = self.options
        head, stream = streams.decompress(name, stream)
        kind = streams.format_by_signature(name, head) or options.format or format_by_name(name)
        if kind in ("parquet", "arrow"):
            columns = () if options.other_fields else options.fields
            yield from formats.read_table(stream, head, name, kind, columns)
            return

        start, text = streams.decode(name, head, stream, options.encoding)
        if kind in ("csv", "tsv"):
            delimiter = "," if kind == "csv" else "\t"
            yield from formats.read_csv(text, start, name, options.fields, delimiter, options.quoting)
        elif kind == "json" or (kind is None and formats.looks_like_json(start)):
            if formats.is_json_lines(start):
                yield from formats.read_json_lines(text, name)
            else:
                yield from formats.read_json_values(text, name)
        elif kind == "text" and not options.format and formats.looks_like_json(start):
            raise UserError(f"{name} is named as text but holds JSON. Say which it is: --format json or --format text.")
        else:
            is_bare_gzip = kind is None and name.lower().endswith(".gz")
            default_split = formats.RAW_LINES if is_bare_gzip else "file"
            split = options.text_split or default_split
            self.text_files.append(name)
            if split == "file":
                self.whole_text_files.append(name)
            yield from formats.read_text(text, name, split)


def is_oversized(chunk: Chunk) -> bool:
    """Return whether a chunk holds a record so long that tokenising it takes much more memory than usual."""
    if isinstance(chunk, JsonLines):
        num_characters = len(chunk.text)
    else:
        num_characters = sum(total_length(record.fields) for record in chunk if isinstance(record, Record))
    return num_characters > _OVERSIZED_CHUNK_CHARACTERS


def distinct_files(files: list[str], options: ReadOptions, named: Collection[str] = ()) -> list[str]:
    """Drop the files that hold another file's records in a different format, such as `a.parquet` beside `a.jsonl`.

    Only files with the same name are compared. Two files that overlap in part are an error, unless both are among
    `named`, the names that the user gave.
    """
    # dataset name -> (folder, extensions) -> the shards of that version
    datasets: dict[tuple[str, ...], dict[tuple[str, str], list[str]]] = defaultdict(lambda: defaultdict(list))
    for file in dict.fromkeys(files):
        if format_by_name(file) and os.path.isfile(file):
            folder, name = os.path.split(os.path.abspath(file))
            stem = strip_extensions(name)
            parents = [part for part in Path(folder).parts if part not in _FORMAT_FOLDERS]
            dataset_name = (*parents, SHARD_NUMBER.sub("", stem))
            datasets[dataset_name][folder, name.removeprefix(stem).lower()].append(file)

    copies: dict[str, str] = {}
    for versions in datasets.values():
        if len({extensions for _, extensions in versions}) > 1:  # hashing reads every record, so do it only if needed
            hashed = [_hash_content(shards, options) for shards in versions.values()]
            copies |= _find_copies(list(filter(None, hashed)), named)
    inputs.report_duplicates(copies)
    return [file for file in files if file not in copies]


@dataclass(frozen=True)
class _ContentHashes:
    """Format-independent hashes of one file, or of all shards of one."""

    files: list[str]
    record_hashes: np.ndarray
    """Sorted and unique."""
    text_hash: bytes
    """Of all the text, however it is divided into records."""


def _find_copies(contents: list[_ContentHashes], named: Collection[str]) -> dict[str, str]:
    """Map each file whose records are all in another file to that file."""
    # Keep structured formats rather than plain text, and more records rather than fewer.
    contents = sorted(contents, key=lambda item: (format_by_name(item.files[0]) == "text", -len(item.record_hashes)))
    kept: list[_ContentHashes] = []
    copies: dict[str, str] = {}
    for content in contents:
        for other in kept:
            is_shared = np.isin(content.record_hashes, other.record_hashes, assume_unique=True)  # [num_records]
            if content.text_hash == other.text_hash or is_shared.all():
                copies |= dict.fromkeys(content.files, other.files[0])
                break
            overlap = is_shared.mean()
            if overlap > 0.5 and not (content.files[0] in named and other.files[0] in named):
                raise UserError(
                    f"{content.files[0]} and {other.files[0]} share {overlap:.0%} of their records, and each has "
                    "some of its own.\nMove one away. To read both in full, name the files one by one."
                )
        else:
            kept.append(content)
    return copies


def _hash_content(files: list[str], options: ReadOptions) -> _ContentHashes | None:
    """Return None if the files are empty or cannot be read. The error is then reported when they are read for use."""
    record_hashes = array("Q")
    text_hash = xxhash.xxh3_128()
    wanted = set(map(fold_case, options.fields))
    try:
        reader = Reader.of_files(files, replace(options, text_split="line"))  # so that no file is held in memory whole
        for record in chain.from_iterable(reader.chunks()):
            if isinstance(record, BadRecord):
                continue
            fields = {fold_case(key): value for key, value in record.fields.items()}
            used_fields = {key: fields[key] for key in wanted & fields.keys()} or fields
            # Formats differ in their line endings, and in how they write numbers and missing values.
            text = "".join(_leaves_as_text(used_fields))
            data = "".join(text.split()).encode(errors="backslashreplace")
            if data:
                record_hashes.append(xxhash.xxh3_64_intdigest(data))
                text_hash.update(data)
    except UserError:
        return None
    if not record_hashes:
        return None
    return _ContentHashes(files, np.unique(np.array(record_hashes, np.uint64)), text_hash.digest())


def _leaves_as_text(value: Any) -> Iterator[str]:
    """Yield the scalars in nested lists and dicts as text, in the order of their keys, and skip nulls."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list):
        for entry in value:
            yield from _leaves_as_text(entry)
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif value is not None:
        yield str(value)

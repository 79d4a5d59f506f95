"""Reads records from whatever files the user has."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import BinaryIO

from megatron.messages import UserError
from megatron.text import csv_files, inputs, json_files, records, streams, tables, text_files
from megatron.text.copies import without_copies
from megatron.text.file_names import format_by_name
from megatron.text.records import BadRecord, Record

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
    if isinstance(chunk, json_files.JsonLines):
        return len(chunk.text) > _HEAVY_CHARACTERS
    return sum(records.measure(record.fields) for record in chunk if isinstance(record, Record)) > _HEAVY_CHARACTERS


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
        self._start(distinct_files(files, options, inputs.separate(names)), options)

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
            if not isinstance(item, json_files.JsonLines):
                try:
                    size += records.measure(item.fields) if isinstance(item, Record) else 0
                except RecursionError:  # in a table. JSON was measured when it was parsed.
                    assert isinstance(item, Record)
                    item = item.bad(records.too_deep())
                pending.append(item)
                if size < records.CHUNK_CHARACTERS and len(pending) < _CHUNK_RECORDS:
                    continue
            if pending:
                yield pending
                pending, size = [], 0
            if isinstance(item, json_files.JsonLines):
                yield item
        if pending:
            yield pending

    def _items(self) -> Iterator[Record | BadRecord | json_files.JsonLines]:
        for file, size in zip(self.files, self._sizes, strict=True):
            if file.startswith(inputs.HUB_PREFIX):
                yield from tables.read_hub_dataset(file)
                continue
            piped = file == inputs.STANDARD_INPUT
            name = "standard input" if piped else file
            with (
                streams.explaining_failures(name),
                nullcontext(sys.stdin.buffer) if piped else open(file, "rb") as self._open_file,
            ):
                yield from self._read(name, self._open_file)
            self._finished_bytes += size or 0

    def _read(self, name: str, stream: BinaryIO) -> Iterator[Record | BadRecord | json_files.JsonLines]:
        options = self._options
        head, stream = streams.decompress(name, stream)
        kind = streams.format_by_signature(name, head) or options.format or format_by_name(name)
        if kind in ("parquet", "arrow"):
            yield from tables.read_table(stream, head, name, kind, () if options.other_fields else options.fields)
            return
        start, text = streams.decode(name, head, stream, options.encoding)
        if kind in ("csv", "tsv"):
            usual = "," if kind == "csv" else "\t"
            yield from csv_files.read_rows(text, start, name, options.fields, usual, options.quoting)
        elif kind == "json" or (kind is None and json_files.looks_like_json(start)):
            read = json_files.read_lines if json_files.is_line_by_line(start) else json_files.read_values
            yield from read(text, name)
        elif kind == "text" and not options.format and json_files.looks_like_json(start):
            raise UserError(f"{name} is named as text but holds JSON. Say which it is: --format json or --format text.")
        else:
            bare_gzip = kind is None and name.lower().endswith(".gz")
            split = options.text_split or (text_files.RAW_LINES if bare_gzip else "file")
            self.text_files.append(name)
            if split == "file":
                self.whole_text_files.append(name)
            yield from text_files.read_text(text, name, split)

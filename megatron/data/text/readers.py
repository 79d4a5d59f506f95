"""Reads records from whatever files the user has."""

import argparse
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import BinaryIO

from megatron.data.text import csv_files, inputs, json_files, records, tables, text_files
from megatron.data.text.records import BadRecord, Record
from megatron.messages import UserError

Chunk = Iterable[Record | BadRecord]  # about a megabyte of records; can be pickled

_CHUNK_RECORDS = 4096


@dataclass(frozen=True)
class ReadOptions:
    text_split: str | None = None  # by default a text file is one record
    encoding: str | None = None
    format: str | None = None
    fields: tuple[str, ...] = ("text",)  # the fields that will be asked for; they mark a CSV's header
    other_fields: bool = True  # false allows a reader to leave out the rest


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading")
    group.add_argument(
        "--text-split", choices=text_files.SPLITS, help="what makes one document in a text file (default: file)"
    )
    group.add_argument("--encoding", help="of files without a byte-order mark (default: utf-8)")
    group.add_argument("--format", choices=inputs.FORMATS, help="default: by the extension, or else by the content")
    group.add_argument("--skip-bad-records", action="store_true", help="count bad records instead of stopping at one")


def read_options(arguments: argparse.Namespace, fields: Sequence[str], other_fields: bool = True) -> ReadOptions:
    return ReadOptions(arguments.text_split, arguments.encoding, arguments.format, tuple(fields), other_fields)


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


class Reader:
    def __init__(self, names: Sequence[str], options: ReadOptions) -> None:
        self.files = inputs.find_inputs(names)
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
                pending.append(item)
                size += (
                    sum(len(v) for v in item.fields.values() if isinstance(v, str)) if isinstance(item, Record) else 0
                )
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
            try:
                with nullcontext(sys.stdin.buffer) if piped else open(file, "rb") as self._open_file:
                    yield from self._read(name, self._open_file)
            except MemoryError:
                raise UserError(
                    f"{name} has a record that memory cannot hold. Divide it, as with --text-split."
                ) from None
            except Exception as error:
                # Zstandard's error class is in a module that may not be installed.
                damaged = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
                if not isinstance(error, damaged) and type(error).__name__ != "ZstdError":
                    raise
                reason = getattr(error, "strerror", None) or f"{error}.\nIf it is damaged or cut short, fetch it again"
                raise UserError(f"{name} cannot be read: {reason}.") from None
            self._finished_bytes += size or 0

    def _read(self, name: str, stream: BinaryIO) -> Iterator[Record | BadRecord | json_files.JsonLines]:
        options = self._options
        head, stream = inputs.decompress(name, stream)
        kind = inputs.format_by_signature(name, head) or options.format or inputs.format_by_name(name)
        if kind in ("parquet", "arrow"):
            yield from tables.read_table(stream, head, name, kind, () if options.other_fields else options.fields)
            return
        start, text = inputs.decode(name, head, stream, options.encoding)
        if kind in ("csv", "tsv"):
            yield from csv_files.read_rows(text, start, name, options.fields, "," if kind == "csv" else "\t")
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

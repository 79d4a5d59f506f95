"""Plain text: the whole file, each line or each paragraph as a record.

JSON Lines, JSON arrays, and indented JSON objects one after another.

Tables of delimited text, as programs and spreadsheets write them.

Parquet, Arrow and Hugging Face datasets.
"""

import csv
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO, TextIO

from megatron.messages import UserError, import_extra, notice
from megatron.text import records
from megatron.text.inputs import HUB_PREFIX
from megatron.text.records import BadRecord, Record, fold_case, is_valid_unicode, too_deep, too_long, total_length
from megatron.text.streams import undecodable

TEXT_SPLITS = ("file", "line", "blank-line")
RAW_LINES = "raw-line"  # GPT-NeoX's rule for a bare .gz: every line is a document, with its line end


def read_text(stream: TextIO, file: str, split: str) -> Iterator[Record | BadRecord]:
    if split == "file":
        yield _text_record(_read_all(stream, file), file, 1)
        return
    paragraph: list[str] = []
    first = length = 0
    for number, line in enumerate(iter(lambda: stream.readline(records.MAX_RECORD_CHARACTERS + 1), ""), 1):
        if not paragraph:
            first, length = number, 0
        length += len(line)
        if length > records.MAX_RECORD_CHARACTERS:
            raise too_long(file, first)
        if split == RAW_LINES:
            yield _text_record(line, file, number)
            continue
        line = line.lstrip("\ufeff")  # joined files keep their byte-order marks
        if line.strip():
            paragraph.append(line)
        if paragraph and (split == "line" or not line.strip()):
            yield _text_record("".join(paragraph).removesuffix("\n"), file, first)
            paragraph = []
    if paragraph:
        yield _text_record("".join(paragraph).removesuffix("\n"), file, first)


def _read_all(stream: TextIO, file: str) -> str:
    parts, length = [], 0
    while part := stream.read(records.CHUNK_CHARACTERS):
        parts.append(part)
        length += len(part)
        if length > records.MAX_RECORD_CHARACTERS:
            raise too_long(file, 1)
    return "".join(parts)


def _text_record(text: str, file: str, line: int) -> Record | BadRecord:
    if is_valid_unicode(text):
        return Record({"text": text}, file, line)
    return undecodable(file, line + text.count("\n", 0, max(0, text.find("\udc80"))))


_DECODER = json.JSONDecoder(strict=False)  # a literal tab in a string has one meaning only
_SPACE = re.compile(r"[\s\ufeff]*")


def looks_like_json(start: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', start) is not None


def is_line_by_line(start: str) -> bool:
    """False for an array, and for a first value that goes on over several lines."""
    start = start.lstrip()
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        return False
    try:
        _, end = _DECODER.raw_decode(start)
    except (ValueError, RecursionError):
        return True
    return "\n" not in start[:end]


@dataclass(frozen=True)
class JsonLines:
    """Whole lines, not yet parsed, so that the workers share the parsing."""

    text: str
    file: str
    first_line: int

    def __iter__(self) -> Iterator[Record | BadRecord]:
        for number, line in enumerate(self.text.split("\n"), self.first_line):
            line = line.strip(" \t\ufeff\x1a")  # joined files keep their byte-order marks, and DOS its end mark
            if not line or line.isspace():
                continue
            if not is_valid_unicode(line):
                yield undecodable(self.file, number)
                continue
            try:
                yield _json_record(_DECODER.decode(line), self.file, number)
            except (ValueError, RecursionError) as error:
                yield BadRecord(f"{self.file}, line {number}: {_explain(error)} Each line must be one JSON object.")


def read_json_lines(stream: TextIO, file: str) -> Iterator[JsonLines]:
    line = 1
    while text := stream.read(records.CHUNK_CHARACTERS):
        rest = stream.readline(records.MAX_RECORD_CHARACTERS)
        if len(rest) == records.MAX_RECORD_CHARACTERS:
            raise too_long(file, line + text.count("\n"))
        text += rest
        yield JsonLines(text, file, line)
        line += text.count("\n")


def read_json_values(stream: TextIO, file: str) -> Iterator[Record | BadRecord]:
    """The elements of top-level arrays, and other top-level values, without holding the file in memory."""
    scanner = _Scanner(stream, file)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.record()
            continue
        while not scanner.take("]"):
            yield scanner.record()
            if not scanner.take(",") and scanner.peek() != "]":
                problem = "a comma is missing" if scanner.peek() else "the file ends inside the array"
                raise UserError(f"{file}, line {scanner.line}: {problem}. Repair the file, or fetch it again.")


class _Scanner:
    def __init__(self, stream: TextIO, file: str) -> None:
        self._stream, self._file = stream, file
        self._text, self._at = "", 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def record(self) -> Record | BadRecord:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                position = getattr(error, "pos", self._at)
                may_go_on = str(error).startswith("Unterminated") or position > len(self._text) - 16
                if may_go_on and self._read_more():
                    continue
                line = self.line + self._text.count("\n", self._at, position)
                raise UserError(f"{self._file}, line {line}: {_explain(error)} Repair the file.") from None
            line, decoded = self.line, is_valid_unicode(self._text[self._at : end])
            self._advance(end)
            return _json_record(value, self._file, line) if decoded else undecodable(self._file, line)

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > records.MAX_RECORD_CHARACTERS:
            raise too_long(self._file, self.line)
        more = self._stream.read(max(records.CHUNK_CHARACTERS, held))  # doubling keeps a long value's retries linear
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _json_record(value: Any, file: str, line: int) -> Record | BadRecord:
    try:
        total_length(value)
    except RecursionError:
        return BadRecord(f"{file}, line {line}: {too_deep()}")
    if isinstance(value, dict):
        return Record(value, file, line)
    if isinstance(value, str):
        return Record({"text": value}, file, line)
    return BadRecord(f"{file}, line {line}: a record must be a JSON object or a string, not {json.dumps(value)[:60]}.")


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"this is not valid JSON ({error.msg.removesuffix(' starting at')}, near {near!r})."
    return too_deep() if isinstance(error, RecursionError) else "the JSON has a number with thousands of digits."


QUOTINGS = ("csv", "none")
_DELIMITERS = ",;\t|"
_OFTEN_UNQUOTED = "\t|"  # these are rare in text, so many programs write them with no quoting
_HEADER_WITHIN = 20  # lines


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    padded: bool  # a space follows each delimiter, so in the rows too it is layout
    names: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def read_csv(
    stream: TextIO, start: str, file: str, wanted: Sequence[str], usual: str, quoting: str | None = None
) -> Iterator[Record | BadRecord]:
    """`usual` is the delimiter of the file's extension. The header is the first line that names a wanted field."""
    if not start.strip():
        return
    csv.field_size_limit(records.MAX_RECORD_CHARACTERS)
    header = _find_header(start, file, wanted, usual)
    for _ in range(header.line):
        stream.readline()
    lines: list[str] = []  # those of the current row

    def next_line() -> str:
        lines.append(stream.readline(records.MAX_RECORD_CHARACTERS + 1))
        if len(lines[-1]) > records.MAX_RECORD_CHARACTERS:
            raise too_long(file, line)
        return lines[-1]

    literal = quoting == "none" if quoting else _has_literal_quotes(start, header)
    rows = csv.reader(
        iter(next_line, ""),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        line = header.line + rows.line_num + 1
        lines.clear()
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(file, line) from None
            raise UserError(
                f"{file}, line {line}: the quotes of this row do not pair up ({error}).\n"
                'Put a cell that has quotes in it between quotes, and double those inside: "He said ""no""".\n'
                "If the file's quotes are ordinary text, add --quoting none."
            ) from None
        if cells is None:
            return
        if len(lines) > 1 and not quoting and _could_be_rows(lines, header):
            raise UserError(
                f"{file}, lines {line} to {line + len(lines) - 1}: these are either rows of their own, or one row with "
                "a quoted cell.\nAdd --quoting none if quotes are ordinary text here, or --quoting csv if they enclose "
                "cells."
            )
        # Joined files repeat their header.
        if "".join(cells).strip(" \t\x1a") and [cell.strip(" \ufeff") for cell in cells] != header.names:
            yield _csv_record(cells, header, file, line)


def _could_be_rows(lines: list[str], header: _Header) -> bool:
    """Whether a cell of several lines may be a quotation that opens in one row and closes in a later one."""
    if header.delimiter not in _OFTEN_UNQUOTED or any('""' in line for line in lines):  # doubling shows real quoting
        return False
    return all(line.count(header.delimiter) == len(header.names) - 1 for line in lines if line.strip())


def _has_literal_quotes(start: str, header: _Header) -> bool:
    """Many tab-separated files know no quoting: each line is a row, and a cell may begin with a quotation."""
    lines = [line for line in start.split("\n")[header.line : -1] if line]
    if header.delimiter != "\t" or any(line.count("\t") != len(header.names) - 1 for line in lines):
        return False
    cells = [cell.strip() for line in lines for cell in line.split("\t")]
    # A program that quotes would have quoted a cell with a quotation inside. One that only ends so may close a cell.
    if any('"' in cell[:-1] and not cell.startswith('"') for cell in cells) and not any('""' in cell for cell in cells):
        return True
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)  # the other error is only that `start` ends inside a cell
    return False


def _csv_record(cells: list[str], header: _Header, file: str, line: int) -> Record | BadRecord:
    if not all(map(is_valid_unicode, cells)):
        return undecodable(file, line)
    named = max(i for i, name in enumerate(header.names, 1) if name)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        return BadRecord(
            f"{file}, line {line}: the row has {len(cells)} cells, and the header names {named}.\n"
            f"A cell with {header.delimiter!r} or a line break in it must be between quotes."
        )
    return Record(
        {name: cell for name, cell in zip(header.names, cells, strict=False) if name}, file, line, is_from_csv=True
    )


def _find_header(start: str, file: str, wanted: Sequence[str], usual: str) -> _Header:
    lines = list(enumerate(start.split("\n")[:_HEADER_WITHIN], 1))
    delimiters = usual + _DELIMITERS
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0][1], re.IGNORECASE):  # Excel's hint
        delimiters, lines = declared[1], lines[1:]
    candidates = [
        max((_parse_header(number, line, d) for d in delimiters), key=lambda header: len(header.names))
        for number, line in lines
        if line.strip(_DELIMITERS + ' "')
    ]
    if not candidates:
        raise UserError(f"{file} has no header in its first {_HEADER_WITHIN} lines. Name the columns in line 1.")
    folded = set(map(fold_case, wanted))
    header = next((header for header in candidates if folded & set(map(fold_case, header.names))), candidates[0])
    if any(above.width >= max(2, header.width) for above in candidates if above.line < header.line):
        header = candidates[0]  # those are no titles, so the name stood in a cell of the data
    if not is_valid_unicode("".join(header.names)):
        raise UserError(str(undecodable(file, header.line)))
    if header is not candidates[0]:
        notice(f"{file}: the header is taken from line {header.line}, and the lines above it are left out.")
    for name in header.names:
        if fold_case(name) in folded and header.names.count(name) > 1:
            raise UserError(f"{file}, line {header.line}: two columns are named {name!r}. Rename one of them.")
    if not any(header.names):
        raise UserError(f"{file}, line {header.line}: the header names no column.")
    return header


def _parse_header(number: int, line: str, delimiter: str) -> _Header:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    return _Header(number, delimiter, padded, [name.strip() for name in names])


_ROWS_AT_ONCE = 256


def read_table(stream: BinaryIO, head: bytes, file: str, kind: str, only: Sequence[str]) -> Iterator[Record]:
    """`only` names the columns to read. If one is absent or none is named, all are read."""
    arrow = import_extra("pyarrow", "data", f"Reading {file}")
    with ExitStack() as stack:
        if not stream.seekable():  # the table of contents is at the end
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        batches = _parquet_batches(stream, only) if kind == "parquet" else _arrow_batches(stream, head, only)
        rows = (
            row
            for batch in batches
            for first in range(0, len(batch), _ROWS_AT_ONCE)
            for row in batch.slice(first, _ROWS_AT_ONCE).to_pylist()
        )
        try:
            for number, row in enumerate(rows, 1):
                yield Record(row, file, number, "row")
        except (arrow.ArrowException, ValueError) as error:
            raise UserError(f"{file} cannot be read as {kind}: {error}\nFetch or write the file again.") from None


def _parquet_batches(stream: BinaryIO, only: Sequence[str]) -> Iterator[Any]:
    from pyarrow import parquet

    # With no buffer size, a whole column of a row group is read at once.
    table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    yield from table.iter_batches(_ROWS_AT_ONCE, columns=_columns(table.schema_arrow.names, only), use_threads=False)


def _arrow_batches(stream: BinaryIO, head: bytes, only: Sequence[str]) -> Iterator[Any]:
    from pyarrow import ipc

    if head.startswith(b"ARROW1"):
        table = ipc.open_file(stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = table = ipc.open_stream(stream)
    yield from (batch.select(_columns(table.schema.names, only)) for batch in batches)


def _columns(names: list[str], only: Sequence[str]) -> list[str]:
    wanted = set(map(fold_case, only))
    return (
        [name for name in names if fold_case(name) in wanted]
        if wanted and wanted <= set(map(fold_case, names))
        else names
    )


def read_hub_dataset(name: str) -> Iterator[Record]:
    """Streams `hf:NAME[:CONFIG[:SPLIT]]`."""
    datasets = import_extra("datasets", "datasets", f"Reading {name}")
    path, config, split = [*name.removeprefix(HUB_PREFIX).split(":", 2), "", ""][:3]
    try:
        rows = datasets.load_dataset(path, config or None, split=split or "train", streaming=True)
        for number, row in enumerate(rows, 1):
            yield Record(row, name, number, "row")
    except Exception as error:  # the library passes on the errors of every layer below it
        raise UserError(f"{name} cannot be read: {error}\nThe form is {HUB_PREFIX}NAME[:CONFIG[:SPLIT]].") from None

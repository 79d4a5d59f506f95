"""Parsers for each input format: plain text, JSON, CSV and TSV, Parquet, Arrow and Hugging Face datasets.

Each one streams its input and yields `Record`s, so memory does not grow with the file. An error that affects one record
is yielded as a `BadRecord`, for the caller to skip or raise. An error that makes the rest unreadable is raised.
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
from megatron.text.records import (
    TOO_DEEP_MESSAGE,
    BadRecord,
    Record,
    fold_case,
    is_valid_unicode,
    too_long_error,
    total_length,
)
from megatron.text.streams import UNDECODABLE, decoding_error

TEXT_SPLITS = ("file", "line", "blank-line")
RAW_LINES = "raw-line"
"""GPT-NeoX's split for a bare .gz file: every line is a document, and keeps its line ending."""
QUOTINGS = ("csv", "none")

_JSON_DECODER = json.JSONDecoder(strict=False)  # a literal tab in a string is unambiguous, so allow it
_WHITESPACE = re.compile(r"[\s\ufeff]*")
_JSON_END_MARGIN = 16  # longer than a literal or an escape that the end of a buffer can cut, such as -Infinity

_CSV_DELIMITERS = ",;\t|"
_UNQUOTED_DELIMITERS = "\t|"  # these are rare in text, so many programs write them without any quoting
_MAX_HEADER_LINE = 20  # a spreadsheet may have title lines above its header

_TABLE_BATCH_ROWS = 256


# Plain text


def read_text(stream: TextIO, file: str, split: str) -> Iterator[Record | BadRecord]:
    """Yield the whole file, each line or each paragraph as a record. `split` is in `TEXT_SPLITS`, or `RAW_LINES`."""
    if split == "file":
        yield _text_record(_read_all(stream, file), file, 1)
        return
    paragraph: list[str] = []
    first_line = 0
    length = 0
    lines = iter(lambda: stream.readline(records.MAX_RECORD_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if not paragraph:
            first_line = number
            length = 0
        length += len(line)
        if length > records.MAX_RECORD_CHARACTERS:
            raise too_long_error(file, first_line)
        if split == RAW_LINES:
            yield _text_record(line, file, number)
            continue
        line = line.lstrip("\ufeff")  # concatenated files keep their byte-order marks
        if line.strip():
            paragraph.append(line)
        if paragraph and (split == "line" or not line.strip()):
            yield _text_record("".join(paragraph).removesuffix("\n"), file, first_line)
            paragraph = []
    if paragraph:
        yield _text_record("".join(paragraph).removesuffix("\n"), file, first_line)


def _read_all(stream: TextIO, file: str) -> str:
    blocks = []
    length = 0
    while block := stream.read(records.CHUNK_CHARACTERS):
        blocks.append(block)
        length += len(block)
        if length > records.MAX_RECORD_CHARACTERS:
            raise too_long_error(file, 1)
    return "".join(blocks)


def _text_record(text: str, file: str, line: int) -> Record | BadRecord:
    if is_valid_unicode(text):
        return Record({"text": text}, file, line)
    position = max(0, text.find(UNDECODABLE))
    return decoding_error(file, line + text.count("\n", 0, position))


# JSON Lines, JSON arrays, and concatenated indented objects


def looks_like_json(start: str) -> bool:
    """Return whether a text starts with a JSON object, or with an array of them."""
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', start) is not None


def is_json_lines(start: str) -> bool:
    """Return False if a JSON text starts with an array, or with a value that spans several lines."""
    start = start.lstrip()
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        return False
    try:
        _, end = _JSON_DECODER.raw_decode(start)
    except (ValueError, RecursionError):
        return True
    return "\n" not in start[:end]


@dataclass(frozen=True)
class JsonLines:
    """A block of whole lines. They are parsed on iteration, so that the workers do the parsing in parallel."""

    text: str
    file: str
    first_line: int

    def __iter__(self) -> Iterator[Record | BadRecord]:
        for number, line in enumerate(self.text.split("\n"), self.first_line):
            line = line.strip(" \t\ufeff\x1a")  # concatenated files keep their byte-order marks and DOS end marks
            if not line or line.isspace():
                continue
            if not is_valid_unicode(line):
                yield decoding_error(self.file, number)
                continue
            try:
                yield _json_record(_JSON_DECODER.decode(line), self.file, number)
            except (ValueError, RecursionError) as error:
                problem = _describe_json_error(error)
                yield BadRecord(f"{self.file}, line {number}: {problem} Each line must be one JSON object.")


def read_json_lines(stream: TextIO, file: str) -> Iterator[JsonLines]:
    """Yield a JSON Lines file in unparsed blocks of about `CHUNK_CHARACTERS`."""
    line = 1
    while text := stream.read(records.CHUNK_CHARACTERS):
        rest_of_line = stream.readline(records.MAX_RECORD_CHARACTERS)
        if len(rest_of_line) == records.MAX_RECORD_CHARACTERS:
            raise too_long_error(file, line + text.count("\n"))
        text += rest_of_line
        yield JsonLines(text, file, line)
        line += text.count("\n")


def read_json_values(stream: TextIO, file: str) -> Iterator[Record | BadRecord]:
    """Yield the elements of each top-level array, and every other top-level value."""
    scanner = _JsonScanner(stream, file)
    while scanner.peek():
        if not scanner.accept("["):
            yield scanner.read_record()
            continue
        while not scanner.accept("]"):
            yield scanner.read_record()
            if not scanner.accept(",") and scanner.peek() != "]":
                problem = "a comma is missing" if scanner.peek() else "the file ends inside the array"
                raise UserError(f"{file}, line {scanner.line}: {problem}. Repair the file, or fetch it again.")


class _JsonScanner:
    """Parses one JSON value at a time from a sliding buffer, and tracks the line number."""

    def __init__(self, stream: TextIO, file: str) -> None:
        self._stream = stream
        self._file = file
        self._buffer = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while True:
            self._advance_to(_WHITESPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def accept(self, character: str) -> bool:
        """Consume the next character if it is `character`."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def read_record(self) -> Record | BadRecord:
        self.peek()
        while True:
            try:
                value, end = _JSON_DECODER.raw_decode(self._buffer, self._position)
                break
            except (ValueError, RecursionError) as error:
                # An unterminated string, or an error near the buffer's end, may only mean that the value continues.
                error_position = getattr(error, "pos", self._position)
                is_near_end = error_position > len(self._buffer) - _JSON_END_MARGIN
                may_continue = is_near_end or str(error).startswith("Unterminated")
                if may_continue and self._read_more():
                    continue
                line = self.line + self._buffer.count("\n", self._position, error_position)
                raise UserError(f"{self._file}, line {line}: {_describe_json_error(error)} Repair the file.") from None

        line = self.line
        is_valid = is_valid_unicode(self._buffer[self._position : end])
        self._advance_to(end)
        if not is_valid:
            return decoding_error(self._file, line)
        return _json_record(value, self._file, line)

    def _advance_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Extend the buffer. Return False at the end of the file."""
        unparsed = len(self._buffer) - self._position
        if unparsed > records.MAX_RECORD_CHARACTERS:
            raise too_long_error(self._file, self.line)
        # Doubling the buffer keeps the repeated attempts at a long value linear in its length.
        block = self._stream.read(max(records.CHUNK_CHARACTERS, unparsed))
        if not block:
            return False
        self._buffer = self._buffer[self._position :] + block
        self._position = 0
        return True


def _json_record(value: Any, file: str, line: int) -> Record | BadRecord:
    try:
        total_length(value)  # checks the nesting
    except RecursionError:
        return BadRecord(f"{file}, line {line}: {TOO_DEEP_MESSAGE}")
    if isinstance(value, dict):
        return Record(value, file, line)
    if isinstance(value, str):
        return Record({"text": value}, file, line)
    return BadRecord(f"{file}, line {line}: a record must be a JSON object or a string, not {json.dumps(value)[:60]}.")


def _describe_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        context = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"this is not valid JSON ({error.msg.removesuffix(' starting at')}, near {context!r})."
    if isinstance(error, RecursionError):
        return TOO_DEEP_MESSAGE
    return "the JSON has a number with thousands of digits."


# CSV and TSV, as programs and spreadsheets write them


@dataclass(frozen=True)
class _CsvHeader:
    line: int
    delimiter: str
    is_padded: bool
    """Whether a space follows each delimiter. If so, that space is not part of a cell in the rows either."""
    names: list[str]

    @property
    def num_named_columns(self) -> int:
        return len(self.names) - self.names.count("")


def read_csv(
    stream: TextIO, start: str, file: str, fields: Sequence[str], default_delimiter: str, quoting: str | None = None
) -> Iterator[Record | BadRecord]:
    """Yield the rows of a delimited file.

    The header, the delimiter and, unless it is given, the quoting are detected from `start`, the first part of the
    text. The header is the first line that names one of `fields`.
    """
    if not start.strip():
        return
    csv.field_size_limit(records.MAX_RECORD_CHARACTERS)
    header = _find_header(start, file, fields, default_delimiter)
    for _ in range(header.line):
        stream.readline()
    row_lines: list[str] = []  # the lines of the current row; a quoted cell may span several

    def next_line() -> str:
        row_lines.append(stream.readline(records.MAX_RECORD_CHARACTERS + 1))
        if len(row_lines[-1]) > records.MAX_RECORD_CHARACTERS:
            raise too_long_error(file, line)
        return row_lines[-1]

    has_literal_quotes = quoting == "none" or (not quoting and _has_literal_quotes(start, header))
    rows = csv.reader(
        iter(next_line, ""),
        delimiter=header.delimiter,
        skipinitialspace=header.is_padded,
        quoting=csv.QUOTE_NONE if has_literal_quotes else csv.QUOTE_MINIMAL,
        strict=True,
    )
    while True:
        line = header.line + rows.line_num + 1  # where the next row starts
        row_lines.clear()
        try:
            cells = next(rows, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long_error(file, line) from None
            raise UserError(
                f"{file}, line {line}: the quotes of this row do not pair up ({error}).\n"
                'Put a cell that has quotes in it between quotes, and double those inside: "He said ""no""".\n'
                "If the file's quotes are ordinary text, add --quoting none."
            ) from None
        if cells is None:
            return
        if len(row_lines) > 1 and not quoting and _could_be_separate_rows(row_lines, header):
            raise UserError(
                f"{file}, lines {line} to {line + len(row_lines) - 1}: these are either rows of their own, or one row "
                "with a quoted cell.\nAdd --quoting none if quotes are ordinary text here, or --quoting csv if they "
                "enclose cells."
            )
        # Skip blank rows, and the headers that concatenated files repeat.
        if "".join(cells).strip(" \t\x1a") and [cell.strip(" \ufeff") for cell in cells] != header.names:
            yield _csv_record(cells, header, file, line)


def _find_header(start: str, file: str, fields: Sequence[str], default_delimiter: str) -> _CsvHeader:
    """Return the first line that names one of `fields` if only titles precede it, and otherwise the first line."""
    candidates = _header_candidates(start, default_delimiter)
    if not candidates:
        raise UserError(f"{file} has no header in its first {_MAX_HEADER_LINE} lines. Name the columns in line 1.")
    wanted = set(map(fold_case, fields))
    header = candidates[0]
    for index, candidate in enumerate(candidates):
        if wanted.isdisjoint(map(fold_case, candidate.names)):
            continue
        # Title lines are narrower than a header. After a line that is as wide, the name is just a cell of the data.
        min_width = max(2, candidate.num_named_columns)
        if all(above.num_named_columns < min_width for above in candidates[:index]):
            header = candidate
        break

    if not is_valid_unicode("".join(header.names)):
        raise UserError(str(decoding_error(file, header.line)))
    if header is not candidates[0]:
        notice(f"{file}: the header is taken from line {header.line}, and the lines above it are left out.")
    for name in header.names:
        if fold_case(name) in wanted and header.names.count(name) > 1:
            raise UserError(f"{file}, line {header.line}: two columns are named {name!r}. Rename one of them.")
    if not any(header.names):
        raise UserError(f"{file}, line {header.line}: the header names no column.")
    return header


def _header_candidates(start: str, default_delimiter: str) -> list[_CsvHeader]:
    """Parse each of the first lines that has any text as a header, with the delimiter that gives the most columns."""
    lines = list(enumerate(start.split("\n")[:_MAX_HEADER_LINE], 1))
    delimiters = default_delimiter + _CSV_DELIMITERS
    excel_hint = re.fullmatch(r'"?sep=(.)"?', lines[0][1], re.IGNORECASE)
    if excel_hint:
        delimiters = excel_hint[1]
        del lines[0]
    candidates = []
    for number, line in lines:
        if line.strip(_CSV_DELIMITERS + ' "'):
            headers = [_parse_header(number, line, delimiter) for delimiter in delimiters]
            candidates.append(max(headers, key=lambda header: len(header.names)))
    return candidates


def _parse_header(number: int, line: str, delimiter: str) -> _CsvHeader:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    is_padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    return _CsvHeader(number, delimiter, is_padded, [name.strip() for name in names])


def _has_literal_quotes(start: str, header: _CsvHeader) -> bool:
    """Detect a tab-separated file that has no quoting: each line is a row, and a cell may start with a quotation."""
    lines = [line for line in start.split("\n")[header.line : -1] if line]  # the last line may be incomplete
    if header.delimiter != "\t" or any(line.count("\t") != len(header.names) - 1 for line in lines):
        return False
    # A program that quotes would have quoted any cell with a quote inside. A quote at a cell's end proves nothing,
    # because it may close a quoted cell.
    cells = list(map(str.strip, "\t".join(lines).split("\t")))
    has_bare_quote = any('"' in cell[:-1] and not cell.startswith('"') for cell in cells)
    if has_bare_quote and not any('""' in cell for cell in cells):
        return True
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)  # the other error only means that `start` ends inside a cell
    return False


def _could_be_separate_rows(lines: list[str], header: _CsvHeader) -> bool:
    """Return whether a multi-line cell could instead be a quotation that opens in one row and closes in a later one."""
    if header.delimiter not in _UNQUOTED_DELIMITERS:
        return False
    if any('""' in line for line in lines):  # doubled quotes show that the file does use quoting
        return False
    return all(line.count(header.delimiter) == len(header.names) - 1 for line in lines if line.strip())


def _csv_record(cells: list[str], header: _CsvHeader, file: str, line: int) -> Record | BadRecord:
    if not all(map(is_valid_unicode, cells)):
        return decoding_error(file, line)
    # Spreadsheets pad rows with empty cells, so only the columns up to the last named one count.
    num_columns = max(number for number, name in enumerate(header.names, 1) if name)
    if len(cells) < num_columns or any(map(str.strip, cells[num_columns:])):
        return BadRecord(
            f"{file}, line {line}: the row has {len(cells)} cells, and the header names {num_columns}.\n"
            f"A cell with {header.delimiter!r} or a line break in it must be between quotes."
        )
    fields = {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
    return Record(fields, file, line, is_from_csv=True)


# Parquet, Arrow and Hugging Face datasets


def read_table(stream: BinaryIO, head: bytes, file: str, kind: str, columns: Sequence[str]) -> Iterator[Record]:
    """Yield the rows of a Parquet or Arrow file. Only `columns` are read, unless that is empty or one is missing."""
    arrow = import_extra("pyarrow", "data", f"Reading {file}")
    with ExitStack() as stack:
        if not stream.seekable():  # the table of contents is at the end of the file
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        rows = _parquet_rows(stream, columns) if kind == "parquet" else _arrow_rows(stream, head, columns)
        try:
            for number, row in enumerate(rows, 1):
                yield Record(row, file, number, "row")
        except (arrow.ArrowException, ValueError) as error:
            raise UserError(f"{file} cannot be read as {kind}: {error}\nFetch or write the file again.") from None


def read_hub_dataset(name: str) -> Iterator[Record]:
    """Stream the rows of `hf:NAME[:CONFIG[:SPLIT]]`."""
    datasets = import_extra("datasets", "datasets", f"Reading {name}")
    path, _, rest = name.removeprefix(HUB_PREFIX).partition(":")
    config, _, split = rest.partition(":")
    try:
        rows = datasets.load_dataset(path, config or None, split=split or "train", streaming=True)
        for number, row in enumerate(rows, 1):
            yield Record(row, name, number, "row")
    except Exception as error:  # the library passes on the errors of every layer below it
        raise UserError(f"{name} cannot be read: {error}\nThe form is {HUB_PREFIX}NAME[:CONFIG[:SPLIT]].") from None


def _parquet_rows(stream: BinaryIO, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    # Without a buffer size, a whole column of a row group is read at once.
    table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    selected = _select_columns(table.schema_arrow.names, columns)
    for batch in table.iter_batches(_TABLE_BATCH_ROWS, columns=selected, use_threads=False):
        yield from batch.to_pylist()


def _arrow_rows(stream: BinaryIO, head: bytes, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    from pyarrow import ipc

    if head.startswith(b"ARROW1"):
        table = ipc.open_file(stream)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        table = ipc.open_stream(stream)
        batches = table
    for batch in batches:
        batch = batch.select(_select_columns(table.schema.names, columns))
        # The file decides the size of a batch, so convert a slice of it at a time.
        for first in range(0, len(batch), _TABLE_BATCH_ROWS):
            yield from batch.slice(first, _TABLE_BATCH_ROWS).to_pylist()


def _select_columns(names: list[str], requested: Sequence[str]) -> list[str]:
    wanted = set(map(fold_case, requested))
    if not wanted or not wanted.issubset(map(fold_case, names)):
        return names
    return [name for name in names if fold_case(name) in wanted]

"""Tables of delimited text, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from megatron.messages import UserError, notice
from megatron.text import records
from megatron.text.records import BadRecord, Record, fold, is_unicode, too_long
from megatron.text.streams import undecodable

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


def read_rows(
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
            yield _record(cells, header, file, line)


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


def _record(cells: list[str], header: _Header, file: str, line: int) -> Record | BadRecord:
    if not all(map(is_unicode, cells)):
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
    folded = set(map(fold, wanted))
    header = next((header for header in candidates if folded & set(map(fold, header.names))), candidates[0])
    if any(above.width >= max(2, header.width) for above in candidates if above.line < header.line):
        header = candidates[0]  # those are no titles, so the name stood in a cell of the data
    if not is_unicode("".join(header.names)):
        raise UserError(str(undecodable(file, header.line)))
    if header is not candidates[0]:
        notice(f"{file}: the header is taken from line {header.line}, and the lines above it are left out.")
    for name in header.names:
        if fold(name) in folded and header.names.count(name) > 1:
            raise UserError(f"{file}, line {header.line}: two columns are named {name!r}. Rename one of them.")
    if not any(header.names):
        raise UserError(f"{file}, line {header.line}: the header names no column.")
    return header


def _parse_header(number: int, line: str, delimiter: str) -> _Header:
    names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    return _Header(number, delimiter, padded, [name.strip() for name in names])

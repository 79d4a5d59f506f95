"""JSON Lines, JSON arrays, and indented JSON objects one after another."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from megatron.messages import UserError
from megatron.text import records
from megatron.text.records import BadRecord, Record, is_unicode, measure, too_deep, too_long
from megatron.text.streams import undecodable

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
            if not is_unicode(line):
                yield undecodable(self.file, number)
                continue
            try:
                yield _record(_DECODER.decode(line), self.file, number)
            except (ValueError, RecursionError) as error:
                yield BadRecord(f"{self.file}, line {number}: {_explain(error)} Each line must be one JSON object.")


def read_lines(stream: TextIO, file: str) -> Iterator[JsonLines]:
    line = 1
    while text := stream.read(records.CHUNK_CHARACTERS):
        rest = stream.readline(records.MAX_RECORD_CHARACTERS)
        if len(rest) == records.MAX_RECORD_CHARACTERS:
            raise too_long(file, line + text.count("\n"))
        text += rest
        yield JsonLines(text, file, line)
        line += text.count("\n")


def read_values(stream: TextIO, file: str) -> Iterator[Record | BadRecord]:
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
            line, decoded = self.line, is_unicode(self._text[self._at : end])
            self._advance(end)
            return _record(value, self._file, line) if decoded else undecodable(self._file, line)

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


def _record(value: Any, file: str, line: int) -> Record | BadRecord:
    try:
        measure(value)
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

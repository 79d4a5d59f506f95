"""Plain text: the whole file, each line or each paragraph as a record."""

from collections.abc import Iterator
from typing import TextIO

from megatron.text import records
from megatron.text.records import BadRecord, Record, is_unicode, too_long
from megatron.text.streams import undecodable

SPLITS = ("file", "line", "blank-line")
RAW_LINES = "raw-line"  # GPT-NeoX's rule for a bare .gz: every line is a document, with its line end


def read_text(stream: TextIO, file: str, split: str) -> Iterator[Record | BadRecord]:
    if split == "file":
        yield _record(_read_all(stream, file), file, 1)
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
            yield _record(line, file, number)
            continue
        line = line.lstrip("\ufeff")  # joined files keep their byte-order marks
        if line.strip():
            paragraph.append(line)
        if paragraph and (split == "line" or not line.strip()):
            yield _record("".join(paragraph).removesuffix("\n"), file, first)
            paragraph = []
    if paragraph:
        yield _record("".join(paragraph).removesuffix("\n"), file, first)


def _read_all(stream: TextIO, file: str) -> str:
    parts, length = [], 0
    while part := stream.read(records.CHUNK_CHARACTERS):
        parts.append(part)
        length += len(part)
        if length > records.MAX_RECORD_CHARACTERS:
            raise too_long(file, 1)
    return "".join(parts)


def _record(text: str, file: str, line: int) -> Record | BadRecord:
    if is_unicode(text):
        return Record({"text": text}, file, line)
    return undecodable(file, line + text.count("\n", 0, max(0, text.find("\udc80"))))

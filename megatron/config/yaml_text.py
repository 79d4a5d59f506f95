"""YAML as people type it, read with the line of every key and within fixed limits.

PyYAML scans and parses. The values are built here from its events, because its own constructor takes `1e-5` for text
and `010` for eight, lets a repeated key win in silence, and expands aliases without bound.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from megatron.messages import UserError

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 16
MAX_VALUES = 200_000  # aliases count as all that they stand for

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
# Other spellings of numbers, such as 007 and 1_000, stay text until it is known that their key wants a number.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,30})")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_QUOTED_OR_ODD_SPACE = re.compile(r"""("(?:[^"\\\n]|\\.)*"|'[^'\n]*')|[\t\u00a0\u202f\u3000]""")
_INVISIBLE = re.compile("[\ufeff\u200b]")
_CURLY_QUOTES = "“”‘’„"
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}


def decode(data: bytes, name: str) -> str:
    if data.startswith((b"\xff\xfe\0\0", b"\0\0\xfe\xff")):
        encoding = "utf-32"
    elif data.startswith((b"\xff\xfe", b"\xfe\xff")):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return re.sub(r"\r+\n|\r", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def parse(text: str, name: str) -> tuple[Any, dict[str, int]]:
    """The document's value, and the line of each dotted key in it. Dashes in top-level keys become underscores."""
    text = _QUOTED_OR_ODD_SPACE.sub(_plain_space, _INVISIBLE.sub("", text).rstrip("\x1a"))
    builder = _Builder(text, name)
    try:
        return builder.document(), builder.lines
    except yaml.MarkedYAMLError as error:
        raise UserError(_syntax_message(error, text, name)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{name}:{line}: remove the control character U+{error.character:04X}.") from None
    except (ValueError, OverflowError):
        raise UserError(f"{name}:{builder.line}: a backslash starts an invalid escape. Use single quotes.") from None


def _plain_space(match: re.Match[str]) -> str:
    return match[1] or ("    " if match[0] == "\t" else " ")


def _syntax_message(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    lines = text.rstrip().split("\n")
    mark = error.problem_mark
    problem = error.problem or ""
    if "stream end" in problem or "end of stream" in problem:
        mark = error.context_mark or mark
        remedy = "A bracket or quote opened here or above is never closed."
    elif "expected ','" in problem:
        remedy = "Look for a missing comma, quote or bracket here or on the line above. Comments start with #."
    elif "'`'" in problem:
        remedy = "Remove the backticks, which belong to the page that this was copied from."
    elif "escape" in problem:
        remedy = "Put text with backslashes in single quotes."
    else:
        remedy = "Check the indentation and punctuation here and on the line above."
    number = min(mark.line if mark else 0, len(lines) - 1)
    quoted = lines[number].strip()[:100]
    return f"{name}:{number + 1}: this is not valid YAML ({problem}):\n    {quoted}\n  {remedy}"


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Builder:
    def __init__(self, text: str, name: str) -> None:
        self.lines: dict[str, int] = {}
        self.line = 1
        self._name = name
        self._events: Iterator[Any] = yaml.parse(text, Loader=yaml.SafeLoader)
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, number of values in it, levels in it
        self._count = 0
        self._deepest = 0

    def document(self) -> Any:
        found = None
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                start = event.start_mark.line + 1 if event.start_mark else self.line
                value = self._value(self._next(), "", 0)
                if found is not None and value is not None:
                    self.line = start
                    self._fail("a second document starts here. Remove the `---`, or use two files.")
                found = value if found is None else found
        return found

    def _fail(self, text: str) -> NoReturn:
        raise UserError(f"{self._name}:{self.line}: {text}")

    def _next(self) -> Any:
        event = next(self._events)
        self.line = event.start_mark.line + 1
        return event

    def _spend(self, values: int, depth: int) -> None:
        self._count += values
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            self._fail(f"values are nested more than {MAX_DEPTH} deep, which is the limit.")
        if self._count > MAX_VALUES:
            self._fail(f"the file holds more than {MAX_VALUES:,} values, aliases expanded, which is the limit.")

    def _value(self, event: Any, path: str, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._fail(f"the alias *{event.anchor} has no anchor above it. Put text that starts with * in quotes.")
            value, count, levels = self._anchors[event.anchor]
            self._spend(count, depth + levels)
            return copy.deepcopy(value)
        if event.tag and event.tag not in _STANDARD_TAGS:
            self._fail(f"the tag {event.tag[:60]} is not supported. Write a plain value.")
        count_before, deepest_before, self._deepest = self._count, self._deepest, 0
        self._spend(1, depth)
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path, depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := self._next(), yaml.SequenceEndEvent):
                value.append(self._value(item, f"{path}{len(value)}.", depth + 1))
        else:
            value = self._leaf(event)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._count - count_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _leaf(self, event: Any) -> Any:
        if event.style or (event.tag or "").endswith(":str"):
            if "\0" in event.value:
                self._fail("`\\0` stands for a null character. Put text with backslashes in single quotes.")
            return event.value.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes emoji as pairs
        self._check_unquoted(event)
        return _scalar(event.value.removesuffix(","))  # a comma left over from JSON

    def _check_unquoted(self, event: Any) -> None:
        if event.value.startswith(tuple(_CURLY_QUOTES)):
            self._fail('these are typographic quotes. Use straight ones (").')
        if event.value.startswith(("// ", "/* ")) or re.search(r"\s(//|/\*)\s", event.value):
            self._fail("comments start with #.")

    def _mapping(self, path: str, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                self._fail("a key must be a name. Look for a doubled bracket or a missing key.")
            if not event.style:
                self._check_unquoted(event)
            key = event.value.strip() if depth else event.value.strip().replace("-", "_")
            if key == "<<":
                merged = self._merged(self._value(self._next(), f"{path}<<.", depth + 1)) | merged
                continue
            if key in mapping:
                self._fail(f"`{path}{key}` is set twice, here and on line {self.lines[path + key]}. Remove one.")
            self.lines[path + key] = self.line
            mapping[key] = self._value(self._next(), f"{path}{key}.", depth + 1)
        return merged | mapping

    def _merged(self, sources: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                self._fail("`<<` takes the alias of a block of keys.")
            merged = source | merged
        return merged

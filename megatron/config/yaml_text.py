"""Ways of typing numbers and text that YAML would read as something else.

YAML as people type it, read with the line of every key and within fixed limits.

PyYAML scans and parses. The values are built here from its events, because its own constructor takes `1e-5` for text
and `010` for eight, lets a repeated key win in silence, and expands aliases without bound.
"""

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import yaml

from megatron.config.errors import show
from megatron.config.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_KEY_LENGTH, MAX_VALUES
from megatron.messages import UserError

ODD_SPACES = "\t\u00a0\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
POINTS_BETWEEN_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+")

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
# Other spellings of numbers, such as 007 and 1_000, stay text until it is known that their key wants a number.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_COMMAS_BETWEEN_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+")
_ZERO_AFTER_A_COMMA = re.compile(r"(?<![^,\s])(0|[1-9][0-9]*),0[0-9]")
_PROSE_KEYS = ("log_sample_prompts", "prompt_end")


class _Thousandths(float):
    """Such as 10.000. It prints as it was typed, so that a key that counts can tell it from 10."""

    def __repr__(self) -> str:
        return f"{self:.3f}"


def scalar(text: str) -> Any:
    """The value of a word without quotes."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if not _FLOAT.fullmatch(text):
        return text
    return _Thousandths(text) if POINTS_BETWEEN_THOUSANDS.fullmatch(text) else float(text)


def without_stray_comma(text: str, key: str) -> str:
    """A comma at the end is left over from JSON, except in prose."""
    return text if key.partition(".")[0] in _PROSE_KEYS else text.removesuffix(",")


def has_curly_quotes(text: str) -> bool:
    return text.startswith(tuple("“”‘’„"))


def fault_without_quotes(text: str) -> str | None:
    if has_curly_quotes(text):
        return 'these are typographic quotes. Use straight ones (").'
    if text.startswith(("// ", "/* ")) or re.search(r"\s(//|/\*)\s", text):
        return "comments start with #. Put text that holds // in quotes."
    return None


def cuts_a_number(text: str) -> bool:
    """Whether a piece such as the 000 of 1,000 or the 05 of 0,05 follows a comma."""
    return bool(_ZERO_AFTER_A_COMMA.search(text))


def could_be_one_number(text: str) -> bool:
    return bool(_COMMAS_BETWEEN_THOUSANDS.fullmatch(text))


def comma_advice(text: str) -> str:
    return (
        f"the comma in {show(text)} separates values. Write one number as in 1000 or 0.5, "
        "and put a space after a comma between two."
    )


_AS_PLAIN_SPACES = dict.fromkeys(map(ord, ODD_SPACES), " ")
_INDENTATION = re.compile(f"^[ {ODD_SPACES}]{{1,200}}", re.MULTILINE)
_INVISIBLE = re.compile("[\ufeff\u200b]")
_NUMBER_SIGN = re.compile(r" #[0-9]+\S*")
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}


class Parsed(NamedTuple):
    value: Any
    lines: dict[str, int]
    """The line of each dotted key."""
    notices: list[str]


@dataclass
class Size:
    """How much has been read, with aliases expanded."""

    values: int = 0
    characters: int = 0


def decode(data: bytes, name: str) -> str:
    try:
        return re.sub(r"\r\r?\n|\r", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def visible(text: str) -> str:
    """Without the marks of no width that come with pasted text."""
    return _INVISIBLE.sub("", text).rstrip("\x1a")


def parse(text: str, name: str, size: Size | None = None) -> Parsed:
    """Dashes in top-level keys become underscores. `size` is what other files have taken of the limits, and grows."""
    text = _INDENTATION.sub(lambda match: match[0].replace("\t", "    ").translate(_AS_PLAIN_SPACES), visible(text))
    builder = _Builder(text, name, size or Size())
    try:
        return Parsed(builder.document(), builder.lines, builder.notices)
    except yaml.MarkedYAMLError as error:
        raise UserError(_syntax_message(error, text, name)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{name}:{line}: remove the control character U+{error.character:04X}.") from None
    except (ValueError, OverflowError):
        raise UserError(f"{name}:{builder.line}: a backslash starts an invalid escape. Use single quotes.") from None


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


class _Builder:
    def __init__(self, text: str, name: str, size: Size) -> None:
        self.lines: dict[str, int] = {}
        self.notices: list[str] = []
        self.line = 1
        self._name, self._text, self._size = name, text, size
        # Any kind of space separates values. Inside a value, `_typed` puts back the kind that was there.
        self._spaced = text.translate(_AS_PLAIN_SPACES)
        self._events: Iterator[Any] = yaml.parse(self._spaced, Loader=yaml.SafeLoader)
        self._anchors: dict[str, tuple[Any, Size, int]] = {}  # value, its size, levels in it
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

    def _notice(self, text: str) -> None:
        self.notices.append(f"{self._name}:{self.line}: {text}")

    def _next(self) -> Any:
        event = next(self._events)
        self.line = event.start_mark.line + 1
        return event

    def _spend(self, size: Size, depth: int) -> None:
        self._size.values += size.values
        self._size.characters += size.characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            self._fail(f"values are nested more than {MAX_DEPTH} deep, which is the limit.")
        if self._size.values > MAX_VALUES:
            self._fail(f"the config is past the limit of {MAX_VALUES:,} values and keys, with aliases expanded.")
        if self._size.characters > MAX_CHARACTERS:
            self._fail(f"aliases expand the config to more than {MAX_CHARACTERS:,} characters, which is the limit.")

    def _value(self, event: Any, path: str, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._fail(f"the alias *{event.anchor} has no anchor above it. Put text that starts with * in quotes.")
            value, size, levels = self._anchors[event.anchor]
            self._spend(size, depth + levels)
            return copy.deepcopy(value)
        if event.tag and event.tag not in _STANDARD_TAGS:
            self._fail(f"the tag {event.tag[:60]} is not supported. Write a plain value.")
        values, characters, deepest_before, self._deepest = self._size.values, self._size.characters, self._deepest, 0
        self._spend(Size(1, len(getattr(event, "value", ""))), depth)
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path, depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(path, depth)
        else:
            value = self._leaf(event, path)
        if event.anchor:
            size = Size(self._size.values - values, self._size.characters - characters)
            self._anchors[event.anchor] = (value, size, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _leaf(self, event: Any, path: str) -> Any:
        text = self._typed(event)
        if event.style or (event.tag or "").endswith(":str"):
            if "\0" in text:
                self._fail("`\\0` stands for a null character. Put text with backslashes in single quotes.")
            return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes emoji as pairs
        self._check_unquoted(event)
        value = scalar(without_stray_comma(text, path))
        if isinstance(value, str) and (rest := _NUMBER_SIGN.match(self._spaced, event.end_mark.index)):
            self._notice(f"{show(rest[0].strip())} after {show(value)} is a comment. To keep it, put both in quotes.")
        return value

    def _typed(self, event: Any) -> str:
        start, end = event.start_mark.index, event.end_mark.index
        source = self._text[start:end]
        # A web page turns every space into a no-break one, the one before the value too.
        if not event.value or source == self._spaced[start:end] or self._text[start - 1 : start] == "\u00a0":
            return str(event.value)
        if not event.style:  # an anchor or a tag may come first
            return " ".join(line.strip() for line in source.split("\n"))[-len(event.value) :]
        return next(found.value for found in yaml.parse(source, yaml.SafeLoader) if isinstance(found, yaml.ScalarEvent))

    def _check_unquoted(self, event: Any) -> None:
        if fault := fault_without_quotes(event.value):
            self._fail(fault)

    def _follows_a_bare_comma(self, event: Any) -> bool:
        """Whether a digit, a comma and then this value's first digit stand together."""
        start = event.start_mark.index
        return bool(re.fullmatch("[0-9],[0-9]", self._text[max(start - 2, 0) : start + 1]))

    def _sequence(self, path: str, depth: int) -> list[Any]:
        items: list[Any] = []
        runs: list[list[str]] = []  # of items with nothing but a comma between them
        while not isinstance(event := self._next(), yaml.SequenceEndEvent):
            if not runs or not self._follows_a_bare_comma(event):
                runs.append([])
            runs[-1].append(getattr(event, "value", ""))
            items.append(self._value(event, f"{path}{len(items)}.", depth + 1))
        joined = [",".join(run) for run in runs if len(run) > 1]
        if cut := next(filter(cuts_a_number, joined), None):
            self._fail(comma_advice(cut))
        if joined and all(map(could_be_one_number, joined)):
            # [1,500] may well be two numbers. In [1,500, 3,500] the two kinds of comma do two jobs.
            (self._fail if len(runs) > 1 else self._notice)(comma_advice(joined[0]))
        return items

    def _mapping(self, path: str, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                self._fail("a key must be a name. Look for a doubled bracket or a missing key.")
            key = self._key(event, path, depth)
            if key == "<<":
                self._merge(self._value(self._next(), f"{path}<<.", depth + 1), merged)
                continue
            if key in mapping:
                self._fail(f"`{path}{key}` is set twice, here and on line {self.lines[path + key]}. Remove one.")
            self.lines[path + key] = self.line
            mapping[key] = self._value(self._next(), f"{path}{key}.", depth + 1)
        return merged | mapping

    def _key(self, event: Any, path: str, depth: int) -> str:
        if len(path) + len(event.value) > MAX_KEY_LENGTH:
            self._fail(f"this key is longer than {MAX_KEY_LENGTH} characters with its blocks, which is the limit.")
        self._spend(Size(1, len(event.value)), depth)
        if not event.style:
            self._check_unquoted(event)
            if event.value[:1].isdigit() and not self._spaced.startswith(":", event.end_mark.index):
                self._fail(
                    f"the comma before {show(event.value)} ends the value. "
                    "Write a number as in 1000 or 0.5, and put text with commas in quotes."
                )
        return str(event.value.strip() if depth else event.value.strip().replace("-", "_"))

    def _merge(self, sources: Any, merged: dict[str, Any]) -> None:
        for source in sources if isinstance(sources, list) else [sources]:
            if not isinstance(source, dict):
                self._fail("`<<` takes the alias of a block of keys.")
            for key, value in source.items():
                merged.setdefault(key, value)

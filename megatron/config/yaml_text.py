"""Parse YAML as people type it, with the line of every key, and within fixed limits on its size.

PyYAML scans and parses, and the values are built here from its events. Its own constructor reads `1e-5` as text and
`010` as eight, silently lets a repeated key win, and expands aliases without bound. The events also have the positions
that are needed to catch typing mistakes which are valid YAML, such as `[1,000]`.

docs/configuration.md lists what is accepted, and the limits.
"""

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import yaml

from megatron.config.errors import show
from megatron.messages import UserError

# Limits, so that no input takes minutes or all the memory.
MAX_DEPTH = 16
MAX_KEY_LENGTH = 256  # of the whole dotted key
# These two hold for all files together, and an alias counts as all that it stands for.
MAX_VALUES = 200_000
MAX_CHARACTERS = 32 * 2**20

POINTS_BETWEEN_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+")  # 10.000
_COMMAS_BETWEEN_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+")  # 1,500
_ZERO_AFTER_COMMA = re.compile(r"(?<![^,\s])(0|[1-9][0-9]*),0[0-9]")  # 1,000 or 0,05
# Other spellings of numbers, such as 007 and 1_000, stay text until it is known that their key wants a number.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_KEYWORDS: dict[str, bool | None] = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}

# Tabs and Unicode spaces, which come with pasted text.
_OTHER_SPACES = "\t\u00a0\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_TO_PLAIN_SPACES = dict.fromkeys(map(ord, _OTHER_SPACES), " ")
_INDENTATION = re.compile(f"^[ {_OTHER_SPACES}]{{1,200}}", re.MULTILINE)
_ZERO_WIDTH = re.compile("[\ufeff\u200b]")
_NUMBERED_COMMENT = re.compile(r" #[0-9]+\S*")  # as in `save: runs/exp #2`

_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_PROSE_KEYS = ("log_sample_prompts", "prompt_end")


class Parsed(NamedTuple):
    """A YAML document."""

    value: Any
    lines: dict[str, int]
    """The line of each dotted key."""
    notices: list[str]


@dataclass
class Size:
    """How much has been read, with aliases expanded. A key counts as a value."""

    values: int = 0
    characters: int = 0


def decode(data: bytes, name: str) -> str:
    """Decode the file `name` from UTF-8, UTF-16 or UTF-32, and normalise its line endings."""
    try:
        return re.sub(r"\r\r?\n|\r", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def parse(text: str, name: str, size: Size | None = None) -> Parsed:
    """Parse one document, which messages call `name`. Dashes in top-level keys become underscores.

    The limits hold for all files together: `size` is what earlier files have used, and this one is added to it.
    """
    text = _INDENTATION.sub(_to_plain_indentation, strip_invisible(text))
    builder = _DocumentBuilder(text, name, size or Size())
    try:
        return Parsed(builder.build(), builder.lines, builder.notices)
    except yaml.MarkedYAMLError as error:
        raise UserError(_describe_syntax_error(error, text, name)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{name}:{line}: remove the control character U+{error.character:04X}.") from None
    except (ValueError, OverflowError):
        raise UserError(f"{name}:{builder.line}: a backslash starts an invalid escape. Use single quotes.") from None


def strip_invisible(text: str) -> str:
    """Remove the zero-width characters that come with pasted text, and a trailing Ctrl-Z."""
    return _ZERO_WIDTH.sub("", text).rstrip("\x1a")


def strip_trailing_comma(text: str, key: str) -> str:
    """Remove a comma that is left over from JSON, unless the key holds prose."""
    if key.partition(".")[0] in _PROSE_KEYS:
        return text
    return text.removesuffix(",")


def starts_with_curly_quote(text: str) -> bool:
    return text.startswith(tuple("“”‘’„"))


def cuts_a_number(text: str) -> bool:
    """Return whether a comma is followed by what can only be part of a number, as in 1,000 or 0,05."""
    return bool(_ZERO_AFTER_COMMA.search(text))


def comma_advice(text: str) -> str:
    """Return the message for a comma that may have been meant as part of a number."""
    return (
        f"the comma in {show(text)} separates values. Write one number as in 1000 or 0.5, "
        "and put a space after a comma between two."
    )


class _Anchor(NamedTuple):
    """An anchored value, with what each alias of it counts against the limits."""

    value: Any
    size: Size
    height: int  # levels of nesting inside the value


class _DocumentBuilder:
    """Builds Python values from PyYAML's events, by recursive descent.

    In its methods, `path` is the dotted key of the value with a trailing dot, and `depth` is its level of nesting.
    """

    def __init__(self, text: str, name: str, size: Size) -> None:
        self.lines: dict[str, int] = {}
        self.notices: list[str] = []
        self.line = 1  # of the latest event
        self._name = name
        self._size = size
        self._text = text
        # Any kind of space separates values, so PyYAML sees only plain ones. Positions are the same in both texts.
        self._plain_text = text.translate(_TO_PLAIN_SPACES)
        self._events: Iterator[Any] = yaml.parse(self._plain_text, Loader=yaml.SafeLoader)
        self._anchors: dict[str, _Anchor] = {}
        self._max_depth = 0  # reached inside the value that is being built

    def build(self) -> Any:
        """Return the value of the only document that is not empty, or None."""
        document = None
        for event in self._events:
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            if event.start_mark:
                start_line = event.start_mark.line + 1
            else:
                start_line = self.line
            value = self._value(self._next_event(), "", 0)
            if document is None:
                document = value
            elif value is not None:
                self.line = start_line
                self._fail("a second document starts here. Remove the `---`, or use two files.")
        return document

    def _value(self, event: Any, path: str, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag and event.tag not in _STANDARD_TAGS:
            self._fail(f"the tag {event.tag[:60]} is not supported. Write a plain value.")

        size_before = Size(self._size.values, self._size.characters)
        outer_max_depth = self._max_depth
        self._max_depth = 0
        self._count(Size(1, len(getattr(event, "value", ""))), depth)
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(path, depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(path, depth)
        else:
            value = self._scalar(event, path)

        # An anchor is defined only once its value is complete, so no value can contain itself.
        if event.anchor:
            size = Size(self._size.values - size_before.values, self._size.characters - size_before.characters)
            self._anchors[event.anchor] = _Anchor(value, size, self._max_depth - depth)
        self._max_depth = max(self._max_depth, outer_max_depth)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            self._fail(f"the alias *{event.anchor} has no anchor above it. Put text that starts with * in quotes.")
        anchor = self._anchors[event.anchor]
        self._count(anchor.size, depth + anchor.height)
        return copy.deepcopy(anchor.value)

    def _mapping(self, path: str, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._events_until(yaml.MappingEndEvent):
            key = self._key(event, path, depth)
            if key == "<<":
                self._merge(self._value(self._next_event(), f"{path}<<.", depth + 1), merged)
                continue
            if key in mapping:
                self._fail(f"`{path}{key}` is set twice, here and on line {self.lines[path + key]}. Remove one.")
            self.lines[path + key] = self.line
            mapping[key] = self._value(self._next_event(), f"{path}{key}.", depth + 1)
        return merged | mapping

    def _key(self, event: Any, path: str, depth: int) -> str:
        if not isinstance(event, yaml.ScalarEvent):
            self._fail("a key must be a name. Look for a doubled bracket or a missing key.")
        text = str(event.value)
        if len(path) + len(text) > MAX_KEY_LENGTH:
            self._fail(f"this key is longer than {MAX_KEY_LENGTH} characters with its blocks, which is the limit.")
        self._count(Size(1, len(text)), depth)
        if not event.style:
            self._check_unquoted(event)
            self._check_key_is_not_digits(event)
        if depth == 0:
            return text.strip().replace("-", "_")
        return text.strip()

    def _merge(self, sources: Any, merged: dict[str, Any]) -> None:
        """Apply YAML's merge key `<<`, under which the first source to have a key wins."""
        if not isinstance(sources, list):
            sources = [sources]
        for source in sources:
            if not isinstance(source, dict):
                self._fail("`<<` takes the alias of a block of keys.")
            for key, value in source.items():
                merged.setdefault(key, value)

    def _sequence(self, path: str, depth: int) -> list[Any]:
        items: list[Any] = []
        groups: list[list[str]] = []  # the items' texts, grouped where only a comma stands between their digits
        for event in self._events_until(yaml.SequenceEndEvent):
            if not groups or not self._follows_digit_and_comma(event):
                groups.append([])
            groups[-1].append(getattr(event, "value", ""))
            items.append(self._value(event, f"{path}{len(items)}.", depth + 1))
        self._check_commas(groups)
        return items

    def _follows_digit_and_comma(self, event: Any) -> bool:
        start = event.start_mark.index
        return bool(re.fullmatch("[0-9],[0-9]", self._text[max(start - 2, 0) : start + 1]))

    def _check_commas(self, groups: list[list[str]]) -> None:
        """Catch a comma in a list that was meant as a thousands separator or a decimal point."""
        texts = [",".join(group) for group in groups if len(group) > 1]
        for text in texts:
            if cuts_a_number(text):
                self._fail(comma_advice(text))
        if texts and all(map(_COMMAS_BETWEEN_THOUSANDS.fullmatch, texts)):
            # [1,500] may well be two numbers. In [1,500, 3,500], the two kinds of comma must mean different things.
            if len(groups) > 1:
                self._fail(comma_advice(texts[0]))
            self._notice(comma_advice(texts[0]))

    def _scalar(self, event: Any, path: str) -> Any:
        text = self._text_with_original_spaces(event)
        if event.style or (event.tag or "").endswith(":str"):
            if "\0" in text:
                self._fail("`\\0` stands for a null character. Put text with backslashes in single quotes.")
            return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes emoji as surrogate pairs
        self._check_unquoted(event)
        value = _parse_unquoted(strip_trailing_comma(text, path))
        comment = _NUMBERED_COMMENT.match(self._plain_text, event.end_mark.index)
        if comment and isinstance(value, str):
            self._notice(
                f"{show(comment[0].strip())} after {show(value)} is a comment. To keep it, put both in quotes."
            )
        return value

    def _text_with_original_spaces(self, event: Any) -> str:
        """Return a scalar's text with the tabs and Unicode spaces that were typed inside it."""
        start = event.start_mark.index
        end = event.end_mark.index
        source = self._text[start:end]
        # A web page turns every space into a no-break space, including the one before the value.
        is_from_web_page = self._text[start - 1 : start] == "\u00a0"
        if not event.value or source == self._plain_text[start:end] or is_from_web_page:
            return str(event.value)
        if not event.style:
            folded = " ".join(line.strip() for line in source.split("\n"))
            return folded[-len(event.value) :]  # an anchor or a tag may come first
        return next(found.value for found in yaml.parse(source, yaml.SafeLoader) if isinstance(found, yaml.ScalarEvent))

    def _check_unquoted(self, event: Any) -> None:
        if starts_with_curly_quote(event.value):
            self._fail('these are typographic quotes. Use straight ones (").')
        if event.value.startswith(("// ", "/* ")) or re.search(r"\s(//|/\*)\s", event.value):
            self._fail("comments start with #. Put text that holds // in quotes.")

    def _check_key_is_not_digits(self, event: Any) -> None:
        """Catch `{a: 1,000}`, which YAML reads as `a: 1` and a key `000` without a value."""
        if event.value[:1].isdigit() and not self._plain_text.startswith(":", event.end_mark.index):
            self._fail(
                f"the comma before {show(event.value)} ends the value. "
                "Write a number as in 1000 or 0.5, and put text with commas in quotes."
            )

    def _count(self, size: Size, depth: int) -> None:
        """Add to the totals, and enforce the limits."""
        self._size.values += size.values
        self._size.characters += size.characters
        self._max_depth = max(self._max_depth, depth)
        if depth > MAX_DEPTH:
            self._fail(f"values are nested more than {MAX_DEPTH} deep, which is the limit.")
        if self._size.values > MAX_VALUES:
            self._fail(f"the config is past the limit of {MAX_VALUES:,} values and keys, with aliases expanded.")
        if self._size.characters > MAX_CHARACTERS:
            self._fail(f"aliases expand the config to more than {MAX_CHARACTERS:,} characters, which is the limit.")

    def _next_event(self) -> Any:
        event = next(self._events)
        self.line = event.start_mark.line + 1
        return event

    def _events_until(self, end_type: type) -> Iterator[Any]:
        """Yield the first event of each entry in a collection. The caller consumes the rest of the entry."""
        while not isinstance(event := self._next_event(), end_type):
            yield event

    def _fail(self, text: str) -> NoReturn:
        raise UserError(f"{self._name}:{self.line}: {text}")

    def _notice(self, text: str) -> None:
        self.notices.append(f"{self._name}:{self.line}: {text}")


class _ThreeDecimals(float):
    """A number such as 10.000. It prints as it was typed, so that parsing can refuse it for a key that counts."""

    def __repr__(self) -> str:
        return f"{self:.3f}"


def _parse_unquoted(text: str) -> Any:
    """Return an unquoted scalar as a bool, None, int or float, or else as text."""
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if not _FLOAT.fullmatch(text):
        return text
    if POINTS_BETWEEN_THOUSANDS.fullmatch(text):
        return _ThreeDecimals(text)
    return float(text)


def _to_plain_indentation(match: re.Match[str]) -> str:
    return match[0].replace("\t", "    ").translate(_TO_PLAIN_SPACES)


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    """Return PyYAML's complaint with the offending line, and a hint on the likely cause."""
    mark = error.problem_mark
    problem = error.problem or ""
    if "stream end" in problem or "end of stream" in problem:
        mark = error.context_mark or mark
        hint = "A bracket or quote opened here or above is never closed."
    elif "expected ','" in problem:
        hint = "Look for a missing comma, quote or bracket here or on the line above. Comments start with #."
    elif "'`'" in problem:
        hint = "Remove the backticks, which belong to the page that this was copied from."
    elif "escape" in problem:
        hint = "Put text with backslashes in single quotes."
    else:
        hint = "Check the indentation and punctuation here and on the line above."
    lines = text.rstrip().split("\n")
    index = min(mark.line if mark else 0, len(lines) - 1)
    quoted = lines[index].strip()[:100]
    return f"{name}:{index + 1}: this is not valid YAML ({problem}):\n    {quoted}\n  {hint}"

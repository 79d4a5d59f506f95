"""`Record`: one row of a user's file, with its location for error messages.

Every reader yields records, and every encoder takes them. Field names are matched regardless of letter case.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from megatron.files import text_length
from megatron.messages import UserError

MAX_RECORD_CHARACTERS = 1 << 30
MAX_NESTING = 200
"""The deepest nesting of lists and objects. Pickle and Jinja recurse, and fail from about 500 levels."""
CHUNK_CHARACTERS = 1 << 20
"""The size of a chunk, the unit of work that is sent to a worker."""

TOO_DEEP_MESSAGE = f"the JSON is nested too deeply: the limit is {MAX_NESTING} levels."
NOT_UNICODE_MESSAGE = "a message is not valid Unicode: it holds half a surrogate pair."

_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

# Common field names, from which an error message suggests the right flags.
_CHAT_FIELDS = ("messages", "conversation", "conversations")
_PROMPT_FIELDS = ("prompt", "question", "input")
_RESPONSE_FIELDS = ("response", "completion", "answer", "output")
_PAIR_FIELDS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)


class BadRecord(UserError):
    """An error in one record. The rest of the file can still be read, so readers yield these instead of raising."""


@dataclass(slots=True)
class Record:
    """The fields of a JSON object, of a table's row, or of a piece of plain text (which has only `text`)."""

    fields: dict[str, Any]
    file: str
    line: int
    """The line or row number, counted from 1."""
    unit: str = "line"
    is_from_csv: bool = False
    """A CSV cell can hold a list only as JSON text."""

    @property
    def location(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def error(self, problem: str) -> BadRecord:
        """Return an error that names this record's file and line."""
        return BadRecord(f"{self.location}: {problem}")

    def key(self, name: str) -> str | None:
        """Return the record's own spelling of a field's name, or None if it has no such field."""
        if name in self.fields:
            return name
        matches = [key for key in self.fields if fold_case(key) == fold_case(name)]
        if len(matches) > 1:
            raise self.error(f"the fields {_format_names(matches)} could each be {name!r}. Give the name exactly.")
        return matches[0] if matches else None

    def value(self, name: str) -> Any:
        """Return a field's value. Raise BadRecord if the field is missing."""
        key = self.key(name)
        if key is None:
            advice = _suggest_flags(self.fields, name)
            raise self.error(f"there is no field {name!r}, only {_format_names(self.fields)}.\n{advice}")
        return self.fields[key]

    def text(self, name: str) -> str:
        """Return a field as text. A list of strings is joined with blank lines, and a null becomes empty text."""
        value = self.value(name)
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = "\n\n".join(value)
        elif isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        elif value is None:
            value = ""
        elif not isinstance(value, str):
            advice = _suggest_flags(self.fields, name)
            raise self.error(f"the field {name!r} holds {ascii(value)[:60]}, not text.\n{advice}")
        if not is_valid_unicode(value):
            raise self.error(
                f"the field {name!r} is not valid Unicode: it holds a stray byte or half a surrogate pair."
            )
        return value

    def without(self, names: Iterable[str]) -> "Record":
        """Return the record without the named fields."""
        dropped = set(map(fold_case, names))
        if not dropped:
            return self
        return replace(self, fields={key: value for key, value in self.fields.items() if fold_case(key) not in dropped})


def fold_case(name: str) -> str:
    """Normalise a name for a comparison that ignores letter case and surrounding whitespace."""
    return name.strip().casefold()


def parse_bool(value: Any) -> bool | None:
    """Parse true, false, 1 or 0, as a JSON value or as CSV text. Return None for any other value."""
    if not isinstance(value, bool | int | float | str):
        return None
    return _BOOLEANS.get(fold_case(str(value)))


def is_valid_unicode(text: str) -> bool:
    """Return whether the text has no lone surrogate. Readers use those to stand for undecodable bytes."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def to_json(value: Any) -> str:
    """Serialise a record's fields or one value, including the bytes, dates and decimals that tables can hold."""

    def fallback(other: object) -> str:
        return other.decode(errors="surrogateescape") if isinstance(other, bytes) else str(other)

    text = json.dumps(value, ensure_ascii=False, default=fallback)
    if is_valid_unicode(text):
        return text
    return json.dumps(value, default=fallback)  # escapes the lone surrogates


def utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def total_length(value: Any, length: Callable[[str], int] = len) -> int:
    """Return the total length of the strings in a JSON value. Raise RecursionError beyond `MAX_NESTING` levels."""
    return text_length(value, MAX_NESTING, length)


def too_long_error(file: str, line: int) -> UserError:
    return UserError(
        f"{file}, line {line}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters.\n"
        "Divide it. A text file is divided by --text-split line or --text-split blank-line."
    )


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "an empty record"


def _suggest_flags(fields: Mapping[str, Any], requested: str) -> str:
    """Guess the dataset's format from its field names, and return the flags that would read it."""
    names = {fold_case(key): key for key in fields}
    if fold_case(requested) in names and fold_case(requested) not in _CHAT_FIELDS:
        # The user named the right field, and only its value is wrong.
        return "Give it text. A prompt or a response may also be a list of messages, each with a role and a content."
    for chosen, rejected in _PAIR_FIELDS:
        if chosen in names and rejected in names:
            return f"For preference pairs, use --chosen-field {names[chosen]} --rejected-field {names[rejected]}."
    for name in _CHAT_FIELDS:
        if name in names:
            return f"For chats, use --messages-field {names[name]}."
    if "segments" in names:
        return f"For axolotl's segments, use --messages-field {names['segments']}."
    match fields.get("answers"):
        case [{"rank": _}, *_]:
            return "For ranked answers, use --chosen-field answers --rejected-field answers."
    if "instruction" in names and "completion" in names:
        return f"For these, use --prompt-field {names['instruction']} --response-field {names['completion']}."
    if "instruction" in names:
        return "For instruction records, use --instructions."
    for prompt, response in product(_PROMPT_FIELDS, _RESPONSE_FIELDS):
        if prompt in names and response in names:
            return f"For prompts and responses, use --prompt-field {names[prompt]} --response-field {names[response]}."
    return "Name the field of the text with --jsonl-keys, or those of a pair with --prompt-field and --response-field."

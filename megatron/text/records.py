"""One row of a user's file, and the way to its fields."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from megatron.files import text_length
from megatron.messages import UserError

MAX_RECORD_CHARACTERS = 1 << 30
MAX_NESTING = 200  # lists and objects inside one another. Pickle and Jinja recurse, and fail from about 500.
CHUNK_CHARACTERS = 1 << 20  # the unit of work that goes to a worker
NOT_UNICODE = "a message is not valid Unicode: it holds half a surrogate pair."
_CHAT_FIELDS = ("messages", "conversation", "conversations")
_TRUTHS = {**dict.fromkeys(("true", "1", "1.0"), True), **dict.fromkeys(("false", "0", "0.0"), False)}
_PAIR_FIELDS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)


class BadRecord(UserError):
    """A fault in one record, after which the file can be read on."""


@dataclass(slots=True)
class Record:
    fields: dict[str, Any]
    file: str
    line: int  # from 1; in a table, the row
    unit: str = "line"
    is_from_csv: bool = False  # so it can hold a list only as JSON text

    @property
    def location(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"

    def error(self, problem: str) -> BadRecord:
        return BadRecord(f"{self.location}: {problem}")

    def key(self, name: str) -> str | None:
        """The record's own spelling of a field's name, whatever its letter case."""
        if name in self.fields:
            return name
        matches = [key for key in self.fields if fold_case(key) == fold_case(name)]
        if len(matches) > 1:
            raise self.error(f"the fields {_listed(matches)} could each be {name!r}. Give the name exactly.")
        return matches[0] if matches else None

    def value(self, name: str) -> Any:
        key = self.key(name)
        if key is None:
            raise self.error(f"there is no field {name!r}, only {_listed(self.fields)}.\n{_advice(self.fields, name)}")
        return self.fields[key]

    def without(self, names: Iterable[str]) -> "Record":
        folded = set(map(fold_case, names))
        if not folded:
            return self
        return replace(self, fields={key: value for key, value in self.fields.items() if fold_case(key) not in folded})

    def text(self, name: str) -> str:
        """A field as text. A list of strings is joined with blank lines, and a missing value is empty."""
        value = self.value(name)
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = "\n\n".join(value)
        elif isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        elif value is None:
            value = ""
        elif not isinstance(value, str):
            raise self.error(f"the field {name!r} holds {ascii(value)[:60]}, not text.\n{_advice(self.fields, name)}")
        if not is_valid_unicode(value):
            raise self.error(
                f"the field {name!r} is not valid Unicode: it holds a stray byte or half a surrogate pair."
            )
        return value


def fold_case(name: str) -> str:
    return name.strip().casefold()


def parse_bool(value: Any) -> bool | None:
    """What true, false, 1 or 0 says, in JSON or as a CSV's text. None for any other value."""
    return _TRUTHS.get(fold_case(str(value))) if isinstance(value, bool | int | float | str) else None


def is_valid_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def to_json(value: Any) -> str:
    """A record or a field as JSON, whatever a table's reader put into it."""

    def fallback(other: object) -> str:
        return other.decode(errors="surrogateescape") if isinstance(other, bytes) else str(other)

    text = json.dumps(value, ensure_ascii=False, default=fallback)
    return text if is_valid_unicode(text) else json.dumps(value, default=fallback)


def utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def total_length(value: Any, length: Callable[[str], int] = len) -> int:
    """Raises RecursionError if the value is nested beyond the limit."""
    return text_length(value, MAX_NESTING, length)


def too_deep() -> str:
    return f"the JSON is nested too deeply: the limit is {MAX_NESTING} levels."


def too_long(file: str, line: int) -> UserError:
    return UserError(
        f"{file}, line {line}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters.\n"
        "Divide it. A text file is divided by --text-split line or --text-split blank-line."
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "an empty record"


def _advice(fields: Mapping[str, Any], asked: str) -> str:
    names = {fold_case(key): key for key in fields}
    if fold_case(asked) in names and fold_case(asked) not in _CHAT_FIELDS:  # the user has found the field already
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
    for prompt, response in product(("prompt", "question", "input"), ("response", "completion", "answer", "output")):
        if prompt in names and response in names:
            return f"For prompts and responses, use --prompt-field {names[prompt]} --response-field {names[response]}."
    return "Name the field of the text with --jsonl-keys, or those of a pair with --prompt-field and --response-field."

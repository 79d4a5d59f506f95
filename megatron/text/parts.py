"""The parts of a conversation, and the marks by which they are found again in whatever a template writes.

Searching for a part's text is not enough: "a" is also in "assistant". So the template gets a copy of the conversation
with a numbered mark before each part. The marks are digits, which survive JSON, changes of case and trimming.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from megatron.text.chat_messages import REASONING_KEYS, Message
from megatron.text.conversations import Conversation

_MARK = "9046172835509137"
_MARKS = re.compile(rf"{_MARK}(\d{{8}})")
# Templates look for these tags, and rewrite them and the white space around them.
_TAGS = re.compile(r"(</?(?:think|tool_response)>)")

SYSTEM, REASONING, TOOLS, SPEAKER = "the system prompt", "reasoning", "the tools' definitions", "a speaker's name"
TEXT, CALL, RESULT = "the text", "a tool call", "a tool's result"
ESSENTIAL = (TEXT, CALL, RESULT)
"""Without one of these, the rest of the conversation teaches something else."""


@dataclass(frozen=True)
class Part:
    kind: str
    turn: int | None
    """The number of the message in whose turn it belongs."""
    text: str
    details: tuple[str, ...] = ()
    """What must stand in the same turn, and cannot carry a mark: a call's arguments."""
    is_name: bool = False
    """A template may well write a name more than once."""
    offset: int | None = None
    """Where it begins in its message's content, if it is a piece of that."""


def spellings(text: str) -> Iterator[str]:
    """As it is, or as a JSON string has it."""
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]


class Marked:
    """`conversation` has a mark before each of `parts`."""

    def __init__(self, plain: Conversation) -> None:
        self.parts: list[Part] = []
        tools = plain.tools and [self._tool(tool) for tool in plain.tools]
        messages = [self._message(turn, message) for turn, message in enumerate(plain.messages)]
        self.conversation = replace(plain, messages=messages, tools=tools)

    def _mark(self, kind: str, turn: int | None, text: str, offset: int | None = None, **more: Any) -> str:
        if not (body := text.strip()):
            return text
        start = len(text) - len(text.lstrip())
        self.parts.append(Part(kind, turn, body, offset=None if offset is None else offset + start, **more))
        return f"{text[:start]}{_MARK}{len(self.parts) - 1:08}{text[start:]}"

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return {**tool, "function": self._tool(tool["function"])}
        named = [key for key in ("name", "description") if isinstance(tool.get(key), str)]
        return tool | {key: self._mark(TOOLS, None, tool[key], is_name=key == "name") for key in named}

    def _message(self, turn: int, message: Message) -> Message:
        marked, role = dict(message), message["role"]
        if isinstance(message.get("name"), str) and role != "tool":
            marked["name"] = self._mark(SPEAKER, None, message["name"], is_name=True)
        keys = [key for key in REASONING_KEYS if isinstance(message.get(key), str)]
        for text in dict.fromkeys(message[key] for key in keys):  # it may be given under several names
            marked |= dict.fromkeys([key for key in keys if message[key] == text], self._mark(REASONING, turn, text))
        kind = {"system": SYSTEM, "developer": SYSTEM, "tool": RESULT}.get(role, TEXT)
        pieces = _TAGS.split(message["content"])
        reasons = role == "assistant" and "</think>" in pieces
        thought = max(i for i, piece in enumerate(pieces) if piece == "</think>") if reasons else 0
        offsets = list(accumulate(map(len, pieces), initial=0))
        for i in range(0, len(pieces), 2):  # the others are the tags
            pieces[i] = self._mark(REASONING if i < thought else kind, turn, pieces[i], offsets[i])
        marked["content"] = "".join(pieces)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [{**call, "function": self._function(turn, call["function"])} for call in calls]
        return marked

    def _function(self, turn: int, function: dict[str, Any]) -> dict[str, Any]:
        details = tuple(_words(function["arguments"]))
        return {**function, "name": self._mark(CALL, turn, function["name"], details=details, is_name=True)}


def _words(value: Any) -> Iterator[str]:
    """The keys, texts and numbers. Templates differ in how they spell the rest."""
    if isinstance(value, dict | list):
        for entry in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _words(entry)
    elif type(value) in (str, int, float):
        yield str(value).strip()


class Rendering:
    """What a template wrote for a marked conversation, less the marks."""

    def __init__(self, marked_text: str, parts: list[Part]) -> None:
        pieces = _MARKS.split(marked_text)
        self.text = "".join(pieces[::2])
        self.marks: list[tuple[int, int]] = []
        """In order, the place of each mark and the number of its part."""
        self.places: dict[int, list[int]] = {}
        self._parts = parts
        place = 0
        for before, number in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
            place += len(before)
            if number < len(parts):
                self.marks.append((place, number))
                self.places.setdefault(number, []).append(place)

    def end(self, place: int, number: int) -> int:
        """Where the part that begins at `place` ends. `place` itself if the template has rewritten it."""
        written = (text for text in spellings(self._parts[number].text) if self.text.startswith(text, place))
        return place + len(next(written, ""))

    def after(self, number: int) -> str | None:
        """All that follows a part."""
        return self.text[self.end(self.places[number][0], number) :] if number in self.places else None

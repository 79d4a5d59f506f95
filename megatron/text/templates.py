"""The parts of a conversation, and the marks by which they are found again in whatever a template writes.

Searching for a part's text is not enough: "a" is also in "assistant". So the template gets a copy of the conversation
with a numbered mark before each part. The marks are digits, which survive JSON, changes of case and trimming.

Runs a tokenizer's chat template.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from megatron.messages import UserError
from megatron.text.chat_messages import REASONING_KEYS, Message
from megatron.text.conversations import SYSTEM_ROLES, Conversation
from megatron.text.records import NOT_UNICODE, is_valid_unicode
from megatron.tokenizer.base import HuggingFaceTokenizer
from megatron.tokenizer.control import ControlTokens, Tokenized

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


_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": _SCHEMA}}
_CALL = {"id": "abcde1234", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
_PROBE: list[Message] = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]


class TemplateError(Exception):
    """The template refuses a conversation."""


class ChatTemplate:
    def __init__(self, tokenizer: HuggingFaceTokenizer, parse_control_tokens: bool = False) -> None:
        """With `parse_control_tokens`, a message that spells one gets that token, as in `apply_chat_template`."""
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render = render_jinja_template  # sandboxed, and the very code behind `apply_chat_template`
        self._source, self._tokens = tokenizer.chat_template or "", tokenizer.special_tokens
        self._source_for_tools = tokenizer.extras.templates.get("tool_use", self._source)  # as transformers chooses
        self._tokenizer = tokenizer
        self._parse_control_tokens = parse_control_tokens
        self._reasoning_keys = [key for key in REASONING_KEYS if re.search(rf"[.'\"]{key}\b", self._source)]
        self._knows_developer = "developer" in self._source
        self._arguments_as_text = False
        try:
            # DeepSeek's templates take a call's arguments only as JSON text. Most others would quote that text.
            self._arguments_as_text = "{'key': 'value'}" in self.write(Conversation(_PROBE, [_TOOL]))
        except TemplateError as error:
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise UserError(
                    f"The chat template is not valid Jinja: line {error.__cause__.lineno}: {error}"
                ) from None
            self._arguments_as_text = isinstance(error.__cause__, TypeError)

    @cached_property
    def control(self) -> ControlTokens:
        return ControlTokens(self._tokenizer)

    def names(self, role: str) -> bool:
        return f"'{role}'" in self._source or f'"{role}"' in self._source

    def encode(self, conversation: Conversation, prompt: bool = False) -> Tokenized:
        """The tokens that a model is trained on, or with `prompt` those that it is to answer."""
        text = self.write(self.disguised(self.fitted(conversation, prompt)), prompt)
        if not is_valid_unicode(text):
            raise TemplateError(NOT_UNICODE)
        return self.control.encode(text)

    def disguised(self, conversation: Conversation) -> Conversation:
        """So that `control` takes only the template's own control tokens for tokens."""
        if self._parse_control_tokens:
            return conversation
        return replace(
            conversation,
            messages=self.control.escape(conversation.messages),
            tools=self.control.escape(conversation.tools),
            template_variables=self.control.escape(conversation.template_variables),
        )

    def fitted(self, conversation: Conversation, prompt: bool = False) -> Conversation:
        """Moves what the template would drop to where it has a place.

        Reasoning opens its message, if the template knows it only by its tags. A system prompt opens the user's next
        message, as in Gemma 3.
        """
        if "<think>" in self._source and not self._reasoning_keys:
            conversation = replace(conversation, messages=list(map(_with_reasoning_inline, conversation.messages)))
        messages = conversation.messages
        has_system = any(message["role"] in SYSTEM_ROLES for message in messages)
        if not has_system or self._writes_system(conversation, prompt):
            return conversation
        if any(message["role"] in SYSTEM_ROLES for message in messages[1:]):  # many templates take only a first one
            later_moved = replace(conversation, messages=[messages[0], *_without_system(messages[1:])])
            if self._writes_system(later_moved, prompt):
                return later_moved
        return replace(conversation, messages=_without_system(messages))

    def _writes_system(self, conversation: Conversation, prompt: bool) -> bool:
        marked = Marked(conversation)
        try:
            places = Rendering(self.write(marked.conversation, prompt), marked.parts).places
        except TemplateError:
            return False
        return all(number in places for number, part in enumerate(marked.parts) if part.kind == SYSTEM)

    def write(self, conversation: Conversation, prompt: bool = False) -> str:
        """With `prompt`, the text ends with the cue for the assistant to answer."""
        try:
            (text,), _ = self._render(
                [list(map(self._adapted, conversation.messages))],
                tools=conversation.tools,
                chat_template=self._source_for_tools if conversation.tools else self._source,
                add_generation_prompt=prompt,
                **(self._tokens | conversation.template_variables),
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateError(str(error)) from error
        return text

    def write_some(self, conversation: Conversation, messages: list[Message], prompt: bool = False) -> str:
        """Nothing, if the template refuses these messages without the others."""
        try:
            return self.write(replace(conversation, messages=messages), prompt)
        except TemplateError:
            return ""

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:  # OpenAI's newer word
            return {**message, "role": "system"}
        thought = _reasoning(message)
        if thought and self._reasoning_keys and not any(map(message.get, self._reasoning_keys)):
            message = {**message, self._reasoning_keys[0]: thought}  # each family has its own name for it
        if self._arguments_as_text and "tool_calls" in message:
            return {**message, "tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
        return message


def _reasoning(message: Message) -> Any:
    return next(filter(None, map(message.get, REASONING_KEYS)), None)


def _with_reasoning_inline(message: Message) -> Message:
    thought = _reasoning(message)
    if not isinstance(thought, str) or "</think>" in message["content"] or "unlearnt" in message:
        return message
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return {**rest, "content": f"<think>\n{thought.strip()}\n</think>\n\n{message['content']}"}


def _without_system(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message["role"] in SYSTEM_ROLES:
            waiting += [message["content"]] if message["content"].strip() else []
            continue
        if waiting and message["role"] == "user":
            message = {**message, "content": "\n\n".join([*waiting, message["content"]])}
        elif waiting:
            result.append({"role": "user", "content": "\n\n".join(waiting), "weight": 0})
        waiting = []
        result.append(message)
    if waiting:
        result.append({"role": "user", "content": "\n\n".join(waiting), "weight": 0})
    return result


def _with_text_arguments(call: dict) -> dict:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}

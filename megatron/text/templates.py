"""Running a tokenizer's Jinja chat template, and locating each part of a conversation in its output.

`ChatTemplate` renders a conversation, after adapting it to what the template supports.

To build a loss mask, each part (a message's text, its reasoning, a tool call) must be found again in the rendered text.
Searching for the part's text is not enough, since "a" also occurs in "assistant". So the template also renders a
`MarkedConversation`, which has a numbered marker before each part, and `Rendering` reads the markers' positions.
Markers consist of digits, which survive JSON encoding, changes of case and trimming.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from megatron.messages import UserError
from megatron.text.chat_messages import REASONING_KEYS, Message, Tool, first_value
from megatron.text.conversations import SYSTEM_ROLES, Conversation
from megatron.text.records import NOT_UNICODE_MESSAGE, is_valid_unicode
from megatron.tokenizer.base import HuggingFaceTokenizer
from megatron.tokenizer.control import ControlTokens, Tokenized

# The kinds of part. Each value is the phrase that error messages use.
SYSTEM = "the system prompt"
REASONING = "reasoning"
TOOLS = "the tools' definitions"
SPEAKER = "a speaker's name"
TEXT = "the text"
TOOL_CALL = "a tool call"
TOOL_RESULT = "a tool's result"

_KIND_OF_ROLE = {"system": SYSTEM, "developer": SYSTEM, "tool": TOOL_RESULT}
# Arbitrary digits that no real text should contain. Eight more digits give the part's index.
_MARKER_PREFIX = "9046172835509137"
_MARKER = re.compile(rf"{_MARKER_PREFIX}(\d{{8}})")
# Templates look for these tags and rewrite them and the whitespace around them, so they are not part of any part.
_TAGS = re.compile(r"(</?(?:think|tool_response)>)")

# A conversation with one tool call, which shows how a template takes the call's arguments.
_PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}, "required": ["key"]}
_PROBE_CALL = {"id": "abcde1234", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
_PROBE = Conversation(
    messages=[{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}],
    tools=[{"type": "function", "function": {"name": "f", "description": "d", "parameters": _PROBE_SCHEMA}}],
)


class TemplateError(Exception):
    """The template rejects a conversation."""


class ChatTemplate:
    """A tokenizer's chat template. Throughout, `prompt=True` is transformers' `add_generation_prompt`."""

    def __init__(self, tokenizer: HuggingFaceTokenizer, parse_control_tokens: bool = False) -> None:
        """With `parse_control_tokens`, a control token's text in a message becomes that token, as in transformers."""
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render_jinja = render_jinja_template  # the sandboxed renderer behind `apply_chat_template`
        self._tokenizer = tokenizer
        self._parse_control_tokens = parse_control_tokens
        self._source = tokenizer.chat_template or ""
        self._tool_use_source = tokenizer.extras.templates.get("tool_use", self._source)  # as transformers chooses
        # The keys that the template reads, as in `message.thinking` or `message['thinking']`.
        self._reasoning_keys = [key for key in REASONING_KEYS if re.search(rf"[.'\"]{key}\b", self._source)]
        self._supports_developer_role = "developer" in self._source

        # DeepSeek's templates take a call's arguments only as JSON text. Most others would quote that text again.
        # Given a dict, a template of the first kind writes its Python repr, or fails to join it to a string.
        self._takes_json_arguments = False
        try:
            self._takes_json_arguments = "{'key': 'value'}" in self.render(_PROBE)
        except TemplateError as error:
            if isinstance(error.__cause__, TemplateSyntaxError):
                raise UserError(
                    f"The chat template is not valid Jinja: line {error.__cause__.lineno}: {error}"
                ) from None
            self._takes_json_arguments = isinstance(error.__cause__, TypeError)

    @cached_property
    def control(self) -> ControlTokens:
        return ControlTokens(self._tokenizer)

    def encode(self, conversation: Conversation, prompt: bool = False) -> Tokenized:
        """Return the tokens that a model is trained on, or with `prompt` the tokens that it should continue."""
        text = self.render(self.escape(self.adapt(conversation, prompt)), prompt)
        if not is_valid_unicode(text):
            raise TemplateError(NOT_UNICODE_MESSAGE)
        return self.control.encode(text)

    def render(self, conversation: Conversation, prompt: bool = False) -> str:
        """Return the template's text for a conversation. Raise TemplateError if the template fails."""
        try:
            (text,), _ = self._render_jinja(
                [list(map(self._adapt_message, conversation.messages))],
                tools=conversation.tools,
                chat_template=self._tool_use_source if conversation.tools else self._source,
                add_generation_prompt=prompt,
                **(self._tokenizer.special_tokens | conversation.template_variables),
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateError(str(error)) from error
        return text

    def render_excerpt(self, conversation: Conversation, messages: list[Message], prompt: bool = False) -> str:
        """Render only some of a conversation's messages. Return no text if the template rejects them on their own."""
        try:
            return self.render(replace(conversation, messages=messages), prompt)
        except TemplateError:
            return ""

    def mentions_role(self, role: str) -> bool:
        return f"'{role}'" in self._source or f'"{role}"' in self._source

    def escape(self, conversation: Conversation) -> Conversation:
        """Escape the control tokens in a conversation, so that only those the template writes are encoded as such."""
        if self._parse_control_tokens:
            return conversation
        return replace(
            conversation,
            messages=self.control.escape(conversation.messages),
            tools=self.control.escape(conversation.tools),
            template_variables=self.control.escape(conversation.template_variables),
        )

    def adapt(self, conversation: Conversation, prompt: bool = False) -> Conversation:
        """Move what the template would drop to where it will be rendered.

        Reasoning goes to the start of its message, if the template knows it only by its `<think>` tags. A system prompt
        goes to the start of the next user message, as Gemma 3's template does itself.
        """
        if "<think>" in self._source and not self._reasoning_keys:
            conversation = replace(conversation, messages=list(map(_inline_reasoning, conversation.messages)))
        messages = conversation.messages
        if not _has_system_message(messages) or self._renders_system_messages(conversation, prompt):
            return conversation
        if _has_system_message(messages[1:]):  # many templates accept one only as the first message
            only_first = replace(conversation, messages=[messages[0], *_merge_system_messages(messages[1:])])
            if self._renders_system_messages(only_first, prompt):
                return only_first
        return replace(conversation, messages=_merge_system_messages(messages))

    def _renders_system_messages(self, conversation: Conversation, prompt: bool) -> bool:
        marked = MarkedConversation(conversation)
        try:
            rendering = Rendering(self.render(marked.conversation, prompt), marked.parts)
        except TemplateError:
            return False
        return all(index in rendering.positions for index, part in enumerate(marked.parts) if part.kind == SYSTEM)

    def _adapt_message(self, message: Message) -> Message:
        """Spell a message's role, reasoning and tool calls as this template expects them."""
        if message["role"] == "developer" and not self._supports_developer_role:  # OpenAI's newer name for it
            return {**message, "role": "system"}
        reasoning = first_value(message, REASONING_KEYS)
        if reasoning and self._reasoning_keys and not any(map(message.get, self._reasoning_keys)):
            message = {**message, self._reasoning_keys[0]: reasoning}  # each model family has its own key for it
        if self._takes_json_arguments and "tool_calls" in message:
            return {**message, "tool_calls": list(map(_serialize_arguments, message["tool_calls"]))}
        return message


@dataclass(frozen=True)
class Part:
    """A piece of a conversation that should appear in the rendered text."""

    kind: str
    turn: int | None
    """The index of the message in whose turn it belongs."""
    text: str
    arguments: tuple[str, ...] = ()
    """The keys and values of a tool call's arguments. They cannot carry a marker, but must appear in the same turn."""
    is_name: bool = False
    """A template may write a name more than once."""
    offset: int | None = None
    """Where it starts in its message's content, if it is a piece of that."""


class Marker(NamedTuple):
    position: int
    """Where the part starts in the rendered text."""
    part_index: int


class MarkedConversation:
    """A copy of a conversation, `conversation`, with a marker before each of its `parts`."""

    def __init__(self, original: Conversation) -> None:
        self.parts: list[Part] = []
        tools = original.tools and list(map(self._mark_tool, original.tools))
        messages = [self._mark_message(turn, message) for turn, message in enumerate(original.messages)]
        self.conversation = replace(original, messages=messages, tools=tools)

    def _mark(self, kind: str, turn: int | None, text: str, offset: int | None = None, **details: Any) -> str:
        """Register `text` as a part, and return it with its marker. Templates trim, so it follows any whitespace."""
        stripped = text.strip()
        if not stripped:
            return text
        start = len(text) - len(text.lstrip())
        if offset is not None:
            offset += start
        self.parts.append(Part(kind, turn, stripped, offset=offset, **details))
        return f"{text[:start]}{_MARKER_PREFIX}{len(self.parts) - 1:08}{text[start:]}"

    def _mark_tool(self, tool: Tool) -> Tool:
        if isinstance(tool.get("function"), dict):
            return {**tool, "function": self._mark_tool(tool["function"])}
        marked = dict(tool)
        for key in ("name", "description"):
            if isinstance(tool.get(key), str):
                marked[key] = self._mark(TOOLS, None, tool[key], is_name=key == "name")
        return marked

    def _mark_message(self, turn: int, message: Message) -> Message:
        marked = dict(message)
        if isinstance(message.get("name"), str) and message["role"] != "tool":
            marked["name"] = self._mark(SPEAKER, None, message["name"], is_name=True)

        marked_reasoning: dict[str, str] = {}  # the same text under several keys is one part
        for key in REASONING_KEYS:
            text = message.get(key)
            if isinstance(text, str):
                if text not in marked_reasoning:
                    marked_reasoning[text] = self._mark(REASONING, turn, text)
                marked[key] = marked_reasoning[text]

        marked["content"] = self._mark_content(turn, message["role"], message["content"])
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._mark_tool_call(turn, call) for call in message["tool_calls"]]
        return marked

    def _mark_content(self, turn: int, role: str, content: str) -> str:
        pieces = _TAGS.split(content)  # the odd pieces are the tags
        # An assistant's text before its last </think> is reasoning.
        reasoning_end = content.rfind("</think>") if role == "assistant" else -1
        offset = 0
        for index, piece in enumerate(pieces):
            if index % 2 == 0:
                kind = REASONING if offset < reasoning_end else _KIND_OF_ROLE.get(role, TEXT)
                pieces[index] = self._mark(kind, turn, piece, offset)
            offset += len(piece)
        return "".join(pieces)

    def _mark_tool_call(self, turn: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = tuple(_argument_texts(function["arguments"]))
        name = self._mark(TOOL_CALL, turn, function["name"], arguments=arguments, is_name=True)
        return {**call, "function": {**function, "name": name}}


class Rendering:
    """A template's output for a marked conversation, with the markers removed and their positions kept."""

    def __init__(self, marked_text: str, parts: list[Part]) -> None:
        pieces = _MARKER.split(marked_text)  # the odd pieces are the markers' numbers
        self.text = "".join(pieces[::2])
        self.markers: list[Marker] = []
        """In the order of the text."""
        self.positions: dict[int, list[int]] = {}
        """Every position of each part that was rendered, by the part's index."""
        self._parts = parts
        position = 0
        for before, part_index in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
            position += len(before)
            if part_index < len(parts):
                self.markers.append(Marker(position, part_index))
                self.positions.setdefault(part_index, []).append(position)

    def end_of(self, position: int, part_index: int) -> int:
        """Return where the part that starts at `position` ends, or `position` if the template has rewritten it."""
        for text in spellings(self._parts[part_index].text):
            if self.text.startswith(text, position):
                return position + len(text)
        return position

    def text_after(self, part_index: int) -> str | None:
        """Return all the text after a part, or None if the part was not rendered."""
        if part_index not in self.positions:
            return None
        return self.text[self.end_of(self.positions[part_index][0], part_index) :]


def spellings(text: str) -> Iterator[str]:
    """Yield the forms in which a template may write a text: verbatim, or escaped as in a JSON string."""
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]


def _argument_texts(value: Any) -> Iterator[str]:
    """Yield the keys, strings and numbers in a call's arguments. Templates differ in how they write the rest."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for entry in value:
            yield from _argument_texts(entry)
    elif type(value) in (str, int, float):
        yield str(value).strip()


def _inline_reasoning(message: Message) -> Message:
    """Move a message's reasoning into its content, between `<think>` tags, unless that would shift masked spans."""
    reasoning = first_value(message, REASONING_KEYS)
    if not isinstance(reasoning, str) or "</think>" in message["content"] or "masked_spans" in message:
        return message
    inlined = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    inlined["content"] = f"<think>\n{reasoning.strip()}\n</think>\n\n{message['content']}"
    return inlined


def _has_system_message(messages: list[Message]) -> bool:
    return any(message["role"] in SYSTEM_ROLES for message in messages)


def _merge_system_messages(messages: list[Message]) -> list[Message]:
    """Prepend each system message to the user message that follows it, or else turn it into a user message."""
    result: list[Message] = []
    pending: list[str] = []
    for message in messages:
        if message["role"] in SYSTEM_ROLES:
            if message["content"].strip():
                pending.append(message["content"])
            continue
        if pending and message["role"] == "user":
            message = {**message, "content": "\n\n".join([*pending, message["content"]])}
        elif pending:
            result.append({"role": "user", "content": "\n\n".join(pending), "weight": 0})
        pending = []
        result.append(message)
    if pending:
        result.append({"role": "user", "content": "\n\n".join(pending), "weight": 0})
    return result


def _serialize_arguments(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}

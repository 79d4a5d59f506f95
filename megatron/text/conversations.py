"""Reading the dataset formats of TRL, LLaMA-Factory, axolotl and OpenAI into one `Conversation`.

Besides the fields that the user names, these formats define optional ones: `system`, `input`, `history`, `tools` and so
on. They are added to the conversation unless it contains them already. Anything that has to be dropped is listed in
`Conversation.differences`, so that no part of a record is lost silently.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from megatron.text.chat_messages import (
    Message,
    Tool,
    content_text,
    drop_nulls,
    normalize_messages,
    normalize_tools,
    parse_if_json,
)
from megatron.text.records import Record, fold_case, parse_bool

SYSTEM_ROLES = ("system", "developer")
SEGMENTS_FIELD = "segments"
"""The field of axolotl's template-free format."""
MIN_MATCH_CHARACTERS = 20
"""A shorter text may occur inside another by chance."""

_SYSTEM_FIELDS = ("system", "system_prompt")
_INPUT_FIELDS = ("input", "context")
_MEDIA_FIELDS = ("image", "images", "videos", "audios")
_PYTHON_REPR = re.compile(r"\[?\{'(role|content|from|value)': ")  # how pandas writes messages to a CSV file


class Difference(NamedTuple):
    """A way in which an example's tokens differ from its record."""

    description: str
    fix: str | None = None
    """What the user can do about it. None if it is harmless: the model still learns the right thing."""


@dataclass(frozen=True)
class Conversation:
    """The input of a chat template."""

    messages: list[Message]
    tools: list[Tool] | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    differences: tuple[Difference, ...] = ()
    """What the record's format defines, but the conversation does not hold."""
    num_response_messages: int | None = None
    """How many final messages a reward applies to, if the record says so. Otherwise it applies to the last response."""

    def with_difference(self, difference: Difference) -> "Conversation":
        return replace(self, differences=(*self.differences, difference))

    def up_to(self, turn: int) -> "Conversation":
        """Return the conversation without the messages after the one at index `turn`."""
        return replace(self, messages=self.messages[: turn + 1])


class PromptAndResponse(NamedTuple):
    prompt: list[Message]
    response: list[Message]
    repeats_prompt: bool
    """Whether the response's field held the whole chat."""


class Segment(NamedTuple):
    text: str
    is_trained: bool


class ConversationReader:
    """Builds conversations from the records of one dataset."""

    def __init__(self, fields: Iterable[str], role: str = "assistant", rename_roles: bool = True) -> None:
        """`fields` are the fields that the user has named, and `role` is the role that responds."""
        self._fields = list(fields)
        self._folded_fields = set(map(fold_case, self._fields))
        self._role = role
        self._rename_roles = rename_roles

    def with_field(self, field: str) -> "ConversationReader":
        """Return a reader that treats one more field as named by the user."""
        return ConversationReader([*self._fields, field], self._role, self._rename_roles)

    def read_chat(self, record: Record, field: str) -> Conversation:
        """Read a record whose field holds a list of messages."""
        return self.build(record, self._read_messages(record, field))

    def read_completion(self, record: Record, prompt_field: str, response_field: str) -> Conversation:
        """Read a prompt and a response, each as text or, as in TRL, as messages. The prompt is masked."""
        prompt, response, repeats_prompt = self.read_prompt_and_response(record, prompt_field, response_field)
        conversation = self.build(record, [*prompt, *response])
        value = record.value(response_field)
        if isinstance(value, list) and len(value) > 1 and isinstance(value[0], str):
            # These may be alternative answers, a chosen and a rejected one, or steps of which some are wrong.
            description = f"the field {response_field!r} holds several texts, which are joined into one response"
            fix = "Give each good response a record of its own."
            conversation = conversation.with_difference(Difference(description, fix))
        if repeats_prompt:
            return conversation
        return replace(conversation, num_response_messages=len(response))

    def read_instructions(self, record: Record) -> Iterator[Conversation]:
        """Read Alpaca's `input` and `output`, Dolly's `context` and `response`, or Self-Instruct's `instances`."""
        for instance in expand_instances(record):
            # The response is in the first of the two fields that has a value. Without either, the error names `output`.
            present = list(filter(instance.key, ("output", "response"))) or ["output"]
            filled = [name for name in present if instance.value(name) not in (None, "")] or present
            conversation = self.read_completion(instance, "instruction", filled[0])
            if instance.value(filled[0]) != instance.value(filled[-1]):
                conversation = conversation.with_difference(_dropped_field("response", "differs from 'output'"))
            yield conversation

    def read_prompt_and_response(self, record: Record, prompt_field: str, response_field: str) -> PromptAndResponse:
        """Read both fields as messages, and separate them if the response's field repeats the prompt."""
        prompt = self.read_field(record, prompt_field, "user")
        response = self.read_field(record, response_field, self._role)
        num_repeated = self._count_repeated_messages(prompt, response)
        if num_repeated == 0:
            prompt = self.add_context(record, mask_messages(prompt), prompt_field)
            return PromptAndResponse(prompt, response, repeats_prompt=False)

        # The chat's version of the prompt wins. Only a system prompt that it lacks is carried over.
        repeated = response[:num_repeated]
        missing_system = []
        for message in prompt:
            if message["role"] in SYSTEM_ROLES and not _occurs_in(message, repeated):
                missing_system.append(message)
        prompt = self.add_context(record, mask_messages(missing_system + repeated), prompt_field=None)
        return PromptAndResponse(prompt, response[num_repeated:], repeats_prompt=True)

    def read_field(self, record: Record, field: str, role: str) -> list[Message]:
        """Read a field that holds messages, one message, or a text, which becomes a message from `role`."""
        if holds_messages(record, field):
            return self._read_messages(record, field)
        return [{"role": role, "content": _text_or_number(record, field)}]

    def add_context(self, record: Record, prompt: list[Message], prompt_field: str | None) -> list[Message]:
        """Add Alpaca's `history`, `instruction` and `input` to the prompt, unless it contains them already."""
        prompt_text = "\n".join(message["content"] for message in prompt)
        # A bare instruction never includes its input or history, so a match in it would be a coincidence.
        is_bare = prompt_field is not None and fold_case(prompt_field) == "instruction"
        instructions = self._read_context_texts(record, ["instruction"])
        before = [text for text in instructions if not _contains(prompt_text, text)]
        inputs = self._read_context_texts(record, _INPUT_FIELDS)
        after = [text for text in inputs if is_bare or not _contains(prompt_text, text)]

        prompt = list(prompt)
        if before or after:
            if not prompt or prompt[-1]["role"] != "user":
                prompt.append({"role": "user", "content": "", "weight": 0})
            pieces = filter(str.strip, [*before, prompt[-1]["content"], *after])
            prompt[-1] = {**prompt[-1], "content": "\n\n".join(pieces)}

        history = self._read_history(record)
        if history and (is_bare or not all(_contains(prompt_text, message["content"]) for message in history)):
            start = 0  # the history goes after any system messages
            while start < len(prompt) and prompt[start]["role"] in SYSTEM_ROLES:
                start += 1
            prompt[start:start] = history
        return prompt

    def build(self, record: Record, messages: list[Message]) -> Conversation:
        """Make a conversation of `messages`, with the record's system prompt, tools and template variables."""
        variables = drop_nulls(_json_value(record, "chat_template_kwargs")) or {}
        if not isinstance(variables, dict):
            raise record.error("the field 'chat_template_kwargs' must be an object.")
        tools, differences = self._read_tools(record)
        for name in _MEDIA_FIELDS:
            if self._has_extra_field(record, name):
                differences.append(_dropped_field(name, "is not text"))
        if any(message.get("has_media") for message in messages):
            description = "a part of a message is not text, and is dropped"
            differences.append(Difference(description, "Deepy's models read only text."))

        has_own_system = messages and messages[0]["role"] in SYSTEM_ROLES and messages[0]["content"].strip()
        for name in _SYSTEM_FIELDS:
            system = self._read_system_prompt(record, name, messages)
            if system and has_own_system:  # as in LLaMA-Factory and axolotl
                differences.append(Difference(f"the chat's own system prompt takes the place of the field {name!r}"))
            elif system:
                messages = [system, *messages]
        return Conversation(messages, tools or None, variables, tuple(differences))

    def _count_repeated_messages(self, prompt: list[Message], response: list[Message]) -> int:
        """Count the response's leading messages that repeat the prompt. Datasets often put the whole chat there."""
        if not prompt or not response:
            return 0
        if response[0]["role"] == self._role:
            is_prefix = len(prompt) <= len(response) and all(map(_is_same_message, prompt, response))
            return len(prompt) if is_prefix else 0
        # Find the prompt's messages in order. Only a system message may be missing.
        end = 0
        for message in prompt:
            for index in range(end, len(response)):
                if _is_same_message(message, response[index]):
                    end = index + 1
                    break
            else:
                if message["role"] not in SYSTEM_ROLES:
                    return 0
        return end

    def _has_extra_field(self, record: Record, field: str) -> bool:
        """Return whether the record has a value in a field that the user has not named."""
        return field not in self._folded_fields and _has_value(record, field)

    def _read_messages(self, record: Record, field: str) -> list[Message]:
        raw_messages = _raw_messages(record, field)
        tools, _ = self._read_tools(record)
        return normalize_messages(record, field, raw_messages, tools, self._rename_roles)

    def _read_context_texts(self, record: Record, fields: Iterable[str]) -> list[str]:
        texts = []
        for name in fields:
            if not self._has_extra_field(record, name) or _nested_request(record, name):
                continue
            value = record.value(name)
            parts = value if isinstance(value, list) else [value]
            if not all(type(part) in (str, bytes, int, float) for part in parts):
                raise record.error(f"the field {name!r} belongs in the prompt, and is not text.\n{_ignore_hint(name)}")
            text = _text_or_number(record, name)
            if text.strip() and text not in texts:
                texts.append(text)
        return texts

    def _read_history(self, record: Record) -> list[Message]:
        """Read the earlier turns in `history`, as messages or as Alpaca's [prompt, response] pairs."""
        if not self._has_extra_field(record, "history"):
            return []
        history = _json_value(record, "history")
        if not history:
            return []
        if holds_messages(record, "history"):
            return self._read_messages(record, "history")
        if not isinstance(history, list) or not all(map(_is_text_pair, history)):
            example = '[["Hello", "Hi"]]'
            raise record.error(
                f"the field 'history' must be a list of pairs, such as {example}.\n{_ignore_hint('history')}"
            )
        messages = []
        for prompt, response in history:
            messages.append({"role": "user", "content": prompt})
            messages.append({"role": self._role, "content": response})
        return messages

    def _read_system_prompt(self, record: Record, field: str, messages: list[Message]) -> Message | None:
        """Return the system prompt in a field, unless the messages contain it already."""
        if not self._has_extra_field(record, field):
            return None
        text = content_text(record.value(field))
        if text is None:
            raise record.error(f"the field {field!r} must be the text of a system prompt.\n{_ignore_hint(field)}")
        system = {"role": "system", "content": text}
        if not text.strip() or _occurs_in(system, messages):
            return None
        user_text = "\n".join(message["content"] for message in messages if message["role"] == "user")
        if len(text) >= MIN_MATCH_CHARACTERS and text.strip() in user_text:  # the prompt was assembled beforehand
            return None
        return system

    def _read_tools(self, record: Record) -> tuple[list[Tool], list[Difference]]:
        """Return the record's tool definitions, and a difference if they are malformed and so dropped."""
        holder = record
        for name in (*self._fields, "input"):
            request = _nested_request(record, name)
            if request:
                holder = request
                break
        tools_field = "tools" if _has_value(holder, "tools") else "functions"
        tools = _json_value(holder, tools_field)
        if not tools:
            return [], []
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            return [], [_dropped_field(tools_field, "is no list of definitions")]
        tools = normalize_tools(tools)
        # ShareGPT's tools, and those under OpenAI's older name, lack the wrapper that templates expect.
        if tools_field == "functions" or any(_is_sharegpt(record, name) for name in self._fields):
            tools = list(map(_wrap_tool, tools))
        return tools, []


def read_prompt(record: Record, field: str) -> Conversation:
    """Read a prompt for generation, as text or messages, with all that training would add from the other fields."""
    reader = ConversationReader([field])
    prompt = reader.add_context(record, reader.read_field(record, field, "user"), field)
    conversation = reader.build(record, prompt)
    for difference in conversation.differences:
        if difference.fix:
            raise record.error(f"{difference.description}. Remove that from the file.")
    return conversation


def read_segments(record: Record) -> list[Segment]:
    """Read a record in axolotl's template-free format."""
    entries = parse_if_json(record, record.value(SEGMENTS_FIELD))
    if not isinstance(entries, list) or not all(map(_is_segment, entries)):
        example = '[{"label": true, "text": "Hello"}]'
        raise record.error(f"the field {SEGMENTS_FIELD!r} must be a list such as {example}.")
    segments = []
    for entry in entries:
        text = replace(record, fields=entry).text("text")
        segments.append(Segment(text, is_trained=bool(parse_bool(entry["label"]))))
    return segments


def expand_instances(record: Record) -> list[Record]:
    """Return one record for each of Self-Instruct's `instances`, or the record itself if it has no such field."""
    instances = record.value("instances") if record.key("instances") else [{}]
    if not isinstance(instances, list) or not all(isinstance(instance, dict) for instance in instances):
        raise record.error("the field 'instances' must be a list of objects with an input and an output.")
    return [replace(record, fields={**record.fields, **instance}) for instance in instances]


def holds_messages(record: Record, field: str) -> bool:
    """Return whether a field holds chat messages, rather than text."""
    value = _cell_value(record, field)
    if isinstance(value, str):
        # Python's notation counts as messages here, so that `_raw_messages` can reject it with an explanation.
        return record.is_from_csv and _PYTHON_REPR.match(value) is not None
    if isinstance(value, list) and value:
        value = value[0]
    return _is_message(value) or _nested_request(record, field) is not None


def mask_messages(messages: list[Message]) -> list[Message]:
    """Return copies of the messages that do not count in the loss."""
    return [{**message, "weight": 0} for message in messages]


# Fields


def _has_value(record: Record, field: str) -> bool:
    if record.key(field) is None:
        return False
    value = record.value(field)
    if value != value or value in (None, "", [], {}):  # the first test is for NaN
        return False
    return not (record.is_from_csv and value == "[]")


def _text_or_number(record: Record, field: str) -> str:
    value = record.value(field)
    if type(value) in (int, float) and value == value:  # not NaN
        return str(value)
    return record.text(field)


def _json_value(record: Record, field: str) -> Any:
    """Return the value of a field that must be structured, parsing it if it is JSON text. None if it is missing."""
    if not record.key(field):
        return None
    return parse_if_json(record, record.value(field))


def _cell_value(record: Record, field: str) -> Any:
    """Return the value of a field that may be text or messages.

    Only in a CSV file is JSON text parsed. Elsewhere it is a text that happens to look like messages.
    """
    value = record.value(field)
    return parse_if_json(record, value) if record.is_from_csv else value


def _nested_request(record: Record, field: str) -> Record | None:
    """Return the field as a record if it has its own `messages` and `tools`, as in OpenAI's preference files."""
    if not record.key(field):
        return None
    value = _cell_value(record, field)
    if isinstance(value, dict) and "messages" in value:
        return replace(record, fields=value)
    return None


def _raw_messages(record: Record, field: str) -> list[Message]:
    """Return a field's messages as a list of dicts, with the keys that the file has."""
    record.value(field)  # raises if the field is missing
    request = _nested_request(record, field)
    value = _json_value(request, "messages") if request else _json_value(record, field)
    if _is_message(value):
        return _columns_to_messages(value)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        problem = f'the field {field!r} must be a list such as [{{"role": "user", "content": "Hello"}}].'
        if isinstance(value, str) and value.startswith(("[{'", "{'")):
            problem += " It is in Python's notation, as pandas writes lists to a CSV. Save the data as JSON Lines."
        raise record.error(problem)
    return value


def _columns_to_messages(message: Message) -> list[Message]:
    """Transpose a `datasets.Sequence`, which stores messages as one list per key. A single message stays as it is."""
    columns = list(message.values())
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [message]
    return [dict(zip(message, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(str.lower, value))


def _is_segment(value: Any) -> bool:
    return isinstance(value, dict) and parse_bool(value.get("label")) is not None


def _is_text_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _is_sharegpt(record: Record, field: str) -> bool:
    """Return whether the field has ShareGPT's turns, or is the instruction of LLaMA-Factory's Alpaca format."""
    value = _json_value(record, field)
    if fold_case(field) == "instruction":
        return True
    turns = value if isinstance(value, list) else [value]
    return any(isinstance(turn, dict) and ("from" in turn or turn.get("role") == "function_call") for turn in turns)


def _wrap_tool(tool: Tool) -> Tool:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _dropped_field(field: str, reason: str) -> Difference:
    return Difference(f"the field {field!r} {reason}, and is dropped", _ignore_hint(field))


def _ignore_hint(field: str) -> str:
    return f"If it is not meant for the model, add --ignore-fields {field}."


# Detecting repeated text


def _is_same_message(message: Message, other: Message) -> bool:
    """Compare loosely: a prompt's own field often differs from the chat in whitespace, or by a leading instruction."""
    are_both_system = message["role"] in SYSTEM_ROLES and other["role"] in SYSTEM_ROLES
    if message["role"] != other["role"] and not are_both_system:
        return False
    text = message["content"].strip()
    other_text = other["content"].strip()
    return text == other_text or (message["role"] == "user" and _contains(other_text, text))


def _occurs_in(message: Message, messages: list[Message]) -> bool:
    return any(_is_same_message(message, other) for other in messages)


def _contains(text: str, part: str) -> bool:
    """Return whether `text` includes `part`. A short part must end a line, or the match may be a coincidence."""
    part = part.strip()
    if part not in text:
        return False
    if len(part) >= MIN_MATCH_CHARACTERS:
        return True
    return any(f" {line.strip()}".endswith(f" {part}") for line in text.splitlines())

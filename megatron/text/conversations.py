"""The records of TRL, LLaMA-Factory, axolotl and OpenAI as one kind of conversation: the one that templates take."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from megatron.text.chat_messages import (
    Message,
    Tool,
    content_text,
    parsed,
    read_messages,
    tools_as_written,
    without_nulls,
)
from megatron.text.records import Record, fold_case, parse_bool

SYSTEM_ROLES = ("system", "developer")
SEGMENTS = "segments"  # the field of axolotl's format that needs no template
_SYSTEM_FIELDS = ("system", "system_prompt")
_INPUT_FIELDS = ("input", "context")
_MEDIA_FIELDS = ("image", "images", "videos", "audios")
_PYTHON_NOTATION = re.compile(r"\[?\{'(role|content|from|value)': ")  # as pandas writes messages to a CSV
NO_COINCIDENCE = 20  # characters. A shorter text may occur inside another by chance.


class Difference(NamedTuple):
    """A way in which an example's tokens differ from its record."""

    what: str
    remedy: str | None = None
    """None if the model learns the right thing all the same."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    losses: tuple[Difference, ...] = ()
    """What the record's format defines and the conversation does not hold."""
    judged: int | None = None
    """How many messages at the end a reward judges, if the record says so. Otherwise it judges the last response."""


class Joined(NamedTuple):
    prompt: list[Message]
    response: list[Message]
    was_repeated: bool
    """Whether the response's field held the whole chat."""


def read_prompt(record: Record, field: str) -> Conversation:
    """A prompt, as text or messages, with all that training would add to it from the record's other fields."""
    reader = ConversationReader([field])
    conversation = reader.conversation(record, reader.with_context(record, reader.side(record, field, "user"), field))
    for what, remedy in conversation.losses:
        if remedy:
            raise record.error(f"{what}. Remove that from the file.")
    return conversation


def expand_instances(record: Record) -> list[Record]:
    """The record with the fields of each of its `instances`, as in Self-Instruct. Without those, the record itself."""
    instances = record.value("instances") if record.key("instances") else [{}]
    if not isinstance(instances, list) or not all(isinstance(instance, dict) for instance in instances):
        raise record.error("the field 'instances' must be a list of objects with an input and an output.")
    return [replace(record, fields={**record.fields, **fields}) for fields in instances]


def read_segments(record: Record) -> list[tuple[str, bool]]:
    """Each text, and whether it is learnt."""
    given = parsed(record, record.value(SEGMENTS))
    if not isinstance(given, list) or not all(
        isinstance(s, dict) and parse_bool(s.get("label")) is not None for s in given
    ):
        raise record.error(f'the field {SEGMENTS!r} must be a list such as [{{"label": true, "text": "Hello"}}].')
    return [(replace(record, fields=segment).text("text"), bool(parse_bool(segment["label"]))) for segment in given]


class ConversationReader:
    def __init__(self, fields: Iterable[str], role: str = "assistant", rename_roles: bool = True) -> None:
        """`fields` are those that the user has named, and `role` is who responds."""
        self._fields = list(fields)
        self._named = set(map(fold_case, self._fields))
        self._role = role
        self._rename_roles = rename_roles

    def also_reading(self, field: str) -> "ConversationReader":
        return ConversationReader([*self._fields, field], self._role, self._rename_roles)

    def chat(self, record: Record, field: str) -> Conversation:
        return self.conversation(record, self._messages(record, field))

    def pair(self, record: Record, prompt_field: str, response_field: str) -> Conversation:
        """Each side is text or, as in TRL, messages. Those in the prompt's field do not count."""
        prompt, response, was_repeated = self.joined(record, prompt_field, response_field)
        conversation = self.conversation(record, [*prompt, *response])
        given = record.value(response_field)
        if isinstance(given, list) and len(given) > 1 and isinstance(given[0], str):
            # Such as alternative answers, a chosen and a rejected one, or steps of which some are wrong.
            what = f"the field {response_field!r} holds several texts, which are joined into one response"
            joining = Difference(what, "Give each good response a record of its own.")
            conversation = replace(conversation, losses=(*conversation.losses, joining))
        return replace(conversation, judged=None if was_repeated else len(response))

    def instructions(self, record: Record) -> Iterator[Conversation]:
        """Alpaca's input and output, Dolly's context and response, or Self-Instruct's list of instances."""
        for instance in expand_instances(record):
            answers = [name for name in ("output", "response") if instance.key(name)] or ["output"]
            given = [name for name in answers if instance.value(name) not in (None, "")] or answers
            conversation = self.pair(instance, "instruction", given[0])
            if instance.value(given[0]) != instance.value(given[-1]):
                rival = _unread("response", "differs from 'output'")
                conversation = replace(conversation, losses=(*conversation.losses, rival))
            yield conversation

    def joined(self, record: Record, prompt_field: str, response_field: str) -> Joined:
        prompt = self.side(record, prompt_field, "user")
        response = self.side(record, response_field, self._role)
        repeated = self._repeated(prompt, response)
        if repeated:
            opening = [m for m in prompt if m["role"] in SYSTEM_ROLES and not _occurs(m, response[:repeated])]
            prompt = [*opening, *response[:repeated]]
        prompt = [{**message, "weight": 0} for message in prompt]
        prompt = self.with_context(record, prompt, None if repeated else prompt_field)
        return Joined(prompt, response[repeated:], bool(repeated))

    def _repeated(self, prompt: list[Message], response: list[Message]) -> int:
        """How many messages of the response give the prompt again. Many datasets put the whole chat there."""
        if not prompt or not response:
            return 0
        if response[0]["role"] == self._role:
            is_prefix = len(prompt) <= len(response) and all(map(_is_repeat, prompt, response))
            return len(prompt) if is_prefix else 0
        end = 0
        for message in prompt:
            place = next((i for i in range(end, len(response)) if _is_repeat(message, response[i])), None)
            if place is not None:
                end = place + 1
            elif message["role"] not in SYSTEM_ROLES:
                return 0
        return end

    def side(self, record: Record, field: str, role: str) -> list[Message]:
        """A field of messages, of one message, or of a text from `role`."""
        if holds_messages(record, field):
            return self._messages(record, field)
        return [{"role": role, "content": _answer(record, field)}]

    def with_context(self, record: Record, prompt: list[Message], field: str | None) -> list[Message]:
        """Adds Alpaca's `history`, `instruction` and `input`, unless the prompt, from `field`, has them already."""
        said = "\n".join(message["content"] for message in prompt)
        is_bare = field is not None and fold_case(field) == "instruction"
        before = [text for text in self._texts(record, ["instruction"]) if not _contains(said, text)]
        after = [text for text in self._texts(record, _INPUT_FIELDS) if is_bare or not _contains(said, text)]
        prompt = list(prompt)
        if before or after:
            if not prompt or prompt[-1]["role"] != "user":
                prompt.append({"role": "user", "content": "", "weight": 0})
            pieces = [*before, prompt[-1]["content"], *after]
            prompt[-1] = {**prompt[-1], "content": "\n\n".join(piece for piece in pieces if piece.strip())}
        history = self._history(record)
        if history and (is_bare or not all(_contains(said, message["content"]) for message in history)):
            opening = next((i for i, message in enumerate(prompt) if message["role"] not in SYSTEM_ROLES), len(prompt))
            prompt[opening:opening] = history
        return prompt

    def conversation(self, record: Record, messages: list[Message]) -> Conversation:
        """With the record's system prompt, tools and template variables."""
        variables = without_nulls(_structured(record, "chat_template_kwargs")) or {}
        if not isinstance(variables, dict):
            raise record.error("the field 'chat_template_kwargs' must be an object.")
        tools, losses = self._tools(record)
        losses += [_unread(name, "is not text") for name in _MEDIA_FIELDS if self._is_beside(record, name)]
        if any(message.get("has_media") for message in messages):
            losses.append(
                Difference("a part of a message is not text, and is dropped", "Deepy's models read only text.")
            )
        has_own_system = any(m["role"] in SYSTEM_ROLES and m["content"].strip() for m in messages[:1])
        for name in _SYSTEM_FIELDS:
            system = self._further_system(record, name, messages)
            if system and has_own_system:  # as in LLaMA-Factory and axolotl
                losses.append(Difference(f"the chat's own system prompt takes the place of the field {name!r}"))
            elif system:
                messages = [system, *messages]
        return Conversation(messages, tools or None, variables, tuple(losses))

    def _is_beside(self, record: Record, field: str) -> bool:
        """Whether the record has something in a field that no flag names."""
        return field not in self._named and _has(record, field)

    def _texts(self, record: Record, fields: Iterable[str]) -> list[str]:
        texts = []
        for name in fields:
            if not self._is_beside(record, name) or _request(record, name):
                continue
            value = record.value(name)
            parts = value if isinstance(value, list) else [value]
            if not all(type(part) in (str, bytes, int, float) for part in parts):
                raise record.error(f"the field {name!r} belongs in the prompt, and is not text.\n{_to_ignore(name)}")
            texts.append(record.text(name) if isinstance(value, list) else _answer(record, name))
        return [text for text in dict.fromkeys(texts) if text.strip()]

    def _history(self, record: Record) -> list[Message]:
        history = _structured(record, "history") if self._is_beside(record, "history") else None
        if not history:
            return []
        if holds_messages(record, "history"):
            return self._messages(record, "history")
        if not isinstance(history, list) or not all(map(_is_text_pair, history)):
            example = '[["Hello", "Hi"]]'
            raise record.error(
                f"the field 'history' must be a list of pairs, such as {example}.\n{_to_ignore('history')}"
            )
        speakers = ("user", self._role)
        return [{"role": role, "content": text} for pair in history for role, text in zip(speakers, pair, strict=True)]

    def _further_system(self, record: Record, field: str, messages: list[Message]) -> Message | None:
        """The system prompt in a field, unless the messages have it already."""
        if not self._is_beside(record, field):
            return None
        system = content_text(record.value(field))
        if system is None:
            raise record.error(f"the field {field!r} must be the text of a system prompt.\n{_to_ignore(field)}")
        opening = {"role": "system", "content": system}
        if not system.strip() or _occurs(opening, messages):
            return None
        asked = "\n".join(message["content"] for message in messages if message["role"] == "user")
        if len(system) >= NO_COINCIDENCE and system.strip() in asked:  # a prompt that was put together beforehand
            return None
        return opening

    def _tools(self, record: Record) -> tuple[list[Tool], list[Difference]]:
        holder = next(filter(None, (_request(record, name) for name in (*self._fields, "input"))), record)
        source = "tools" if _has(holder, "tools") else "functions"
        tools = _structured(holder, source) or []
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            return [], [_unread(source, "is no list of definitions")]
        # ShareGPT's tools, and those under OpenAI's older name, lack the wrapping that templates expect.
        is_bare = bool(tools) and (source == "functions" or any(_is_sharegpt(record, name) for name in self._fields))
        return [_wrapped(tool) if is_bare else tool for tool in tools_as_written(tools)], []

    def _messages(self, record: Record, field: str) -> list[Message]:
        given = _given_messages(record, field)
        return read_messages(record, field, given, self._tools(record)[0], self._rename_roles)


def _wrapped(tool: Tool) -> Tool:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _is_sharegpt(record: Record, field: str) -> bool:
    """Whether the field has ShareGPT's turns, or is the instruction of LLaMA-Factory's other format."""
    value = _structured(record, field)
    turns = value if isinstance(value, list) else [value]
    return fold_case(field) == "instruction" or any(
        isinstance(turn, dict) and ("from" in turn or turn.get("role") == "function_call") for turn in turns
    )


def _unread(field: str, reason: str) -> Difference:
    return Difference(f"the field {field!r} {reason}, and is dropped", _to_ignore(field))


def _to_ignore(field: str) -> str:
    return f"If it is not meant for the model, add --ignore-fields {field}."


def _is_repeat(message: Message, other: Message) -> bool:
    """A prompt's own field often differs a little from the chat, as by white space or an instruction before it."""
    if message["role"] != other["role"] and not {message["role"], other["role"]} <= set(SYSTEM_ROLES):
        return False
    own = message["content"].strip()
    others = other["content"].strip()
    return own == others or (message["role"] == "user" and _contains(others, own))


def _occurs(message: Message, messages: list[Message]) -> bool:
    return any(_is_repeat(message, other) for other in messages)


def _contains(text: str, part: str) -> bool:
    """A short part must end a line, or it may be there by chance."""
    part = part.strip()
    if part not in text:
        return False
    return len(part) >= NO_COINCIDENCE or any(f" {line.strip()}".endswith(f" {part}") for line in text.splitlines())


def _is_text_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _answer(record: Record, field: str) -> str:
    value = record.value(field)
    return str(value) if type(value) in (int, float) and value == value else record.text(field)


def _has(record: Record, field: str) -> bool:
    if record.key(field) is None:
        return False
    value = record.value(field)
    return value == value and value not in (None, "", [], {}) and not (record.is_from_csv and value == "[]")


def _structured(record: Record, field: str) -> Any:
    return parsed(record, record.value(field)) if record.key(field) else None


def _given(record: Record, field: str) -> Any:
    """Only in a CSV may a text be messages in JSON. Elsewhere it is a text that happens to look so."""
    value = record.value(field)
    return parsed(record, value) if record.is_from_csv else value


def _request(record: Record, field: str) -> Record | None:
    """OpenAI's preference files give the prompt as an object, with `messages` and `tools` of its own."""
    value = _given(record, field) if record.key(field) else None
    return replace(record, fields=value) if isinstance(value, dict) and "messages" in value else None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(str.lower, value))


def _rows_of(message: Message) -> list[Message]:
    """A `Sequence` of `datasets` stores a list of messages as one list for each key."""
    columns = list(message.values())
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [message]
    return [dict(zip(message, row, strict=True)) for row in zip(*columns, strict=True)]


def holds_messages(record: Record, field: str) -> bool:
    value = _given(record, field)
    if isinstance(value, str):
        return record.is_from_csv and _PYTHON_NOTATION.match(value) is not None  # and is refused later
    first = value[0] if isinstance(value, list) and value else value
    return _is_message(first) or _request(record, field) is not None


def _given_messages(record: Record, field: str) -> list[Message]:
    record.value(field)  # names the field if it is absent
    request = _request(record, field)
    value = _structured(request, "messages") if request else _structured(record, field)
    if _is_message(value):
        return _rows_of(value)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        problem = f'the field {field!r} must be a list such as [{{"role": "user", "content": "Hello"}}].'
        if isinstance(value, str) and value.startswith(("[{'", "{'")):
            problem += " It is in Python's notation, as pandas writes lists to a CSV. Save the data as JSON Lines."
        raise record.error(problem)
    return value

"""Alpaca's, ShareGPT's, OpenAI's and TRL's records as one kind of conversation: the one that chat templates take."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megatron.text.records import Record, fold, measure, too_deep

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
FALSE_LABEL = "a response that 'label' marks as false is learnt like any other"
_SHAREGPT_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    "observation": "tool",
}
_CONTEXT_FIELDS = ("system", "history", "instruction", "input", "context")
_LEARNING_SWITCHES = ("train", "training", "loss")
_MEDIA_FIELDS = ("image", "images", "videos", "audios")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    """Each has a `role` and a `content`, both text. A `weight` of 0 keeps one out of the loss."""
    tools: list[dict[str, Any]] | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    losses: tuple[str, ...] = ()
    """What the record's format defines and the conversation does not hold, in words."""


def read_chat(record: Record, field: str) -> Conversation:
    given = _given_messages(record, field)
    is_sharegpt = any("from" in message for message in given)
    return _conversation(record, _with_system(record, _messages(record, field, given)), bare=is_sharegpt)


def read_pair(record: Record, prompt_field: str, response_field: str, role: str) -> Conversation:
    """Each side is text or, as in TRL, a list of messages. Only the response's messages count."""
    prompt, response = _side(record, prompt_field, "user"), _side(record, response_field, role)
    if response[: len(prompt)] == prompt:  # preference datasets give the whole conversation as the response
        response = response[len(prompt) :]
    messages = [*({**message, "weight": 0} for message in prompt), *response]
    return _conversation(record, messages, _unread((prompt_field, response_field)))


def read_side(record: Record, field: str, role: str, read: Iterable[str]) -> Conversation:
    """One field of a preference record: messages, or a text from `role`. `read` names all the fields in use."""
    return _conversation(record, _side(record, field, role), _unread(read))


def _side(record: Record, field: str, role: str) -> list[Message]:
    if _holds_messages(record, field):
        return _messages(record, field, _given_messages(record, field))
    return [{"role": role, "content": _answer(record, field)}]


def _unread(read: Iterable[str]) -> list[str]:
    return [name for name in _CONTEXT_FIELDS if name not in map(fold, read)]


def read_instructions(record: Record, role: str) -> Iterator[Conversation]:
    """Alpaca's input and output, Dolly's context and response, or Self-Instruct's list of instances."""
    instruction = record.text("instruction")
    instances = record.value("instances") if record.key("instances") else [record.fields]
    if not isinstance(instances, list) or not all(isinstance(instance, dict) for instance in instances):
        raise record.bad("the field 'instances' must be a list of objects with an input and an output.")
    history = _structured(record, "history") or []
    if not isinstance(history, list) or not all(map(_is_text_pair, history)):
        raise record.bad('the field \'history\' must be a list of pairs, such as [["Hello", "Hi"]].')
    for fields in instances:
        instance = replace(record, fields=fields)
        given = [_answer(instance, name) for name in ("input", "context") if instance.key(name)]
        prompt = "\n\n".join([instruction, *dict.fromkeys(text for text in given if text.strip())])
        response = _answer(instance, instance.key("output") or instance.key("response") or "output")
        messages = [
            {"role": speaker, "content": text}
            for pair in (*history, (prompt, response))
            for speaker, text in zip(("user", role), pair, strict=True)
        ]
        unread = ["response"] if instance.key("response") and instance.value("response") != response else []
        yield _conversation(record, _with_system(record, messages), unread if instance.key("output") else [])


def _is_text_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value)


def _answer(record: Record, field: str) -> str:
    value = record.value(field)
    return str(value) if type(value) in (int, float) and value == value else record.text(field)


def _conversation(
    record: Record, messages: list[Message], unread: Iterable[str] = (), bare: bool = False
) -> Conversation:
    """`bare` says that the tools are listed without OpenAI's wrapping, as under its older name `functions`."""
    source = "tools" if _has(record, "tools") else "functions"
    tools = _structured(record, source) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        tools, unread = [], [*unread, source]
    if bare or source == "functions":
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    variables = _structured(record, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise record.bad("the field 'chat_template_kwargs' must be an object.")
    losses = [f"the field {name!r} is dropped" for name in (*unread, *_MEDIA_FIELDS) if _has(record, name)]
    if record.key("label") and record.value("label") is False:  # TRL's unpaired preferences
        losses.append(FALSE_LABEL)
    return Conversation(messages, tools or None, variables, tuple(losses))


def _has(record: Record, field: str) -> bool:
    return record.key(field) is not None and bool(record.value(field))


def _with_system(record: Record, messages: list[Message]) -> list[Message]:
    given = record.value("system") if record.key("system") else None
    system = _text(given)
    if given and system is None:
        raise record.bad("the field 'system' must be the text of a system prompt.")
    if not system or not system.strip() or any(m["role"] == "system" and m["content"] == system for m in messages):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _holds_messages(record: Record, field: str) -> bool:
    value = record.value(field)
    if isinstance(value, str) and record.is_from_csv:
        if value.startswith(("[{'role': ", "[{'content': ", "[{'from': ")):  # as pandas writes them, and refused later
            return True
        value = _parsed(record, value)
    is_list = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return is_list and not {"role", "from"}.isdisjoint(map(str.lower, value[0]))


def _given_messages(record: Record, field: str) -> list[Message]:
    record.value(field)  # names the field if it is absent
    value = _structured(record, field)
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        problem = f'the field {field!r} must be a list such as [{{"role": "user", "content": "Hello"}}].'
        if isinstance(value, str) and value.startswith("[{'"):
            problem += " It is in Python's notation, as pandas writes lists to a CSV. Save the data as JSON Lines."
        raise record.bad(problem)
    return [{key.lower(): entry for key, entry in message.items() if entry is not None} for message in value]


def _messages(record: Record, field: str, given: list[Message]) -> list[Message]:
    return [_message(record, f"message {number} of {field!r}", message) for number, message in enumerate(given, 1)]


def _message(record: Record, name: str, given: Message) -> Message:
    message = {key: value for key, value in given.items() if key not in ("from", "value", "function_call", "refusal")}
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value", given.get("refusal")))
    calls = _parsed(record, message.pop("tool_calls", None)) or given.get("function_call")
    if isinstance(role, str) and "role" not in given:
        if role.lower() == "function_call":
            calls, content = _parsed(record, content), ""
        role = _SHAREGPT_ROLES.get(role.lower(), role)
    if role in ("tool", "function") and content is not None and _text(content) is None:
        content = json.dumps(content, ensure_ascii=False, default=str)
    content = "" if content is None and calls else _text(content)
    if not isinstance(role, str) or content is None:
        raise record.bad(f"{name} needs a role and a content, both text.")
    if given.get("weight", 1) not in (0, 1):
        raise record.bad(f"{name} has the weight {given['weight']!r:.20}. Give 1 to learn it, or 0 not to.")
    if any(given.get(switch) is False for switch in _LEARNING_SWITCHES):
        message["weight"] = 0
    if calls:
        message["tool_calls"] = [_call(record, name, call) for call in (calls if isinstance(calls, list) else [calls])]
    return {**message, "role": "tool" if role.lower() == "function" else role.lower(), "content": content}


def _call(record: Record, name: str, given: Any) -> dict[str, Any]:
    call = given if isinstance(given, dict) else {}
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise record.bad(f'{name} must give each tool call as {{"name": "add", "arguments": {{"a": 1}}}}.')
    arguments = _parsed(record, function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise record.bad(f"in {name}, the arguments of {function['name']:.40} are not a JSON object.")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(content: Any) -> str | None:
    """OpenAI's content is text or a list of parts. None if it is anything but text."""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def _structured(record: Record, field: str) -> Any:
    value = record.value(field) if record.key(field) else None
    return _parsed(record, _without_gaps(value) if record.unit == "row" else value)


def _without_gaps(value: Any) -> Any:
    """Parquet and Arrow give every object the keys of all the others, and fill them with nulls."""
    if isinstance(value, dict):
        return {key: _without_gaps(entry) for key, entry in value.items() if entry is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def _parsed(record: Record, value: Any) -> Any:
    """Lists and objects often come as JSON text: in a CSV, as ShareGPT's tools, and as OpenAI's arguments."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value, strict=False)
        measure(parsed)
    except RecursionError:
        raise record.bad(too_deep()) from None
    except ValueError:
        return value
    return parsed

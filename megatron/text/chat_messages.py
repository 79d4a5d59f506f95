"""Messages and tools in OpenAI's, ShareGPT's and axolotl's spellings, as those that chat templates take."""

import json
import re
from typing import Any

from megatron.text.records import Record, parse_bool, too_deep, total_length

Message = dict[str, Any]
"""A `role` and a `content`, both text, and whatever else the record gives a template. These keys are Deepy's:

- `weight` is 0 if the message must not count in the loss.
- `train` is true if it counts whatever its role.
- `unlearnt` lists the (start, end) stretches of the content that do not count.
- `has_media` is true if the content had a part that is no text.
"""
Tool = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLE_NAMES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant"),
    "observation": "tool",
}
_OTHER_SPELLINGS = ("from", "value", "function_call", "refusal", "tool_calls")
# What is left of a system message that was filled from a column with a null in it.
_NO_SYSTEM_PROMPT = ({"role": "system"}, {"from": "system"})
_SWITCHES = ("train", "training", "loss")
_DETAILS = ("train_detail", "training_detail")
_TEXT_KEYS = ("text", "refusal", "value", "content")
_TEXT_TYPES = (None, "text", "input_text", "output_text", "refusal")
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_WRAPPED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def parsed(record: Record, value: Any) -> Any:
    """Lists and objects often come as JSON text: in a CSV, as ShareGPT's tools, and as OpenAI's arguments."""
    if not isinstance(value, str):
        return value
    try:
        result = json.loads(value, strict=False)
        total_length(result)
    except RecursionError:
        raise record.error(too_deep()) from None
    except ValueError:
        return value
    return result


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls. Parquet and `to_json` keep them."""
    if isinstance(value, dict):
        return {key: without_nulls(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list):
        return [without_nulls(entry) for entry in value]
    return value


def tools_as_written(tools: list[Tool]) -> list[Tool]:
    """A schema has a null of its own only as a default or a constant. Any other shows that a table has filled it."""
    return without_nulls(tools) if _null_keys(tools) - {"default", "const"} else tools


def _null_keys(value: Any) -> set[str]:
    if isinstance(value, dict):
        return {key for key, entry in value.items() if entry is None} | _null_keys(list(value.values()))
    if isinstance(value, list):
        return set().union(*map(_null_keys, value))
    return set()


def content_text(content: Any) -> str | None:
    """OpenAI's content is text or a list of parts. None if it is anything but text."""
    if isinstance(content, list) and all(_part_text(part) is not None for part in content):
        return "".join(_part_text(part) or "" for part in content)
    return content if isinstance(content, str) else None


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict) or part.get("type") not in _TEXT_TYPES:
        return None
    return next((part[key] for key in _TEXT_KEYS if isinstance(part.get(key), str)), None)


def read_messages(record: Record, field: str, given: list[Message], tools: list[Tool], rename: bool) -> list[Message]:
    """With `rename`, a `role` such as `human` gets its usual name, as ShareGPT's `from` always does."""
    # Messages that differ in their keys have not been through a table, so a null in their arguments is meant.
    same_keys = len({frozenset(message) for message in given}) == 1
    is_filled = same_keys or any(message.get("tool_calls", ()) is None for message in given)
    messages = []
    for number, spelt in enumerate(given, 1):
        fields = {key.lower(): entry for key, entry in spelt.items() if entry is not None}
        if fields in _NO_SYSTEM_PROMPT:
            continue
        reader = _MessageReader(record, f"message {number} of {field!r}", tools, is_filled)
        messages.append(reader.read(fields, rename))
    return messages


class _MessageReader:
    def __init__(self, record: Record, name: str, tools: list[Tool], is_filled: bool) -> None:
        self._record = record
        self._name = name
        self._tools = tools
        self._is_filled = is_filled

    def read(self, given: Message, rename: bool) -> Message:
        role = given.get("role", given.get("from"))
        if not isinstance(role, str):
            raise self._record.error(f"{self._name} needs a role and a content, both text.")
        role = role.lower()
        content = given.get("content", given.get("value", given.get("refusal")))
        calls = parsed(self._record, given.get("tool_calls")) or given.get("function_call")
        if role == "function_call":
            role = "assistant"
            content, calls = self._thought_and_calls(content)
        elif role == "function":
            role = "tool"
        elif rename or "role" not in given:
            role = ROLE_NAMES.get(role, role)
        if content is None and (calls or any(map(given.get, REASONING_KEYS))):
            content = ""
        elif role in ("tool", "ipython") and content is not None and content_text(content) is None:
            result = without_nulls(content) if self._is_filled else content
            content = json.dumps(result, ensure_ascii=False, default=str)
        known = (*_OTHER_SPELLINGS, *_SWITCHES, *_DETAILS, "weight", "masked", "unlearnt", "has_media")
        message = {key: value for key, value in given.items() if key not in known}
        message |= {"role": role, **self._content(content)}
        if calls:
            message["tool_calls"] = [self._call(call) for call in (calls if isinstance(calls, list) else [calls])]
        if details := next(filter(None, map(given.get, _DETAILS)), None):
            message["unlearnt"] = self._unlearnt(details, len(message["content"]))
        if self._is_switched_off(given) or message.get("unlearnt") == [(0, len(message["content"]))]:
            message["weight"] = 0
        elif parse_bool(given.get("train", given.get("training"))):
            message["train"] = True
        return message

    def _thought_and_calls(self, content: Any) -> tuple[str, Any]:
        """LLaMA-Factory's `function_call` turn: any reasoning, and then calls as JSON, bare or in their tags."""
        if not isinstance(content, str):
            return "", content or [None]
        thought = match[0] if (match := _THOUGHT.match(content)) else ""
        rest = content[len(thought) :]
        if rest.startswith("<tool_call>") and not _WRAPPED_CALL.sub("", rest).strip():
            return thought, [parsed(self._record, call) for call in _WRAPPED_CALL.findall(rest)]
        return thought, parsed(self._record, rest)

    def _content(self, content: Any) -> Message:
        if isinstance(content, str):
            return {"content": content}
        if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
            raise self._record.error(f"{self._name} needs a role and a content, both text.")
        result: Message = {"content": ""}
        for part in content:
            text = _part_text(part)
            if text is not None:
                start = len(result["content"])
                result["content"] += text
                if self._is_switched_off(part):
                    result.setdefault("unlearnt", []).append((start, start + len(text)))
            elif (thought := content_text(part.get("thinking"))) is not None:
                result["reasoning_content"] = result.get("reasoning_content", "") + thought
            else:
                result["has_media"] = True
        return result

    def _is_switched_off(self, given: Message) -> bool:
        weight = given.get("weight")
        if weight is not None and parse_bool(weight) is None:
            raise self._record.error(f"{self._name} has the weight {weight!r:.20}. Give 1 to learn it, or 0 not to.")
        return any(parse_bool(given.get(key)) is False for key in ("weight", *_SWITCHES)) or given.get("masked") is True

    def _unlearnt(self, details: Any, length: int) -> list[tuple[int, int]]:
        """axolotl lists stretches by their first and last character. What it does not switch on is not learnt."""
        try:
            learnt = sorted(
                (int(d["begin_offset"]), int(d["end_offset"]) + 1) for d in details if parse_bool(d["train"])
            )
        except (KeyError, TypeError, ValueError, OverflowError):
            example = '[{"begin_offset": 0, "end_offset": 8, "train": true}]'
            raise self._record.error(f"in {self._name}, train_detail must be a list such as {example}.") from None
        gaps = []
        position = 0
        for start, end in [*learnt, (length, length)]:
            if position < start:
                gaps.append((position, start))
            position = max(position, end)
        return gaps

    def _call(self, given: Any) -> dict[str, Any]:
        call = given if isinstance(given, dict) else {}
        function = call.get("function") or call
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
            example = '{"name": "add", "arguments": {"a": 1}}'
            raise self._record.error(f"{self._name} must give each tool call as {example}.")
        name = function["name"]
        written = function.get("arguments") or function.get("parameters") or {}
        arguments = parsed(self._record, written)
        if not isinstance(arguments, dict):
            raise self._record.error(f"in {self._name}, the arguments of {name:.40} are not a JSON object.")
        if self._is_filled and not isinstance(written, str):
            required = self._required(name)
            arguments = {
                key: without_nulls(value) for key, value in arguments.items() if value is not None or key in required
            }
        identity = {"id": call["id"]} if call.get("id") is not None else {}
        return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _required(self, name: str) -> list[str]:
        """The arguments that a tool's definition asks of every call."""
        for tool in self._tools:
            match tool.get("function", tool):
                case {"name": own, "parameters": {"required": list(required)}} if own == name:
                    return required
        return []

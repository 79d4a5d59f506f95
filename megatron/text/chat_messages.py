"""Normalising chat messages and tool calls from OpenAI's, ShareGPT's and axolotl's formats for chat templates."""

import json
import re
from typing import Any

from megatron.text.records import TOO_DEEP_MESSAGE, Record, parse_bool, total_length

Message = dict[str, Any]
"""A `role` and a `content`, both strings, plus any other keys that the record has for the template.

Deepy itself sets and reads these keys:

- `weight` is 0 if the message must not count in the loss.
- `train` is True if it counts whatever its role.
- `masked_spans` lists the (start, end) character spans of the content that do not count.
- `has_media` is True if the content had a part that is not text.
"""
Tool = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"), "assistant"),
    "observation": "tool",
}

_LOSS_SWITCH_KEYS = ("weight", "train", "training", "loss")
_TRAIN_DETAIL_KEYS = ("train_detail", "training_detail")
# These are interpreted here. Every other key is passed on to the template.
_CONSUMED_KEYS = {
    *("from", "value", "function_call", "refusal", "tool_calls", "masked", "masked_spans", "has_media"),
    *_LOSS_SWITCH_KEYS,
    *_TRAIN_DETAIL_KEYS,
}
# What remains of a system message that was filled from a column with a null in it.
_EMPTY_SYSTEM_MESSAGES = ({"role": "system"}, {"from": "system"})
_TEXT_PART_KEYS = ("text", "refusal", "value", "content")
_TEXT_PART_TYPES = (None, "text", "input_text", "output_text", "refusal")
_THINK_BLOCK = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TOOL_CALL_BLOCK = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def normalize_messages(
    record: Record, field: str, raw_messages: list[Message], tools: list[Tool], rename_roles: bool
) -> list[Message]:
    """Convert the messages in a record's field to the form that chat templates take.

    With `rename_roles`, a `role` such as `human` gets its standard name. ShareGPT's `from` always does.
    """
    # Messages that differ in their keys have not been through a table, so a null in their arguments is intended.
    have_same_keys = len(set(map(frozenset, raw_messages))) == 1
    is_null_padded = have_same_keys or any(raw.get("tool_calls", ()) is None for raw in raw_messages)
    messages = []
    for number, raw in enumerate(raw_messages, 1):
        fields = {key.lower(): value for key, value in raw.items() if value is not None}
        if fields in _EMPTY_SYSTEM_MESSAGES:
            continue
        parser = _MessageParser(record, f"message {number} of {field!r}", tools, is_null_padded)
        messages.append(parser.parse(fields, rename_roles))
    return messages


def normalize_tools(tools: list[Tool]) -> list[Tool]:
    """Remove the nulls from tool definitions, if a table has padded them.

    A JSON schema has a null of its own only as a `default` or a `const`. Any other null shows padding.
    """
    if _keys_with_null(tools) - {"default", "const"}:
        return drop_nulls(tools)
    return tools


def drop_nulls(value: Any) -> Any:
    """Remove the keys whose value is null, at any depth.

    Arrow pads every object in a column with the keys of all the others, as nulls. Parquet and `to_json` keep them.
    """
    if isinstance(value, dict):
        return {key: drop_nulls(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list):
        return [drop_nulls(entry) for entry in value]
    return value


def parse_if_json(record: Record, value: Any) -> Any:
    """Parse a string that holds JSON, and return any other value unchanged.

    Lists and objects often arrive as JSON text: in a CSV file, as ShareGPT's tools, and as OpenAI's arguments.
    """
    if not isinstance(value, str):
        return value
    try:
        result = json.loads(value, strict=False)
        total_length(result)  # checks the nesting
    except RecursionError:
        raise record.error(TOO_DEEP_MESSAGE) from None
    except ValueError:
        return value
    return result


def content_text(content: Any) -> str | None:
    """Return the text of OpenAI's `content`, a string or a list of parts, or None if any of it is not text."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return None
    texts = []
    for part in content:
        text = _part_text(part)
        if text is None:
            return None
        texts.append(text)
    return "".join(texts)


def first_value(message: Message, keys: tuple[str, ...]) -> Any:
    """Return the first non-empty value that the message has under any of `keys`, or None."""
    return next(filter(None, map(message.get, keys)), None)


class _MessageParser:
    """Normalises one message. `name` identifies it in errors."""

    def __init__(self, record: Record, name: str, tools: list[Tool], is_null_padded: bool) -> None:
        self._record = record
        self._name = name
        self._tools = tools
        self._is_null_padded = is_null_padded

    def parse(self, raw: Message, rename_roles: bool) -> Message:
        """Return the message in the form that `Message` describes. `raw` has lower-case keys and no nulls."""
        role = raw.get("role", raw.get("from"))
        if not isinstance(role, str):
            raise self._record.error(f"{self._name} needs a role and a content, both text.")
        role = role.lower()
        content = raw.get("content", raw.get("value", raw.get("refusal")))
        calls = parse_if_json(self._record, raw.get("tool_calls")) or raw.get("function_call")
        if role == "function_call":
            role = "assistant"
            content, calls = self._split_function_call_turn(content)
        elif role == "function":
            role = "tool"
        elif rename_roles or "role" not in raw:
            role = ROLE_ALIASES.get(role, role)

        if content is None and (calls or first_value(raw, REASONING_KEYS)):
            content = ""
        elif role in ("tool", "ipython") and content is not None and content_text(content) is None:
            # A tool's result may be any JSON value.
            result = drop_nulls(content) if self._is_null_padded else content
            content = json.dumps(result, ensure_ascii=False, default=str)

        message = {key: value for key, value in raw.items() if key not in _CONSUMED_KEYS}
        message["role"] = role
        message.update(self._parse_content(content))
        if calls:
            if not isinstance(calls, list):
                calls = [calls]
            message["tool_calls"] = list(map(self._parse_tool_call, calls))

        length = len(message["content"])
        train_detail = first_value(raw, _TRAIN_DETAIL_KEYS)
        if train_detail:
            message["masked_spans"] = self._parse_train_detail(train_detail, length)
        if self._is_masked(raw) or message.get("masked_spans") == [(0, length)]:
            message["weight"] = 0
        elif parse_bool(raw.get("train", raw.get("training"))):
            message["train"] = True
        return message

    def _split_function_call_turn(self, content: Any) -> tuple[str, Any]:
        """Split LLaMA-Factory's `function_call` turn into its reasoning and its calls, as bare or tagged JSON."""
        if not isinstance(content, str):
            return "", content or [None]  # an empty turn is then rejected as a malformed call
        think_block = _THINK_BLOCK.match(content)
        reasoning = think_block[0] if think_block else ""
        rest = content[len(reasoning) :]
        if rest.startswith("<tool_call>") and not _TOOL_CALL_BLOCK.sub("", rest).strip():
            return reasoning, [parse_if_json(self._record, call) for call in _TOOL_CALL_BLOCK.findall(rest)]
        return reasoning, parse_if_json(self._record, rest)

    def _parse_content(self, content: Any) -> Message:
        """Return the message's `content`, plus the keys that a list of parts implies."""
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
                if self._is_masked(part):
                    result.setdefault("masked_spans", []).append((start, start + len(text)))
                continue
            reasoning = content_text(part.get("thinking"))
            if reasoning is not None:
                result["reasoning_content"] = result.get("reasoning_content", "") + reasoning
            else:
                result["has_media"] = True
        return result

    def _is_masked(self, raw: Message) -> bool:
        """Return whether a message, or a part of its content, is marked as not counting in the loss."""
        weight = raw.get("weight")
        if weight is not None and parse_bool(weight) is None:
            raise self._record.error(f"{self._name} has the weight {weight!r:.20}. Give 1 to learn it, or 0 not to.")
        return any(parse_bool(raw.get(key)) is False for key in _LOSS_SWITCH_KEYS) or raw.get("masked") is True

    def _parse_train_detail(self, details: Any, length: int) -> list[tuple[int, int]]:
        """Return the masked spans for axolotl's `train_detail`: everything that it does not switch on."""
        trained_spans = []
        try:
            for detail in details:
                if parse_bool(detail["train"]):
                    # axolotl's end offset is inclusive.
                    trained_spans.append((int(detail["begin_offset"]), int(detail["end_offset"]) + 1))
        except (KeyError, TypeError, ValueError, OverflowError):
            example = '[{"begin_offset": 0, "end_offset": 8, "train": true}]'
            raise self._record.error(f"in {self._name}, train_detail must be a list such as {example}.") from None

        # The masked spans are the gaps between the trained ones. An empty span at the end closes the last gap.
        masked_spans = []
        position = 0
        for start, end in [*sorted(trained_spans), (length, length)]:
            if position < start:
                masked_spans.append((position, start))
            position = max(position, end)
        return masked_spans

    def _parse_tool_call(self, raw: Any) -> dict[str, Any]:
        """Return a call in OpenAI's form, with its arguments as a dict."""
        call = raw if isinstance(raw, dict) else {}
        function = call.get("function") or call
        if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
            example = '{"name": "add", "arguments": {"a": 1}}'
            raise self._record.error(f"{self._name} must give each tool call as {example}.")
        name = function["name"]
        raw_arguments = function.get("arguments") or function.get("parameters") or {}
        arguments = parse_if_json(self._record, raw_arguments)
        if not isinstance(arguments, dict):
            raise self._record.error(f"in {self._name}, the arguments of {name:.40} are not a JSON object.")
        if self._is_null_padded and not isinstance(raw_arguments, str):
            required = self._required_arguments(name)
            arguments = {
                key: drop_nulls(value) for key, value in arguments.items() if value is not None or key in required
            }

        result: dict[str, Any] = {}
        if call.get("id") is not None:
            result["id"] = call["id"]
        result["type"] = "function"
        result["function"] = {"name": name, "arguments": arguments}
        return result

    def _required_arguments(self, name: str) -> list[str]:
        """Return the arguments that the named tool's definition requires."""
        for tool in self._tools:
            match tool.get("function", tool):
                case {"name": tool_name, "parameters": {"required": list(required)}} if tool_name == name:
                    return required
        return []


def _part_text(part: Any) -> str | None:
    if not isinstance(part, dict) or part.get("type") not in _TEXT_PART_TYPES:
        return None
    for key in _TEXT_PART_KEYS:
        if isinstance(part.get(key), str):
            return part[key]
    return None


def _keys_with_null(value: Any) -> set[str]:
    if isinstance(value, dict):
        own_keys = {key for key, entry in value.items() if entry is None}
        return own_keys | _keys_with_null(list(value.values()))
    if isinstance(value, list):
        return set().union(*map(_keys_with_null, value))
    return set()

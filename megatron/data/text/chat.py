"""A conversation through the tokenizer's chat template, with the tokens that one role wrote marked."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import tokenizers

from megatron.data.text.records import Record, is_unicode
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

Message = dict[str, Any]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MARK = "\ue000response\ue000"


def read_messages(record: Record, field: str, clean: Callable[[str], str]) -> list[Message]:
    """Messages with `role` and `content`, from those or from ShareGPT's `from` and `value`."""
    value = _parsed(record.value(field))
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise record.bad(f'the field {field!r} must be a list such as [{{"role": "user", "content": "Hello"}}].')
    messages = []
    for number, given in enumerate(value, 1):
        # A table gives every message every key, and fills the gaps with nulls.
        message = {key.lower(): entry for key, entry in given.items() if entry is not None}
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if content is None and "tool_calls" in message:
            content = ""
        if not isinstance(role, str) or not isinstance(content, str):
            raise record.bad(f"message {number} of {field!r} needs a role and a content, both text.")
        role = role.lower() if "role" in message else _SHAREGPT_ROLES.get(role.lower(), role.lower())
        messages.append({**message, "role": role, "content": clean(content)})
    return messages


def _parsed(value: Any) -> Any:
    """A CSV can hold a list only as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


class ChatTemplate:
    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render_all = render_jinja_template  # sandboxed, and the very code behind `apply_chat_template`
        self._tokenizer = tokenizer
        # A template writes its own special tokens, and a post-processor would trim the spaces off the offsets.
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.post_processor = None
        added = self._backend.get_added_tokens_decoder().values()
        self._special = tuple(token.content for token in added if token.special)

    def encode(self, record: Record, messages: list[Message], turns: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and which of them belong to the given turns. A turn includes the token that closes it."""
        tools = _parsed(record.fields.get("tools")) or None

        def render(messages: list[Message], prompt: bool = False) -> str:
            try:
                (text,), _ = self._render_all(
                    [messages],
                    tools=tools,
                    chat_template=self._tokenizer.chat_template,
                    add_generation_prompt=prompt,
                    **self._tokenizer.special_tokens,
                )
            except Exception as error:  # a template is a program, and can raise anything
                raise record.bad(f"the chat template refuses this conversation: {error}") from None
            return text

        text = render(messages)
        if not is_unicode(text):
            raise record.bad("a message is not valid Unicode: it holds half a surrogate pair.")
        encoding = self._backend.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        counted = np.zeros(len(starts), bool)
        for turn in turns:
            span = _by_prefixes(render, text, messages, turn) or self._by_content(render, text, messages, turn)
            if span is None:
                raise record.bad(f"message {turn + 1} cannot be found in what the chat template writes.")
            counted |= (ends > span[0]) & (starts < span[1])
        return np.array(encoding.ids, np.int32), counted

    def _by_content(
        self, render: Callable[..., str], text: str, messages: list[Message], turn: int
    ) -> tuple[int, int] | None:
        """For templates that write a turn differently once others follow it."""
        marked = [*messages[:turn], {**messages[turn], "content": _MARK}, *messages[turn + 1 :]]
        before, found, after = render(marked).partition(_MARK)
        if not found or not text.endswith(after):
            return None
        start = next((i for i, pair in enumerate(zip(before, text, strict=False)) if pair[0] != pair[1]), len(before))
        end = len(text) - len(after)
        closing = max((len(token) for token in self._special if after.lstrip().startswith(token)), default=0)
        return start, (len(text) - len(after.lstrip()) + closing if closing else end)


def _by_prefixes(render: Callable[..., str], text: str, messages: list[Message], turn: int) -> tuple[int, int] | None:
    """A turn is what the model would have to write after the generation prompt."""
    if turn == 0:
        return None
    prompt, through = render(messages[:turn], True), render(messages[: turn + 1])
    if through.startswith(prompt) and text.startswith(through):
        return len(prompt), len(through.rstrip())
    return None

"""Runs a tokenizer's chat template."""

import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from megatron.messages import UserError
from megatron.text.chat_messages import REASONING_KEYS, Message
from megatron.text.conversations import SYSTEM_ROLES, Conversation
from megatron.text.parts import SYSTEM, Marked, Rendering
from megatron.text.records import NOT_UNICODE, is_unicode
from megatron.tokenizer.control import ControlTokens, Tokenized
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": _SCHEMA}}
_CALL = {"id": "abcde1234", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
_PROBE: list[Message] = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]


class TemplateError(Exception):
    """The template refuses a conversation."""


class Template:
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
        if not is_unicode(text):
            raise TemplateError(NOT_UNICODE)
        return self.control.encode(text)

    def disguised(self, conversation: Conversation) -> Conversation:
        """So that `control` takes only the template's own control tokens for tokens."""
        if self._parse_control_tokens:
            return conversation
        return replace(
            conversation,
            messages=self.control.disguise(conversation.messages),
            tools=self.control.disguise(conversation.tools),
            template_variables=self.control.disguise(conversation.template_variables),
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

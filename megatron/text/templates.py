"""Runs a tokenizer's chat template."""

import json
from dataclasses import replace

from megatron.messages import UserError
from megatron.text.conversations import Conversation, Message
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": _SCHEMA}}
_CALL = {"id": "abcde1234", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
_PROBE: list[Message] = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]


class TemplateError(Exception):
    """The template refuses a conversation."""


class Template:
    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render = render_jinja_template  # sandboxed, and the very code behind `apply_chat_template`
        self._source, self._tokens = tokenizer.chat_template or "", tokenizer.special_tokens
        self._source_for_tools = tokenizer.extras.templates.get("tool_use", self._source)  # as transformers chooses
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
        if self._arguments_as_text and "tool_calls" in message:
            return {**message, "tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
        return message


def _with_text_arguments(call: dict) -> dict:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}

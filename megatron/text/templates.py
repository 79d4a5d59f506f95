"""A tokenizer's chat template, and the way to give it another."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

from megatron.config.paths import local_path
from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.text.conversations import Conversation, Message
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.pretrained import from_pretrained

_CONTROL_TAG = re.compile(r"<[|\uff5c][^<>\s'\"]+[|\uff5c]>|<\w+_of_turn>")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": _SCHEMA}}
_CALL = {"id": "abcde1234", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
_PROBE: list[Message] = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]


class TemplateError(Exception):
    """The template refuses a conversation."""


def with_template(tokenizer: Tokenizer, name: str) -> HuggingFaceTokenizer:
    """`name` is a Jinja file, a JSON file with a `chat_template`, or a model's folder or hub id."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise UserError("--chat-template needs --tokenizer-type HFTokenizer, which can keep a template for the export.")
    path = local_path(name)
    if (path / "chat_template.jinja").is_file():
        path /= "chat_template.jinja"
    others: Mapping[str, str] = {}
    try:
        if path.is_file() and path.suffix.lower() == ".json":
            template = read_json(path).get("chat_template")
        elif path.is_file() or path.suffix.lower() in (".jinja", ".j2"):
            template = path.read_text(encoding="utf-8-sig")
        else:
            lender = from_pretrained(name)
            template, others = lender.chat_template, lender.extras.templates
    except (OSError, UnicodeError, UserError) as error:
        raise UserError(f"--chat-template {name} cannot be read: {error}") from None
    if not isinstance(template, str) or "messages" not in template:
        raise UserError(
            f"--chat-template {name} holds no chat template.\n"
            "Give a Jinja file that writes `messages`, or the folder or hub id of an instruction-tuned model."
        )
    if unknown := sorted({tag for tag in _CONTROL_TAG.findall(template) if tokenizer.backend.token_to_id(tag) is None}):
        notice(f"the tokenizer has no token for {', '.join(unknown[:3])} of this template, so each is spelt in pieces.")
    extras = replace(tokenizer.extras, templates=others)
    return HuggingFaceTokenizer(tokenizer.backend, tokenizer.special_tokens, template, extras)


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

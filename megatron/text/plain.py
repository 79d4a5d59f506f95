"""A prompt and its response with no chat template."""

from itertools import takewhile

import numpy as np

from megatron.text.chat_messages import REASONING_KEYS
from megatron.text.conversations import SYSTEM_ROLES, Conversation
from megatron.text.fidelity import Found, RenderedExample
from megatron.text.parts import TEXT, TOOLS, Part
from megatron.text.records import NOT_UNICODE, Record, is_unicode
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.control import ControlTokens, added_around, with_start
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.spm import SentencePieceTokenizer
from megatron.tokenizer.tiktoken import TiktokenTokenizer

NAME_A_TEMPLATE = "Add --chat-template default for the built-in one. The flag also takes a Jinja file or a model."


class PlainLayout:
    def __init__(self, tokenizer: Tokenizer, parse_control_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._parse_control_tokens = parse_control_tokens
        self._control = ControlTokens(tokenizer) if isinstance(tokenizer, HuggingFaceTokenizer) else None
        self._control_texts = self._control.texts if self._control else ()
        self._start, _ = added_around(tokenizer)
        self._end_text = tokenizer.decode([tokenizer.eod_id])
        self._adds_a_space = tokenizer.decode(self.ids("a") * 2).strip() != "aa"

    def lay_out(self, record: Record, conversation: Conversation, turns: list[int]) -> RenderedExample:
        """Any system prompt and a blank line, the prompt, a line break, the response, the end-of-document token."""
        *before, last = conversation.messages
        is_pair = [m["role"] for m in before if m["role"] not in SYSTEM_ROLES] == ["user"] and turns == [len(before)]
        if not is_pair or any(map(last.get, ("tool_calls", "unlearnt", *REASONING_KEYS))):
            raise record.bad(f"a record with several turns or a tool call needs a chat template.\n{NAME_A_TEMPLATE}")
        prompt = "\n\n".join(message["content"] for message in before)
        response = last["content"]
        if not is_unicode(prompt + response):
            raise record.bad(NOT_UNICODE)
        if response.rstrip().endswith(self._end_text):  # the record's own end token is the one that follows below
            response = response.rstrip().removesuffix(self._end_text)
        # Such as a prompt that has been through a template, or one for filling in the middle.
        has_own_layout = (prompt or response).startswith(self._control_texts)
        is_joined = prompt[-1:].isspace() or response[:1].isspace()
        if prompt and not is_joined and not (has_own_layout and prompt.endswith(self._control_texts)):
            prompt += "\n"
        asked, answered = self._encode(*self._disguised(prompt, response, has_own_layout))
        tokens = np.array([*with_start(self._start, asked + answered), self._tokenizer.eod_id], np.int32)
        middle = len(tokens) - 1 - len(answered)
        found = []
        if response.strip():
            found.append(Found(Part(TEXT, len(before), response.strip()), 1, slice(middle, len(tokens) - 1)))
        if prompt.strip():
            found.append(Found(Part(TEXT, 0, prompt.strip()), 1, slice(0, middle + 1)))  # a token may span both
        if conversation.tools:
            found.append(Found(Part(TOOLS, None, ""), 0, slice(0, 0)))
        return RenderedExample(tokens, {len(before): slice(middle, len(tokens))}, found)

    def _disguised(self, prompt: str, response: str, has_own_layout: bool) -> tuple[str, str]:
        control = self._control
        if control is None or self._parse_control_tokens or (has_own_layout and not prompt):
            return prompt, response
        if has_own_layout:  # even then, an end token inside a response would teach the model to stop there
            return prompt, response.replace(self._end_text, control.disguise(self._end_text))
        return control.disguise(prompt), control.disguise(response)

    def _encode(self, prompt: str, response: str) -> tuple[list[int], list[int]]:
        """Each is tokenised alone, as in generation, unless the response would so gain a space."""
        asked = self.ids(prompt)
        if not self._adds_a_space:
            return asked, self.ids(response)
        whole = self.ids(prompt + response)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(asked, whole, strict=False))))
        return whole[:shared], whole[shared:]

    def ids(self, text: str) -> list[int]:
        """Adds no token."""
        if self._control is not None:
            return self._control.encode(text).ids.tolist()
        if isinstance(self._tokenizer, TiktokenTokenizer) and not self._parse_control_tokens:
            return self._tokenizer.encode_ordinary(text)
        if isinstance(self._tokenizer, SentencePieceTokenizer):
            return self._tokenizer.encode_framed(text)
        return self._tokenizer.encode(text)

"""A prompt and its response with no chat template."""

import numpy as np

from megatron.text.conversations import Conversation
from megatron.text.fidelity import Found, Laid
from megatron.text.parts import TEXT, TOOLS, Part
from megatron.text.records import Record, is_unicode
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

NAME_A_TEMPLATE = "Add --chat-template default for the built-in one. The flag also takes a Jinja file or a model."


class PlainLayout:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def lay_out(self, record: Record, conversation: Conversation, turns: list[int]) -> Laid:
        """Any system prompt and a blank line, the prompt, a line break, the response, the end-of-document token."""
        *before, last = conversation.messages
        is_pair = [message["role"] for message in before] in (["user"], ["system", "user"]) and turns == [len(before)]
        if not is_pair or last.keys() - {"role", "content", "weight"}:
            raise record.bad(f"a record with several turns or a tool call needs a chat template.\n{NAME_A_TEMPLATE}")
        prompt, response = "\n\n".join(message["content"] for message in before), last["content"]
        if not is_unicode(prompt + response):
            raise record.bad("a message is not valid Unicode: it holds half a surrogate pair.")
        if prompt and not prompt[-1].isspace() and not response[0].isspace():
            prompt += "\n"
        start, asked, answered = self._encode(prompt, response)
        tokens = np.array([*start, *asked, *answered, self._tokenizer.eod_id], np.int32)
        middle = len(start) + len(asked)
        found = [Found(Part(TEXT, len(before), response.strip()), 1, slice(middle, len(tokens) - 1))]
        if prompt.strip():
            found.append(Found(Part(TEXT, 0, prompt.strip()), 1, slice(len(start), middle)))
        if conversation.tools:
            found.append(Found(Part(TOOLS, None, ""), 0, slice(0, 0)))
        return Laid(tokens, {len(before): slice(middle, len(tokens))}, found)

    def _encode(self, prompt: str, response: str) -> tuple[list[int], list[int], list[int]]:
        """The start tokens, the prompt and the response. Each is tokenised alone, as in generation."""
        tokenizer = self._tokenizer
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return [], tokenizer.encode(prompt), tokenizer.encode(response)
        encoding = tokenizer.backend.encode(prompt)
        answered = tokenizer.backend.encode(response, add_special_tokens=False).ids
        # Of what a post-processor adds, a start token stays and a closing one goes.
        if own := [i for i, added in enumerate(encoding.special_tokens_mask) if not added]:
            return encoding.ids[: own[0]], encoding.ids[own[0] : own[-1] + 1], answered
        return [i for i in encoding.ids if i != tokenizer.eod_id], [], answered

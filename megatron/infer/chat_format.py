"""Messages to the tokens that prompt a model, and its reply back to text."""

from collections.abc import Sequence
from dataclasses import replace

from megatron.checkpoint.generation_config import end_of_reply
from megatron.messages import UserError
from megatron.text.conversations import SYSTEM_ROLES, Conversation
from megatron.text.templates import Template, TemplateError
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.huggingface import HuggingFaceTokenizer


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template):
            raise UserError(
                "this model has no chat template, so it has most likely not learnt to chat.\n"
                "Tune it on chats first, or let it continue a text with `deepy generate`. "
                "To try a template all the same, add --set chat_template=default."
            )
        self._backend, self._template = tokenizer.backend, Template(tokenizer)
        self.end_ids = frozenset(end_of_reply(tokenizer))

    def prompt(self, system: str | None, conversation: Conversation, label: str = "this conversation") -> list[int]:
        """It ends with the cue for the assistant to answer. A system prompt of its own wins over `system`."""
        if system and conversation.messages[0]["role"] not in SYSTEM_ROLES:
            conversation = replace(
                conversation, messages=[{"role": "system", "content": system}, *conversation.messages]
            )
        try:
            tokens = self._template.encode(conversation, prompt=True).ids.tolist()
        except TemplateError as error:
            raise UserError(
                f"the chat template refuses {label}: {error}\nName another with --set chat_template=NAME."
            ) from None
        if not tokens:
            raise UserError("the chat template writes nothing. Name another with --set chat_template=NAME.")
        return tokens

    def text(self, reply: Sequence[int]) -> str:
        """Without control tokens."""
        return self._backend.decode(list(reply), skip_special_tokens=True)

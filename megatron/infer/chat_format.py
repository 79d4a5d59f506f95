"""Messages to the tokens that prompt a model, and its reply back to text."""

from collections.abc import Sequence

from megatron.checkpoint.generation_config import end_of_reply
from megatron.messages import UserError
from megatron.text.conversations import Conversation, Message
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

    def prompt(self, system: str | None, messages: Sequence[Message]) -> list[int]:
        """It ends with the cue for the assistant to answer."""
        opening = [{"role": "system", "content": system}] if system else []
        try:
            text = self._template.write(Conversation([*opening, *messages]), prompt=True)
        except TemplateError as error:
            remedy = "Leave out the system prompt, or name" if system else "Name"
            raise UserError(
                f"the chat template refuses this conversation: {error}\n{remedy} another with --set chat_template=NAME."
            ) from None
        if not (tokens := self._backend.encode(text, add_special_tokens=False).ids):
            raise UserError("the chat template writes nothing. Name another with --set chat_template=NAME.")
        return tokens

    def text(self, reply: Sequence[int]) -> str:
        """Without control tokens."""
        return self._backend.decode(list(reply), skip_special_tokens=True)

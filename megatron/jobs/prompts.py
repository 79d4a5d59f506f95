"""Messages to the tokens that prompt a model, and its reply back to text.

A model that was tuned without a chat template must be prompted as it was trained: mostly with a line break.

The data decides, since a response that begins with a space gets none, and nor do axolotl's segments.
"""

from collections.abc import Sequence
from dataclasses import replace

from megatron.checkpoint.provenance import end_of_reply_ids
from megatron.config.build import RunConfig
from megatron.data.description import read_description
from megatron.data.index_cache import IndexCache
from megatron.data.sources import Source
from megatron.data.streams import SampleStream
from megatron.data.truncation import last_response
from megatron.messages import UserError
from megatron.paths import cache_dir
from megatron.text.conversations import SYSTEM_ROLES, Conversation
from megatron.text.templates import ChatTemplate, TemplateError
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template):
            raise UserError(
                "this model has no chat template, so it has most likely not learnt to chat.\n"
                "Tune it on chats first, or let it continue a text with `deepy generate`. "
                "To try a template all the same, add --set chat_template=default."
            )
        self._backend, self._template = tokenizer.backend, ChatTemplate(tokenizer)
        self.end_ids = frozenset(end_of_reply_ids(tokenizer))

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


_EXAMPLES_READ = 64


def with_line_break(prompt: str) -> str:
    """As in training, a prompt that ends in white space stays as it is."""
    return prompt if not prompt or prompt[-1].isspace() else f"{prompt}\n"


def resolve_prompt_line_break(config: RunConfig, train: SampleStream, tokenizer: Tokenizer) -> RunConfig:
    """With `prompt_line_break` filled in, for the checkpoints. It is true if it holds for most of the training data."""
    if config.generation.prompt_line_break is not None:
        return config
    cache = IndexCache(cache_dir(config.data.data_cache_dir))
    weighted = zip(train.sources, train.plan.mixes[-1].weights, strict=True)
    share = sum(weight * _share_with_line_break(source, tokenizer, cache) for source, weight in weighted)
    generation = config.generation.model_copy(update={"prompt_line_break": share > 0.5})
    return config.model_copy(update={"generation": generation})


def _share_with_line_break(source: Source, tokenizer: Tokenizer, cache: IndexCache) -> float:
    if not (source.examples and source.labels is not None and source.documents):
        return 0.0
    description = read_description(source.tokens.prefix, cache)
    if description is None or description.layout is None or description.layout.templates:
        return 0.0
    documents = source.documents[:: max(len(source.documents) // _EXAMPLES_READ, 1)]
    found = 0
    for document in documents:
        start, _ = last_response(source.labels[document])
        if tokenizer.decode(source.tokens[document][:start].tolist()).endswith("\n"):
            found += 1
    return found / len(documents)

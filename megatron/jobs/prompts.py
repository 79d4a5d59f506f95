"""Prompts: reading them from a file or a terminal, and formatting them as the model was trained.

A prompt is plain text or a conversation. A conversation goes through the model's chat template (`ChatFormat`). A model
that was fine-tuned without a template gets the text alone, with a line break after it if its training data had one.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from megatron.checkpoint.provenance import end_of_reply_ids
from megatron.config.schema.inference import MAX_SAMPLES
from megatron.config.schema.run import RunConfig
from megatron.data.description import read_description
from megatron.data.index_cache import IndexCache
from megatron.data.sources import Source
from megatron.data.streams import SampleStream
from megatron.data.truncation import last_response
from megatron.messages import UserError, notice
from megatron.paths import cache_dir
from megatron.text.conversations import SYSTEM_ROLES, Conversation, expand_instances, holds_messages, read_prompt
from megatron.text.readers import Reader, ReadOptions
from megatron.text.records import BadRecord, Record, fold_case, total_length
from megatron.text.templates import ChatTemplate, TemplateError
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

MAX_INPUT_SIZE = 2**28
# In order of preference. `text` is last, because beside another field it often holds the answer too.
PROMPT_FIELDS = (
    "prompt",
    "messages",
    "conversations",
    "conversation",
    "instruction",
    "question",
    "problem",
    "query",
    "input",
    "context",
    "text",
)
_LINE_BREAK_SAMPLES = 64  # about this many examples of each dataset are read


@dataclass(frozen=True)
class Prompt:
    content: str | Conversation
    label: str
    """Names the prompt in error messages."""
    record: Record | None = None
    """The record that it was read from, whose fields the output carries along."""
    is_chat: bool = False
    """Whether it was given as messages, or has more than plain text can hold."""


class ChatFormat:
    """Turns a conversation into the tokens that prompt a model, and the model's reply back into text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template):
            raise UserError(
                "this model has no chat template, so it has most likely not learnt to chat.\n"
                "Tune it on chats first, or let it continue a text with `deepy generate`. "
                "To try a template all the same, add --set chat_template=default."
            )
        self._backend = tokenizer.backend
        self._template = ChatTemplate(tokenizer)
        self.end_ids = frozenset(end_of_reply_ids(tokenizer))

    def encode(self, system: str | None, conversation: Conversation, label: str = "this conversation") -> list[int]:
        """Return the tokens, which end with the generation prompt. The conversation's own system prompt wins."""
        if system and conversation.messages[0]["role"] not in SYSTEM_ROLES:
            messages = [{"role": "system", "content": system}, *conversation.messages]
            conversation = replace(conversation, messages=messages)
        try:
            tokens = self._template.encode(conversation, prompt=True).ids.tolist()
        except TemplateError as error:
            raise UserError(
                f"the chat template refuses {label}: {error}\nName another with --set chat_template=NAME."
            ) from None
        if not tokens:
            raise UserError("the chat template writes nothing. Name another with --set chat_template=NAME.")
        return tokens

    def decode(self, reply: Sequence[int]) -> str:
        """Return the reply's text, without control tokens."""
        return self._backend.decode(list(reply), skip_special_tokens=True)


def read_prompts(name: str, field: str | None, options: ReadOptions, prompt_end: str, skip_bad: bool) -> list[Prompt]:
    """Read a file of prompts: plain text that is split at `prompt_end`, or one prompt from each record's `field`.

    Without `field`, the first record decides which field holds the prompts.
    """
    too_large = UserError(f"{name} is larger than {MAX_INPUT_SIZE >> 20} MiB. Split it.")
    reader = Reader([name], replace(options, text_split=options.text_split or "file"))
    if any(os.path.isfile(file) and os.path.getsize(file) > MAX_INPUT_SIZE for file in reader.files):
        raise too_large
    separator = "" if options.text_split else prompt_end  # with --text-split, the reader has split the text
    prompts: list[Prompt] = []
    size = 0
    skipped = []
    for record in (record for chunk in reader.chunks() for record in chunk):
        try:
            if isinstance(record, BadRecord):
                raise record
            size += total_length(record.fields)
            if size > MAX_INPUT_SIZE:
                raise too_large
            if record.file in reader.text_files:
                if field not in (None, "text"):
                    raise UserError(f"{record.file} is plain text, which has no fields. Leave out --prompt-field.")
                prompts += _split_text(record, separator, first_number=len(prompts) + 1)
            else:
                field = field or _detect_prompt_field(record)
                prompts += _record_prompts(record, field)
        except BadRecord as bad:
            if not skip_bad:
                raise
            skipped.append(str(bad))
        if len(prompts) > MAX_SAMPLES:
            raise UserError(f"{name} holds more than {MAX_SAMPLES:,} prompts. Split it.")
    if skipped:
        notice(f"skipped {len(skipped):,} bad records, the first at {skipped[0]}")
    if not prompts:
        raise UserError(f"{name} holds no prompt. Write one per line, or set `text_gen_type: unconditional`.")
    return prompts


def number_prompts(texts: Iterable[str], first_number: int = 1) -> list[Prompt]:
    """Return plain texts as prompts, which error messages call by their number."""
    return [Prompt(text, f"prompt {number}") for number, text in enumerate(texts, first_number)]


def typed_prompts(lines: Iterable[str], prompt_end: str) -> Iterator[str]:
    """Yield each prompt as soon as its `prompt_end` has been typed. Spaces are kept, and blank prompts are skipped."""
    pending = ""
    for line in lines:
        pending += line
        if len(pending) > MAX_INPUT_SIZE:
            raise UserError(
                f"the input has no `prompt_end` in its first {MAX_INPUT_SIZE >> 20} MiB. Give shorter prompts."
            )
        if not prompt_end:
            continue
        *complete, pending = pending.split(prompt_end)
        yield from (prompt for prompt in complete if prompt.strip())
        if complete and not pending.strip():
            pending = ""
    if pending.strip():
        yield pending.removesuffix("\n")


def needs_chat_template(prompts: Sequence[Prompt], tokenizer: Tokenizer) -> bool:
    """Messages go through the model's chat template. If it has none, a single turn is plain text, as in training."""
    chats = [prompt.content for prompt in prompts if prompt.is_chat and not isinstance(prompt.content, str)]
    if getattr(tokenizer, "chat_template", None):
        return bool(chats)
    return not all(map(_is_single_turn, chats))


def as_plain_text(prompt: str | Conversation) -> str:
    """Return the prompt without a chat template. As in training, a blank line follows a system prompt."""
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(message["content"] for message in prompt.messages)


def with_line_break(prompt: str) -> str:
    """Append a line break, as training does, unless the prompt is empty or ends in white space."""
    if not prompt or prompt[-1].isspace():
        return prompt
    return f"{prompt}\n"


def resolve_prompt_line_break(config: RunConfig, train: SampleStream, tokenizer: Tokenizer) -> RunConfig:
    """Fill in `prompt_line_break` for a run's checkpoints: true if most training prompts end with a line break.

    The data must decide, since preprocessing adds none before a response that begins with a space, nor to axolotl's
    segments.
    """
    if config.generation.prompt_line_break is not None:
        return config
    cache = IndexCache(cache_dir(config.data.data_cache_dir))
    weighted = zip(train.sources, train.plan.mixes[-1].weights, strict=True)
    fraction = sum(weight * _line_break_fraction(source, tokenizer, cache) for source, weight in weighted)
    generation = config.generation.model_copy(update={"prompt_line_break": fraction > 0.5})
    return config.model_copy(update={"generation": generation})


def _line_break_fraction(source: Source, tokenizer: Tokenizer, cache: IndexCache) -> float:
    """Estimate how many of a dataset's prompts end with a line break. Plain documents and templated chats give 0."""
    if not (source.examples and source.labels is not None and source.documents):
        return 0.0
    description = read_description(source.tokens.prefix, cache)
    if description is None or description.layout is None or description.layout.templates:
        return 0.0
    stride = max(len(source.documents) // _LINE_BREAK_SAMPLES, 1)
    documents = source.documents[::stride]
    count = 0
    for document in documents:
        response_start, _ = last_response(source.labels[document])
        prompt = tokenizer.decode(source.tokens[document][:response_start].tolist())
        if prompt.endswith("\n"):
            count += 1
    return count / len(documents)


def _split_text(record: Record, separator: str, first_number: int) -> list[Prompt]:
    """Split a text file into prompts. As in GPT-NeoX, they lose the white space around them."""
    text = record.text("text").replace("\r\n", "\n").replace("\r", "\n")
    pieces = [text]
    if separator:
        if text.count(separator) > MAX_SAMPLES:
            raise UserError(f"{record.file} holds more than {MAX_SAMPLES:,} prompts. Split it.")
        pieces = text.split(separator)
    return number_prompts(filter(None, map(str.strip, pieces)), first_number)


def _detect_prompt_field(record: Record) -> str:
    for name in PROMPT_FIELDS:
        key = record.key(name)
        if key:
            return key
    if len(record.fields) == 1:
        [name] = record.fields
        if record.is_from_csv and len(name.split()) > 1:
            raise UserError(
                f"{record.file} begins with {name[:40]!r}, which may be a prompt or the name of its column.\n"
                "For a prompt on each line, add --format text. Otherwise name the column with --prompt-field."
            )
        return name
    names = ", ".join(repr(name[:40]) for name in list(record.fields)[:20])
    raise UserError(
        f"{record.location}: no field has a usual name for a prompt. Name it with --prompt-field. "
        f"The record has {names or 'none'}."
    )


def _record_prompts(record: Record, field: str) -> list[Prompt]:
    """Return a record's prompt, or one for each of its `instances` if it is an instruction that has some."""
    instances = []
    if fold_case(field) == "instruction":
        instances = expand_instances(record)
    return [_read_record_prompt(instance, field) for instance in instances or [record]]


def _read_record_prompt(record: Record, field: str) -> Prompt:
    if record.key(field) is None:
        raise record.error(f"there is no field {field!r}. Name the field of the prompt with --prompt-field.")
    conversation = read_prompt(record, field)
    messages = list(conversation.messages)
    while messages and messages[-1]["role"] == "assistant":  # the answer that the model is to find
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise record.error(f"the prompt in {field!r} is empty. To leave such records out, add --skip-bad-records.")
    conversation = replace(conversation, messages=messages)
    is_chat = holds_messages(record, field) or not _is_single_turn(conversation)
    return Prompt(conversation, f"the prompt in {record.location}", record, is_chat)


def _is_single_turn(conversation: Conversation) -> bool:
    """Such a prompt can do without a chat template."""
    roles = [message["role"] for message in conversation.messages]
    return roles in (["user"], ["system", "user"]) and not conversation.tools

"""The prompts in a user's file: plain text cut at `prompt_end`, or one from each record."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megatron.config.schema.inference import MAX_SAMPLES
from megatron.jobs.generate import LARGEST_INPUT
from megatron.messages import UserError, notice
from megatron.text.conversations import Conversation, expand_instances, holds_messages, read_prompt
from megatron.text.readers import Reader, ReadOptions
from megatron.text.records import BadRecord, Record, fold_case, total_length

# In the order of choice. `text` is last, because beside another it often holds the answer too.
USUAL_FIELDS = (
    *("prompt", "messages", "conversations", "conversation", "instruction", "question", "problem", "query"),
    *("input", "context", "text"),
)


@dataclass(frozen=True)
class Prompt:
    content: str | Conversation
    label: str
    """Its place, for messages."""
    record: Record | None = None
    is_chat: bool = False
    """Whether it was given as messages, or has more than a plain text can hold."""


def read_prompts(name: str, field: str | None, options: ReadOptions, prompt_end: str, skip_bad: bool) -> list[Prompt]:
    """Without `field`, the first record decides which one holds the prompts."""
    too_large = UserError(f"{name} is larger than {LARGEST_INPUT >> 20} MiB. Split it.")
    reader = Reader([name], replace(options, text_split=options.text_split or "file"))
    if any(os.path.isfile(file) and os.path.getsize(file) > LARGEST_INPUT for file in reader.files):
        raise too_large
    prompts: list[Prompt] = []
    size = 0
    skipped = []
    for record in (record for chunk in reader.chunks() for record in chunk):
        try:
            if isinstance(record, BadRecord):
                raise record
            size += total_length(record.fields)
            if size > LARGEST_INPUT:
                raise too_large
            if record.file in reader.text_files:
                if field not in (None, "text"):
                    raise UserError(f"{record.file} is plain text, which has no fields. Leave out --prompt-field.")
                prompts += _divided(record, "" if options.text_split else prompt_end, len(prompts))
            else:
                field = field or _usual_field(record)
                instances = expand_instances(record) if fold_case(field) == "instruction" else []
                prompts += [_of_record(instance, field) for instance in instances or [record]]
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


def _divided(record: Record, prompt_end: str, before: int) -> Iterator[Prompt]:
    """As in GPT-NeoX, prompts lose the white space around them."""
    text = record.text("text").replace("\r\n", "\n").replace("\r", "\n")
    if prompt_end and text.count(prompt_end) > MAX_SAMPLES:
        raise UserError(f"{record.file} holds more than {MAX_SAMPLES:,} prompts. Split it.")
    parts = filter(None, map(str.strip, text.split(prompt_end) if prompt_end else [text]))
    return (Prompt(part, f"prompt {number}") for number, part in enumerate(parts, before + 1))


def _usual_field(record: Record) -> str:
    if found := next(filter(None, map(record.key, USUAL_FIELDS)), None):
        return found
    if len(record.fields) == 1:
        [name] = record.fields
        if record.is_from_csv and len(name.split()) > 1:
            raise UserError(
                f"{record.file} begins with {name[:40]!r}, which may be a prompt or the name of its column.\n"
                "For a prompt on each line, add --format text. Otherwise name the column with --prompt-field."
            )
        return name
    raise UserError(
        f"{record.location}: no field has a usual name for a prompt. Name it with --prompt-field. "
        f"The record has {', '.join(repr(name[:40]) for name in list(record.fields)[:20]) or 'none'}."
    )


def _of_record(record: Record, field: str) -> Prompt:
    if record.key(field) is None:
        raise record.error(f"there is no field {field!r}. Name the field of the prompt with --prompt-field.")
    conversation = read_prompt(record, field)
    messages = list(conversation.messages)
    while messages and messages[-1]["role"] == "assistant":  # the answer that the model is to find
        messages.pop()
    if not any(message["content"].strip() for message in messages):
        raise record.error(f"the prompt in {field!r} is empty. To leave such records out, add --skip-bad-records.")
    conversation = replace(conversation, messages=messages)
    is_chat = holds_messages(record, field) or not is_one_turn(conversation)
    return Prompt(conversation, f"the prompt in {record.location}", record, is_chat)


def is_one_turn(conversation: Conversation) -> bool:
    """Such a prompt can do without a chat template."""
    roles = [message["role"] for message in conversation.messages]
    return roles in (["user"], ["system", "user"]) and not conversation.tools

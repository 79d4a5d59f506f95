"""Records to fine-tuning examples: tokens, and labels that count only the responses."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from megatron.data.text.chat import ChatTemplate, Message, read_messages
from megatron.data.text.records import Record
from megatron.messages import UserError
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.bulk import MAX_UNCUT_CHARACTERS
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

IGNORED = -100


@dataclass(frozen=True)
class ExampleFormat:
    """Chats if `messages_field` is set, pairs if the next two are, and otherwise instruction records."""

    messages_field: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    chat_template: bool = True
    generation_role: str = "assistant"
    only_last: bool = False
    mask_prompts: bool = True
    max_length: int | None = None

    @property
    def fields(self) -> tuple[str, ...]:
        named = tuple(name for name in (self.messages_field, self.prompt_field, self.response_field) if name)
        return named or ("instruction",)


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    labels: np.ndarray  # unshifted: the token's id, or IGNORED
    prompt: str  # of a chat, all that precedes the last response
    response: str
    prompt_cut: int = 0  # tokens removed
    response_cut: int = 0


def add_example_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fine-tuning data, in which only responses count in the loss")
    shape = group.add_mutually_exclusive_group()
    shape.add_argument("--prompt-field", metavar="NAME", help="the field of the prompt")
    group.add_argument("--response-field", metavar="NAME", help="the field of its response")
    shape.add_argument("--instructions", action="store_true", help="records have instruction, input and output")
    shape.add_argument("--messages-field", metavar="NAME", help="the field of a list of chat messages")
    group.add_argument("--no-chat-template", action="store_true", help="join prompt and response with a line break")
    add_labelling_arguments(group)


def add_labelling_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--max-length", type=int, metavar="N", help="cut examples to N tokens, prompts first")
    group.add_argument("--only-last", action="store_true", help="count only the last response of a chat")
    group.add_argument("--generation-role", default="assistant", help="whose messages count (default: assistant)")


def example_format(arguments: argparse.Namespace) -> ExampleFormat | None:
    """The format that the flags of `add_example_arguments` describe, or None for plain documents."""
    if bool(arguments.prompt_field) != bool(arguments.response_field):
        raise UserError("--prompt-field and --response-field go together. Give both.")
    if arguments.messages_field and arguments.no_chat_template:
        raise UserError("--messages-field needs the chat template. Leave out --no-chat-template.")
    chosen = ExampleFormat(
        messages_field=arguments.messages_field,
        prompt_field=arguments.prompt_field,
        response_field=arguments.response_field,
        chat_template=not arguments.no_chat_template,
        generation_role=arguments.generation_role,
        only_last=arguments.only_last,
        max_length=arguments.max_length,
    )
    if arguments.messages_field or arguments.prompt_field or arguments.instructions:
        return chosen
    if chosen != ExampleFormat():
        raise UserError(
            "--max-length, --only-last, --generation-role and --no-chat-template are for fine-tuning data.\n"
            "Add --prompt-field and --response-field, --instructions or --messages-field."
        )
    return None


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer, form: ExampleFormat, clean: Callable[[str], str] = str) -> None:
        self._tokenizer, self._form, self._clean = tokenizer, form, clean
        self._chat: ChatTemplate | None = None
        if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template and form.chat_template:
            self._chat = ChatTemplate(tokenizer)
        elif form.messages_field:
            raise UserError(
                "Chats need a chat template, and this tokenizer has none.\n"
                "Use the folder or hub id of the model's instruction-tuned version, with HFTokenizer."
            )
        if form.max_length is not None and form.max_length < 2:
            raise UserError(f"--max-length {form.max_length} leaves no room for a prompt and a response.")

    @property
    def uses_chat_template(self) -> bool:
        return self._chat is not None

    def encode(self, record: Record) -> list[Example]:
        """Usually one example; no example for an empty response, and one for each of several instances."""
        examples = []
        for messages in self._conversations(record):
            turns = [
                turn
                for turn, message in enumerate(messages)
                if message["role"] == self._role and (message["content"].strip() or message.get("tool_calls"))
            ]
            if not turns:
                continue
            if sum(len(message["content"]) for message in messages) > MAX_UNCUT_CHARACTERS:
                raise record.bad(f"the example is longer than the limit of {MAX_UNCUT_CHARACTERS:,} characters.")
            tokens, counted = self._tokenize(record, messages, turns[-1:] if self._form.only_last else turns)
            prompt = "\n\n".join(message["content"] for message in messages[: turns[-1]])
            example = Example(tokens, np.where(counted, tokens, IGNORED), prompt, messages[turns[-1]]["content"])
            example = cut_to_length(example, self._form.max_length or len(tokens))
            examples.append(example if self._form.mask_prompts else replace(example, labels=example.tokens))
        return examples

    @property
    def _role(self) -> str:
        return self._form.generation_role.lower()

    def _conversations(self, record: Record) -> Iterator[list[Message]]:
        form = self._form
        if form.messages_field:
            yield read_messages(record, form.messages_field, self._clean)
            return
        if form.prompt_field and form.response_field:
            pairs = [(record.text(form.prompt_field), _answer(record, form.response_field))]
        else:
            pairs = _instruction_pairs(record)
        for prompt, response in pairs:
            yield [
                {"role": "user", "content": self._clean(prompt)},
                {"role": self._role, "content": self._clean(response)},
            ]

    def _tokenize(self, record: Record, messages: list[Message], turns: list[int]) -> tuple[np.ndarray, np.ndarray]:
        eod = self._tokenizer.eod_id
        if self._chat is None:
            prompt, response = self._plain_pair(messages[0]["content"], messages[1]["content"])
            tokens = np.array([*prompt, *response, eod], np.int32)
            return tokens, np.arange(len(tokens)) >= len(prompt)
        tokens, counted = self._chat.encode(record, messages, turns)
        if not counted.any():
            raise record.bad("the chat template writes nothing for the response.")
        last = np.flatnonzero(counted)[-1]
        if eod in tokens[last:]:
            return tokens, counted
        tokens, counted = np.append(tokens, np.int32(eod)), np.append(counted, False)
        if turns[-1] == len(messages) - 1:  # to stop, the model must also write what lies before that token
            counted[last:] = True
        return tokens, counted

    def _plain_pair(self, prompt: str, response: str) -> tuple[list[int], list[int]]:
        """Each is tokenised alone, because in generation the prompt will be."""
        if prompt and not prompt[-1].isspace() and not response[0].isspace():
            prompt += "\n"
        tokenizer = self._tokenizer
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return tokenizer.encode(prompt), tokenizer.encode(response)
        encoding = tokenizer.backend.encode(prompt)
        # Of what a post-processor adds, a start token stays and a closing one goes.
        own = [i for i, added in enumerate(encoding.special_tokens_mask) if not added]
        ids = encoding.ids[: own[-1] + 1] if own else [i for i in encoding.ids if i != tokenizer.eod_id]
        return ids, tokenizer.backend.encode(response, add_special_tokens=False).ids


def _answer(record: Record, field: str) -> str:
    value = record.value(field)
    return str(value) if type(value) in (int, float) and value == value else record.text(field)


def _instruction_pairs(record: Record) -> list[tuple[str, str]]:
    """Alpaca's input and output, Dolly's context and response, or Self-Instruct's list of instances."""
    instruction = record.text("instruction")
    instances = record.value("instances") if record.key("instances") else [record.fields]
    if not isinstance(instances, list) or not all(isinstance(instance, dict) for instance in instances):
        raise record.bad("the field 'instances' must be a list of objects with an input and an output.")
    pairs = []
    for fields in instances:
        instance = replace(record, fields=fields)
        given = instance.key("input") or instance.key("context")
        context = _answer(instance, given) if given else ""
        response = _answer(instance, instance.key("output") or instance.key("response") or "output")
        pairs.append((f"{instruction}\n\n{context}" if context.strip() else instruction, response))
    return pairs


def cut_to_length(example: Example, length: int) -> Example:
    """Cut out the middle of what precedes the last response, so that the task and the cue to answer both stay.

    A response that is too long by itself loses its end, and with it the token that would teach the model to stop there.
    """
    if len(example.tokens) <= length:
        return example
    counted = example.labels != IGNORED
    end = int(np.flatnonzero(counted)[-1]) + 1
    start = int(np.flatnonzero(~counted[:end]).max(initial=-1)) + 1
    room = length - (end - start)
    prompt = min(start, room if room > 0 else max(1, length // 4))
    response = min(end - start, length - prompt)
    head = prompt // 2
    keep = np.r_[:head, start - (prompt - head) : start + response]
    labels = example.labels[keep]
    if prompt < start:  # an earlier response whose beginning is gone teaches nothing
        labels[head : head + int((labels[head:] == IGNORED).argmax())] = IGNORED
    return replace(
        example,
        tokens=example.tokens[keep],
        labels=labels,
        prompt_cut=start - prompt,
        response_cut=end - start - response,
    )

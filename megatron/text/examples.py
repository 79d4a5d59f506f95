"""Records to fine-tuning examples: tokens, and labels that count only the responses."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from megatron.messages import UserError
from megatron.text.chat import ChatLayout
from megatron.text.conversations import (
    FALSE_LABEL,
    REASONING_KEYS,
    Conversation,
    Message,
    read_chat,
    read_instructions,
    read_pair,
)
from megatron.text.fidelity import FidelityCheck
from megatron.text.plain import NAME_A_TEMPLATE, PlainLayout
from megatron.text.records import Record, measure, utf8_length
from megatron.text.rewards import read_reward
from megatron.tokenizer import Tokenizer, bulk
from megatron.tokenizer.chat_template import with_template
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

IGNORED = -100
_USUAL_ROLES = ("system", "developer", "user", "human", "assistant", "tool", "ipython")


@dataclass(frozen=True)
class ExampleFormat:
    """Chats, prompts and responses, or preference pairs, by the fields that are set. Otherwise instruction records."""

    messages_field: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    chosen_field: str | None = None
    rejected_field: str | None = None
    reward_field: str | None = None
    binary_reward: bool = False
    for_reward_model: bool = False  # GPT-NeoX's way: two end tokens follow, and only the second has a label
    chat_template: bool = True
    generation_role: str = "assistant"
    only_last: bool = False
    mask_prompts: bool = True
    max_length: int | None = None
    template_source: str | None = None  # a template in place of the tokenizer's own

    @property
    def fields(self) -> tuple[str, ...]:
        texts = (self.messages_field, self.prompt_field, self.response_field, self.chosen_field, self.rejected_field)
        return tuple(filter(None, (*(texts if any(texts) else ["instruction"]), self.reward_field)))


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    labels: np.ndarray  # unshifted: the token's id, or IGNORED
    prompt: str  # of a chat, all that precedes the last response
    response: str
    prompt_cut: int = 0  # tokens removed
    response_cut: int = 0
    losses: frozenset[str] = frozenset()  # how the tokens differ from the record, in words
    reward: float | None = None


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer, form: ExampleFormat, clean: Callable[[str], str] = str) -> None:
        if form.template_source:
            tokenizer = with_template(tokenizer, form.template_source, add_tokens=False)
        self.tokenizer, self._form, self._clean = tokenizer, form, clean
        self._role = form.generation_role.lower()
        self._layout: ChatLayout | PlainLayout = PlainLayout(tokenizer)
        self._check = FidelityCheck(tokenizer)
        if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template and form.chat_template:
            self._layout = ChatLayout(tokenizer)
        elif form.messages_field:
            raise UserError(f"Chats need a chat template, and this tokenizer has none.\n{NAME_A_TEMPLATE}")
        if form.max_length is not None and form.max_length < (4 if form.for_reward_model else 2):
            raise UserError(f"--max-length {form.max_length} leaves no room for a prompt and a response.")

    @property
    def uses_chat_template(self) -> bool:
        return isinstance(self._layout, ChatLayout)

    def encode(self, record: Record) -> list[Example]:
        """Usually one example; no example for an empty response, and one for each of several instances."""
        closed = not self._form.for_reward_model
        examples = (self.uncut(record, conversation, closed) for conversation in self._conversations(record))
        return [self._finished(record, example) for example in examples if example is not None]

    def uncut(self, record: Record, conversation: Conversation, closed: bool = True) -> Example | None:
        """None if there is no response. If `closed`, the end-of-document token follows where the layout has none."""
        messages = [{**message, "content": self._clean(message["content"])} for message in conversation.messages]
        turns = [turn for turn, message in enumerate(messages) if self._is_learnt(message)]
        turns = turns[-1:] if self._form.only_last else turns
        return self._example(record, replace(conversation, messages=messages), turns, closed) if turns else None

    def _finished(self, record: Record, example: Example) -> Example:
        form = self._form
        if form.max_length:
            example = cut_to_length(example, form.max_length - 2 * form.for_reward_model)
        if form.for_reward_model:
            tokens = np.append(example.tokens, np.full(2, self.tokenizer.eod_id, np.int32))
            labels = np.append(np.full(len(tokens) - 1, IGNORED, np.int32), tokens[-1])
            example = replace(example, tokens=tokens, labels=labels)
        if form.reward_field:
            reward = read_reward(record, form.reward_field, form.binary_reward)
            # As in a pair, what the template writes after the response counts too.
            tail = np.arange(len(example.labels)) > np.flatnonzero(example.labels != IGNORED)[-1]
            example = replace(example, labels=np.where(tail, example.tokens, example.labels))
            example = replace(example, reward=reward, losses=example.losses - {FALSE_LABEL})
        return example if form.mask_prompts else replace(example, labels=example.tokens)

    def _conversations(self, record: Record) -> Iterable[Conversation]:
        form = self._form
        if form.messages_field:
            return [read_chat(record, form.messages_field)]
        if form.prompt_field and form.response_field:
            return [read_pair(record, form.prompt_field, form.response_field, self._role)]
        return read_instructions(record, self._role)

    def _is_learnt(self, message: Message) -> bool:
        says_something = message["content"].strip() or any(map(message.get, ("tool_calls", *REASONING_KEYS)))
        return message["role"] == self._role and message.get("weight") != 0 and bool(says_something)

    def _example(self, record: Record, conversation: Conversation, turns: list[int], closed: bool) -> Example:
        messages = conversation.messages
        if measure([messages, conversation.tools], utf8_length) > bulk.MAX_UNCUT_BYTES:
            raise record.bad(f"the example is longer than the limit of {bulk.MAX_UNCUT_BYTES:,} bytes. Shorten it.")
        laid = self._layout.lay_out(record, conversation, turns)
        losses = self._check.losses(record, laid, turns)
        losses |= set(conversation.losses)
        if any(message["role"] not in (*_USUAL_ROLES, self._role) for message in messages):
            losses.add("messages with an unknown role do not count in the loss")
        tokens, counted, eod = laid.tokens, laid.counted(), self.tokenizer.eod_id
        last = np.flatnonzero(counted)[-1]
        if closed and eod not in tokens[last:]:
            tokens, counted = np.append(tokens, np.int32(eod)), np.append(counted, False)
            if turns[-1] == len(messages) - 1:  # to stop, the model must also write what lies before that token
                counted[last:] = True
        prompt = "\n\n".join(message["content"] for message in messages[: turns[-1]])
        labels = np.where(counted, tokens, IGNORED)
        return Example(tokens, labels, prompt, messages[turns[-1]]["content"], losses=frozenset(losses))


def prompt_room(prompt: int, response: int, length: int) -> int:
    """How many of a prompt's tokens stay: those that fit beside the response, or a quarter if that is too long."""
    return min(prompt, length - response if response < length else max(1, length // 4))


def cut_to_length(example: Example, length: int) -> Example:
    """Cut out the middle of what precedes the last response, so that the task and the cue to answer both stay.

    A response that is too long by itself loses its end, and with it the token that would teach the model to stop there.
    """
    if len(example.tokens) <= length:
        return example
    counted = example.labels != IGNORED
    end = int(np.flatnonzero(counted)[-1]) + 1
    start = int(np.flatnonzero(~counted[:end]).max(initial=-1)) + 1
    prompt = prompt_room(start, end - start, length)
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

"""Records to fine-tuning examples: tokens, and labels that count only the responses."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from megatron.data.truncation import kept_prompt_length, kept_spans, last_response, mask_partial_response, take_spans
from megatron.messages import UserError
from megatron.text.chat_messages import REASONING_KEYS, ROLE_NAMES, Message
from megatron.text.conversations import (
    SEGMENTS,
    SYSTEM_ROLES,
    Conversation,
    ConversationReader,
    Difference,
    read_segments,
)
from megatron.text.records import Record, fold_case, total_length, utf8_length
from megatron.text.rendering import NAME_A_TEMPLATE, ChatLayout, FidelityCheck, PlainLayout, RenderedExample
from megatron.text.rewards import MARK_FIELDS, LabelFilter, read_reward
from megatron.tokenizer import bulk
from megatron.tokenizer.additions import with_template
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

IGNORE_INDEX = -100
_USUAL_ROLES = (*SYSTEM_ROLES, "user", "human", "assistant", "tool", "ipython", "environment")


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
    ignored_fields: tuple[str, ...] = ()
    parse_control_tokens: bool = False  # a message that spells one gets that token
    allow_lossy: bool = False  # a record that its tokens cannot hold in full is no bad record
    filter_by_label: bool = False  # the labels mark bad responses, even if they look like classes
    # Its script's way: roles and system prompts stay as they are, and a chat is one example whatever its label says.
    as_gpt_neox: bool = False

    @cached_property
    def label_filter(self) -> LabelFilter:
        named = self.response_field or self.messages_field
        return LabelFilter(
            self._mark_fields(),
            response_fields=(named,) if named else ("output", "response"),
            is_kto_format=bool(self.messages_field) or fold_case(self.response_field or "") == "completion",
            are_meant=self.filter_by_label,
        )

    def _mark_fields(self) -> tuple[str, ...]:
        """Those that can mark a response as bad. Beside a response such as `label_text`, they are classes."""
        if self.reward_field or self.chosen_field or self.as_gpt_neox:
            return ()
        if fold_case(self.response_field or "").startswith(MARK_FIELDS):
            return ()
        taken = set(map(fold_case, (*self.fields, *self.ignored_fields)))
        return tuple(name for name in MARK_FIELDS if name not in taken)

    @property
    def has_segments(self) -> bool:
        return fold_case(self.messages_field or "") == SEGMENTS and not self.as_gpt_neox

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
    differences: frozenset[str] = frozenset()  # how the tokens differ from the record, harmlessly or as allowed
    reward: float | None = None


class ExampleEncoder:
    def __init__(self, tokenizer: Tokenizer, form: ExampleFormat, clean: Callable[[str], str] = str) -> None:
        if form.template_source:
            tokenizer = with_template(tokenizer, form.template_source, add_tokens=False)
        self.tokenizer, self._form, self._clean = tokenizer, form, clean
        self._role = form.generation_role.lower()
        self._end_text = tokenizer.decode([tokenizer.eod_id])
        self._check = FidelityCheck(tokenizer)
        self._layout: ChatLayout | PlainLayout
        if form.has_segments:
            self._layout = PlainLayout(tokenizer, parse_control_tokens=True)
        elif isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template and form.chat_template:
            self._layout = ChatLayout(tokenizer, form.parse_control_tokens)
        elif form.messages_field:
            raise UserError(f"Chats need a chat template, and this tokenizer has none.\n{NAME_A_TEMPLATE}")
        else:
            self._layout = PlainLayout(tokenizer, form.parse_control_tokens)
        if form.max_length is not None and form.max_length < (4 if form.for_reward_model else 2):
            raise UserError(f"--max-length {form.max_length} leaves no room for a prompt and a response.")
        has_own_names = self._role in ROLE_NAMES or (self._template_names("human") and not self._template_names("user"))
        self.reader = ConversationReader(form.fields, self._role, rename_roles=not (has_own_names or form.as_gpt_neox))

    @property
    def uses_chat_template(self) -> bool:
        return isinstance(self._layout, ChatLayout)

    def _template_names(self, role: str) -> bool:
        return isinstance(self._layout, ChatLayout) and self._layout.template.names(role)

    def encode(self, record: Record) -> list[Example]:
        """Usually one example. An empty response gives none, and nor does one that is marked as bad."""
        form = self._form
        if form.label_filter.is_bad(record):
            return []
        record = record.without(form.ignored_fields)
        if form.has_segments:
            return [self._finished(record, example) for example in self._of_segments(record)]
        divisible = not (form.reward_field or form.as_gpt_neox)
        examples: list[Example] = []
        for conversation in self._conversations(record):
            examples += self.uncut(record, conversation, closed=not form.for_reward_model, divisible=divisible)
        return [self._finished(record, example) for example in examples]

    def _of_segments(self, record: Record) -> list[Example]:
        """As in axolotl, each is tokenised alone, and no token is added."""
        assert isinstance(self._layout, PlainLayout)
        segments = [(self._clean(text), is_learnt) for text, is_learnt in read_segments(record)]
        _check_length(record, [text for text, _ in segments])
        tokens: list[int] = []
        labels: list[int] = []
        for text, is_learnt in segments:
            ids = self._layout.ids(text)
            tokens += ids
            labels += ids if is_learnt else [IGNORE_INDEX] * len(ids)
        if all(label == IGNORE_INDEX for label in labels[1:]):  # nothing predicts the first token
            return []
        labels[0] = IGNORE_INDEX
        last = max(number for number, (text, is_learnt) in enumerate(segments) if text and is_learnt)
        prompt = "".join(text for text, _ in segments[:last])
        return [Example(np.array(tokens, np.int32), np.array(labels, np.int32), prompt, segments[last][0])]

    def uncut(self, record: Record, conversation: Conversation, closed: bool, divisible: bool) -> list[Example]:
        """If `closed`, the end-of-document token follows where the layout has none.

        Templates such as Qwen3's keep only the latest reasoning. If `divisible`, a response that loses its own is
        learnt in a further example, which ends with it.
        """
        conversation = self._prepared(record, conversation)
        turns = self._turns(conversation)
        if turns and self._form.reward_field and not self._form.as_gpt_neox:  # what follows is not judged
            conversation = replace(conversation, messages=conversation.messages[: turns[-1] + 1])
        examples: list[Example] = []
        while turns:
            laid = self._layout.lay_out(record, conversation, turns)
            lacking = laid.lacking_reasoning()
            postponed = [turn for turn in turns if turn in lacking] if divisible and turns[-1] not in lacking else []
            if postponed:
                turns = [turn for turn in turns if turn not in lacking]
                laid = replace(laid, turns={turn: span for turn, span in laid.turns.items() if turn not in lacking})
            examples.append(self._example(record, conversation, laid, turns, closed))
            turns = postponed
            if turns:
                conversation = replace(conversation, messages=conversation.messages[: turns[-1] + 1])
        return examples[::-1]

    def _prepared(self, record: Record, conversation: Conversation) -> Conversation:
        messages = [{**message, "content": self._clean(message["content"])} for message in conversation.messages]
        for message, given in zip(messages, conversation.messages, strict=True):
            if message.get("unlearnt") and len(message["content"]) != len(given["content"]):
                raise record.error(
                    "--ftfy moves the stretches of a message that are marked for training. Leave it out."
                )
        _check_length(record, [messages, conversation.tools])
        conversation = replace(conversation, messages=messages)
        if not isinstance(self._layout, ChatLayout) or self._form.as_gpt_neox:
            return conversation
        if not self._form.messages_field and len(messages) == 2 and self._layout.has_written(messages[0]["content"]):
            raise record.error("the prompt has been through the chat template already.\nAdd --no-chat-template.")
        if not self._form.parse_control_tokens:
            conversation = replace(conversation, messages=list(map(self._without_own_end, messages)))
        return self._layout.template.fitted(conversation)

    def _without_own_end(self, message: Message) -> Message:
        """The template closes a response such as `Yes.</s>`. After a space, the token is a word of the sentence."""
        text = message["content"].rstrip()
        body = text.removesuffix(self._end_text)
        if message["role"] != self._role or body == text or not body or body.endswith(" "):
            return message
        return {**message, "content": body}

    def _turns(self, conversation: Conversation) -> list[int]:
        """The numbers of the messages that count in the loss."""
        messages = conversation.messages
        turns = [turn for turn, message in enumerate(messages) if self._is_learnt(message)]
        if self._form.reward_field and not self._form.as_gpt_neox:
            responses = [turn for turn, message in enumerate(messages) if message["role"] == self._role]
            first = max(responses, default=0) if conversation.judged is None else len(messages) - conversation.judged
            turns = [turn for turn in turns if turn >= first and messages[turn]["role"] == self._role]
        return turns[-1:] if self._form.only_last else turns

    def _is_learnt(self, message: Message) -> bool:
        says_something = message["content"].strip() or any(map(message.get, ("tool_calls", *REASONING_KEYS)))
        is_wanted = message["role"] == self._role or (message.get("train") and not self._form.as_gpt_neox)
        return bool(is_wanted and says_something) and message.get("weight") != 0

    def _finished(self, record: Record, example: Example) -> Example:
        form = self._form
        if form.max_length:
            example = truncate_example(example, form.max_length - 2 * form.for_reward_model)
        if form.for_reward_model:
            tokens = np.append(example.tokens, np.full(2, self.tokenizer.eod_id, np.int32))
            labels = np.append(np.full(len(tokens) - 1, IGNORE_INDEX, np.int32), tokens[-1])
            example = replace(example, tokens=tokens, labels=labels)
        if form.reward_field:
            reward = read_reward(record, form.reward_field, form.binary_reward)
            # As in a pair, what the template writes after the response counts too.
            tail = np.arange(len(example.labels)) > np.flatnonzero(example.labels != IGNORE_INDEX)[-1]
            example = replace(example, labels=np.where(tail, example.tokens, example.labels), reward=reward)
        return example if form.mask_prompts else replace(example, labels=example.tokens)

    def _conversations(self, record: Record) -> Iterable[Conversation]:
        form = self._form
        if form.messages_field:
            return [self.reader.chat(record, form.messages_field)]
        if form.prompt_field and form.response_field:
            return [self.reader.pair(record, form.prompt_field, form.response_field)]
        return self.reader.instructions(record)

    def _example(
        self, record: Record, conversation: Conversation, laid: RenderedExample, turns: list[int], closed: bool
    ) -> Example:
        messages = conversation.messages
        losses = self._accepted(record, conversation, self._check.differences(record, laid, turns))
        tokens, counted, eod = laid.tokens, laid.counted(), self.tokenizer.eod_id
        last = np.flatnonzero(counted)[-1]
        if closed and eod not in tokens[last:]:
            tokens, counted = np.append(tokens, np.int32(eod)), np.append(counted, False)
            if turns[-1] == len(messages) - 1:  # to stop, the model must also write what lies before that token
                counted[last:] = True
        for span in laid.unlearnt:
            counted[span] = False
        if not counted.any():
            raise record.error("the marks for training leave no whole token to learn.")
        labels = np.where(counted, tokens, IGNORE_INDEX)
        return Example(tokens, labels, _shown(messages[: turns[-1]]), _said(messages[turns[-1]]), differences=losses)

    def _accepted(self, record: Record, conversation: Conversation, found: set[Difference]) -> frozenset[str]:
        """All differences, in words. One that matters makes the record a bad one, unless the user has allowed it."""
        differences = [*conversation.losses, *sorted(found, key=lambda difference: difference.what)]
        roles = {message["role"] for message in conversation.messages if "weight" not in message}
        if unknown := sorted(role for role in roles - {*_USUAL_ROLES, self._role} if not self._template_names(role)):
            rename = f"Rename {unknown[0][:40]!r} to user, assistant or tool, or name it with --generation-role."
            differences.append(Difference("a message has an unknown role, and does not count in the loss", rename))
        for what, remedy in differences:
            if remedy and not self._form.allow_lossy:
                raise record.error(f"{what}.\n{remedy} To go on all the same, add --allow-lossy.")
        return frozenset(difference.what for difference in differences)


def _check_length(record: Record, texts: list) -> None:
    if total_length(texts, utf8_length) > bulk.MAX_UNCUT_BYTES:
        raise record.error(f"the example is longer than the limit of {bulk.MAX_UNCUT_BYTES:,} bytes. Shorten it.")


def _shown(messages: list[Message]) -> str:
    """For a reader. A lone question needs no role."""
    if [message["role"] for message in messages] == ["user"]:
        return _said(messages[0])
    return "\n\n".join(f"{message['role']}: {_said(message)}" for message in messages)


def _said(message: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def truncate_example(example: Example, length: int) -> Example:
    """Cut out the middle of what precedes the last response, so that the task and the cue to answer both stay.

    A response that is too long by itself loses its end, and with it the token that would teach the model to stop there.
    """
    if len(example.tokens) <= length:
        return example
    start, end = last_response(example.labels)
    prompt = kept_prompt_length(start, end - start, length)
    spans = kept_spans(start, end, prompt, length)
    labels = take_spans(example.labels, spans)
    mask_partial_response(labels, spans)
    return replace(
        example,
        tokens=take_spans(example.tokens, spans),
        labels=labels,
        prompt_cut=start - prompt,
        response_cut=end - start - (len(labels) - prompt),
    )

"""Encoding records as supervised fine-tuning (SFT) examples: tokens, and labels that count only the responses.

A record is read into a conversation (`conversations`), rendered to tokens and checked against the record (`rendering`),
and then labelled and truncated here.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from megatron.data.indexed import IGNORED_LABEL
from megatron.data.truncation import kept_prompt_length, kept_spans, last_response, mask_partial_response, take_spans
from megatron.messages import UserError
from megatron.text.chat_messages import REASONING_KEYS, ROLE_ALIASES, Message
from megatron.text.conversations import (
    SEGMENTS_FIELD,
    SYSTEM_ROLES,
    Conversation,
    ConversationReader,
    Difference,
    read_segments,
)
from megatron.text.records import Record, fold_case, total_length, utf8_length
from megatron.text.rendering import NO_TEMPLATE_HINT, ChatRenderer, PlainRenderer, RenderedExample, find_differences
from megatron.text.rewards import LABEL_FIELDS, LabelFilter, read_reward
from megatron.tokenizer import bulk
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.build import with_template

_KNOWN_ROLES = (*SYSTEM_ROLES, "user", "human", "assistant", "tool", "ipython", "environment")
_REWARD_MODEL_EOS_TOKENS = 2


@dataclass(frozen=True)
class ExampleFormat:
    """How to read and label fine-tuning records.

    The fields that are set select the format: chats (`messages_field`), prompts and responses, or preference pairs.
    With none set, records are Alpaca-style instructions.
    """

    messages_field: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    chosen_field: str | None = None
    rejected_field: str | None = None
    reward_field: str | None = None
    binary_reward: bool = False
    for_reward_model: bool = False
    """As in GPT-NeoX: append two EOS tokens, and label only the second."""
    chat_template: bool = True
    generation_role: str = "assistant"
    only_last: bool = False
    mask_prompts: bool = True
    max_length: int | None = None
    template_source: str | None = None
    """A chat template to use instead of the tokenizer's own."""
    ignored_fields: tuple[str, ...] = ()
    parse_control_tokens: bool = False
    """Encode a control token's text in a message as that token."""
    allow_lossy: bool = False
    """Accept a record even if its tokens cannot hold all of it."""
    filter_by_label: bool = False
    """The labels mark bad responses, even if they look like classes."""
    as_gpt_neox: bool = False
    """As in GPT-NeoX's script: leave roles and system prompts unchanged, and make every chat exactly one example."""

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields that every record must have."""
        named = (self.messages_field, self.prompt_field, self.response_field, self.chosen_field, self.rejected_field)
        fields = list(filter(None, named)) or ["instruction"]
        if self.reward_field:
            fields.append(self.reward_field)
        return tuple(fields)

    @property
    def has_segments(self) -> bool:
        """Whether the records are in axolotl's template-free format."""
        return fold_case(self.messages_field or "") == SEGMENTS_FIELD and not self.as_gpt_neox

    @cached_property
    def label_filter(self) -> LabelFilter:
        response_field = self.response_field or self.messages_field
        return LabelFilter(
            self._label_fields(),
            response_fields=(response_field,) if response_field else ("output", "response"),
            is_kto_format=bool(self.messages_field) or fold_case(self.response_field or "") == "completion",
            is_confirmed=self.filter_by_label,
        )

    def _label_fields(self) -> tuple[str, ...]:
        """Return the fields that can mark a response as bad."""
        if self.reward_field or self.chosen_field or self.as_gpt_neox:
            return ()
        if fold_case(self.response_field or "").startswith(LABEL_FIELDS):
            return ()  # next to a response such as `label_text`, `label` is a class
        used = set(map(fold_case, (*self.fields, *self.ignored_fields)))
        return tuple(name for name in LABEL_FIELDS if name not in used)


@dataclass(frozen=True)
class Example:
    """One tokenised example, with its text for display."""

    tokens: np.ndarray
    """[num_tokens]"""
    labels: np.ndarray
    """[num_tokens], not shifted: the token's own id, or IGNORED_LABEL."""
    prompt: str
    """In a chat, everything before the last response."""
    response: str
    prompt_cut: int = 0
    """The number of tokens that truncation removed from the prompt."""
    response_cut: int = 0
    differences: frozenset[str] = frozenset()
    """How the tokens differ from the record, either harmlessly or because the user allowed it."""
    reward: float | None = None


class ExampleEncoder:
    """Turns records of one format into examples. `clean` is applied to each message's text first."""

    def __init__(self, tokenizer: Tokenizer, form: ExampleFormat, clean: Callable[[str], str] = str) -> None:
        if form.template_source:
            tokenizer = with_template(tokenizer, form.template_source, add_tokens=False)
        self.tokenizer = tokenizer
        self._form = form
        self._clean = clean
        self._role = form.generation_role.lower()
        self._eos_text = tokenizer.decode([tokenizer.eod_id])
        self._renderer = _build_renderer(tokenizer, form)
        self._num_appended_eos = _REWARD_MODEL_EOS_TOKENS if form.for_reward_model else 0
        if form.max_length is not None and form.max_length < 2 + self._num_appended_eos:
            raise UserError(f"--max-length {form.max_length} leaves no room for a prompt and a response.")

        # Roles such as `human` and `gpt` keep their names if the user or the template uses those names.
        template_uses_aliases = self._template_mentions("human") and not self._template_mentions("user")
        keep_roles = self._role in ROLE_ALIASES or template_uses_aliases or form.as_gpt_neox
        self.reader = ConversationReader(form.fields, self._role, rename_roles=not keep_roles)

    @property
    def uses_chat_template(self) -> bool:
        return isinstance(self._renderer, ChatRenderer)

    def encode(self, record: Record) -> list[Example]:
        """Return a record's examples: usually one, and none if its response is empty or is marked as bad."""
        form = self._form
        if form.label_filter.is_bad(record):
            return []
        record = record.without(form.ignored_fields)
        if form.has_segments:
            examples = self._encode_segments(record)
        else:
            examples = []
            append_eod = not form.for_reward_model
            may_split = not (form.reward_field or form.as_gpt_neox)
            for conversation in self._read_conversations(record):
                examples += self.encode_conversation(record, conversation, append_eod=append_eod, may_split=may_split)
        return [self._finalize(record, example) for example in examples]

    def encode_conversation(
        self, record: Record, conversation: Conversation, *, append_eod: bool, may_split: bool
    ) -> list[Example]:
        """Return a conversation's examples, not yet truncated.

        With `append_eod`, the end-of-document token is appended unless the rendering has one after the last response.

        Templates such as Qwen3's keep only the latest reasoning. With `may_split`, a response whose reasoning would be
        dropped is instead trained in an additional example, which ends with that response.
        """
        conversation = self._prepare(record, conversation)
        turns = self._trained_turns(conversation)
        if turns and self._form.reward_field and not self._form.as_gpt_neox:
            conversation = conversation.up_to(turns[-1])  # the reward does not apply to later messages

        examples: list[Example] = []
        while turns:  # each pass makes one example, and leaves the postponed turns for the next
            rendered = self._renderer.render(record, conversation, turns)
            dropped = rendered.turns_with_dropped_reasoning()
            postponed = []
            if may_split and turns[-1] not in dropped:
                postponed = [turn for turn in turns if turn in dropped]
            if postponed:
                turns = [turn for turn in turns if turn not in dropped]
                turn_spans = {turn: span for turn, span in rendered.turn_spans.items() if turn not in dropped}
                rendered = replace(rendered, turn_spans=turn_spans)
            examples.append(self._label(record, conversation, rendered, turns, append_eod))
            turns = postponed
            if turns:
                conversation = conversation.up_to(turns[-1])
        return examples[::-1]  # shortest first

    def _read_conversations(self, record: Record) -> Iterable[Conversation]:
        form = self._form
        if form.messages_field:
            return [self.reader.read_chat(record, form.messages_field)]
        if form.prompt_field and form.response_field:
            return [self.reader.read_completion(record, form.prompt_field, form.response_field)]
        return self.reader.read_instructions(record)

    def _encode_segments(self, record: Record) -> list[Example]:
        """As in axolotl, encode each segment separately and add no token."""
        assert isinstance(self._renderer, PlainRenderer)
        segments = read_segments(record)
        texts = [self._clean(segment.text) for segment in segments]
        _validate_length(record, texts)
        tokens: list[int] = []
        labels: list[int] = []
        last_trained = 0
        for index, (text, segment) in enumerate(zip(texts, segments, strict=True)):
            ids = self._renderer.encode(text)
            tokens += ids
            if text and segment.is_trained:
                labels += ids
                last_trained = index
            else:
                labels += [IGNORED_LABEL] * len(ids)
        if all(label == IGNORED_LABEL for label in labels[1:]):  # nothing predicts the first token
            return []
        labels[0] = IGNORED_LABEL
        prompt = "".join(texts[:last_trained])
        return [Example(np.array(tokens, np.int32), np.array(labels, np.int32), prompt, texts[last_trained])]

    def _prepare(self, record: Record, conversation: Conversation) -> Conversation:
        """Clean the messages' text, and adapt the conversation to the chat template."""
        messages = []
        for message in conversation.messages:
            content = self._clean(message["content"])
            if message.get("masked_spans") and len(content) != len(message["content"]):
                raise record.error(
                    "--ftfy moves the stretches of a message that are marked for training. Leave it out."
                )
            messages.append({**message, "content": content})
        _validate_length(record, [messages, conversation.tools])
        if not isinstance(self._renderer, ChatRenderer) or self._form.as_gpt_neox:
            return replace(conversation, messages=messages)

        is_single_turn = not self._form.messages_field and len(messages) == 2
        if is_single_turn and self._renderer.is_already_rendered(messages[0]["content"]):
            raise record.error("the prompt has been through the chat template already.\nAdd --no-chat-template.")
        if not self._form.parse_control_tokens:
            messages = list(map(self._strip_eos, messages))
        return self._renderer.template.adapt(replace(conversation, messages=messages))

    def _strip_eos(self, message: Message) -> Message:
        """Remove the EOS from a response such as `Yes.</s>`, since the template closes the turn itself."""
        text = message["content"].rstrip()
        body = text.removesuffix(self._eos_text)
        # After a space, the token is a word of the sentence.
        if message["role"] != self._role or body == text or not body or body.endswith(" "):
            return message
        return {**message, "content": body}

    def _trained_turns(self, conversation: Conversation) -> list[int]:
        """Return the indices of the messages that count in the loss."""
        messages = conversation.messages
        turns = [turn for turn, message in enumerate(messages) if self._is_trained(message)]
        if self._form.reward_field and not self._form.as_gpt_neox:
            # Only the responses that the reward applies to.
            responses = [turn for turn, message in enumerate(messages) if message["role"] == self._role]
            if conversation.num_response_messages is None:
                first = max(responses, default=0)
            else:
                first = len(messages) - conversation.num_response_messages
            turns = [turn for turn in turns if turn >= first and messages[turn]["role"] == self._role]
        if self._form.only_last:
            return turns[-1:]
        return turns

    def _is_trained(self, message: Message) -> bool:
        has_content = message["content"].strip() or any(map(message.get, ("tool_calls", *REASONING_KEYS)))
        is_selected = message["role"] == self._role or (message.get("train") and not self._form.as_gpt_neox)
        return bool(is_selected and has_content) and message.get("weight") != 0

    def _label(
        self, record: Record, conversation: Conversation, rendered: RenderedExample, turns: list[int], append_eod: bool
    ) -> Example:
        """Check a rendering against its record, and turn its spans into labels."""
        messages = conversation.messages
        differences = self._accept_differences(record, conversation, rendered, turns)
        tokens = rendered.tokens
        loss_mask = rendered.turn_mask()
        last_trained = np.flatnonzero(loss_mask)[-1]
        if append_eod and self.tokenizer.eod_id not in tokens[last_trained:]:
            tokens = np.append(tokens, np.int32(self.tokenizer.eod_id))
            loss_mask = np.append(loss_mask, False)
            if turns[-1] == len(messages) - 1:  # to stop, the model must also write whatever precedes that token
                loss_mask[last_trained:] = True
        for span in rendered.masked_spans:
            loss_mask[span] = False
        if not loss_mask.any():
            raise record.error("the marks for training leave no whole token to learn.")
        return Example(
            tokens,
            labels=np.where(loss_mask, tokens, IGNORED_LABEL),
            prompt=_format_messages(messages[: turns[-1]]),
            response=_format_message(messages[turns[-1]]),
            differences=differences,
        )

    def _accept_differences(
        self, record: Record, conversation: Conversation, rendered: RenderedExample, turns: list[int]
    ) -> frozenset[str]:
        """Describe how the tokens differ from the record. Raise BadRecord if that matters, unless `allow_lossy`."""
        found = find_differences(self.tokenizer, record, rendered, turns)
        differences = [*conversation.differences, *sorted(found, key=lambda difference: difference.description)]
        roles = {message["role"] for message in conversation.messages if "weight" not in message}
        unknown_roles = [role for role in roles - {*_KNOWN_ROLES, self._role} if not self._template_mentions(role)]
        if unknown_roles:
            fix = f"Rename {min(unknown_roles)[:40]!r} to user, assistant or tool, or name it with --generation-role."
            differences.append(Difference("a message has an unknown role, and does not count in the loss", fix))
        for difference in differences:
            if difference.fix and not self._form.allow_lossy:
                raise record.error(
                    f"{difference.description}.\n{difference.fix} To go on all the same, add --allow-lossy."
                )
        return frozenset(difference.description for difference in differences)

    def _finalize(self, record: Record, example: Example) -> Example:
        """Truncate an example, and relabel it for a reward model, for KTO or for training without a mask."""
        form = self._form
        if form.max_length:
            example = truncate_example(example, form.max_length - self._num_appended_eos)
        if form.for_reward_model:
            tokens = np.append(example.tokens, np.full(self._num_appended_eos, self.tokenizer.eod_id, np.int32))
            labels = np.append(np.full(len(tokens) - 1, IGNORED_LABEL, np.int32), tokens[-1])
            example = replace(example, tokens=tokens, labels=labels)
        if form.reward_field:
            reward = read_reward(record, form.reward_field, form.binary_reward)
            # As in a preference pair, what the template writes after the response counts too.
            last_trained = np.flatnonzero(example.labels != IGNORED_LABEL)[-1]
            is_after_response = np.arange(len(example.labels)) > last_trained
            labels = np.where(is_after_response, example.tokens, example.labels)
            example = replace(example, labels=labels, reward=reward)
        if not form.mask_prompts:
            example = replace(example, labels=example.tokens)
        return example

    def _template_mentions(self, role: str) -> bool:
        return isinstance(self._renderer, ChatRenderer) and self._renderer.template.mentions_role(role)


def truncate_example(example: Example, length: int) -> Example:
    """Shorten an example to `length` tokens by removing the middle of what precedes its last response.

    That keeps both the task and the generation prompt. A response that is too long by itself loses its end, including
    the EOS token, so the model is not taught to stop there.
    """
    if len(example.tokens) <= length:
        return example
    start, end = last_response(example.labels)
    prompt_length = kept_prompt_length(start, end - start, length)
    spans = kept_spans(start, end, prompt_length, length)
    labels = take_spans(example.labels, spans)
    mask_partial_response(labels, spans)
    response_length = len(labels) - prompt_length
    return replace(
        example,
        tokens=take_spans(example.tokens, spans),
        labels=labels,
        prompt_cut=start - prompt_length,
        response_cut=end - start - response_length,
    )


def _build_renderer(tokenizer: Tokenizer, form: ExampleFormat) -> ChatRenderer | PlainRenderer:
    if form.has_segments:
        return PlainRenderer(tokenizer, parse_control_tokens=True)
    if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template and form.chat_template:
        return ChatRenderer(tokenizer, form.parse_control_tokens)
    if form.messages_field:
        raise UserError(f"Chats need a chat template, and this tokenizer has none.\n{NO_TEMPLATE_HINT}")
    return PlainRenderer(tokenizer, form.parse_control_tokens)


def _validate_length(record: Record, texts: list) -> None:
    if total_length(texts, utf8_length) > bulk.MAX_UNCUT_BYTES:
        raise record.error(f"the example is longer than the limit of {bulk.MAX_UNCUT_BYTES:,} bytes. Shorten it.")


def _format_messages(messages: list[Message]) -> str:
    """Format a prompt for display. A single user message is shown without its role."""
    if len(messages) == 1 and messages[0]["role"] == "user":
        return _format_message(messages[0])
    return "\n\n".join(f"{message['role']}: {_format_message(message)}" for message in messages)


def _format_message(message: Message) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))

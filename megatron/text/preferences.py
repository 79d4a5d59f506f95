"""Encoding records as preference pairs, for DPO and reward models.

A pair is two examples with the same prompt: a chosen and a rejected one. In both, every token after the prompt counts.
All of TRL's preference formats are read: text or messages, with the prompt in its own field (explicit) or at the start
of both sides (implicit).
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from megatron.data.indexed import IGNORED_LABEL
from megatron.data.truncation import common_prefix_length, kept_prompt_length, kept_spans, take_spans
from megatron.text.chat_messages import Message, parse_if_json
from megatron.text.conversations import (
    MIN_MATCH_CHARACTERS,
    Conversation,
    ConversationReader,
    Difference,
    mask_messages,
)
from megatron.text.examples import Example, ExampleEncoder, ExampleFormat
from megatron.text.records import Record
from megatron.text.rendering import count_common_prefix
from megatron.tokenizer.base import Tokenizer

_PROMPT_FIELDS = ("prompt", "question", "instruction", "conversations", "conversation", "messages", "input")
# A list of ranked answers is turned into these two fields, whose names appear in error messages.
_BEST_ANSWER = "best answer"
_WORST_ANSWER = "worst answer"
_PROMPT_FIELD_HINT = "If the prompt has a field of its own, name that with --prompt-field."
_MASK_IGNORED = Difference(
    "a part of a response is marked as not to be learnt, and all of a pair's response counts",
    "Remove the mark, or move that turn into the prompt.",
)


class PairEncoder:
    """Turns records into pairs. If the chosen and the rejected field are the same, it holds ranked answers."""

    def __init__(self, tokenizer: Tokenizer, form: ExampleFormat, clean: Callable[[str], str] = str) -> None:
        assert form.chosen_field and form.rejected_field
        self._encoder = ExampleEncoder(tokenizer, form, clean)
        self.tokenizer = self._encoder.tokenizer
        self.uses_chat_template = self._encoder.uses_chat_template
        self._form = form
        self._role = form.generation_role.lower()
        self._chosen_field = form.chosen_field
        self._rejected_field = form.rejected_field
        self._ranked_field = None
        if form.chosen_field == form.rejected_field:
            self._ranked_field = form.chosen_field
            self._chosen_field = _BEST_ANSWER
            self._rejected_field = _WORST_ANSWER
        self._both_fields = f"{self._chosen_field!r} and {self._rejected_field!r}"

    def encode(self, record: Record) -> tuple[Example, Example]:
        """Return the chosen and the rejected example. Raise BadRecord for a pair that cannot teach a preference."""
        record = record.without(self._form.ignored_fields)
        if self._ranked_field:
            record = _add_best_and_worst_answers(record, self._ranked_field)
        chosen_side, rejected_side, num_prompt_messages = self._read_conversations(record)
        chosen = self._encode_side(record, self._chosen_field, chosen_side)
        rejected = self._encode_side(record, self._rejected_field, rejected_side)
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise record.error(f"{self._both_fields} give the same tokens, so the pair shows no preference.")

        # Without prompt messages, the prompt is whatever the two texts have in common.
        response_start = common_prefix_length(chosen.tokens, rejected.tokens)
        if num_prompt_messages:
            response_start = min(response_start, _first_label(chosen), _first_label(rejected))
        if response_start == 0:
            raise record.error(f"{self._both_fields} have no prompt.\n{_PROMPT_FIELD_HINT}")

        # Both sides must keep the same part of the prompt, so the longer response decides how much.
        longest = max(len(chosen.tokens), len(rejected.tokens))
        max_length = self._form.max_length or longest
        prompt_length = kept_prompt_length(response_start, longest - response_start, max_length)
        chosen = _truncate_and_label(chosen, response_start, prompt_length, max_length)
        rejected = _truncate_and_label(rejected, response_start, prompt_length, max_length)
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise record.error(f"{self._both_fields} differ only in what --max-length {max_length} cuts off. Raise it.")
        return chosen, rejected

    def _read_conversations(self, record: Record) -> tuple[Conversation, Conversation, int]:
        """Return both sides, each with its prompt, and the number of messages in the prompt."""
        reader = self._encoder.reader
        chosen = reader.read_field(record, self._chosen_field, self._role)
        rejected = reader.read_field(record, self._rejected_field, self._role)
        if chosen == rejected:
            raise record.error(f"{self._both_fields} are the same, so the pair shows no preference.")

        prompt_field = self._form.prompt_field or self._find_prompt_field(record, chosen, rejected)
        if prompt_field is None:  # an implicit prompt: the messages that both sides start with
            num_prompt_messages = count_common_prefix(chosen, rejected)
            if len(chosen) == len(rejected) == 1:
                self._validate_whole_texts(record, chosen[0]["content"], rejected[0]["content"])
            elif num_prompt_messages == 0:
                raise record.error(f"{self._both_fields} do not begin with the same message.\n{_PROMPT_FIELD_HINT}")
        else:
            reader = reader.with_field(prompt_field)
            chosen_parts = reader.read_prompt_and_response(record, prompt_field, self._chosen_field)
            rejected_parts = reader.read_prompt_and_response(record, prompt_field, self._rejected_field)
            if not any(message["content"].strip() for message in chosen_parts.prompt):
                raise record.error(f"the prompt in {prompt_field!r} is empty.")
            chosen = chosen_parts.prompt + chosen_parts.response
            rejected = rejected_parts.prompt + rejected_parts.response
            if chosen_parts.repeats_prompt or rejected_parts.repeats_prompt:
                num_prompt_messages = count_common_prefix(chosen, rejected)
            else:
                num_prompt_messages = len(chosen_parts.prompt)
        return (
            self._build_side(record, reader, self._chosen_field, chosen, num_prompt_messages),
            self._build_side(record, reader, self._rejected_field, rejected, num_prompt_messages),
            num_prompt_messages,
        )

    def _find_prompt_field(self, record: Record, chosen: list[Message], rejected: list[Message]) -> str | None:
        """Look for the prompt under its usual names, if the two sides hold only responses."""
        if chosen[0]["role"] != self._role or count_common_prefix(chosen, rejected):
            return None
        for name in filter(None, map(record.key, _PROMPT_FIELDS)):
            prompt = record.value(name)
            if not prompt:
                continue
            chosen_text = chosen[0]["content"]
            common_text = chosen_text[: count_common_prefix(chosen_text, rejected[0]["content"])]
            if isinstance(prompt, str) and _includes_prompt(common_text, prompt):
                return None
            return name
        return None

    def _validate_whole_texts(self, record: Record, chosen: str, rejected: str) -> None:
        """Check a pair in which each side is one text that holds both the prompt and a response."""
        if self.uses_chat_template:
            raise record.error(
                f"a chat template cannot tell the prompt from the response in {self._both_fields}.\n"
                f"{_PROMPT_FIELD_HINT} If both texts begin with it, add --no-chat-template."
            )
        for field, text, other in ((self._chosen_field, chosen, rejected), (self._rejected_field, rejected, chosen)):
            if other.startswith(text.rstrip()):
                raise record.error(f"the response in {field!r} is empty: nothing follows what both texts begin with.")

    def _build_side(
        self, record: Record, reader: ConversationReader, field: str, messages: list[Message], num_prompt_messages: int
    ) -> Conversation:
        """Return one side as a conversation with a masked prompt, which is empty if the side is one whole text."""
        prompt = mask_messages(messages[:num_prompt_messages]) or [{"role": "user", "content": ""}]
        response = messages[num_prompt_messages:]
        if response and response[0]["role"] != self._role:
            raise record.error(
                f"after the prompt, {field!r} goes on with a message from {response[0]['role']!r:.40}. "
                f"Both sides must have the same prompt, and then a response from {self._role!r}."
            )
        conversation = reader.build(record, prompt + response)
        for message in response:
            if message["role"] == self._role and (message.get("weight") == 0 or message.get("masked_spans")):
                return conversation.with_difference(_MASK_IGNORED)
        return conversation

    def _encode_side(self, record: Record, field: str, conversation: Conversation) -> Example:
        examples = self._encoder.encode_conversation(record, conversation, append_eod=False, may_split=False)
        if not examples:
            raise record.error(f"the response in {field!r} is empty.")
        return examples[0]


def _add_best_and_worst_answers(record: Record, field: str) -> Record:
    """Read Nectar's format: a list of answers with ranks, of which 1 is the best."""
    answers = parse_if_json(record, record.value(field))
    if not isinstance(answers, list) or not all(map(_is_ranked_answer, answers)):
        raise record.error(
            f"--chosen-field and --rejected-field both name {field!r}, which is no list such as "
            '[{"answer": "Yes", "rank": 1}].\nGive each flag a field of its own.'
        )
    if len({answer["rank"] for answer in answers}) < 2:
        raise record.error(f"the answers in {field!r} do not differ in rank, so they show no preference.")
    ranked = sorted(answers, key=lambda answer: answer["rank"])
    fields = {**record.fields, _BEST_ANSWER: ranked[0]["answer"], _WORST_ANSWER: ranked[-1]["answer"]}
    return replace(record, fields=fields)


def _is_ranked_answer(answer: object) -> bool:
    match answer:
        case {"answer": _, "rank": int(rank) | float(rank)}:
            return rank == rank  # NaN would sort anywhere
    return False


def _includes_prompt(text: str, prompt: str) -> bool:
    """Return whether `text` quotes the prompt. A short prompt must start it or end a line, or it may be chance."""
    position = text.lstrip().find(prompt.strip())
    if position <= 0:
        return position == 0
    return len(prompt) >= MIN_MATCH_CHARACTERS or f"{prompt.strip()}\n" in text


def _first_label(example: Example) -> int:
    return int((example.labels != IGNORED_LABEL).argmax())


def _truncate_and_label(example: Example, response_start: int, prompt_length: int, max_length: int) -> Example:
    """Keep `prompt_length` tokens from the two ends of the prompt, and label every kept token after them."""
    tokens = take_spans(example.tokens, kept_spans(response_start, len(example.tokens), prompt_length, max_length))
    labels = np.where(np.arange(len(tokens)) < prompt_length, IGNORED_LABEL, tokens).astype(np.int32)
    prompt_cut = response_start - prompt_length
    response_cut = len(example.tokens) - len(tokens) - prompt_cut
    return replace(example, tokens=tokens, labels=labels, prompt_cut=prompt_cut, response_cut=response_cut)

"""Records to preference pairs: two examples with one prompt, in each of which all that follows the prompt counts."""

from collections.abc import Callable
from dataclasses import replace
from os.path import commonprefix

import numpy as np

from megatron.data.truncation import common_prefix_length, kept_prompt_length, kept_spans, take_spans
from megatron.text.chat_messages import parsed
from megatron.text.conversations import NO_COINCIDENCE, Conversation, ConversationReader, Difference, Message
from megatron.text.examples import IGNORE_INDEX, Example, ExampleEncoder, ExampleFormat
from megatron.text.records import Record
from megatron.tokenizer.base import Tokenizer

_PROMPT_FIELDS = ("prompt", "question", "instruction", "conversations", "conversation", "messages", "input")
_RANKED_SIDES = ("best answer", "worst answer")
_NAME_THE_PROMPT = "If the prompt has a field of its own, name that with --prompt-field."
_MARKED_IN_A_PAIR = Difference(
    "a part of a response is marked as not to be learnt, and all of a pair's response counts",
    "Remove the mark, or move that turn into the prompt.",
)


class PairEncoder:
    """Reads TRL's preference formats: text or messages, with the prompt in a field or at the start of both sides."""

    def __init__(self, tokenizer: Tokenizer, form: ExampleFormat, clean: Callable[[str], str] = str) -> None:
        assert form.chosen_field and form.rejected_field
        self._examples = ExampleEncoder(tokenizer, form, clean)
        self._form = form
        self._ranked_field = form.chosen_field if form.chosen_field == form.rejected_field else None
        self._fields = _RANKED_SIDES if self._ranked_field else (form.chosen_field, form.rejected_field)
        self._role = form.generation_role.lower()
        self.tokenizer, self.uses_chat_template = self._examples.tokenizer, self._examples.uses_chat_template

    def encode(self, record: Record) -> tuple[Example, Example]:
        """The chosen example and the rejected one. Raises BadRecord for a pair that cannot teach a preference."""
        record = record.without(self._form.ignored_fields)
        if self._ranked_field:
            record = _with_ranked_sides(record, self._ranked_field)
        sides, shared = self._conversations(record)
        chosen, rejected = (self._example(record, field, side) for field, side in zip(self._fields, sides, strict=True))
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise record.error(f"{self._both} give the same tokens, so the pair shows no preference.")
        start = common_prefix_length(chosen.tokens, rejected.tokens)
        if shared:  # and otherwise the prompt is all that the two texts have in common
            start = min(start, *(int((example.labels != IGNORE_INDEX).argmax()) for example in (chosen, rejected)))
        if not start:
            raise record.error(f"{self._both} have no prompt.\n{_NAME_THE_PROMPT}")
        length = self._form.max_length or max(len(chosen.tokens), len(rejected.tokens))
        prompt = kept_prompt_length(start, max(len(chosen.tokens), len(rejected.tokens)) - start, length)
        chosen, rejected = (_cut(example, start, prompt, length) for example in (chosen, rejected))
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise record.error(f"{self._both} differ only in what --max-length {length} cuts off. Raise it.")
        return chosen, rejected

    @property
    def _both(self) -> str:
        return "{!r} and {!r}".format(*self._fields)

    def _conversations(self, record: Record) -> tuple[list[Conversation], int]:
        """Each side with its prompt, and the number of the prompt's messages."""
        reader = self._examples.reader
        first, second = (reader.side(record, field, self._role) for field in self._fields)
        if first == second:
            raise record.error(f"{self._both} are the same, so the pair shows no preference.")
        prompt_field = self._form.prompt_field or self._prompt_field(record, first, second)
        if prompt_field is None:
            shared = _common_messages(first, second)
            if len(first) == len(second) == 1:
                self._check_whole_texts(record, first[0]["content"], second[0]["content"])
            elif not shared:
                raise record.error(f"{self._both} do not begin with the same message.\n{_NAME_THE_PROMPT}")
        else:
            reader = reader.also_reading(prompt_field)
            chosen, rejected = (reader.joined(record, prompt_field, field) for field in self._fields)
            if not any(message["content"].strip() for message in chosen.prompt):
                raise record.error(f"the prompt in {prompt_field!r} is empty.")
            first, second = ([*side.prompt, *side.response] for side in (chosen, rejected))
            is_whole = chosen.was_repeated or rejected.was_repeated
            shared = _common_messages(first, second) if is_whole else len(chosen.prompt)
        sides = zip(self._fields, (first, second), strict=True)
        return [self._conversation(record, reader, field, side, shared) for field, side in sides], shared

    def _prompt_field(self, record: Record, first: list[Message], second: list[Message]) -> str | None:
        """The field of the prompt under its usual names, if the sides hold only responses."""
        if first[0]["role"] != self._role or _common_messages(first, second):
            return None
        for name in filter(None, map(record.key, _PROMPT_FIELDS)):
            if not (prompt := record.value(name)):
                continue
            opening = commonprefix([first[0]["content"], second[0]["content"]])  # noqa: RUF071, these are no paths
            return None if isinstance(prompt, str) and _quotes(opening, prompt) else name
        return None

    def _check_whole_texts(self, record: Record, first: str, second: str) -> None:
        if self.uses_chat_template:
            raise record.error(
                f"a chat template cannot tell the prompt from the response in {self._both}.\n"
                f"{_NAME_THE_PROMPT} If both texts begin with it, add --no-chat-template."
            )
        for field, own, other in zip(self._fields, (first, second), (second, first), strict=True):
            if other.startswith(own.rstrip()):
                raise record.error(f"the response in {field!r} is empty: nothing follows what both texts begin with.")

    def _conversation(
        self, record: Record, reader: ConversationReader, field: str, side: list[Message], shared: int
    ) -> Conversation:
        prompt: list[Message] = [{**message, "weight": 0} for message in side[:shared]]
        response = side[shared:]
        if response and response[0]["role"] != self._role:
            raise record.error(
                f"after the prompt, {field!r} goes on with a message from {response[0]['role']!r:.40}. "
                f"Both sides must have the same prompt, and then a response from {self._role!r}."
            )
        messages = [*(prompt or [{"role": "user", "content": ""}]), *response]
        conversation = reader.conversation(record, messages)
        if any(m["role"] == self._role and (m.get("weight") == 0 or m.get("unlearnt")) for m in response):
            return replace(conversation, losses=(*conversation.losses, _MARKED_IN_A_PAIR))
        return conversation

    def _example(self, record: Record, field: str, side: Conversation) -> Example:
        examples = self._examples.uncut(record, side, closed=False, divisible=False)
        if not examples:
            raise record.error(f"the response in {field!r} is empty.")
        return examples[0]


def _with_ranked_sides(record: Record, field: str) -> Record:
    """Nectar's records list answers with ranks, of which 1 is the best."""
    answers = parsed(record, record.value(field))
    if not isinstance(answers, list) or not all(map(_is_ranked, answers)):
        raise record.error(
            f"--chosen-field and --rejected-field both name {field!r}, which is no list such as "
            '[{"answer": "Yes", "rank": 1}].\nGive each flag a field of its own.'
        )
    if len({answer["rank"] for answer in answers}) < 2:
        raise record.error(f"the answers in {field!r} do not differ in rank, so they show no preference.")
    ranked = [answer["answer"] for answer in sorted(answers, key=lambda answer: answer["rank"])]
    best, worst = _RANKED_SIDES
    return replace(record, fields={**record.fields, best: ranked[0], worst: ranked[-1]})


def _is_ranked(answer: object) -> bool:
    match answer:
        case {"answer": _, "rank": int(rank) | float(rank)}:
            return rank == rank  # NaN would sort anywhere
    return False


def _quotes(text: str, prompt: str) -> bool:
    place = text.lstrip().find(prompt.strip())
    return place == 0 or (place > 0 and (len(prompt) >= NO_COINCIDENCE or f"{prompt.strip()}\n" in text))


def _common_messages(first: list[Message], second: list[Message]) -> int:
    differing = (i for i, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _cut(example: Example, start: int, prompt: int, length: int) -> Example:
    """The response begins at `start`. What precedes it keeps `prompt` tokens, from both its ends."""
    tokens = take_spans(example.tokens, kept_spans(start, len(example.tokens), prompt, length))
    end = start + len(tokens) - prompt
    labels = np.where(np.arange(len(tokens)) < prompt, IGNORE_INDEX, tokens).astype(np.int32)
    return replace(
        example, tokens=tokens, labels=labels, prompt_cut=start - prompt, response_cut=len(example.tokens) - end
    )

"""Records to preference pairs: two examples with one prompt, in each of which all that follows the prompt counts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from megatron.text.conversations import Conversation, Message, read_side
from megatron.text.examples import IGNORED, Example, ExampleEncoder, ExampleFormat, prompt_room
from megatron.text.records import Record
from megatron.tokenizer import Tokenizer

_PROMPT_FIELDS = ("prompt", "question", "instruction")
_NAME_THE_PROMPT = "If the prompt has a field of its own, name that with --prompt-field."


class PairEncoder:
    """Reads TRL's preference formats: text or messages, with the prompt in a field or at the start of both sides."""

    def __init__(self, tokenizer: Tokenizer, form: ExampleFormat, clean: Callable[[str], str] = str) -> None:
        assert form.chosen_field and form.rejected_field
        self._examples = ExampleEncoder(tokenizer, form, clean)
        self._form, self._fields = form, (form.chosen_field, form.rejected_field)
        self._role = form.generation_role.lower()
        self.tokenizer, self.uses_chat_template = self._examples.tokenizer, self._examples.uses_chat_template

    def encode(self, record: Record) -> tuple[Example, Example]:
        """The chosen example and the rejected one. Raises BadRecord for a pair that cannot teach a preference."""
        sides, shared = self._conversations(record)
        chosen, rejected = (
            self._example(record, field, side, shared) for field, side in zip(self._fields, sides, strict=True)
        )
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise record.bad(f"{self._both} give the same tokens, so the pair shows no preference.")
        start = _common_tokens(chosen, rejected)
        if shared:  # and otherwise the prompt is all that the two texts have in common
            start = min(start, *(int((example.labels != IGNORED).argmax()) for example in (chosen, rejected)))
        if not start:
            raise record.bad(f"{self._both} have no prompt.\n{_NAME_THE_PROMPT}")
        length = self._form.max_length or max(len(chosen.tokens), len(rejected.tokens))
        prompt = prompt_room(start, max(len(chosen.tokens), len(rejected.tokens)) - start, length)
        chosen, rejected = (_cut(example, start, prompt, length) for example in (chosen, rejected))
        if np.array_equal(chosen.tokens, rejected.tokens):
            raise record.bad(f"{self._both} differ only in what --max-length {length} cuts off. Raise it.")
        return chosen, rejected

    @property
    def _both(self) -> str:
        return "{!r} and {!r}".format(*self._fields)

    def _conversations(self, record: Record) -> tuple[list[Conversation], int]:
        """Each side with its prompt, and the number of the prompt's messages."""
        sides = [read_side(record, field, self._role, self._form.fields) for field in self._fields]
        first, second = (side.messages for side in sides)
        shared = next((i for i, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]), None)
        if first == second:
            raise record.bad(f"{self._both} are the same, so the pair shows no preference.")
        shared = min(len(first), len(second)) if shared is None else shared
        if not self._form.prompt_field:
            if len(first) == len(second) == 1:
                self._check_whole_texts(record, first[0]["content"], second[0]["content"])
            elif not shared:
                raise record.bad(f"{self._both} do not begin with the same message.\n{_NAME_THE_PROMPT}")
            return sides, shared
        prompt = read_side(record, self._form.prompt_field, "user", self._form.fields).messages
        if not any(message["content"].strip() for message in prompt):
            raise record.bad(f"the prompt in {self._form.prompt_field!r} is empty.")
        if all(message in first[:shared] for message in prompt):  # many datasets repeat it in both sides
            return sides, shared
        return [replace(side, messages=[*prompt, *side.messages]) for side in sides], len(prompt)

    def _check_whole_texts(self, record: Record, first: str, second: str) -> None:
        for name in filter(None, map(record.key, _PROMPT_FIELDS)):
            if (prompt := record.value(name)) and not (isinstance(prompt, str) and prompt.strip() in first):
                raise record.bad(f"the prompt seems to be in the field {name!r}. Add --prompt-field {name}.")
        if self.uses_chat_template:
            raise record.bad(
                f"a chat template cannot tell the prompt from the response in {self._both}.\n"
                f"{_NAME_THE_PROMPT} If both texts begin with it, add --no-chat-template."
            )
        for field, own, other in zip(self._fields, (first, second), (second, first), strict=True):
            if other.startswith(own.rstrip()):
                raise record.bad(f"the response in {field!r} is empty: nothing follows what both texts begin with.")

    def _example(self, record: Record, field: str, side: Conversation, shared: int) -> Example:
        prompt: list[Message] = [{**message, "weight": 0} for message in side.messages[:shared]]
        response = side.messages[shared:]
        if response and response[0]["role"] != self._role:
            raise record.bad(
                f"after the prompt, {field!r} goes on with a message from {response[0]['role']!r:.40}. "
                f"Both sides must have the same prompt, and then a response from {self._role!r}."
            )
        if response and not self.uses_chat_template:  # the layout adds the end token
            text = response[-1]["content"].removesuffix(self.tokenizer.decode([self.tokenizer.eod_id]))
            response[-1] = {**response[-1], "content": text}
        messages = [*(prompt or [{"role": "user", "content": ""}]), *response]
        example = self._examples.uncut(record, replace(side, messages=messages), closed=False)
        if example is None:
            raise record.bad(f"the response in {field!r} is empty.")
        return example


def _common_tokens(first: Example, second: Example) -> int:
    """Each keeps at least one token of its own."""
    length = min(len(first.tokens), len(second.tokens)) - 1
    return int(np.append(first.tokens[:length] != second.tokens[:length], True).argmax())


def _cut(example: Example, start: int, prompt: int, length: int) -> Example:
    """The response begins at `start`. What precedes it keeps `prompt` tokens, from both its ends."""
    head, end = prompt // 2, min(len(example.tokens), start + length - prompt)
    tokens = example.tokens[np.r_[:head, start - (prompt - head) : end]]
    labels = np.where(np.arange(len(tokens)) < prompt, IGNORED, tokens).astype(np.int32)
    return replace(
        example, tokens=tokens, labels=labels, prompt_cut=start - prompt, response_cut=len(example.tokens) - end
    )

"""A conversation through a chat template: its tokens, those that count in the loss, and where each part went."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator

from megatron.text.conversations import Conversation, Message
from megatron.text.fidelity import Found, RenderedExample
from megatron.text.parts import Marked, Part, Rendering
from megatron.text.records import NOT_UNICODE, Record, is_unicode
from megatron.text.templates import Template, TemplateError
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

_WHOLE_HISTORY = 16  # messages. A later turn is tried with only its neighbours, or the time would be quadratic.
_UNFINISHED = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")  # the beginning of a tag or a word
_LONGEST_TAG = 64
_QUESTION = "What is asked"


class ChatLayout:
    def __init__(self, tokenizer: HuggingFaceTokenizer, parse_control_tokens: bool = False) -> None:
        self.template = Template(tokenizer, parse_control_tokens)
        self._end = tokenizer.special_tokens["eos_token"]
        self._special = tuple(t.content for t in tokenizer.backend.get_added_tokens_decoder().values() if t.special)
        self._control = self.template.control.texts
        asking = Conversation([{"role": "user", "content": _QUESTION}])
        self._cue = self.template.write_some(asking, asking.messages, prompt=True).partition(_QUESTION)[2].strip()

    def has_written(self, prompt: str) -> bool:
        """Whether a text has been through the template already, from its first control token to the cue to answer."""
        return bool(self._cue) and prompt.startswith(self._control) and prompt.rstrip().endswith(self._cue)

    def lay_out(self, record: Record, conversation: Conversation, turns: list[int]) -> RenderedExample:
        """The messages numbered in `turns` count, each with the token that closes it."""
        disguised = self.template.disguised(conversation)
        marked = Marked(disguised)
        parts = marked.parts if disguised == conversation else Marked(conversation).parts
        try:
            text = self.template.write(disguised)
            whole = Rendering(self.template.write(marked.conversation), marked.parts)
        except TemplateError as error:
            raise record.bad(
                f"the chat template refuses this conversation: {error}\nAnother template is named with --chat-template."
            ) from None
        if not is_unicode(text):
            raise record.bad(NOT_UNICODE)
        ids, offsets = self.template.control.encode(text)
        starts, ends = offsets.T
        aligned, unexplained = _align(whole.text, text)

        def tokens(start: int, end: int) -> slice:
            first, last = aligned(start), aligned(end)
            if first is None or last is None or first == last:
                return slice(0, 0)
            return slice(int(ends.searchsorted(first, "right")), int(starts.searchsorted(last)))

        found: list[Found] = []
        unlearnt: list[slice] = []
        own: dict[int, list[tuple[int, int]]] = {turn: [] for turn in turns}
        for number, part in enumerate(parts):
            places = whole.places.get(number, [])
            where = tokens(places[0], whole.end(places[0], number)) if places else slice(0, 0)
            # Mistral's template writes the tools again before a message that equals the last, which a mark hides.
            again = bool(places) and part.turn is None and part.text in unexplained
            found.append(Found(part, len(places) + again, where))
            if places and part.turn in own:
                own[part.turn].append((places[0], number))
                for start, end in _unlearnt(part, conversation.messages[part.turn]):
                    unlearnt.append(tokens(places[0] + start, places[0] + end))
        spans = {turn: tokens(*self._span(marked, whole, turn, sorted(marks))) for turn, marks in own.items() if marks}
        return RenderedExample(ids, spans, found, unlearnt)

    def _span(self, marked: Marked, whole: Rendering, turn: int, own: list[tuple[int, int]]) -> tuple[int, int]:
        """A turn is what the model would have to write after the generation prompt.

        Templates write a turn differently once others follow it. So the conversation is written up to the prompt and up
        to the turn's end, and only what stands between one part and the next is compared with the whole.
        """
        messages = marked.conversation.messages
        history = _history(messages, turn)

        def write(messages: list[Message], prompt: bool = False) -> Rendering:
            return Rendering(self.template.write_some(marked.conversation, messages, prompt), marked.parts)

        start, first = own[0][0], bisect_left(whole.marks, own[0])
        if first and messages[turn]["role"] == "assistant":
            previous = whole.marks[first - 1]
            if (cue := write(history, prompt=True).after(previous[1])) is not None:
                gap = whole.end(*previous)
                start = gap + _shared(cue, whole.text[gap:start])
        body_end, later = whole.end(*own[-1]), range(bisect_left(whole.marks, own[-1]), len(whole.marks))
        others = (place for place, number in map(whole.marks.__getitem__, later) if marked.parts[number].turn != turn)
        rest = whole.text[body_end : next(others, None)]
        closing = rest if turn == len(messages) - 1 else write([*history, messages[turn]]).after(own[-1][1])
        return start, body_end + self._closing_length(closing, rest)

    def _closing_length(self, alone: str | None, rest: str) -> int:
        """How much of `rest` closes a turn. `alone` is what follows the turn when it is the last."""
        shared = rest[: _shared(alone or "", rest)]
        if self._end in shared:
            return shared.index(self._end) + len(self._end)
        # A middle turn may have another closing token, or none but the one that opens the next turn.
        if not shared.rstrip().endswith(self._special):
            after = rest[len(shared) :].lstrip()
            if token := max((token for token in self._special if after.startswith(token)), key=len, default=""):
                return len(rest) - len(after) + len(token)
        return len(shared.rstrip())


def _unlearnt(part: Part, message: Message) -> Iterator[tuple[int, int]]:
    """The stretches of a part's text that its message keeps out of the loss."""
    if part.offset is None:
        return
    for start, end in message.get("unlearnt", ()):
        first = max(start - part.offset, 0)
        last = min(end - part.offset, len(part.text))
        if first < last:
            yield first, last


def _history(messages: list[Message], turn: int) -> list[Message]:
    """The messages before a turn, or enough of them for a template to take them as a conversation."""
    if turn <= _WHOLE_HISTORY:
        return messages[:turn]

    def last(role: str) -> int:
        return next((number for number in range(turn - 1, 0, -1) if messages[number]["role"] == role), 0)

    asked = last("user")
    opening = [0] if messages[0]["role"] == "system" else []
    return [messages[number] for number in sorted({*opening, asked, *range(max(asked, last("assistant")), turn)})]


def _common(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(first), len(second)))


def _shared(first: str, second: str) -> int:
    """The length of the common beginning, in whole tags and words."""
    length = _common(first, second)
    if length < min(len(first), len(second)) and (cut := _UNFINISHED.search(first, length - _LONGEST_TAG, length)):
        return cut.start()
    return length


def _align(unmarked: str, text: str) -> tuple[Callable[[int], int | None], str]:
    """Maps places to the true text, and gives the stretch of it that differs.

    There is one only if the template's choices depend on the words of a message, so that the marks swayed it.
    """
    if unmarked == text:
        return int, ""
    head = _common(unmarked, text)
    tail = _common(unmarked[head:][::-1], text[head:][::-1])

    def aligned(place: int) -> int | None:
        if place <= head:
            return place
        return place + len(text) - len(unmarked) if place >= len(unmarked) - tail else None

    return aligned, text[head : len(text) - tail]

"""The one check that an example's tokens say what its record says, whatever the template and the tokenizer.

A conversation through a chat template: its tokens, those that count in the loss, and where each part went.

A prompt and its response with no chat template.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from megatron.text.chat_messages import REASONING_KEYS
from megatron.text.conversations import SYSTEM_ROLES, Conversation, Difference, Message
from megatron.text.records import NOT_UNICODE, Record, is_valid_unicode
from megatron.text.templates import (
    CALL,
    ESSENTIAL,
    REASONING,
    SPEAKER,
    SYSTEM,
    TEXT,
    TOOLS,
    ChatTemplate,
    Marked,
    Part,
    Rendering,
    TemplateError,
    spellings,
)
from megatron.tokenizer.backends import SentencePieceTokenizer, TiktokenTokenizer
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.control import ControlTokens, ensure_prefix, special_prefix_and_suffix

_REMEDY = "Name a template that writes it with --chat-template. The built-in one, `default`, writes everything."
_NORMALISED_AWAY = ("Cc", "Cf", "Mn", "Zl", "Zp", "Zs")  # Unicode's controls, accents and spaces


@dataclass(frozen=True)
class Found:
    part: Part
    times: int
    """How often the layout writes it."""
    tokens: slice
    """Where it does so first."""


@dataclass(frozen=True)
class RenderedExample:
    """An example before it is checked."""

    tokens: np.ndarray
    turns: dict[int, slice]
    """The tokens that count in the loss, by the number of their message."""
    found: list[Found]
    unlearnt: list[slice] = field(default_factory=list)
    """Stretches inside those turns that the record keeps out of the loss."""

    def lacking_reasoning(self) -> set[int | None]:
        """The turns whose reasoning the layout has dropped."""
        return {found.part.turn for found in self.found if found.part.kind == REASONING and not found.times}

    def counted(self) -> np.ndarray:
        counted = np.zeros(len(self.tokens), bool)
        for span in self.turns.values():
            counted[span] = True
        return counted


class FidelityCheck:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def differences(self, record: Record, laid: RenderedExample, turns: list[int]) -> set[Difference]:
        """What the example lacks of the record. Raises if it would teach something else than the record."""
        counted = laid.counted()
        wanted = set(turns)
        differences: set[Difference] = set()
        for found in laid.found:
            part, flags = found.part, counted[found.tokens]
            name = f"{part.kind} of message {part.turn + 1}" if part.turn is not None else part.kind
            if not found.times or (found.times > 1 and not part.is_name):
                fault = "repeats" if found.times else "drops"
                if part.kind in ESSENTIAL:
                    raise record.error(f"the chat template {fault} {name}.\n{_REMEDY}")
                if part.kind == REASONING and part.turn not in wanted:
                    continue  # nor would the model see it in use
                is_harmless = found.times > 1 or part.kind == SPEAKER
                differences.add(Difference(f"the chat template {fault} {part.kind}", None if is_harmless else _REMEDY))
                continue
            # A token at either end may be shared with the neighbour.
            if not flags.all() if part.turn in wanted else flags[1:-1].any():
                raise record.error(f"{name} cannot be told apart in what the chat template writes.\n{_REMEDY}")
            if part.kind == CALL and part.turn in laid.turns:
                turn = self._spelt(laid.tokens[laid.turns[part.turn]])
                if missing := [word for word in part.details if not self._holds(turn, word)]:
                    raise record.error(f"the tokens lack {missing[0][:40]!r} from the arguments of {name}.\n{_REMEDY}")
            if change := self._change(part, laid.tokens[found.tokens]):
                differences.add(change)
        if lost := [turn for turn in turns if not counted[laid.turns.get(turn, slice(0, 0))].any()]:
            raise record.error(
                f"the chat template writes nothing for the response in message {lost[0] + 1}.\n{_REMEDY}"
            )
        return differences

    def _change(self, part: Part, tokens: np.ndarray) -> Difference | None:
        if not len(tokens):
            # Templates take switches such as /no_think out of a system prompt, and lay tools out in their own way.
            remedy = None if part.kind in (SYSTEM, TOOLS, SPEAKER) else _REMEDY
            return Difference(f"the chat template rewrites {part.kind}", remedy)
        spelt = self._spelt(tokens)
        if self._holds(spelt, part.text):
            return None
        if any(_normalised(spelling) in _normalised(spelt) for spelling in spellings(part.text)):
            return Difference("the tokenizer normalises some characters")
        return Difference("the tokenizer has no token for some characters", "Remove them, or use another tokenizer.")

    def _spelt(self, tokens: np.ndarray) -> str:
        return _comparable(self._tokenizer.decode(tokens.tolist()))

    @staticmethod
    def _holds(spelt: str, text: str) -> bool:
        return any(_comparable(spelling) in spelt for spelling in spellings(text))


def _comparable(text: str) -> str:
    """Decoders put spaces of their own around added tokens, and composing accents loses nothing."""
    return unicodedata.normalize("NFC", text).replace(" ", "")


def _normalised(text: str) -> str:
    """What is left of a text under the usual normalisers, which a tokenizer applies to every prompt too."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return "".join(character for character in decomposed if unicodedata.category(character) not in _NORMALISED_AWAY)


_WHOLE_HISTORY = 16  # messages. A later turn is tried with only its neighbours, or the time would be quadratic.
_UNFINISHED = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")  # the beginning of a tag or a word
_LONGEST_TAG = 64
_QUESTION = "What is asked"


class ChatLayout:
    def __init__(self, tokenizer: HuggingFaceTokenizer, parse_control_tokens: bool = False) -> None:
        self.template = ChatTemplate(tokenizer, parse_control_tokens)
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
            raise record.error(
                f"the chat template refuses this conversation: {error}\nAnother template is named with --chat-template."
            ) from None
        if not is_valid_unicode(text):
            raise record.error(NOT_UNICODE)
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


NAME_A_TEMPLATE = "Add --chat-template default for the built-in one. The flag also takes a Jinja file or a model."


class PlainLayout:
    def __init__(self, tokenizer: Tokenizer, parse_control_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._parse_control_tokens = parse_control_tokens
        self._control = ControlTokens(tokenizer) if isinstance(tokenizer, HuggingFaceTokenizer) else None
        self._control_texts = self._control.texts if self._control else ()
        self._start, _ = special_prefix_and_suffix(tokenizer)
        self._end_text = tokenizer.decode([tokenizer.eod_id])
        self._adds_a_space = tokenizer.decode(self.ids("a") * 2).strip() != "aa"

    def lay_out(self, record: Record, conversation: Conversation, turns: list[int]) -> RenderedExample:
        """Any system prompt and a blank line, the prompt, a line break, the response, the end-of-document token."""
        *before, last = conversation.messages
        is_pair = [m["role"] for m in before if m["role"] not in SYSTEM_ROLES] == ["user"] and turns == [len(before)]
        if not is_pair or any(map(last.get, ("tool_calls", "unlearnt", *REASONING_KEYS))):
            raise record.error(f"a record with several turns or a tool call needs a chat template.\n{NAME_A_TEMPLATE}")
        prompt = "\n\n".join(message["content"] for message in before)
        response = last["content"]
        if not is_valid_unicode(prompt + response):
            raise record.error(NOT_UNICODE)
        if response.rstrip().endswith(self._end_text):  # the record's own end token is the one that follows below
            response = response.rstrip().removesuffix(self._end_text)
        # Such as a prompt that has been through a template, or one for filling in the middle.
        has_own_layout = (prompt or response).startswith(self._control_texts)
        is_joined = prompt[-1:].isspace() or response[:1].isspace()
        if prompt and not is_joined and not (has_own_layout and prompt.endswith(self._control_texts)):
            prompt += "\n"
        asked, answered = self._encode(*self._disguised(prompt, response, has_own_layout))
        tokens = np.array([*ensure_prefix(self._start, asked + answered), self._tokenizer.eod_id], np.int32)
        middle = len(tokens) - 1 - len(answered)
        found = []
        if response.strip():
            found.append(Found(Part(TEXT, len(before), response.strip()), 1, slice(middle, len(tokens) - 1)))
        if prompt.strip():
            found.append(Found(Part(TEXT, 0, prompt.strip()), 1, slice(0, middle + 1)))  # a token may span both
        if conversation.tools:
            found.append(Found(Part(TOOLS, None, ""), 0, slice(0, 0)))
        return RenderedExample(tokens, {len(before): slice(middle, len(tokens))}, found)

    def _disguised(self, prompt: str, response: str, has_own_layout: bool) -> tuple[str, str]:
        control = self._control
        if control is None or self._parse_control_tokens or (has_own_layout and not prompt):
            return prompt, response
        if has_own_layout:  # even then, an end token inside a response would teach the model to stop there
            return prompt, response.replace(self._end_text, control.escape(self._end_text))
        return control.escape(prompt), control.escape(response)

    def _encode(self, prompt: str, response: str) -> tuple[list[int], list[int]]:
        """Each is tokenised alone, as in generation, unless the response would so gain a space."""
        asked = self.ids(prompt)
        if not self._adds_a_space:
            return asked, self.ids(response)
        whole = self.ids(prompt + response)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(asked, whole, strict=False))))
        return whole[:shared], whole[shared:]

    def ids(self, text: str) -> list[int]:
        """Adds no token."""
        if self._control is not None:
            return self._control.encode(text).ids.tolist()
        if isinstance(self._tokenizer, TiktokenTokenizer) and not self._parse_control_tokens:
            return self._tokenizer.encode_ordinary(text)
        if isinstance(self._tokenizer, SentencePieceTokenizer):
            return self._tokenizer.encode_framed(text)
        return self._tokenizer.encode(text)

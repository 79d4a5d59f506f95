"""From a conversation to its tokens and its loss mask, with or without a chat template.

`ChatRenderer` and `PlainRenderer` both return a `RenderedExample`, which records where each part of the conversation
ended up. `find_differences` then decodes those tokens again and compares them with the record. That one check covers
every template and tokenizer: nothing can be dropped, repeated or wrongly masked without the user being told.
"""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from megatron.text.chat_messages import REASONING_KEYS, Message
from megatron.text.conversations import SYSTEM_ROLES, Conversation, Difference
from megatron.text.records import NOT_UNICODE_MESSAGE, BadRecord, Record, is_valid_unicode
from megatron.text.templates import (
    REASONING,
    SPEAKER,
    SYSTEM,
    TEXT,
    TOOL_CALL,
    TOOL_RESULT,
    TOOLS,
    ChatTemplate,
    MarkedConversation,
    Marker,
    Part,
    Rendering,
    TemplateError,
    spellings,
)
from megatron.tokenizer.backends import SentencePieceTokenizer, TiktokenTokenizer
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.control import ControlTokens, ensure_prefix, special_prefix_and_suffix

NO_TEMPLATE_HINT = "Add --chat-template default for the built-in one. The flag also takes a Jinja file or a model."
_OTHER_TEMPLATE_HINT = (
    "Name a template that writes it with --chat-template. The built-in one, `default`, writes everything."
)

# Without one of these parts, the rest of the conversation teaches something else.
_ESSENTIAL_KINDS = (TEXT, TOOL_CALL, TOOL_RESULT)
# A later turn is rendered with only its neighbouring messages, or the time would be quadratic in the number of turns.
_MAX_FULL_HISTORY = 16
_PARTIAL_TAG_OR_WORD = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")
_MAX_TAG_LENGTH = 64  # how far back to search for the start of a partial tag
_PROBE_QUESTION = "What is asked"
_NORMALIZED_AWAY = ("Cc", "Cf", "Mn", "Zl", "Zp", "Zs")  # the Unicode categories of controls, accents and spaces
_NO_TOKENS = slice(0, 0)


@dataclass(frozen=True)
class RenderedPart:
    part: Part
    count: int
    """How many times it was rendered."""
    tokens: slice
    """The tokens of its first occurrence."""


@dataclass(frozen=True)
class RenderedExample:
    """An example before it is checked against its record. Every slice indexes `tokens`."""

    tokens: np.ndarray
    turn_spans: dict[int, slice]
    """The tokens that count in the loss, by the index of their message."""
    parts: list[RenderedPart]
    masked_spans: list[slice] = field(default_factory=list)
    """Spans inside those turns that the record excludes from the loss."""

    def turn_mask(self) -> np.ndarray:
        """Return a boolean array, [num_tokens], that is True inside `turn_spans`."""
        mask = np.zeros(len(self.tokens), bool)
        for span in self.turn_spans.values():
            mask[span] = True
        return mask

    def turns_with_dropped_reasoning(self) -> set[int | None]:
        return {item.part.turn for item in self.parts if item.part.kind == REASONING and not item.count}


class ChatRenderer:
    """Renders conversations with the tokenizer's chat template.

    The loss mask needs no `{% generation %}` tags in the template. The conversation is rendered twice: once as it is,
    for the tokens, and once with markers, for the position of each part.
    """

    def __init__(self, tokenizer: HuggingFaceTokenizer, parse_control_tokens: bool = False) -> None:
        self.template = ChatTemplate(tokenizer, parse_control_tokens)
        self._eos_text = tokenizer.special_tokens["eos_token"]
        added_tokens = tokenizer.backend.get_added_tokens_decoder().values()
        self._special_texts = tuple(token.content for token in added_tokens if token.special)
        self._control_texts = self.template.control.texts
        # What the template writes after a user's message when it asks for a response.
        probe = Conversation([{"role": "user", "content": _PROBE_QUESTION}])
        probe_text = self.template.render_excerpt(probe, probe.messages, prompt=True)
        self._prompt_ending = probe_text.partition(_PROBE_QUESTION)[2].strip()

    def is_already_rendered(self, prompt: str) -> bool:
        """Return whether a text starts with a control token and ends with this template's generation prompt."""
        if not self._prompt_ending:
            return False
        return prompt.startswith(self._control_texts) and prompt.rstrip().endswith(self._prompt_ending)

    def render(self, record: Record, conversation: Conversation, turns: list[int]) -> RenderedExample:
        """Render a conversation in which the messages at `turns` count, each with the token that closes it."""
        escaped = self.template.escape(conversation)
        marked = MarkedConversation(escaped)
        # The decoded tokens are later compared with the parts, so those must hold the original text.
        parts = marked.parts if escaped == conversation else MarkedConversation(conversation).parts
        try:
            text = self.template.render(escaped)
            rendering = Rendering(self.template.render(marked.conversation), marked.parts)
        except TemplateError as error:
            raise record.error(
                f"the chat template refuses this conversation: {error}\nAnother template is named with --chat-template."
            ) from None
        if not is_valid_unicode(text):
            raise record.error(NOT_UNICODE_MESSAGE)
        ids, offsets = self.template.control.encode(text)
        alignment = _Alignment(rendering.text, text, offsets)

        rendered_parts: list[RenderedPart] = []
        masked_spans: list[slice] = []
        turn_markers: dict[int, list[Marker]] = {turn: [] for turn in turns}  # where each trained turn's parts are
        for index, part in enumerate(parts):
            positions = rendering.positions.get(index)
            if not positions:
                rendered_parts.append(RenderedPart(part, 0, _NO_TOKENS))
                continue
            start = positions[0]
            count = len(positions)
            # Mistral's template writes the tools again before a message that equals the last one. Markers hide that.
            if part.turn is None and part.text in alignment.differing_text:
                count += 1
            rendered_parts.append(RenderedPart(part, count, alignment.tokens(start, rendering.end_of(start, index))))
            if part.turn in turn_markers:
                turn_markers[part.turn].append(Marker(start, index))
                for span_start, span_end in _masked_spans_of(part, conversation.messages[part.turn]):
                    masked_spans.append(alignment.tokens(start + span_start, start + span_end))

        # Widen each turn from its parts to everything between the generation prompt and the closing token.
        turn_spans = {}
        for turn, markers in turn_markers.items():
            if markers:
                history = _history_before(marked.conversation.messages, turn)
                start = self._find_turn_start(marked, rendering, history, turn, min(markers))
                end = self._find_turn_end(marked, rendering, history, turn, max(markers))
                turn_spans[turn] = alignment.tokens(start, end)
        return RenderedExample(ids, turn_spans, rendered_parts, masked_spans)

    # A turn is what the model would have to write after the generation prompt. Templates render a turn differently once
    # others follow it. So the conversation is also rendered up to the turn's start and up to its end, and only the text
    # between two neighbouring parts is compared with the full rendering.

    def _find_turn_start(
        self, marked: MarkedConversation, full: Rendering, history: list[Message], turn: int, first: Marker
    ) -> int:
        """Return the position in `full` at which the generation prompt for this turn ends."""
        index = bisect_left(full.markers, first)
        if index == 0 or marked.conversation.messages[turn]["role"] != "assistant":
            return first.position
        previous = full.markers[index - 1]
        generation_prompt = self._render_excerpt(marked, history, prompt=True).text_after(previous.part_index)
        if generation_prompt is None:
            return first.position
        gap_start = full.end_of(*previous)
        return gap_start + _common_prefix_in_words(generation_prompt, full.text[gap_start : first.position])

    def _find_turn_end(
        self, marked: MarkedConversation, full: Rendering, history: list[Message], turn: int, last: Marker
    ) -> int:
        """Return the position in `full` after the token that closes this turn."""
        content_end = full.end_of(*last)
        next_turn_start = None
        for index in range(bisect_left(full.markers, last), len(full.markers)):
            if marked.parts[full.markers[index].part_index].turn != turn:
                next_turn_start = full.markers[index].position
                break
        gap = full.text[content_end:next_turn_start]

        messages = marked.conversation.messages
        if turn == len(messages) - 1:
            ending_as_last_turn = gap
        else:
            excerpt = self._render_excerpt(marked, [*history, messages[turn]])
            ending_as_last_turn = excerpt.text_after(last.part_index) or ""
        return content_end + self._closing_length(ending_as_last_turn, gap)

    def _closing_length(self, ending_as_last_turn: str, gap: str) -> int:
        """Return how much of `gap`, the text between a turn's content and the next turn's, closes the turn."""
        common = gap[: _common_prefix_in_words(ending_as_last_turn, gap)]
        if self._eos_text in common:
            return common.index(self._eos_text) + len(self._eos_text)
        # A middle turn may have another closing token, or none except the one that opens the next turn.
        if not common.rstrip().endswith(self._special_texts):
            remainder = gap[len(common) :].lstrip()
            token = max(filter(remainder.startswith, self._special_texts), key=len, default="")
            if token:
                return len(gap) - len(remainder) + len(token)
        return len(common.rstrip())

    def _render_excerpt(self, marked: MarkedConversation, messages: list[Message], prompt: bool = False) -> Rendering:
        return Rendering(self.template.render_excerpt(marked.conversation, messages, prompt), marked.parts)


class PlainRenderer:
    """Renders one prompt and its response without a chat template.

    The layout is: any system prompt and a blank line, the prompt, a line break, the response, and EOS.
    """

    def __init__(self, tokenizer: Tokenizer, parse_control_tokens: bool = False) -> None:
        self._tokenizer = tokenizer
        self._parse_control_tokens = parse_control_tokens
        self._control: ControlTokens | None = None
        self._control_texts: tuple[str, ...] = ()
        if isinstance(tokenizer, HuggingFaceTokenizer):
            self._control = ControlTokens(tokenizer)
            self._control_texts = self._control.texts
        self._prefix, _ = special_prefix_and_suffix(tokenizer)
        self._eos_text = tokenizer.decode([tokenizer.eod_id])
        # SentencePiece, for one, puts a space before every text that it encodes.
        self._adds_prefix_space = tokenizer.decode(self.encode("a") * 2).strip() != "aa"

    def render(self, record: Record, conversation: Conversation, turns: list[int]) -> RenderedExample:
        """Render a single-turn conversation in which the last message counts."""
        *prompt_messages, last = conversation.messages
        turn = len(prompt_messages)
        prompt_roles = [message["role"] for message in prompt_messages if message["role"] not in SYSTEM_ROLES]
        is_plain_text = not any(map(last.get, ("tool_calls", "masked_spans", *REASONING_KEYS)))
        if prompt_roles != ["user"] or turns != [turn] or not is_plain_text:
            raise record.error(f"a record with several turns or a tool call needs a chat template.\n{NO_TEMPLATE_HINT}")
        prompt = "\n\n".join(message["content"] for message in prompt_messages)
        response = last["content"]
        if not is_valid_unicode(prompt + response):
            raise record.error(NOT_UNICODE_MESSAGE)
        if response.rstrip().endswith(self._eos_text):  # EOS is appended below, and must not occur twice
            response = response.rstrip().removesuffix(self._eos_text)

        # For example, a prompt that has been through a chat template, or a fill-in-the-middle prompt.
        is_preformatted = (prompt or response).startswith(self._control_texts)
        has_separator = prompt[-1:].isspace() or response[:1].isspace()
        if prompt and not has_separator and not (is_preformatted and prompt.endswith(self._control_texts)):
            prompt += "\n"

        prompt_ids, response_ids = self._encode_pair(*self._escape(prompt, response, is_preformatted))
        tokens = np.array([*ensure_prefix(self._prefix, prompt_ids + response_ids), self._tokenizer.eod_id], np.int32)
        response_end = len(tokens) - 1
        response_start = response_end - len(response_ids)
        parts = []
        if response.strip():
            parts.append(RenderedPart(Part(TEXT, turn, response.strip()), 1, slice(response_start, response_end)))
        if prompt.strip():
            # One token may span the end of the prompt and the start of the response.
            parts.append(RenderedPart(Part(TEXT, 0, prompt.strip()), 1, slice(0, response_start + 1)))
        if conversation.tools:
            parts.append(RenderedPart(Part(TOOLS, None, ""), 0, _NO_TOKENS))
        return RenderedExample(tokens, {turn: slice(response_start, len(tokens))}, parts)

    def encode(self, text: str) -> list[int]:
        """Encode a text without adding BOS or EOS."""
        if self._control is not None:
            return self._control.encode(text).ids.tolist()
        if isinstance(self._tokenizer, TiktokenTokenizer) and not self._parse_control_tokens:
            return self._tokenizer.encode_ordinary(text)
        if isinstance(self._tokenizer, SentencePieceTokenizer):
            return self._tokenizer.encode_parsing_bos_eos(text)
        return self._tokenizer.encode(text)

    def _escape(self, prompt: str, response: str, is_preformatted: bool) -> tuple[str, str]:
        control = self._control
        if control is None or self._parse_control_tokens or (is_preformatted and not prompt):
            return prompt, response
        if is_preformatted:
            # Its control tokens are intended, but EOS inside a response would teach the model to stop there.
            return prompt, response.replace(self._eos_text, control.escape(self._eos_text))
        return control.escape(prompt), control.escape(response)

    def _encode_pair(self, prompt: str, response: str) -> tuple[list[int], list[int]]:
        """Encode the two separately, as in generation, unless the tokenizer would put a space before the response."""
        prompt_ids = self.encode(prompt)
        if not self._adds_prefix_space:
            return prompt_ids, self.encode(response)
        ids = self.encode(prompt + response)
        boundary = count_common_prefix(prompt_ids, ids)
        return ids[:boundary], ids[boundary:]


def find_differences(
    tokenizer: Tokenizer, record: Record, rendered: RenderedExample, turns: list[int]
) -> set[Difference]:
    """Return how the tokens differ from the record. Raise BadRecord if they would teach something else."""
    mask = rendered.turn_mask()
    trained_turns = set(turns)
    differences: set[Difference] = set()
    for item in rendered.parts:
        part = item.part
        is_trained = part.turn in trained_turns
        if item.count == 0 or (item.count > 1 and not part.is_name):
            difference = _report_dropped_or_repeated(record, item, is_trained)
        else:
            _validate_mask(record, part, mask[item.tokens], is_trained)
            if part.kind == TOOL_CALL and part.turn in rendered.turn_spans:
                _validate_arguments(tokenizer, record, part, rendered.tokens[rendered.turn_spans[part.turn]])
            difference = _compare_text(tokenizer, part, rendered.tokens[item.tokens])
        if difference:
            differences.add(difference)

    for turn in turns:
        if not mask[rendered.turn_spans.get(turn, _NO_TOKENS)].any():
            raise _template_error(record, f"the chat template writes nothing for the response in message {turn + 1}")
    return differences


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the number of leading characters, ids or messages that two sequences share."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


# Locating parts and turns


class _Alignment:
    """Maps character spans of the marked rendering to the tokens of the real text.

    The two texts are equal unless the template's logic depends on the words of a message, which the markers changed.
    Then only their common prefix and suffix can be mapped, and `differing_text` is the real text in between.
    """

    def __init__(self, marked_text: str, real_text: str, offsets: np.ndarray) -> None:
        self._token_starts, self._token_ends = offsets.T  # [num_tokens] each
        self._prefix_end = len(real_text)
        self._suffix_start = 0
        self._shift = len(real_text) - len(marked_text)
        self.differing_text = ""
        if marked_text != real_text:
            self._prefix_end = count_common_prefix(marked_text, real_text)
            marked_rest = marked_text[self._prefix_end :]
            real_rest = real_text[self._prefix_end :]
            suffix_length = count_common_prefix(marked_rest[::-1], real_rest[::-1])
            self._suffix_start = len(marked_text) - suffix_length
            self.differing_text = real_rest[: len(real_rest) - suffix_length]

    def tokens(self, start: int, end: int) -> slice:
        """Return the tokens that overlap a span. The slice is empty if the span cannot be mapped."""
        real_start = self._real_position(start)
        real_end = self._real_position(end)
        if real_start is None or real_end is None or real_start == real_end:
            return _NO_TOKENS
        first = self._token_ends.searchsorted(real_start, "right")
        return slice(int(first), int(self._token_starts.searchsorted(real_end)))

    def _real_position(self, position: int) -> int | None:
        if position <= self._prefix_end:
            return position
        if position >= self._suffix_start:
            return position + self._shift
        return None


def _masked_spans_of(part: Part, message: Message) -> Iterator[tuple[int, int]]:
    """Yield the message's masked spans that overlap a part, relative to the part's text."""
    if part.offset is None:
        return
    for start, end in message.get("masked_spans", ()):
        start = max(start - part.offset, 0)
        end = min(end - part.offset, len(part.text))
        if start < end:
            yield start, end


def _history_before(messages: list[Message], turn: int) -> list[Message]:
    """Return the messages before a turn or, in a long chat, just enough of them to form a valid conversation."""
    if turn <= _MAX_FULL_HISTORY:
        return messages[:turn]

    def last_index_of(role: str) -> int:
        for index in range(turn - 1, 0, -1):
            if messages[index]["role"] == role:
                return index
        return 0

    # Keep the last user message, all messages from the last user or assistant message on, and any system prompt.
    last_user = last_index_of("user")
    indices = {last_user, *range(max(last_user, last_index_of("assistant")), turn)}
    if messages[0]["role"] == "system":
        indices.add(0)
    return [messages[index] for index in sorted(indices)]


def _common_prefix_in_words(first: str, second: str) -> int:
    """Return the length of the common prefix, shortened so that it does not end inside a tag or a word."""
    length = count_common_prefix(first, second)
    if length < min(len(first), len(second)):
        partial = _PARTIAL_TAG_OR_WORD.search(first, length - _MAX_TAG_LENGTH, length)
        if partial:
            return partial.start()
    return length


# Comparing decoded tokens with the record


def _report_dropped_or_repeated(record: Record, item: RenderedPart, is_trained: bool) -> Difference | None:
    """Return the difference for a part that was not rendered exactly once. Raise BadRecord if it is essential."""
    part = item.part
    verb = "repeats" if item.count else "drops"
    if part.kind in _ESSENTIAL_KINDS:
        raise _template_error(record, f"the chat template {verb} {_describe(part)}")
    if part.kind == REASONING and not is_trained:
        return None  # the model would not see it at inference either
    description = f"the chat template {verb} {part.kind}"
    if item.count > 1 or part.kind == SPEAKER:
        return Difference(description)  # harmless
    return Difference(description, _OTHER_TEMPLATE_HINT)


def _validate_mask(record: Record, part: Part, part_mask: np.ndarray, is_trained: bool) -> None:
    """Check that a part's tokens count in the loss if its turn is trained, and otherwise do not."""
    # The token at either end of an untrained part may be shared with a trained neighbour.
    is_correct = part_mask.all() if is_trained else not part_mask[1:-1].any()
    if not is_correct:
        raise _template_error(record, f"{_describe(part)} cannot be told apart in what the chat template writes")


def _validate_arguments(tokenizer: Tokenizer, record: Record, call: Part, turn_tokens: np.ndarray) -> None:
    """Check that every key and value of a tool call's arguments appears in its turn."""
    decoded = _decode(tokenizer, turn_tokens)
    for argument in call.arguments:
        if not _appears_in(argument, decoded):
            raise _template_error(record, f"the tokens lack {argument[:40]!r} from the arguments of {_describe(call)}")


def _template_error(record: Record, problem: str) -> BadRecord:
    return record.error(f"{problem}.\n{_OTHER_TEMPLATE_HINT}")


def _describe(part: Part) -> str:
    if part.turn is None:
        return part.kind
    return f"{part.kind} of message {part.turn + 1}"


def _compare_text(tokenizer: Tokenizer, part: Part, tokens: np.ndarray) -> Difference | None:
    """Return how a part's decoded tokens differ from its text, or None if they hold all of it."""
    if len(tokens) == 0:
        # Templates remove switches such as /no_think from a system prompt, and format tools in their own way.
        fix = None if part.kind in (SYSTEM, TOOLS, SPEAKER) else _OTHER_TEMPLATE_HINT
        return Difference(f"the chat template rewrites {part.kind}", fix)
    decoded = _decode(tokenizer, tokens)
    if _appears_in(part.text, decoded):
        return None
    if any(_normalize_lossily(text) in _normalize_lossily(decoded) for text in spellings(part.text)):
        return Difference("the tokenizer normalises some characters")
    return Difference("the tokenizer has no token for some characters", "Remove them, or use another tokenizer.")


def _decode(tokenizer: Tokenizer, tokens: np.ndarray) -> str:
    return _normalize(tokenizer.decode(tokens.tolist()))


def _appears_in(text: str, decoded: str) -> bool:
    return any(_normalize(spelling) in decoded for spelling in spellings(text))


def _normalize(text: str) -> str:
    """Remove harmless variation: decoders put spaces around added tokens, and composing accents loses nothing."""
    return unicodedata.normalize("NFC", text).replace(" ", "")


def _normalize_lossily(text: str) -> str:
    """Return what remains of a text under the usual normalisers, which a tokenizer applies to every prompt too."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return "".join(character for character in decomposed if unicodedata.category(character) not in _NORMALIZED_AWAY)

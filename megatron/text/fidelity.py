"""The one check that an example's tokens say what its record says, whatever the template and the tokenizer."""

import unicodedata
from dataclasses import dataclass, field

import numpy as np

from megatron.text.conversations import Difference
from megatron.text.parts import CALL, ESSENTIAL, REASONING, SPEAKER, SYSTEM, TOOLS, Part, spellings
from megatron.text.records import Record
from megatron.tokenizer import Tokenizer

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
                    raise record.bad(f"the chat template {fault} {name}.\n{_REMEDY}")
                if part.kind == REASONING and part.turn not in wanted:
                    continue  # nor would the model see it in use
                is_harmless = found.times > 1 or part.kind == SPEAKER
                differences.add(Difference(f"the chat template {fault} {part.kind}", None if is_harmless else _REMEDY))
                continue
            # A token at either end may be shared with the neighbour.
            if not flags.all() if part.turn in wanted else flags[1:-1].any():
                raise record.bad(f"{name} cannot be told apart in what the chat template writes.\n{_REMEDY}")
            if part.kind == CALL and part.turn in laid.turns:
                turn = self._spelt(laid.tokens[laid.turns[part.turn]])
                if missing := [word for word in part.details if not self._holds(turn, word)]:
                    raise record.bad(f"the tokens lack {missing[0][:40]!r} from the arguments of {name}.\n{_REMEDY}")
            if change := self._change(part, laid.tokens[found.tokens]):
                differences.add(change)
        if lost := [turn for turn in turns if not counted[laid.turns.get(turn, slice(0, 0))].any()]:
            raise record.bad(f"the chat template writes nothing for the response in message {lost[0] + 1}.\n{_REMEDY}")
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

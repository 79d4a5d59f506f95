"""The one check that an example's tokens say what its record says, whatever the template and the tokenizer."""

import unicodedata
from dataclasses import dataclass

import numpy as np

from megatron.text.parts import CALL, ESSENTIAL, Part, spellings
from megatron.text.records import Record
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.huggingface import HuggingFaceTokenizer

_REMEDY = "Name a template that writes it with --chat-template."


@dataclass(frozen=True)
class Found:
    part: Part
    times: int
    """How often the layout writes it."""
    tokens: slice
    """Where it does so first."""


@dataclass(frozen=True)
class Laid:
    """An example before it is checked."""

    tokens: np.ndarray
    turns: dict[int, slice]
    """The tokens that count in the loss, by the number of their message."""
    found: list[Found]

    def counted(self) -> np.ndarray:
        counted = np.zeros(len(self.tokens), bool)
        for span in self.turns.values():
            counted[span] = True
        return counted


class FidelityCheck:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._control = {tokenizer.eod_id}
        if isinstance(tokenizer, HuggingFaceTokenizer):
            self._control |= {i for i, token in tokenizer.backend.get_added_tokens_decoder().items() if token.special}

    def losses(self, record: Record, laid: Laid, turns: list[int]) -> set[str]:
        """What the example lacks of the record, in words. Raises if it would teach something else than the record."""
        counted, wanted, losses = laid.counted(), set(turns), set()
        for found in laid.found:
            part, flags = found.part, counted[found.tokens]
            name = f"{part.kind} of message {part.turn + 1}" if part.turn is not None else part.kind
            if not found.times or (found.times > 1 and not part.is_name):
                fault = "repeats" if found.times else "drops"
                if part.kind in ESSENTIAL:
                    raise record.bad(f"the chat template {fault} {name}.\n{_REMEDY}")
                losses.add(f"the chat template {fault} {part.kind}")
                continue
            # A token at either end may be shared with the neighbour.
            if not flags.all() if part.turn in wanted else flags[1:-1].any():
                raise record.bad(f"{name} cannot be told apart in what the chat template writes.\n{_REMEDY}")
            if part.kind == CALL and part.turn in laid.turns:
                turn = self._spelt(laid.tokens[laid.turns[part.turn]])
                if missing := [word for word in part.details if not self._holds(turn, word)]:
                    raise record.bad(f"the tokens lack {missing[0][:40]!r} from the arguments of {name}.\n{_REMEDY}")
            losses |= self._changes(part, laid.tokens[found.tokens])
        if lost := [turn for turn in turns if not counted[laid.turns.get(turn, slice(0, 0))].any()]:
            raise record.bad(f"the chat template writes nothing for the response in message {lost[0] + 1}.\n{_REMEDY}")
        return losses

    def _changes(self, part: Part, tokens: np.ndarray) -> set[str]:
        if not len(tokens):
            return {f"the chat template rewrites {part.kind}"}
        if not self._holds(self._spelt(tokens), part.text):
            return {"the tokenizer drops or changes some characters"}
        if not self._control.isdisjoint(tokens.tolist()):
            return {"text that spells a control token becomes that token"}
        return set()

    def _spelt(self, tokens: np.ndarray) -> str:
        return _comparable(self._tokenizer.decode(tokens.tolist()))

    @staticmethod
    def _holds(spelt: str, text: str) -> bool:
        return any(_comparable(spelling) in spelt for spelling in spellings(text))


def _comparable(text: str) -> str:
    """Decoders put spaces of their own around added tokens, and composing accents loses nothing."""
    return unicodedata.normalize("NFC", text).replace(" ", "")

"""Control tokens: those that a tokenizer puts around a text, and those that a user's text merely spells."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from megatron.tokenizer.backends import SentencePieceTokenizer
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

# Datasets write these into messages on purpose, so they are tokens there even if the tokenizer calls them special.
_MARKUP = re.compile(r"</?(think|tool_call|tool_response)>|\[/?THINK\]")
_TAG = re.compile(r"<.+>|\[.+\]")
_FIRST_NONCHARACTER = 0xFDD0  # Unicode keeps 32 from here for a program's internal use
_NONCHARACTERS = 32
_NEVER = -1e6  # the score of a piece that no text may produce


def added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after every text."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return [], []
    encoding = tokenizer.backend.encode("a")
    own = [i for i, added in enumerate(encoding.special_tokens_mask) if not added]
    if not own:
        return [i for i in encoding.ids if i != tokenizer.eod_id], []
    return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """A text that a model is to continue: it gets the start tokens unless it has them, and no closing token."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        return tokenizer.encode_framed(text)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.encode(text)
    start, _ = added_around(tokenizer)
    return with_start(start, tokenizer.backend.encode(text, add_special_tokens=False).ids)


def with_start(start: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(start)] == start else start + ids


class Tokenized(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray
    """[tokens, 2]: where each begins and ends in the text."""


class ControlTokens:
    """Tokenises a text in which some control tokens are meant, and others are only spelt.

    `disguise` replaces the first character of each spelt token by a noncharacter, which keeps the text's length and
    survives a template. `encode` then swaps the two forms, and runs a copy of the tokenizer that knows control tokens
    only in disguise. So the text is tokenised in one piece, with the spaces and merges that it would have anyway.
    """

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        # No post-processor: the caller writes the start token, and one would trim the spaces off the offsets.
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.post_processor = None
        templates = "".join([tokenizer.chat_template or "", *tokenizer.extras.templates.values()])
        self._tokens: dict[int, tokenizers.AddedToken] = {}
        for i, token in self._backend.get_added_tokens_decoder().items():
            # DeepSeek's tokenizers do not call the tokens of their roles special.
            frames_turns = _TAG.fullmatch(token.content) and token.content in templates
            if (token.special or frames_turns or i == tokenizer.eod_id) and not _MARKUP.fullmatch(token.content):
                self._tokens[i] = token
        self.ids = frozenset(self._tokens)
        self.texts = tuple(token.content for token in self._tokens.values())
        initials = sorted({text[0] for text in self.texts})
        marks = {initial: chr(_FIRST_NONCHARACTER + i % _NONCHARACTERS) for i, initial in enumerate(initials)}
        self._disguises = {text: marks[text[0]] + text[1:] for text in self.texts}
        self._originals = {disguise: text for text, disguise in self._disguises.items()}
        self._plain = _any_of(self._disguises)
        self._disguised = _any_of(self._originals)

    def disguise(self, value: Any) -> Any:
        """A text, or lists and objects of texts, whose control tokens `encode` will take as text."""
        if isinstance(value, str):
            return self._plain.sub(lambda match: self._disguises[match[0]], value)
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.disguise(entry) for entry in value]
        return value

    def encode(self, text: str) -> Tokenized:
        """Adds no token."""
        pieces = self._disguised.split(text)  # every second one is a disguised token
        if len(pieces) == 1:
            encoding = self._backend.encode(text, add_special_tokens=False)
            ids = encoding.ids
        else:
            backend, true_ids = self._swapped
            swapped = [self._originals[piece] if i % 2 else self.disguise(piece) for i, piece in enumerate(pieces)]
            encoding = backend.encode("".join(swapped), add_special_tokens=False)
            ids = [true_ids.get(i, i) for i in encoding.ids]
        return Tokenized(np.array(ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2))

    @cached_property
    def _swapped(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The copy of the tokenizer, and the true id of each disguise."""
        description = json.loads(self._backend.to_str())
        for entry in description["added_tokens"]:
            entry["special"] = entry["id"] in self.ids
        if description["model"]["type"] == "Unigram":  # it would find a control token among its own pieces
            for i, piece in enumerate(description["model"]["vocab"]):
                if i in self.ids:
                    piece[1] = _NEVER
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        backend.encode_special_tokens = True  # which means: as text
        disguised = {
            i: tokenizers.AddedToken(
                self._disguises[token.content],
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for i, token in self._tokens.items()
        }
        backend.add_tokens(list(disguised.values()))
        vocabulary = backend.get_vocab()
        return backend, {vocabulary[token.content]: i for i, token in disguised.items()}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("({})".format("|".join(map(re.escape, longest_first)) or "(?!)"))

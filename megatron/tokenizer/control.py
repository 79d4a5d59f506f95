"""Control tokens: adding BOS exactly once, and keeping a user's text from injecting tokens such as `<|im_end|>`."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from megatron.tokenizer.backends import UNREACHABLE_SCORE, SentencePieceTokenizer
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer, copy_backend

# Datasets write these tags into messages on purpose, so they stay tokens even if the tokenizer marks them special.
_MARKUP = re.compile(r"</?(think|tool_call|tool_response)>|\[/?THINK\]")
_TAG = re.compile(r"<.+>|\[.+\]")
# Unicode reserves these code points for a program's internal use.
_FIRST_NONCHARACTER = 0xFDD0
_NUM_NONCHARACTERS = 32


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a text for a model to continue: add BOS unless the text starts with it, and add no EOS."""
    if isinstance(tokenizer, SentencePieceTokenizer):
        return tokenizer.encode_parsing_bos_eos(text)
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.encode(text)
    prefix, _ = special_prefix_and_suffix(tokenizer)
    return ensure_prefix(prefix, tokenizer.backend.encode(text, add_special_tokens=False).ids)


def special_prefix_and_suffix(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Return the ids, such as BOS and EOS, that the tokenizer adds before and after every text."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return [], []
    # Encode a probe text, and see what surrounds its own tokens.
    encoding = tokenizer.backend.encode("a")
    text_positions = [i for i, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    if not text_positions:  # the probe gave no token, so everything but EOS is taken for the prefix
        return [i for i in encoding.ids if i != tokenizer.eod_id], []
    return encoding.ids[: text_positions[0]], encoding.ids[text_positions[-1] + 1 :]


def ensure_prefix(prefix: list[int], ids: list[int]) -> list[int]:
    """Prepend `prefix`, unless `ids` already starts with it."""
    if ids[: len(prefix)] == prefix:
        return ids
    return prefix + ids


class Tokenized(NamedTuple):
    ids: np.ndarray
    """[num_tokens]"""
    offsets: np.ndarray
    """[num_tokens, 2]: the characters at which each token starts and ends."""


class ControlTokens:
    """Encodes a text that mixes real control tokens, from a chat template, with escaped ones, from a user.

    `escape` replaces the first character of each control token with a Unicode noncharacter. That keeps the text's
    length, and passes through a template unchanged. `encode` then swaps the two forms, and runs a copy of the tokenizer
    that recognises control tokens only in their escaped form. The text is thus encoded in one piece, with the same
    spaces and merges as it would have anyway.
    """

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        # The caller writes BOS itself, and a post-processor would trim the spaces off the offsets.
        self._backend = copy_backend(tokenizer.backend)
        self._backend.post_processor = None

        templates = "".join([tokenizer.chat_template or "", *tokenizer.extras.templates.values()])
        self._tokens: dict[int, tokenizers.AddedToken] = {}
        for token_id, token in self._backend.get_added_tokens_decoder().items():
            # DeepSeek's tokenizers do not mark their role tokens as special.
            is_template_tag = _TAG.fullmatch(token.content) and token.content in templates
            is_control = token.special or is_template_tag or token_id == tokenizer.eod_id
            if is_control and not _MARKUP.fullmatch(token.content):
                self._tokens[token_id] = token
        self.ids = frozenset(self._tokens)
        self.texts = tuple(token.content for token in self._tokens.values())

        substitutes = {}  # a noncharacter for each character that starts a control token
        for index, initial in enumerate(sorted({text[0] for text in self.texts})):
            substitutes[initial] = chr(_FIRST_NONCHARACTER + index % _NUM_NONCHARACTERS)
        self._escaped = {text: substitutes[text[0]] + text[1:] for text in self.texts}
        self._unescaped = {escaped: text for text, escaped in self._escaped.items()}
        self._token_pattern = _match_any(self._escaped)
        self._escaped_pattern = _match_any(self._unescaped)

    def escape(self, value: Any) -> Any:
        """Escape the control tokens in a string, or in nested lists and dicts, so that `encode` treats them as text."""
        if isinstance(value, str):
            return self._token_pattern.sub(lambda match: self._escaped[match[0]], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.escape(entry) for entry in value]
        return value

    def encode(self, text: str) -> Tokenized:
        """Encode a text without adding BOS or EOS. Escaped control tokens are encoded as ordinary characters."""
        pieces = self._escaped_pattern.split(text)  # the odd pieces are escaped tokens
        if len(pieces) == 1:
            encoding = self._backend.encode(text, add_special_tokens=False)
            ids = encoding.ids
        else:
            backend, original_ids = self._swapped_backend
            pieces[::2] = map(self.escape, pieces[::2])
            pieces[1::2] = map(self._unescaped.__getitem__, pieces[1::2])
            encoding = backend.encode("".join(pieces), add_special_tokens=False)
            ids = [original_ids.get(i, i) for i in encoding.ids]
        return Tokenized(np.array(ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2))

    @cached_property
    def _swapped_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The backend that recognises only escaped control tokens, and a map from their ids to the original ids."""
        spec = json.loads(self._backend.to_str())
        for entry in spec["added_tokens"]:
            entry["special"] = entry["id"] in self.ids
        if spec["model"]["type"] == "Unigram":
            # The model would still find a control token among its own pieces.
            for token_id, piece in enumerate(spec["model"]["vocab"]):
                if token_id in self.ids:
                    piece[1] = UNREACHABLE_SCORE
        backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        backend.encode_special_tokens = True  # this means: encode them as ordinary text

        escaped_tokens = {}
        for token_id, token in self._tokens.items():
            escaped_tokens[token_id] = tokenizers.AddedToken(
                self._escaped[token.content],
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
        backend.add_tokens(list(escaped_tokens.values()))
        vocabulary = backend.get_vocab()
        return backend, {vocabulary[token.content]: token_id for token_id, token in escaped_tokens.items()}


def _match_any(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that captures the longest of `texts`. With no texts, it never matches."""
    longest_first = sorted(texts, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
    return re.compile(f"({alternatives})")

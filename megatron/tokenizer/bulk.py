"""Tokenises many documents at once, with the fastest library that gives the tokenizer's own ids.

gigatoken is many times faster than `tokenizers`, and differs from it in corners: it has newer Unicode tables, matches
added tokens before normalising, and ignores some of their options. So it gets only the tokenizers and the texts on
which the two agree, and `tokenizers` gets the rest.
"""

import json
import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

from megatron.tokenizer.backends import ByteTokenizer, SentencePieceTokenizer
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.control import added_around

PIECE_CHARACTERS = 1 << 16
MAX_UNCUT_BYTES = 10_000_000  # of UTF-8. `tokenizers` takes over 100 bytes of memory for each.
_CACHED_BYTES = 32 << 20  # gigatoken remembers every word it has met, so it is started afresh after this much text

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_WORDS = _LLAMA3_WORDS.replace("{1,3}", "")
# Under those two patterns and GPT-2's, no word reaches across these places.
_CLAUSE_END = r"(?<=[\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5])(?=[\u3001\u3002\uff0c])"  # Chinese and Japanese
_BETWEEN_WORDS = re.compile(rf"(?<=[^\W\d_])(?= [^\W\d_])|(?<=\S\n)(?=[^\W\d_])|{_CLAUSE_END}")
_ASCII = bytes(range(128))


class TooLongError(ValueError):
    """A document has a stretch that the tokenizer would have to take whole, and that memory may not hold."""

    def __init__(self, position: int) -> None:
        super().__init__(f"this tokenizer cannot take more than {MAX_UNCUT_BYTES:,} bytes of UTF-8 in one piece.")
        self.position = position


def split_between_words(text: str) -> Iterator[str]:
    """Pieces of a long text that byte-level BPE tokenises one by one as it does the whole."""
    start = 0
    while len(text) - start > PIECE_CHARACTERS and (cut := _BETWEEN_WORDS.search(text, start + PIECE_CHARACTERS)):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


class BulkEncoder:
    """Gives for each text what `tokenizer.encode` gives, less the start and end tokens that the text has itself.

    With `always_add` it gets them a second time, as in GPT-NeoX.
    """

    def __init__(self, tokenizer: Tokenizer, always_add: bool = False) -> None:
        self._tokenizer = tokenizer
        self._always_add = always_add
        self._backend = tokenizer.backend if isinstance(tokenizer, HuggingFaceTokenizer) else None
        self._by_words = False
        self._fast: _Gigatoken | None = None
        self._before, self._after = added_around(tokenizer)
        if self._backend is not None:
            description = json.loads(self._backend.to_str())
            if _works_by_words(description):
                self._by_words = True
                self._fast = _Gigatoken.if_identical(description, self._backend)

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def encode(self, texts: Sequence[str], append_eod: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all texts end to end, and the number in each."""
        closing = list(self._after)
        if append_eod and (self._always_add or closing[-1:] != [self._tokenizer.eod_id]):
            closing.append(self._tokenizer.eod_id)
        before = np.array(self._before, np.uint32)
        after = np.array(closing, np.uint32)
        end_text = "" if self._always_add else self._tokenizer.decode(closing[-1:])
        start = [] if self._always_add else self._before
        parts: list[np.ndarray] = []
        for position, text in enumerate(texts):
            has_end = end_text and text.rstrip().endswith(end_text)
            # A line break after the end token would open the next document.
            ids = self._encode_one(position, text.rstrip() if has_end else text)
            head = before[:0] if start and ids[: len(start)].tolist() == start else before
            tail = after[:0] if has_end and ids[-1:].tolist() == closing[-1:] else after
            parts += (head, ids, tail)
        sizes = np.fromiter(map(len, parts), np.int64, len(parts)).reshape(-1, 3).sum(axis=1)
        return np.concatenate(parts or [before[:0]]), sizes

    def _encode_one(self, position: int, text: str) -> np.ndarray:
        if self._by_words and len(text) > PIECE_CHARACTERS:
            return np.concatenate([self._encode_piece(position, piece) for piece in split_between_words(text)])
        return self._encode_piece(position, text)

    def _encode_piece(self, position: int, text: str) -> np.ndarray:
        if self._fast is not None and (ids := self._fast.encode(text)) is not None:
            return ids
        if isinstance(self._tokenizer, ByteTokenizer):
            return np.frombuffer(text.encode(), np.uint8)
        if len(text) > MAX_UNCUT_BYTES or len(text.encode()) > MAX_UNCUT_BYTES:
            raise TooLongError(position)
        if isinstance(self._tokenizer, SentencePieceTokenizer) and not self._always_add:
            return np.array(self._tokenizer.encode_framed(text), np.uint32)
        if self._backend is None:
            return np.array(self._tokenizer.encode(text), np.uint32)
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.uint32)


def _works_by_words(description: dict[str, Any]) -> bool:
    """Whether this is byte-level BPE behind a known word pattern, with nothing that looks past a word."""
    model, splitter = description["model"], description["pre_tokenizer"] or {}
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return False
    if description["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return False
    for token in description["added_tokens"]:
        content = token["content"]
        if token["lstrip"] or token["rstrip"] or token["single_word"] or not unicodedata.is_normalized("NFC", content):
            return False
        if re.search(rf"\S |\n\S|{_CLAUSE_END}", content):  # it could span a place where long texts are cut
            return False
    match splitter.get("pretokenizers", [splitter]):
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return True
        case [{"type": "Digits"}, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return pattern in (_LLAMA3_WORDS, _QWEN2_WORDS)
    return False


class _Gigatoken:
    def __init__(self, description: dict[str, Any]) -> None:
        self._needs_nfc = description["normalizer"] == {"type": "NFC"}
        self._description = json.dumps({**description, "normalizer": None})
        self._agreed: set[str] = set()
        self._drop_unassigned = tokenizers.normalizers.Replace(tokenizers.Regex(r"\p{Cn}"), "")
        self._restart()

    @classmethod
    def if_identical(cls, description: dict[str, Any], oracle: tokenizers.Tokenizer) -> "_Gigatoken | None":
        # `tokenizers` finds the tokens that are not normalised first. One pass does the same only if none can overlap.
        added = description["added_tokens"]
        in_normalised = {character for token in added if token["normalized"] for character in token["content"]}
        if any(token["content"][0] in in_normalised for token in added if not token["normalized"]):
            return None
        try:
            fast = cls(description)
        except (ImportError, RuntimeError, ValueError):  # not installed, or it refuses this tokenizer
            return None
        # A last guard, against a vocabulary that it reads differently.
        draw = random.Random(0)
        for _ in range(50):
            text = oracle.decode(draw.choices(range(oracle.get_vocab_size()), k=40), skip_special_tokens=False)
            ids = fast.encode(text)
            if ids is not None and ids.tolist() != oracle.encode(text, add_special_tokens=False).ids:
                return None
        return fast

    def encode(self, text: str) -> np.ndarray | None:
        """None for a text on which the libraries might differ."""
        data = text.encode()
        if len(data) != len(text):
            others = data.translate(None, _ASCII).decode()
            if not self._agreed.issuperset(others) and not self._admit(set(others) - self._agreed):
                return None
            if self._needs_nfc and not unicodedata.is_normalized("NFC", text):
                return None
        if self._bytes_seen > _CACHED_BYTES:
            self._restart()
        self._bytes_seen += len(data)
        return self._encoder.encode(data)

    def _admit(self, characters: set[str]) -> bool:
        """A character is safe if it is old enough for both Python's tables and those of `tokenizers`."""
        known = "".join(character for character in characters if unicodedata.category(character) != "Cn")
        self._agreed.update(self._drop_unassigned.normalize_str(known))
        return self._agreed.issuperset(characters)

    def _restart(self) -> None:
        import gigatoken

        self._encoder: Any = None  # frees the old cache before the new one is made
        self._encoder = gigatoken.Tokenizer.from_json(self._description)
        self._bytes_seen = 0

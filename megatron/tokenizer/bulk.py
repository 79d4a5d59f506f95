"""Encoding many documents at once, with the fastest library that produces the tokenizer's own ids.

gigatoken is many times faster than `tokenizers`, but differs from it in corner cases: it has newer Unicode tables,
matches added tokens before normalising, and ignores some of their options. So it gets only the tokenizers and the texts
on which the two agree, and `tokenizers` is the fallback.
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
from megatron.tokenizer.control import special_prefix_and_suffix

PIECE_CHARACTERS = 1 << 16
"""A longer text is split into pieces of about this size, if that does not change its ids."""
MAX_UNCUT_BYTES = 10_000_000
"""The most UTF-8 bytes encoded in one call. `tokenizers` needs over 100 bytes of memory for each."""

# gigatoken caches every word that it has seen, so it is restarted after this much text.
_CACHED_BYTES = 32 << 20

# The pre-tokenisation patterns of Llama 3 and Qwen 2, which differ only in how many digits form a word.
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2_WORDS = _LLAMA3_WORDS.replace("{1,3}", "")
# Under those two patterns and GPT-2's, no word crosses these boundaries: before a space between two letters, before a
# letter that starts a line, and between a Chinese or Japanese character and a comma or full stop.
_CJK_CLAUSE_END = r"(?<=[\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5])(?=[\u3001\u3002\uff0c])"
_WORD_BOUNDARY = re.compile(rf"(?<=[^\W\d_])(?= [^\W\d_])|(?<=\S\n)(?=[^\W\d_])|{_CJK_CLAUSE_END}")
_ASCII = bytes(range(128))


class TooLongError(ValueError):
    """A text has a span that cannot be split, and that could exhaust memory. `position` is its index in the batch."""

    def __init__(self, position: int) -> None:
        super().__init__(f"this tokenizer cannot take more than {MAX_UNCUT_BYTES:,} bytes of UTF-8 in one piece.")
        self.position = position


class BulkEncoder:
    """Produces the same ids as `tokenizer.encode`, but does not add BOS or EOS to a text that already has them.

    With `always_add` they are added regardless, as in GPT-NeoX.
    """

    def __init__(self, tokenizer: Tokenizer, always_add: bool = False) -> None:
        self._tokenizer = tokenizer
        self._always_add = always_add
        self._prefix, self._suffix = special_prefix_and_suffix(tokenizer)
        self._backend: tokenizers.Tokenizer | None = None
        self._can_split = False
        self._gigatoken: _Gigatoken | None = None
        if isinstance(tokenizer, HuggingFaceTokenizer):
            self._backend = tokenizer.backend
            spec = json.loads(tokenizer.backend.to_str())
            self._can_split = _encodes_words_independently(spec)
            if self._can_split:
                self._gigatoken = _Gigatoken.build_if_equivalent(spec, tokenizer.backend)

    def encode(self, texts: Sequence[str], append_eod: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated ids of all texts, [num_tokens], and the number of ids in each, [num_texts]."""
        prefix_ids = self._prefix
        suffix_ids = list(self._suffix)
        if append_eod and (self._always_add or suffix_ids[-1:] != [self._tokenizer.eod_id]):
            suffix_ids.append(self._tokenizer.eod_id)
        prefix = np.array(prefix_ids, np.uint32)
        suffix = np.array(suffix_ids, np.uint32)
        empty = np.empty(0, np.uint32)
        check_prefix = bool(prefix_ids) and not self._always_add
        end_text = "" if self._always_add else self._tokenizer.decode(suffix_ids[-1:])

        parts: list[np.ndarray] = []  # three for each text: its prefix, its own ids and its suffix
        for position, text in enumerate(texts):
            has_end_text = end_text and text.rstrip().endswith(end_text)
            if has_end_text:
                text = text.rstrip()  # a line break after EOS would start the next document
            ids = self._encode_text(position, text)
            has_prefix = check_prefix and ids[: len(prefix_ids)].tolist() == prefix_ids
            has_suffix = has_end_text and ids[-1:].tolist() == suffix_ids[-1:]
            parts += (empty if has_prefix else prefix, ids, empty if has_suffix else suffix)
        # [3 * num_texts] -> [num_texts]
        sizes = np.fromiter(map(len, parts), np.int64, len(parts)).reshape(-1, 3).sum(axis=1)
        return np.concatenate(parts or [empty]), sizes

    def _encode_text(self, position: int, text: str) -> np.ndarray:
        if self._can_split and len(text) > PIECE_CHARACTERS:
            return np.concatenate([self._encode_piece(position, piece) for piece in split_between_words(text)])
        return self._encode_piece(position, text)

    def _encode_piece(self, position: int, text: str) -> np.ndarray:
        if self._gigatoken is not None:
            ids = self._gigatoken.encode(text)
            if ids is not None:
                return ids
        if isinstance(self._tokenizer, ByteTokenizer):
            return np.frombuffer(text.encode(), np.uint8)
        # The first test avoids making a copy of a huge text.
        if len(text) > MAX_UNCUT_BYTES or len(text.encode()) > MAX_UNCUT_BYTES:
            raise TooLongError(position)
        if isinstance(self._tokenizer, SentencePieceTokenizer) and not self._always_add:
            return np.array(self._tokenizer.encode_parsing_bos_eos(text), np.uint32)
        if self._backend is None:
            return np.array(self._tokenizer.encode(text), np.uint32)
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=False)
        return np.array(encoding.ids, np.uint32)


def split_between_words(text: str) -> Iterator[str]:
    """Split a long text into pieces to which byte-level BPE gives the same ids as it gives to the whole."""
    start = 0
    while len(text) - start > PIECE_CHARACTERS:
        boundary = _WORD_BOUNDARY.search(text, start + PIECE_CHARACTERS)
        if boundary is None:
            break
        yield text[start : boundary.start()]
        start = boundary.start()
    yield text[start:]


def _encodes_words_independently(spec: dict[str, Any]) -> bool:
    """Return whether a tokenizer.json is byte-level BPE with a known word pattern, and no step looks past a word."""
    model = spec["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return False
    if spec["normalizer"] not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return False
    for token in spec["added_tokens"]:
        content = token["content"]
        if token["lstrip"] or token["rstrip"] or token["single_word"] or not unicodedata.is_normalized("NFC", content):
            return False
        if re.search(rf"\S |\n\S|{_CJK_CLAUSE_END}", content):  # it could span a boundary where long texts are split
            return False

    pre_tokenizer = spec["pre_tokenizer"] or {}
    match pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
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
    """A gigatoken encoder that declines any text on which it might disagree with `tokenizers`."""

    def __init__(self, spec: dict[str, Any]) -> None:
        # gigatoken runs without the normaliser, and gets only texts that are already normalised.
        self._needs_nfc = spec["normalizer"] == {"type": "NFC"}
        self._spec_json = json.dumps({**spec, "normalizer": None})
        self._safe_characters: set[str] = set()
        # Removes the characters that are missing from the Unicode tables of `tokenizers` (category Cn, unassigned).
        self._drop_unassigned = tokenizers.normalizers.Replace(tokenizers.Regex(r"\p{Cn}"), "")
        self._restart()

    @classmethod
    def build_if_equivalent(cls, spec: dict[str, Any], reference: tokenizers.Tokenizer) -> "_Gigatoken | None":
        """Return an encoder for this tokenizer.json, or None if gigatoken is missing or could produce other ids."""
        # `tokenizers` matches the added tokens that are not normalised in a first pass. gigatoken's single pass finds
        # the same tokens only if the two groups cannot overlap.
        added = spec["added_tokens"]
        normalized_characters = set("".join(token["content"] for token in added if token["normalized"]))
        if any(token["content"][0] in normalized_characters for token in added if not token["normalized"]):
            return None
        try:
            encoder = cls(spec)
        except (ImportError, RuntimeError, ValueError):  # not installed, or it rejects this tokenizer
            return None

        # Compare the two on random texts, in case gigatoken reads the vocabulary differently.
        rng = random.Random(0)
        for _ in range(50):
            text = reference.decode(rng.choices(range(reference.get_vocab_size()), k=40), skip_special_tokens=False)
            ids = encoder.encode(text)
            if ids is not None and ids.tolist() != reference.encode(text, add_special_tokens=False).ids:
                return None
        return encoder

    def encode(self, text: str) -> np.ndarray | None:
        """Return the ids, or None for a text on which the libraries might differ."""
        data = text.encode()
        if len(data) != len(text):  # the libraries agree on all ASCII text
            non_ascii = data.translate(None, _ASCII).decode()
            if not self._safe_characters.issuperset(non_ascii) and not self._check_new_characters(non_ascii):
                return None
            if self._needs_nfc and not unicodedata.is_normalized("NFC", text):
                return None
        if self._bytes_seen > _CACHED_BYTES:
            self._restart()
        self._bytes_seen += len(data)
        return self._encoder.encode(data)

    def _check_new_characters(self, text: str) -> bool:
        """Return whether every character is in the Unicode tables of both Python and `tokenizers`, and cache those."""
        characters = set(text) - self._safe_characters
        assigned = "".join(character for character in characters if unicodedata.category(character) != "Cn")
        self._safe_characters.update(self._drop_unassigned.normalize_str(assigned))
        return self._safe_characters.issuperset(characters)

    def _restart(self) -> None:
        import gigatoken

        self._encoder: Any = None  # free the old cache before the new one is allocated
        self._encoder = gigatoken.Tokenizer.from_json(self._spec_json)
        self._bytes_seen = 0

"""A tiktoken encoding, and its translation for the `tokenizers` library."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from megatron.files import read_json
from megatron.messages import UserError, import_extra
from megatron.tokenizer.huggingface import write_pretrained
from megatron.tokenizer.protocol import END_OF_TEXT, write_json, write_manifest

_FILE = "tiktoken.json"


class TiktokenTokenizer:
    kind = "tiktoken"

    def __init__(self, pattern: str, ranks: dict[bytes, int], special: dict[str, int]) -> None:
        self._pattern, self._ranks, self._special = pattern, ranks, special
        self._encoding = _library().Encoding("deepy", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
        self._known = {*ranks.values(), *special.values()}
        self.vocab_size: int = self._encoding.n_vocab
        self.eod_id = special[END_OF_TEXT]

    @classmethod
    def named(cls, name: str) -> "TiktokenTokenizer":
        tiktoken = _library()
        if name not in tiktoken.list_encoding_names():
            raise UserError(f"tiktoken has no encoding {name!r}. It has {', '.join(tiktoken.list_encoding_names())}.")
        try:
            encoding = tiktoken.get_encoding(name)
        except (OSError, ValueError) as error:
            raise UserError(
                f"tiktoken could not download the encoding {name}: {error}\n"
                "Without a network, set TIKTOKEN_CACHE_DIR to a copy of the cache of a machine that has it."
            ) from None
        # tiktoken's own documentation reads these attributes to extend an encoding.
        return cls(encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens)

    @classmethod
    def load(cls, folder: Path) -> "TiktokenTokenizer":
        stored = read_json(folder / _FILE)
        ranks = {base64.b64decode(token): rank for token, rank in stored["ranks"].items()}
        return cls(stored["pattern"], ranks, stored["special"])

    def encode(self, text: str) -> list[int]:
        return self._encoding.encode(text, allowed_special="all")

    def encode_ordinary(self, text: str) -> list[int]:
        """A control token that the text spells stays text."""
        return self._encoding.encode_ordinary(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([int(i) for i in ids if i in self._known])

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self._stored(), sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        write_manifest(folder, self.kind)
        write_json(folder / _FILE, self._stored())

    def save_huggingface(self, folder: Path) -> None:
        ranks = self._ranks
        merges = [
            (_spell(token[:cut]), _spell(token[cut:]))
            for token in sorted(ranks, key=ranks.__getitem__)
            for cut in range(1, len(token))
            if token[:cut] in ranks and token[cut:] in ranks
        ]
        vocabulary = {_spell(token): rank for token, rank in ranks.items()} | self._special
        vocabulary |= {f"<unused {i}>": i for i in range(self.vocab_size) if i not in self._known}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
        # To Oniguruma, the engine of `tokenizers`, "{1,3}+" repeats the group and "$" ends a line.
        pattern = tokenizers.Regex(self._pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z"))
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pattern, "isolated"), to_bytes])
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(list(self._special))
        write_pretrained(folder, backend, {"eos_token": END_OF_TEXT})

    def _stored(self) -> dict[str, Any]:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self._ranks.items()}
        return {"pattern": self._pattern, "special": self._special, "ranks": ranks}


def _library() -> ModuleType:
    return import_extra("tiktoken", "tiktoken", "TiktokenTokenizer")


# Byte-level BPE spells a byte that Latin-1 cannot print as the next free character from U+0100 on.
_UNPRINTABLE = {byte: 256 + i for i, byte in enumerate([*range(33), *range(127, 161), 173])}


def _spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_UNPRINTABLE)

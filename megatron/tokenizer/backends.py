"""The tokenizers that the `tokenizers` library does not run: raw bytes, SentencePiece and tiktoken.

Each encodes with its own library, which is imported on first use. For export, `save_huggingface` converts it to a
tokenizer.json that produces the same ids.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any, AnyStr

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from megatron.files import read_json
from megatron.messages import UserError, import_extra
from megatron.tokenizer.base import END_OF_TEXT, SENTENCEPIECE_FILE, write_json, write_manifest, write_pretrained

UNREACHABLE_SCORE = -1e6
"""The score of a Unigram piece that no text may produce."""

_SENTENCEPIECE_SPACE = "▁"
_TIKTOKEN_FILE = "tiktoken.json"
# Byte-level BPE writes each byte that Latin-1 cannot print as the next free character from U+0100 on.
_UNPRINTABLE_BYTES = {byte: 256 + i for i, byte in enumerate([*range(33), *range(127, 161), 173])}


class ByteTokenizer:
    """GPT-NeoX's CharLevelTokenizer: the ids are UTF-8 bytes."""

    kind = "bytes"
    vocab_size = 512  # as in GPT-NeoX; the ids from 256 on are never produced
    eod_id = 0

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(i) for i in ids if 0 <= i < 256).decode(errors="replace")

    def fingerprint(self) -> str:
        return hashlib.sha256(self.kind.encode()).hexdigest()

    def save(self, folder: Path) -> None:
        write_manifest(folder, self.kind)

    def save_huggingface(self, folder: Path) -> None:
        # The text of token 0 is NUL itself, so making it special does not change the ids of any text.
        vocabulary = {}
        for token_id in range(self.vocab_size):
            if token_id < 128:
                vocabulary[chr(token_id)] = token_id
            elif token_id < 256:
                vocabulary[f"<0x{token_id:02X}>"] = token_id
            else:
                vocabulary[f"<unused{token_id}>"] = token_id
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        write_pretrained(folder, backend, {"eos_token": chr(self.eod_id)})


class SentencePieceTokenizer:
    """A SentencePiece model. Documents end with `<|endoftext|>` if it has that piece, and otherwise with its EOS."""

    kind = "sentencepiece"

    def __init__(self, path: Path) -> None:
        import sentencepiece

        try:
            self._model = path.read_bytes()
            self._processor = sentencepiece.SentencePieceProcessor()
            self._processor.LoadFromSerializedProto(self._model)
        except OSError as error:
            raise UserError(f"The tokenizer file {path} cannot be read: {error.strerror}.") from None
        except (RuntimeError, ValueError):
            raise UserError(f"{path} is not a SentencePiece model. A tokenizer.json needs HFTokenizer.") from None

        self.vocab_size: int = self._processor.vocab_size()
        self.eod_id: int = self._processor.piece_to_id(END_OF_TEXT)
        if self._processor.id_to_piece(self.eod_id) != END_OF_TEXT:  # a missing piece maps to the unknown id
            self.eod_id = self._processor.eos_id()
        if self.eod_id < 0:
            raise UserError(f"{path} has neither {END_OF_TEXT} nor an end-of-sentence piece to end documents with.")

    @classmethod
    def load(cls, folder: Path) -> "SentencePieceTokenizer":
        return cls(folder / SENTENCEPIECE_FILE)

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def encode_parsing_bos_eos(self, text: str) -> list[int]:
        """Encode a text, reading a leading BOS piece and a trailing end-of-document piece as those tokens.

        SentencePiece itself would encode both as ordinary characters.
        """
        prefix = []
        bos_id = self._processor.bos_id()
        if bos_id >= 0:
            bos_text = self._processor.id_to_piece(bos_id)
            if text.startswith(bos_text):
                text = text.removeprefix(bos_text)
                prefix.append(bos_id)

        suffix = []
        eod_text = self._processor.id_to_piece(self.eod_id)
        if text.endswith(eod_text) and self._processor.is_control(self.eod_id):
            text = text.removesuffix(eod_text)
            suffix.append(self.eod_id)
        return [*prefix, *self.encode(text), *suffix]

    def decode(self, ids: Sequence[int]) -> str:
        # SentencePiece decodes a control piece as no text, which would hide where documents end.
        texts: list[str] = []
        known_ids = (int(i) for i in ids if 0 <= i < self.vocab_size)
        for is_control, run in groupby(known_ids, lambda i: i == self.eod_id or self._processor.is_control(i)):
            if is_control:
                texts += self._processor.id_to_piece(list(run))
            else:
                texts.append(self._processor.decode(list(run)))
        return "".join(texts)

    def fingerprint(self) -> str:
        return hashlib.sha256(self._model).hexdigest()

    def save(self, folder: Path) -> None:
        write_manifest(folder, self.kind)
        (folder / SENTENCEPIECE_FILE).write_bytes(self._model)

    def save_huggingface(self, folder: Path) -> None:
        proto = self.translatable_model()
        roles = {"eos_token": self.eod_id, "bos_token": self._processor.bos_id(), "unk_token": self._processor.unk_id()}
        special_tokens = {role: proto.pieces[token_id].piece for role, token_id in roles.items() if token_id >= 0}
        # To SentencePiece, "</s>" in a text is four characters and not the control piece.
        settings = {**special_tokens, "split_special_tokens": True, "add_bos_token": False}
        write_pretrained(folder, _convert_sentencepiece(proto), settings)
        (folder / SENTENCEPIECE_FILE).write_bytes(self._model)  # llama.cpp's converter reads this file

    def translatable_model(self) -> Any:
        """Return the model's protobuf. Raise UserError if the `tokenizers` library cannot reproduce its ids."""
        from sentencepiece import sentencepiece_model_pb2

        proto = sentencepiece_model_pb2.ModelProto.FromString(self._model)  # type: ignore[attr-defined]
        trainer = proto.trainer_spec
        if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.treat_whitespace_as_suffix:
            raise _conversion_error("holds only BPE and unigram SentencePiece models with leading spaces")

        normalizer = normalizers.Sequence(_precompiled_normalizers(proto))
        for symbol in _user_defined_symbols(proto):
            if normalizer.normalize_str(symbol) != symbol:
                raise _conversion_error(f"cannot shield the user-defined symbol {symbol!r} from normalisation")
        return proto


class TiktokenTokenizer:
    """A tiktoken encoding: a pre-tokenisation pattern, the merge rank of each token, and the special tokens' ids."""

    kind = "tiktoken"

    def __init__(self, pattern: str, ranks: dict[bytes, int], special_tokens: dict[str, int]) -> None:
        self._pattern = pattern
        self._ranks = ranks
        self._special_tokens = special_tokens
        self._encoding = _import_tiktoken().Encoding(
            "deepy", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special_tokens
        )
        self._known_ids = {*ranks.values(), *special_tokens.values()}
        self.vocab_size: int = self._encoding.n_vocab
        self.eod_id = special_tokens[END_OF_TEXT]

    @classmethod
    def from_name(cls, name: str) -> "TiktokenTokenizer":
        """Load one of tiktoken's published encodings, such as `cl100k_base`."""
        tiktoken = _import_tiktoken()
        if name not in tiktoken.list_encoding_names():
            raise UserError(f"tiktoken has no encoding {name!r}. It has {', '.join(tiktoken.list_encoding_names())}.")
        try:
            encoding = tiktoken.get_encoding(name)
        except (OSError, ValueError) as error:
            raise UserError(
                f"tiktoken could not download the encoding {name}: {error}\n"
                "Without a network, set TIKTOKEN_CACHE_DIR to a copy of the cache of a machine that has it."
            ) from None
        # tiktoken's own documentation reads these private attributes to extend an encoding.
        return cls(encoding._pat_str, encoding._mergeable_ranks, encoding._special_tokens)

    @classmethod
    def load(cls, folder: Path) -> "TiktokenTokenizer":
        stored = read_json(folder / _TIKTOKEN_FILE)
        ranks = {base64.b64decode(token): rank for token, rank in stored["ranks"].items()}
        return cls(stored["pattern"], ranks, stored["special"])

    def encode(self, text: str) -> list[int]:
        return self._encoding.encode(text, allowed_special="all")

    def encode_ordinary(self, text: str) -> list[int]:
        """Encode a text, treating any special token in it as ordinary characters."""
        return self._encoding.encode_ordinary(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([int(i) for i in ids if i in self._known_ids])

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self._to_json(), sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        write_manifest(folder, self.kind)
        write_json(folder / _TIKTOKEN_FILE, self._to_json())

    def save_huggingface(self, folder: Path) -> None:
        merges = [(_byte_level_text(left), _byte_level_text(right)) for left, right in _derive_merges(self._ranks)]
        vocabulary = {_byte_level_text(token): rank for token, rank in self._ranks.items()}
        vocabulary.update(self._special_tokens)
        for token_id in range(self.vocab_size):
            if token_id not in self._known_ids:  # tiktoken's ids have gaps
                vocabulary[f"<unused {token_id}>"] = token_id
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))

        # To Oniguruma, the regex engine of `tokenizers`, "{1,3}+" repeats the group and "$" ends a line.
        pattern = Regex(self._pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z"))
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(pattern, "isolated"), to_bytes])
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(list(self._special_tokens))
        write_pretrained(folder, backend, {"eos_token": END_OF_TEXT})

    def _to_json(self) -> dict[str, Any]:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self._ranks.items()}
        return {"pattern": self._pattern, "special": self._special_tokens, "ranks": ranks}


def _import_tiktoken() -> ModuleType:
    return import_extra("tiktoken", "tiktoken", "TiktokenTokenizer")


def _byte_level_text(token: bytes) -> str:
    """Return a token as byte-level BPE writes it in a vocabulary."""
    return token.decode("latin-1").translate(_UNPRINTABLE_BYTES)


def _derive_merges(ranks: Mapping[AnyStr, float]) -> Iterator[tuple[AnyStr, AnyStr]]:
    """Yield BPE merges, in order of priority, for a vocabulary that ranks its tokens and lists no merges.

    SentencePiece and tiktoken join whichever two neighbours form the best-ranked token. So every way of splitting a
    token into two other tokens is a merge.
    """
    for token in sorted(ranks, key=ranks.__getitem__):
        for split in range(1, len(token)):
            if token[:split] in ranks and token[split:] in ranks:
                yield token[:split], token[split:]


def _convert_sentencepiece(proto: Any) -> tokenizers.Tokenizer:
    """Build the `tokenizers` pipeline that matches a SentencePiece model."""
    symbols = sorted(_user_defined_symbols(proto), key=len, reverse=True)
    if proto.trainer_spec.model_type == proto.trainer_spec.BPE:
        backend = tokenizers.Tokenizer(_convert_bpe(proto, has_symbols=bool(symbols)))
    else:
        backend = tokenizers.Tokenizer(_convert_unigram(proto))

    spec = proto.normalizer_spec
    steps = _precompiled_normalizers(proto)
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        steps.append(normalizers.Replace(Regex(r"\A | \z"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SENTENCEPIECE_SPACE))
    steps.append(normalizers.Replace(" ", _SENTENCEPIECE_SPACE))
    backend.normalizer = normalizers.Sequence(steps)

    if symbols:  # SentencePiece always keeps a user-defined symbol in one piece
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace(_SENTENCEPIECE_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", int(spec.add_dummy_prefix), 0),  # removes the space that `Prepend` added
        ]
    )
    return backend


def _convert_unigram(proto: Any) -> models.Unigram:
    scores = []
    for piece in proto.pieces:
        if piece.type in (piece.NORMAL, piece.USER_DEFINED):
            scores.append((piece.piece, piece.score))
        else:
            scores.append((piece.piece, UNREACHABLE_SCORE))
    return models.Unigram(scores, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)


def _convert_bpe(proto: Any, has_symbols: bool) -> models.BPE:
    vocabulary = {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)}
    # The highest score merges first, which is the lowest rank.
    ranks = {piece.piece: -piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    return models.BPE(
        vocabulary,
        list(_derive_merges(ranks)),
        unk_token=proto.pieces[proto.trainer_spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=has_symbols,  # no merge leads to a user-defined symbol
    )


def _precompiled_normalizers(proto: Any) -> list[Any]:
    """Return the normaliser for the model's character map, or an empty list if it has none."""
    charsmap = proto.normalizer_spec.precompiled_charsmap
    return [normalizers.Precompiled(charsmap)] if charsmap else []


def _user_defined_symbols(proto: Any) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED]


def _conversion_error(reason: str) -> UserError:
    return UserError(f"Hugging Face's format {reason}. `deepy export --no_save_tokenizer` writes the weights alone.")

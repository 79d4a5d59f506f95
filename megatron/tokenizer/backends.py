"""GPT-NeoX's CharLevelTokenizer: the ids are UTF-8 bytes.

A SentencePiece model, and its translation for the `tokenizers` library.

A tiktoken encoding, and its translation for the `tokenizers` library.
"""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from megatron.files import read_json
from megatron.messages import UserError, import_extra
from megatron.tokenizer.base import END_OF_TEXT, SENTENCEPIECE_FILE, write_json, write_manifest, write_pretrained


class ByteTokenizer:
    kind = "bytes"
    vocab_size = 512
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
        # Token 0 is spelt NUL, so that making it special changes the ids of no text.
        tokens = [chr(i) if i < 128 else f"<0x{i:02X}>" if i < 256 else f"<unused{i}>" for i in range(self.vocab_size)]
        backend = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [], byte_fallback=True))
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        write_pretrained(folder, backend, {"eos_token": tokens[self.eod_id]})


_SPACE = "▁"
_NEVER = -1e6  # the score of a piece that no text may produce


class SentencePieceTokenizer:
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
        literal = self._processor.piece_to_id(END_OF_TEXT)
        self.eod_id: int = literal if self._processor.id_to_piece(literal) == END_OF_TEXT else self._processor.eos_id()
        if self.eod_id < 0:
            raise UserError(f"{path} has neither {END_OF_TEXT} nor an end-of-sentence piece to end documents with.")

    @classmethod
    def load(cls, folder: Path) -> "SentencePieceTokenizer":
        return cls(folder / SENTENCEPIECE_FILE)

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def encode_framed(self, text: str) -> list[int]:
        """Takes the start piece that opens a text, and the end piece that closes it, as those pieces.

        SentencePiece itself spells both out.
        """
        start = self._processor.bos_id()
        end_text = self._processor.id_to_piece(self.eod_id)
        before = []
        after = []
        if start >= 0 and text.startswith(start_text := self._processor.id_to_piece(start)):
            text = text.removeprefix(start_text)
            before.append(start)
        if text.endswith(end_text) and self._processor.is_control(self.eod_id):
            text = text.removesuffix(end_text)
            after.append(self.eod_id)
        return [*before, *self.encode(text), *after]

    def decode(self, ids: Sequence[int]) -> str:
        # SentencePiece gives a control piece no text, which would hide where documents end.
        texts: list[str] = []
        known = (int(i) for i in ids if 0 <= i < self.vocab_size)
        for control, run in groupby(known, lambda i: i == self.eod_id or self._processor.is_control(i)):
            part = list(run)
            texts += self._processor.id_to_piece(part) if control else [self._processor.decode(part)]
        return "".join(texts)

    def fingerprint(self) -> str:
        return hashlib.sha256(self._model).hexdigest()

    def save(self, folder: Path) -> None:
        write_manifest(folder, self.kind)
        (folder / SENTENCEPIECE_FILE).write_bytes(self._model)

    def save_huggingface(self, folder: Path) -> None:
        proto = self.translatable_model()
        roles = {"eos_token": self.eod_id, "bos_token": self._processor.bos_id(), "unk_token": self._processor.unk_id()}
        special = {role: proto.pieces[i].piece for role, i in roles.items() if i >= 0}
        # To SentencePiece "</s>" in a text is four characters, not the control piece.
        write_pretrained(folder, _translate(proto), {**special, "split_special_tokens": True, "add_bos_token": False})
        (folder / SENTENCEPIECE_FILE).write_bytes(self._model)  # llama.cpp's converter reads this one

    def translatable_model(self) -> Any:
        """The parsed model. Refuses one that the `tokenizers` library cannot run."""
        from sentencepiece import sentencepiece_model_pb2

        proto = sentencepiece_model_pb2.ModelProto.FromString(self._model)  # type: ignore[attr-defined]
        trainer, rules = proto.trainer_spec, proto.normalizer_spec.precompiled_charsmap
        if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.treat_whitespace_as_suffix:
            raise _untranslatable("holds only BPE and unigram SentencePiece models with leading spaces")
        normalizer = normalizers.Precompiled(rules) if rules else normalizers.Sequence([])
        for symbol in (piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED):
            if normalizer.normalize_str(symbol) != symbol:
                raise _untranslatable(f"cannot shield the user-defined symbol {symbol!r} from normalisation")
        return proto


def _untranslatable(reason: str) -> UserError:
    return UserError(f"Hugging Face's format {reason}. `deepy export --no_save_tokenizer` writes the weights alone.")


def _translate(proto: Any) -> tokenizers.Tokenizer:
    spec, trainer = proto.normalizer_spec, proto.trainer_spec
    symbols = sorted((p.piece for p in proto.pieces if p.type == p.USER_DEFINED), key=len, reverse=True)
    backend = tokenizers.Tokenizer(_bpe(proto, bool(symbols)) if trainer.model_type == trainer.BPE else _unigram(proto))
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    if symbols:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")
    undo: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*undo, decoders.Strip(" ", int(spec.add_dummy_prefix), 0)])
    return backend


def _unigram(proto: Any) -> models.Unigram:
    scores = [(p.piece, p.score if p.type in (p.NORMAL, p.USER_DEFINED) else _NEVER) for p in proto.pieces]
    return models.Unigram(scores, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)


def _bpe(proto: Any, has_symbols: bool) -> models.BPE:
    """SentencePiece joins whichever neighbours make the best-scoring piece, so every cut of a piece is a merge."""
    scores = {p.piece: p.score for p in proto.pieces if p.type == p.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return models.BPE(
        {p.piece: i for i, p in enumerate(proto.pieces)},
        merges,
        unk_token=proto.pieces[proto.trainer_spec.unk_id].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=has_symbols,  # no merge leads to a user-defined symbol
    )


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

"""A SentencePiece model, and its translation for the `tokenizers` library."""

import hashlib
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from megatron.messages import UserError
from megatron.tokenizer.huggingface import SENTENCEPIECE_FILE, write_pretrained
from megatron.tokenizer.protocol import END_OF_TEXT, write_manifest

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

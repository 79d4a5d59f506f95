"""Tokenizers behind one protocol."""

from pathlib import Path

from megatron.config.data import TokenizerConfig
from megatron.files import read_json
from megatron.messages import UserError
from megatron.tokenizer.bytes import ByteTokenizer
from megatron.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.tokenizer.pretrained import from_gpt2_files, from_pretrained
from megatron.tokenizer.protocol import FORMAT_VERSION, MANIFEST, Tokenizer
from megatron.tokenizer.spm import SentencePieceTokenizer
from megatron.tokenizer.tiktoken import TiktokenTokenizer

__all__ = ["Tokenizer", "build_tokenizer", "load_tokenizer"]


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    kind = config.tokenizer_type
    if kind == "CharLevelTokenizer":
        return ByteTokenizer()
    if kind == "HFGPT2Tokenizer":
        return from_pretrained(config.vocab_file or "openai-community/gpt2").with_padding_token("<|padding|>")
    if not config.vocab_file:
        raise UserError(
            f"{kind} needs vocab_file (--vocab-file), and none is given.\n"
            "To use a model's own tokenizer, choose HFTokenizer and give its folder or hub id as the vocabulary file."
        )
    if kind == "HFTokenizer":
        return from_pretrained(config.vocab_file)
    if kind == "SPMTokenizer":
        return SentencePieceTokenizer(Path(config.vocab_file))
    if kind == "TiktokenTokenizer":
        return TiktokenTokenizer.named(config.vocab_file)
    if not config.merge_file:
        raise UserError(
            "GPT2BPETokenizer needs merge_file (--merge-file), and none is given.\n"
            f"If {config.vocab_file} is a tokenizer.json, a model's folder or a hub id, choose HFTokenizer instead."
        )
    return from_gpt2_files(Path(config.vocab_file), Path(config.merge_file))


def load_tokenizer(folder: Path) -> Tokenizer:
    """Read what `Tokenizer.save` wrote."""
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version") == FORMAT_VERSION:
        match manifest.get("kind"):
            case ByteTokenizer.kind:
                return ByteTokenizer()
            case HuggingFaceTokenizer.kind:
                return from_pretrained(str(folder))
            case SentencePieceTokenizer.kind:
                return SentencePieceTokenizer.load(folder)
            case TiktokenTokenizer.kind:
                return TiktokenTokenizer.load(folder)
    raise UserError(f"{folder / MANIFEST} describes a tokenizer that this version cannot read. Upgrade Deepy.")

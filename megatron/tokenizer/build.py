"""Building the tokenizer that a config describes, and loading the one that a checkpoint holds."""

from pathlib import Path

from megatron.config.schema.data import TokenizerConfig
from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.paths import local_name, local_path
from megatron.tokenizer.additions import Token, missing_tokens, with_template, with_tokens
from megatron.tokenizer.backends import ByteTokenizer, SentencePieceTokenizer, TiktokenTokenizer
from megatron.tokenizer.base import FORMAT_VERSION, MANIFEST, HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.pretrained import find_saved_tokenizer, from_gpt2_files, from_pretrained


def build_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """Build the config's tokenizer, with its chat template and added tokens."""
    return extend_tokenizer(build_base_tokenizer(config), config)


def build_base_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """Build the tokenizer as its files define it, ignoring the config's `chat_template` and `added_tokens`."""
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
        saved_folder = find_saved_tokenizer(local_path(config.vocab_file))
        if saved_folder:
            return load_tokenizer(saved_folder)
        return from_pretrained(config.vocab_file)
    if kind == "SPMTokenizer":
        return SentencePieceTokenizer(local_path(config.vocab_file))
    if kind == "TiktokenTokenizer":
        return TiktokenTokenizer.from_name(local_name(config.vocab_file))
    if not config.merge_file:
        raise UserError(
            "GPT2BPETokenizer needs merge_file (--merge-file), and none is given.\n"
            f"If {config.vocab_file} is a tokenizer.json, a model's folder or a hub id, choose HFTokenizer instead."
        )
    return from_gpt2_files(local_path(config.vocab_file), local_path(config.merge_file))


def extend_tokenizer(tokenizer: Tokenizer, config: TokenizerConfig, add_tokens: bool = True) -> Tokenizer:
    """Apply the config's `chat_template` and `added_tokens`.

    Pass `add_tokens=False` for a model that will not be trained, and so cannot learn new tokens.
    """
    if config.chat_template:
        tokenizer = with_template(tokenizer, config.chat_template, add_tokens)
    tokens = missing_tokens(tokenizer, map(Token, config.added_tokens))
    if not tokens:
        return tokenizer
    if not add_tokens:
        notice(f"`added_tokens` is ignored: only training can add {tokens[0].text!r} to a model.")
        return tokenizer
    return with_tokens(tokenizer, tokens)


def load_tokenizer(folder: Path) -> Tokenizer:
    """Load the tokenizer that `Tokenizer.save` wrote to `folder`."""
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

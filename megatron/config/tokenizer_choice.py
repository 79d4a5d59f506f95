"""The one rule, for configs and flags, by which a tokenizer's files imply its type."""

from megatron.config.data import TokenizerConfig, TokenizerType

FILE_KEYS = ("tokenizer_type", "vocab_file", "merge_file")
"""They name a tokenizer. The section's other keys add to one."""


def tokenizer_config(kind: TokenizerType | None, vocab_file: str | None, merge_file: str | None) -> TokenizerConfig:
    implied: TokenizerType = "GPT2BPETokenizer" if merge_file else "HFTokenizer"
    return TokenizerConfig(tokenizer_type=kind or implied, vocab_file=vocab_file, merge_file=merge_file)

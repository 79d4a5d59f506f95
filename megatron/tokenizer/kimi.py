"""Kimi's tokenizer, which is published as tiktoken's ranks and Python code, with no tokenizer.json."""

import base64
from pathlib import Path

import tokenizers

from megatron.files import read_json
from megatron.messages import UserError
from megatron.tokenizer.repository import Repository

_RANKS = "tiktoken.model"
_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_TOKENS = 256
# How that class splits text before BPE. Han characters form runs of their own, and stay out of words.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"[\p{Han}]+",
    f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def kimi_backend(files: Repository) -> tokenizers.Tokenizer | None:
    """None if the files are not Kimi's. None of their code runs."""
    ranks_file = files.find(_RANKS)
    settings_file = files.find("tokenizer_config.json")
    if not (ranks_file and settings_file):
        return None
    settings = read_json(settings_file)
    if _CLASS not in str(settings.get("auto_map")):
        return None
    from transformers.convert_slow_tokenizer import TikTokenConverter

    try:
        ranks = _read_ranks(ranks_file)
        names = {int(i): token["content"] for i, token in settings.get("added_tokens_decoder", {}).items()}
        reserved = range(len(ranks), len(ranks) + _RESERVED_TOKENS)
        special = [names.get(i, f"<|reserved_token_{i}|>") for i in reserved]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The tokenizer of {files.name} is malformed: {error!r}. Fetch it again.") from None
    converter = TikTokenConverter(pattern="|".join(_PIECES), extra_special_tokens=special)
    converter.load_tiktoken_bpe = lambda path: ranks
    return converter.converted()


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own reader keeps a copy by the file's path, which outlives a change to the file."""
    pairs = (line.split() for line in path.read_bytes().splitlines() if line.strip())
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    if not ranks or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"{_RANKS} lacks some ranks")
    return ranks

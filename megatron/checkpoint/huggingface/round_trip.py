"""Loads a staged export with `transformers`, as its recipient will, and compares it with the run."""

from pathlib import Path
from typing import Any

from megatron.checkpoint.huggingface.config_json import read_config
from megatron.checkpoint.huggingface.files import GENERATION_CONFIG
from megatron.checkpoint.huggingface.fitting import Fit, same_function
from megatron.config.errors import show
from megatron.messages import notice
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

# Tokenizers of one vocabulary part over spaces, digits, contractions, accents and unknown characters.
_TEXTS = (
    "It is a truth universally acknowledged, that a single man must be in want of a wife.",
    " Two  spaces,\ta tab and a last space ",
    "Lines end.\nThey're blank,\n\n    or DON'T start at 0!\r\n",
    "In 1813, 1234567 copies cost $3.50 (f(x)=a_b+1).",
    "naïve café, cafe\u0301, Größe, привет, 中文 and 😀",
)
_TOKENS_PER_TEXT = 16
_SAMPLED_TOKENS = 1024
_MOST_TIES = 2


def find_difference(folder: Path, fit: Fit, tokenizer: Tokenizer | None) -> str | None:
    """What `transformers` makes of the folder that the run did not. The weights need not be there yet."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if (folder / GENERATION_CONFIG).exists():
            GenerationConfig.from_pretrained(folder)
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if tokenizer else None
        if not same_function(read_config(config.to_dict(), "config.json")[1], fit.config):
            return "transformers reads its config.json as another model"
        if fit.config.reward_head and type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            return "transformers has no sequence classifier of this family"
        return _tokenizer_difference(loaded, tokenizer) if tokenizer else None
    except Exception as error:  # the library's checks raise many kinds
        return f"transformers cannot load it: {' '.join(str(error).split())[:300]}"


def _tokenizer_difference(loaded: Any, tokenizer: Tokenizer) -> str | None:
    def differs(text: str) -> bool:
        return loaded.encode(text, verbose=False) != tokenizer.encode(text)

    own = tokenizer if isinstance(tokenizer, HuggingFaceTokenizer) else None
    added = [token.content for token in own.backend.get_added_tokens_decoder().values()] if own else []
    # An ordinary token that is given a role, as by --pad-token-id, becomes special. That was asked for.
    promoted = set(loaded.all_special_tokens).difference(added) if own else set()
    subject = f"transformers loads its tokenizer as {type(loaded).__name__}, which"
    texts = (*_TEXTS, *_texts_of_vocabulary(tokenizer), *(f"a{token} b {token}" for token in added))
    wrong = [text for text in texts if not any(token in text for token in promoted) and differs(text)]
    # A translated unigram model may break a tie between two cuts of an odd word the other way.
    if wrong and (own or wrong[0] in _TEXTS or len(wrong) > _MOST_TIES):
        return f"{subject} gives other ids than the run's for {show(wrong[0])}"
    ids = tokenizer.encode(_TEXTS[0])
    if loaded.decode(ids, clean_up_tokenization_spaces=False) != tokenizer.decode(ids):
        return f"{subject} turns ids into other text than the run's"
    if loaded.eos_token_id != tokenizer.eod_id or len(loaded) > tokenizer.vocab_size:
        return f"{subject} has other special tokens than the run's"
    # By lines, because transformers makes all line ends alike, as Jinja does.
    if own and own.chat_template and loaded.get_chat_template().splitlines() != own.chat_template.splitlines():
        return f"{subject} has another chat template than the run's"
    for token in sorted(promoted):
        if differs(f"a{token}{token} {token}s"):
            notice(
                f"{show(token)} is a special token in the export only, so text that contains it gets other ids there"
            )
    return None


def _texts_of_vocabulary(tokenizer: Tokenizer) -> list[str]:
    """Text in the tokenizer's own languages, of tokens that text can give."""
    sample = range(0, tokenizer.vocab_size, max(tokenizer.vocab_size // _SAMPLED_TOKENS, 1))
    ids = [i for i in sample if i in tokenizer.encode(tokenizer.decode([i]))]
    return [tokenizer.decode(ids[start : start + _TOKENS_PER_TEXT]) for start in range(0, len(ids), _TOKENS_PER_TEXT)]

"""Whether two tokenizers give their ids the same meaning.

A fingerprint is too strict for that. A base model's tokenizer and its instruction-tuned version's are kin, and so are a
SentencePiece model and its translation, though their files differ.
"""

from collections.abc import Mapping

from megatron.tokenizer.base import Tokenizer

_SAMPLED_IDS = sorted({int(32 * 1.04**n) for n in range(240)})  # a vocabulary of any size gets a fair number
_MOST_DIFFERENT = 0.05  # kin may name their reserved tokens differently


def sample_vocabulary(tokenizer: Tokenizer) -> dict[int, str]:
    """The text of some ids, the same ones for every tokenizer."""
    return {i: text for i in _SAMPLED_IDS if i < tokenizer.vocab_size and (text := _text(tokenizer, i))}


def find_vocabulary_mismatch(sample: Mapping[int, str], tokenizer: Tokenizer) -> str | None:
    """In words, if the sample is of an unrelated tokenizer."""
    return compare_samples(sample, {i: text for i in sample if (text := _text(tokenizer, i))})


def compare_samples(sample: Mapping[int, str], other: Mapping[int, str]) -> str | None:
    """The same for two samples, which are compared where they have the same ids."""
    texts = {i: text for i, text in other.items() if i in sample}
    different = [i for i in texts if texts[i] != sample[i]]
    if len(different) <= _MOST_DIFFERENT * len(texts):
        return None
    i = different[len(different) // 2]
    return f"id {i} is {sample[i]!r} in one and {texts[i]!r} in the other"


def _text(tokenizer: Tokenizer, i: int) -> str:
    """Libraries differ over a leading space, and over a piece of a character."""
    return tokenizer.decode([i]).replace("\ufffd", "").strip()

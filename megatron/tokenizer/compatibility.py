"""Whether a tokenizer is compatible with another one, with a dataset or with a model's embedding.

Comparing fingerprints is too strict for this. The tokenizers of a base model and of its instruction-tuned version are
compatible although their files differ, and so are a SentencePiece model and its conversion. So vocabularies are
compared on a fixed sample of ids, which is small enough to store in a dataset's description.
"""

from collections.abc import Iterable, Mapping

from megatron.messages import UserError
from megatron.tokenizer.base import Extras, HuggingFaceTokenizer, Tokenizer
from megatron.tokenizer.build import TokenIdConflictError, added_tokens, with_tokens_at

# From 32 to about 380,000. Geometric spacing gives a vocabulary of any size a fair number of samples.
_SAMPLED_IDS = sorted({int(32 * 1.04**n) for n in range(240)})
# Compatible tokenizers may still name their reserved tokens differently.
_MAX_MISMATCH_FRACTION = 0.05


def sample_vocabulary(tokenizer: Tokenizer) -> dict[int, str]:
    """Return the text of a sample of ids. The sample is the same for every tokenizer."""
    return _decode_each(tokenizer, [i for i in _SAMPLED_IDS if i < tokenizer.vocab_size])


def find_vocabulary_mismatch(sample: Mapping[int, str], tokenizer: Tokenizer) -> str | None:
    """Describe one id on which the tokenizer disagrees with a sample, or return None if they are compatible."""
    return compare_samples(sample, _decode_each(tokenizer, sample))


def compare_samples(sample: Mapping[int, str], other: Mapping[int, str]) -> str | None:
    """Describe one id on which two samples disagree, or return None if they are compatible on their shared ids."""
    shared_ids = [i for i in other if i in sample]
    mismatches = [i for i in shared_ids if other[i] != sample[i]]
    if len(mismatches) <= _MAX_MISMATCH_FRACTION * len(shared_ids):
        return None
    token_id = mismatches[len(mismatches) // 2]
    return f"id {token_id} is {sample[token_id]!r} in one and {other[token_id]!r} in the other"


def is_extension_of(tokenizer: Tokenizer, base: Tokenizer) -> bool:
    """Return whether `tokenizer` is `base` with added tokens. The chat template and the EOS token may differ."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return False
    try:
        return with_tokens_at(base, added_tokens(tokenizer)).backend.to_str() == tokenizer.backend.to_str()
    except (TokenIdConflictError, UserError):
        return False


def fits_embedding(tokenizer: Tokenizer, num_rows: int, model_tokenizer: Tokenizer | None) -> bool:
    """Return whether an embedding with `num_rows` rows is large enough for the tokenizer.

    `model_tokenizer` is the one that came with the embedding. It may list control tokens that have no row, and those
    are allowed: Gemma 3 1B's lists the image token of the larger Gemma 3 models.
    """
    if tokenizer.vocab_size <= num_rows:
        return True
    if model_tokenizer is None or tokenizer.eod_id >= num_rows:
        return False
    control_ids = {i for i, token in added_tokens(model_tokenizer).items() if token.special}
    return control_ids.issuperset(range(num_rows, tokenizer.vocab_size))


def inherit_metadata(tokenizer: Tokenizer, model_tokenizer: Tokenizer | None) -> Tokenizer:
    """Fill in the settings, special tokens and chat templates that `tokenizer` lacks, if it is the model's own.

    A config may name the model's tokenizer again as a bare tokenizer.json, which has none of these.
    """
    if not (isinstance(tokenizer, HuggingFaceTokenizer) and isinstance(model_tokenizer, HuggingFaceTokenizer)):
        return tokenizer
    if tokenizer is model_tokenizer or tokenizer.fingerprint() != model_tokenizer.fingerprint():
        return tokenizer
    template_owner = tokenizer if tokenizer.chat_template else model_tokenizer
    extras = Extras(
        settings={**model_tokenizer.extras.settings, **tokenizer.extras.settings},
        templates=template_owner.extras.templates,
        sentencepiece_model=tokenizer.extras.sentencepiece_model or model_tokenizer.extras.sentencepiece_model,
    )
    special_tokens = model_tokenizer.special_tokens | tokenizer.special_tokens
    return HuggingFaceTokenizer(tokenizer.backend, special_tokens, template_owner.chat_template, extras)


def _decode_each(tokenizer: Tokenizer, ids: Iterable[int]) -> dict[int, str]:
    """Decode each id on its own, and leave out those that give no text."""
    texts = {}
    for token_id in ids:
        # Libraries differ in how they decode a leading space and a partial character.
        text = tokenizer.decode([token_id]).replace("\ufffd", "").strip()
        if text:
            texts[token_id] = text
    return texts

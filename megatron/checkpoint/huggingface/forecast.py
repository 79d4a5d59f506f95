"""Tells before training that a run's model cannot be exported. It needs no torch."""

from tokenizers.models import BPE

from megatron.checkpoint.huggingface.fitting import own_family, portable_fits, usable_fits
from megatron.checkpoint.origin import Origin
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.tokenizer.backends import SentencePieceTokenizer
from megatron.tokenizer.base import HuggingFaceTokenizer, Tokenizer

# For these, AutoTokenizer passes over the class that the files name.
_QWENS_RULES_ONLY = ("qwen2", "qwen3_5_moe_text")


def export_notices(
    model: ModelConfig, tokenizer: Tokenizer | None, origin: Origin | None = None, seq_length: int | None = None
) -> list[str]:
    try:
        fits = usable_fits(model.without_adapters().with_vocabulary(1), "this model", preferred=own_family(origin))
        if isinstance(tokenizer, SentencePieceTokenizer):
            tokenizer.translatable_model()
    except UserError as error:
        return [f"this run cannot be exported: {' '.join(str(error).splitlines())}"]
    notices = []
    needs_qwens_rules = all(fit.family.model_type in _QWENS_RULES_ONLY for fit in fits)
    if needs_qwens_rules and tokenizer and not _has_qwens_rules(tokenizer):
        notices.append(
            "this run can be exported only with --no_save_tokenizer, because `transformers` tokenises for a "
            f"{fits[0].family.architecture} by Qwen's rules. To avoid that, train with Qwen's tokenizer."
        )
    try:
        portable_fits(fits, "this model", origin, seq_length)
    except UserError as error:
        notices.append(" ".join(str(error).splitlines()))
    return notices


def _has_qwens_rules(tokenizer: Tokenizer) -> bool:
    """By their outline: NFC, a regex, and BPE. The export itself compares ids, which takes `transformers`."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return False
    backend = tokenizer.backend
    splits_by_regex = "Split(" in repr(backend.pre_tokenizer)
    return isinstance(backend.model, BPE) and "NFC" in repr(backend.normalizer) and splits_by_regex

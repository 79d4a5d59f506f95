"""Tells before training that a run's model cannot be exported. It needs no torch."""

from megatron.checkpoint.huggingface.fitting import own_family, portable_fits, usable_fits
from megatron.checkpoint.origin import Origin
from megatron.config.model import ModelConfig
from megatron.messages import UserError
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.spm import SentencePieceTokenizer


def export_notices(model: ModelConfig, tokenizer: Tokenizer | None, origin: Origin | None = None) -> list[str]:
    try:
        fits = usable_fits(model.without_adapters().with_vocabulary(1), "this model", preferred=own_family(origin))
        if isinstance(tokenizer, SentencePieceTokenizer):
            tokenizer.translatable_model()
    except UserError as error:
        return [f"this run cannot be exported: {' '.join(str(error).splitlines())}"]
    try:
        portable_fits(fits, "this model", origin)
    except UserError as error:
        return [" ".join(str(error).splitlines())]
    return []

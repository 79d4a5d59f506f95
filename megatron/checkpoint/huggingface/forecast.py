"""Tells before training that a run's model cannot be exported. It needs no torch."""

from megatron.checkpoint.huggingface.fitting import usable_fits
from megatron.config.model import ModelConfig
from megatron.messages import UserError
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.spm import SentencePieceTokenizer


def export_notices(model: ModelConfig, tokenizer: Tokenizer | None) -> list[str]:
    try:
        usable_fits(model.without_adapters().with_vocabulary(1), "this model")
        if isinstance(tokenizer, SentencePieceTokenizer):
            tokenizer.translatable_model()
    except UserError as error:
        return [f"this run cannot be exported: {' '.join(str(error).splitlines())}"]
    return []

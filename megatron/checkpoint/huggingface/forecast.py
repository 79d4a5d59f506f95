"""Tells before training that a run's model cannot be exported. It needs no torch, but for one rare kind of model."""

import tempfile
from pathlib import Path

from megatron.checkpoint.huggingface.config_json import write_config
from megatron.checkpoint.huggingface.families.llama import QWEN2
from megatron.checkpoint.huggingface.fitting import Fit, usable_fits
from megatron.config.model import ModelConfig
from megatron.messages import UserError
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.protocol import write_json
from megatron.tokenizer.spm import SentencePieceTokenizer


def export_notices(model: ModelConfig, tokenizer: Tokenizer | None) -> list[str]:
    try:
        fits = usable_fits(model.with_vocabulary(1), "this model")
        if isinstance(tokenizer, SentencePieceTokenizer):
            tokenizer.translatable_model()
        # Only here does transformers choose the tokenizer's class itself, with no other family to turn to.
        if tokenizer is not None and [fit.family for fit in fits] == [QWEN2]:
            _try_tokenizer(fits[0], tokenizer)
    except UserError as error:
        return [f"this run cannot be exported: {' '.join(str(error).splitlines())}"]
    return []


def _try_tokenizer(fit: Fit, tokenizer: Tokenizer) -> None:
    from megatron.checkpoint.huggingface.files import CONFIG
    from megatron.checkpoint.huggingface.round_trip import find_difference

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer.save_huggingface(folder)
        write_json(folder / CONFIG, write_config(fit.family, fit.config))
        if difference := find_difference(folder, fit, tokenizer):
            raise UserError(
                f"only {fit.family.architecture} can express the model, and {difference}. "
                "`deepy export --no_save_tokenizer` writes the weights alone."
            )

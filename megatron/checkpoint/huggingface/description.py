"""An export's files other than its weights: the origin's, with what the run changed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from megatron.checkpoint.generation_config import TOKEN_IDS, generation_config
from megatron.checkpoint.huggingface.config_json import read_config, revise_config, write_config
from megatron.checkpoint.huggingface.families.llama import PHI3
from megatron.checkpoint.huggingface.family import Family
from megatron.checkpoint.huggingface.files import CONFIG, GENERATION_CONFIG
from megatron.checkpoint.huggingface.fitting import Fit
from megatron.checkpoint.huggingface.rewards import padding_id
from megatron.checkpoint.opening import origin_of
from megatron.checkpoint.origin import Origin, ids_in
from megatron.checkpoint.stored import StoredModel
from megatron.config.schema.model import ModelConfig
from megatron.files import read_json
from megatron.messages import UserError
from megatron.tokenizer.base import SENTENCEPIECE_FILE, Tokenizer, added_tokens_decoder, write_json

# These name code, files and tensors that an export does not have.
_LEFT_BEHIND = re.compile(
    r"_.*|auto_map|custom_pipelines|tokenizer_class|transformers_weights|architectures|quantization_config"
    r"|(.*_)?(mtp|nextn)_.*"
)


@dataclass(frozen=True)
class Description:
    model: ModelConfig
    origin: Origin | None
    token_ids: Mapping[str, Any]
    """Those of config.json."""
    generation: Mapping[str, Any]
    tokenizer_changes: Mapping[str, Any]
    """New values for entries of tokenizer_config.json, where it has them."""
    pad_token_id: int | None

    @classmethod
    def of(cls, stored: StoredModel, tokenizer: Tokenizer | None, pad_token_id: int | None) -> "Description":
        origin, generation = origin_of(stored), generation_config(stored, tokenizer)
        origin = origin.under(tokenizer) if origin else None
        source_ends = ids_in(origin.generation.get("eos_token_id") if origin else None)
        ids = {key: generation.get(key) for key in TOKEN_IDS} | {"pad_token_id": None}
        ids |= {key: origin.config[key] for key in TOKEN_IDS if origin and key in origin.config}
        ends = list(ids_in(ids["eos_token_id"]))
        known = {*ends, *source_ends}
        if new := [i for i in ids_in(generation.get("eos_token_id")) if i not in known]:
            ids["eos_token_id"] = new + ends if len(new + ends) > 1 else new[0]
        if stored.config.reward_head:
            ids["pad_token_id"] = padding_id(stored, tokenizer, pad_token_id)
        if pad_token_id is not None:
            if not 0 <= pad_token_id < (tokenizer.vocab_size if tokenizer else stored.config.vocab_rows):
                raise UserError(f"--pad-token-id {pad_token_id} is not a token of the vocabulary.")
            ids["pad_token_id"] = generation["pad_token_id"] = pad_token_id
        context = stored.config.max_position_embeddings
        before = read_config(origin.config, origin.name)[1].max_position_embeddings if origin else None
        if before is not None and generation.get("max_length") == before:
            generation["max_length"] = context
        changes = {} if before == context else {"model_max_length": context}
        return cls(stored.config, origin, ids, generation, changes, pad_token_id)

    def bare(self) -> "Description":
        """With nothing of the origin but its token ids."""
        generation = {key: value for key, value in self.generation.items() if key in TOKEN_IDS}
        return replace(self, origin=None, generation=generation)

    def write_configs(self, folder: Path, fit: Fit, type_name: str) -> None:
        model = self.model.model_copy(update={"attention_scale": fit.config.attention_scale})
        content = write_config(fit.family, model)
        if self.origin:
            said = {key: value for key, value in self.origin.config.items() if not _LEFT_BEHIND.fullmatch(key)}
            content = revise_config(said, fit.family, model, self.origin.name)
        # Without a version, transformers takes a large Mistral tokenizer for a faulty one, and advises changing it.
        stamp = {"transformers_version": version("transformers")}
        write_json(
            folder / CONFIG, {**content, **self.token_ids, "dtype": type_name, "torch_dtype": type_name, **stamp}
        )
        if not self.model.reward_head:
            write_json(folder / GENERATION_CONFIG, {**self.generation, **stamp})

    def write_tokenizer(self, folder: Path, tokenizer: Tokenizer, family: Family | None = None) -> None:
        tokenizer.save_huggingface(folder)
        settings = read_json(folder / "tokenizer_config.json")
        settings |= {key: value for key, value in self.tokenizer_changes.items() if key in settings}
        settings.pop("processor_class", None)  # an export has no files for images
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if self.pad_token_id is not None:
            settings["pad_token"] = backend.id_to_token(self.pad_token_id)
        elif self.model.reward_head:
            # The tokenizer must pad with what the classifier skips. An ordinary token would become special by that.
            token = backend.get_added_tokens_decoder().get(self.token_ids["pad_token_id"])
            if token or self.token_ids["pad_token_id"] is None:
                settings["pad_token"] = token and token.content
        if (folder / SENTENCEPIECE_FILE).exists():
            # llama.cpp's converter then reads that file, and finds only here the tokens that it lacks.
            settings["added_tokens_decoder"] = added_tokens_decoder(backend)
        elif family is PHI3 and isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            settings["tokenizer_class"] = "GPT2Tokenizer"  # by this name llama.cpp's converter knows Phi-4's BPE
        write_json(folder / "tokenizer_config.json", settings)

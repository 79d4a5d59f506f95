"""A Hugging Face model as a StoredModel."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.config_json import read_config
from megatron.checkpoint.huggingface.files import CONFIG, Repository, WeightFiles, read_json
from megatron.checkpoint.huggingface.tensors import TensorMap
from megatron.checkpoint.stored import WEIGHTS, Progress
from megatron.config.data import TokenizerConfig
from megatron.messages import UserError
from megatron.tokenizer import Tokenizer, build_tokenizer

# Masks and rotary tables that older versions of transformers saved, and that every version computes anew.
_BUFFER = re.compile(r".*\.((attn|attention)\.(bias|masked_bias|embed_positions)|rotary_emb\.inv_freq)")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class HuggingFaceModel:
    """Opening reads config.json alone. Weights are fetched, and their names checked, at the first read."""

    def __init__(self, name: str, on_hub: bool = False) -> None:
        self.source = name
        self.repository = Repository(name, on_hub)
        self.config_json = read_json(self.repository.require(CONFIG))
        self.family, self.config = read_config(self.config_json, f"{name}/{CONFIG}")
        self.settings: Mapping[str, Any] = {}
        self.progress: Progress | None = None

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and name in self._map.specs

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        parts = []
        for theirs, shape in self._map.shapes(name).items():
            part = self._files.read(self._stored_names[theirs])
            if part.shape != shape:
                raise UserError(
                    f"{self.source}: {theirs} has shape {tuple(part.shape)}, and {CONFIG} asks for {shape}."
                )
            if part.dtype not in _DTYPES:
                raise UserError(f"{self.source}: {theirs} is of type {part.dtype}. Use the unquantised model.")
            parts.append(part)
        return self._map.inwards(name, parts)

    def tokenizer(self) -> Tokenizer | None:
        if not any(map(self.repository.find, _TOKENIZER_FILES)):
            return None
        return build_tokenizer(TokenizerConfig(tokenizer_type="HFTokenizer", vocab_file=self.source))

    @cached_property
    def _map(self) -> TensorMap:
        return TensorMap(self.family, self.config)

    @cached_property
    def _files(self) -> WeightFiles:
        return WeightFiles(self.repository)

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        """How the files spell each tensor that the model needs."""
        stored = {self._usual_spelling(name): name for name in self._files.places if not _BUFFER.fullmatch(name)}
        if not self.config.no_weight_tying:
            self._drop_tied_copy(stored)
        needed = {theirs for name in self._map.specs for theirs in self._map.names(name)}
        problems = [
            f"{what} {', '.join(sorted(names)[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            for what, names in (("lack", needed - stored.keys()), ("also hold", stored.keys() - needed))
            if names
        ]
        if problems:
            raise UserError(
                f"{self.source} is not the {self.family.architecture} that its {CONFIG} describes.\n"
                f"The weights {'; and '.join(problems)}."
            )
        return stored

    def _usual_spelling(self, name: str) -> str:
        """A model saved without its head has no prefix, and transformers 5 has a second name for GPT-NeoX's head."""
        module, _, rest = name.partition(".")
        if module in ("lm_head", self.family.modules["head"]):
            return f"{self.family.modules['head']}.{rest}"
        return self.family.base + name.removeprefix(self.family.base)

    def _drop_tied_copy(self, stored: dict[str, str]) -> None:
        [embedding], [head] = self._map.names("embed.weight"), self._map.names("head.weight")
        if head not in stored:
            return
        copy = stored.pop(head)
        if not torch.equal(self._files.read(stored.setdefault(embedding, copy)), self._files.read(copy)):
            raise UserError(
                f"{self.source}/{CONFIG} ties the head to the embedding, but {copy} differs from {embedding}.\n"
                "Set `tie_word_embeddings` to false there if the head is its own."
            )

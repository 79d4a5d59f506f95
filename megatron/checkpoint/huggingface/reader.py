"""A Hugging Face model as a StoredModel."""

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.config import classifier_keys, fp8_block_shape, read_config, text_model_of
from megatron.checkpoint.huggingface.files import CONFIG, GENERATION_CONFIG, WeightFiles
from megatron.checkpoint.huggingface.weights import TensorMap
from megatron.checkpoint.origin import Origin, describe_origin
from megatron.checkpoint.stored import WEIGHTS, Progress, tensor_specs
from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.pretrained import from_repository
from megatron.tokenizer.repository import Repository

# Masks and rotary tables that older versions of transformers saved, and that every version computes anew.
_BUFFER = re.compile(r".*\.((attn|attention)\.(bias|masked_bias|embed_positions)|rotary_emb\.inv_freq)")
_SCALE = "_scale_inv"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class HuggingFaceModel:
    """Weights are fetched, and their names checked, at the first read."""

    def __init__(self, repository: Repository, scores: bool = False) -> None:
        """With `scores`, a language model is read as a reward model."""
        self.source, self.repository = repository.name, repository
        self.config_json = text_model_of(read_json(self.repository.require(CONFIG)))
        self.family, self.config = read_config(self.config_json, f"{self.source}/{CONFIG}")
        if scores:
            self.config_json |= classifier_keys(self.family)
            self.config = read_config(self.config_json, f"{self.source}/{CONFIG}")[1]
        self.settings: Mapping[str, Any] = {}
        self.progress: Progress | None = None

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and name in self._names

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        link = self._map.link_of[name]
        return link.inwards(name, (self._read_part(theirs, shape) for theirs, shape in link.shapes.items()))

    def _read_part(self, theirs: str, shape: tuple[int, ...]) -> Tensor:
        part = self._files.read(self._stored_names[theirs])
        if part.shape != shape:
            raise UserError(f"{self.source}: {theirs} has shape {tuple(part.shape)}, and {CONFIG} asks for {shape}.")
        if theirs in self._scales:
            return self._dequantized(part, self._scales[theirs])
        if part.dtype not in _DTYPES:
            raise UserError(f"{self.source}: {theirs} is of type {part.dtype}. Use the unquantised model.")
        return part

    def _dequantized(self, weight: Tensor, scale_name: str) -> Tensor:
        """Each block of an FP8 matrix times its scale, in the type of the model's other weights."""
        block = fp8_block_shape(self.config_json)
        assert block is not None
        scales = self._files.read(scale_name).float()
        blocks = [math.ceil(size / step) for size, step in zip(weight.shape[-2:], block, strict=False)]
        if weight.ndim < 2 or scales.shape != (*weight.shape[:-2], *blocks):
            raise UserError(f"{self.source}: the shape of {scale_name} does not fit `weight_block_size` in {CONFIG}.")
        rows = torch.arange(weight.shape[-2]) // block[0]
        columns = torch.arange(weight.shape[-1]) // block[1]
        type_name = self.config_json.get("dtype") or self.config_json.get("torch_dtype")
        dtype = next((dtype for dtype in _DTYPES if str(dtype) == f"torch.{type_name}"), torch.bfloat16)
        return (weight.float() * scales[..., rows, :][..., columns]).to(dtype)

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @cached_property
    def origin(self) -> Origin:
        path = self.repository.find(GENERATION_CONFIG)
        generation = read_json(path) if path else self._generation_of_config()
        try:
            tokenizer = self.tokenizer()
        except UserError:  # `export --tokenizer` stands in for a damaged one
            tokenizer = None
        return describe_origin(self.repository, self.config_json, generation, tokenizer)

    def _generation_of_config(self) -> dict[str, Any]:
        """Without a generation config, transformers takes those settings from config.json."""
        from transformers import GenerationConfig

        keys = GenerationConfig().to_dict().keys()
        return {key: value for key, value in self.config_json.items() if key in keys and value is not None}

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return from_repository(self.repository)

    @cached_property
    def _names(self) -> set[str]:
        return set(tensor_specs(self.config))

    @cached_property
    def _map(self) -> TensorMap:
        stacked = any(name.endswith(".experts.down_proj") for name in self._files.places)
        return TensorMap(self.family, self.config, self.config_json, stacked)

    @cached_property
    def _files(self) -> WeightFiles:
        return WeightFiles(self.repository)

    @cached_property
    def _scales(self) -> dict[str, str]:
        """How the files spell the scales of each FP8 tensor."""
        if not fp8_block_shape(self.config_json):
            return {}
        names = (name for name in self._files.places if name.endswith(_SCALE))
        return {self._usual_spelling(name.removesuffix(_SCALE)): name for name in names}

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        """How the files spell each tensor that the model needs."""
        names = {name for name in self._files.places if not _BUFFER.fullmatch(name)} - {*self._scales.values()}
        pattern = self.family.unused and self.family.unused(self.config_json)
        if unused := sorted(name for name in names if pattern and re.match(pattern, name)):
            notice(
                f"{len(unused)} tensors of {self.source}, such as {unused[0]}, take no part in predicting the next "
                "token of a text. They are left out, and an export will lack them"
            )
        stored = {self._usual_spelling(name): name for name in sorted(names.difference(unused))}
        if self.config.ties_head:
            self._drop_tied_copy(stored)
        elif self.config.reward_head:
            stored = {name: file for name, file in stored.items() if not name.startswith(self.family.modules["head"])}
        needed = {theirs for link in self._map.links for theirs in link.shapes}
        problems = [
            f"{what} {', '.join(sorted(names)[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            for what, names in (
                ("lack", needed - stored.keys() - self._supplied),
                ("also hold", stored.keys() - needed),
            )
            if names
        ]
        if problems:
            raise UserError(
                f"{self.source} is not the {self.family.architecture} that its {CONFIG} describes.\n"
                f"The weights {'; and '.join(problems)}."
            )
        return stored

    @property
    def _supplied(self) -> set[str]:
        """The tensors that come from elsewhere."""
        return set()

    def _usual_spelling(self, name: str) -> str:
        """A model saved without its head has no prefix, and transformers 5 has a second name for GPT-NeoX's head."""
        for other, usual in self.family.respellings.items():
            name = name.replace(other, usual)
        module, _, rest = name.partition(".")
        if module in ("lm_head", self.family.modules["head"]):
            return f"{self.family.modules['head']}.{rest}"
        return name if module == "score" else self.family.base + name.removeprefix(self.family.base)

    def _drop_tied_copy(self, stored: dict[str, str]) -> None:
        [embedding], head = self._map.link_of["embed.weight"].shapes, f"{self.family.modules['head']}.weight"
        if head not in stored:
            return
        copy = stored.pop(head)
        if not torch.equal(self._files.read(stored.setdefault(embedding, copy)), self._files.read(copy)):
            raise UserError(
                f"{self.source}/{CONFIG} ties the head to the embedding, but {copy} differs from {embedding}.\n"
                "Set `tie_word_embeddings` to false there if the head is its own."
            )

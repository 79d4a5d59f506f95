"""Import: a Hugging Face model, in a folder or on the hub, as a StoredModel.

Opening a model reads only its config. The weights are downloaded at the first read, and their names are then checked
against the config: no tensor may be missing, and none may be left over.
"""

import math
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from megatron.checkpoint.format import Progress, Stage
from megatron.checkpoint.huggingface.config import classifier_keys, extract_text_config, fp8_block_shape, read_config
from megatron.checkpoint.huggingface.files import CONFIG, GENERATION_CONFIG, WeightFiles
from megatron.checkpoint.huggingface.weights import TensorMap
from megatron.checkpoint.origin import Origin, build_origin, read_card_metadata
from megatron.checkpoint.stored import WEIGHTS, tensor_specs
from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.pretrained import from_repository
from megatron.tokenizer.repository import Repository

CARD_STAGES_KEY = "deepy_stages"
"""The key of a model card's front matter that holds the training history."""

_STAGES = TypeAdapter(tuple[Stage, ...])
# Masks and RoPE tables that older versions of transformers saved, and that every version recomputes.
_BUFFER = re.compile(r".*\.((attn|attention)\.(bias|masked_bias|embed_positions)|rotary_emb\.inv_freq)")
_FP8_SCALE_SUFFIX = "_scale_inv"
_FLOAT_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}
_MAX_NAMES_SHOWN = 3


class HuggingFaceModel:
    """A model of one of the families, as a StoredModel.

    Tensor names here are of three kinds: Deepy's, the family's usual one (`hf_name`), and the one that this model's
    files have (`stored_name`), which may differ by a prefix or an alias.
    """

    optional_tensors: frozenset[str] = frozenset()
    """The tensors that the files may lack."""

    def __init__(self, repository: Repository, as_reward_model: bool = False) -> None:
        self.repository = repository
        self.source = repository.name
        self.settings: Mapping[str, Any] = {}
        self.progress: Progress | None = None
        self.config_json = extract_text_config(read_json(repository.require(CONFIG)))
        self.family, self.config = read_config(self.config_json, f"{self.source}/{CONFIG}")
        if as_reward_model:
            self.config_json |= classifier_keys(self.family)
            _, self.config = read_config(self.config_json, f"{self.source}/{CONFIG}")

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and name in self._deepy_names

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        link = self._map.link_of[name]
        return link.from_hf(name, (self._read_part(hf_name, shape) for hf_name, shape in link.hf_shapes.items()))

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @cached_property
    def origin(self) -> Origin:
        """What a run that starts from this model records about it."""
        path = self.repository.find(GENERATION_CONFIG)
        if path:
            generation = read_json(path)
        else:
            generation = self._generation_keys_of_config()
        try:
            tokenizer = self.tokenizer()
        except UserError:  # `export --tokenizer` can replace a damaged one
            tokenizer = None
        return build_origin(self.repository, self.config_json, generation, tokenizer)

    @property
    def history(self) -> tuple[Stage, ...]:
        return read_card_history(self.repository)

    def normalize_name(self, stored_name: str) -> str:
        """Return the family's usual name for a tensor in the files."""
        name = stored_name
        for alias, usual in self.family.name_aliases.items():
            name = name.replace(alias, usual)
        module, _, rest = name.partition(".")
        head = self.family.modules["head"]
        if module in ("lm_head", head):  # transformers 5 also calls GPT-NeoX's head `lm_head`
            return f"{head}.{rest}"
        if module == "score":
            return name
        # A model that was saved without its head has no prefix.
        return self.family.base_prefix + name.removeprefix(self.family.base_prefix)

    def is_unused(self, stored_name: str) -> bool:
        """Return whether a tensor plays no part in next-token prediction on text, as a vision tower's does not."""
        return bool(self._unused_pattern and re.match(self._unused_pattern, stored_name))

    @cached_property
    def _unused_pattern(self) -> str | None:
        if self.family.unused_pattern:
            return self.family.unused_pattern(self.config_json)
        return None

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return from_repository(self.repository)

    @cached_property
    def _deepy_names(self) -> set[str]:
        return set(tensor_specs(self.config))

    @cached_property
    def _files(self) -> WeightFiles:
        return WeightFiles(self.repository)

    @cached_property
    def _map(self) -> TensorMap:
        stacked_experts = any(name.endswith(".experts.down_proj") for name in self._files.paths)
        return TensorMap(self.family, self.config, self.config_json, stacked_experts)

    @cached_property
    def _scale_names(self) -> dict[str, str]:
        """The stored name of each FP8 tensor's scales, by the tensor's usual name."""
        names = {}
        if fp8_block_shape(self.config_json):
            for name in self._files.paths:
                if name.endswith(_FP8_SCALE_SUFFIX):
                    names[self.normalize_name(name.removesuffix(_FP8_SCALE_SUFFIX))] = name
        return names

    @cached_property
    def _stored_names(self) -> dict[str, str]:
        """The stored name of each tensor that the model needs, by its usual name."""
        scale_names = set(self._scale_names.values())
        stored_names = {}
        unused = []
        for name in sorted(self._files.paths):
            if _BUFFER.fullmatch(name) or name in scale_names:
                continue
            if self.is_unused(name):
                unused.append(name)
            else:
                stored_names[self.normalize_name(name)] = name
        if unused:
            notice(
                f"{len(unused)} tensors of {self.source}, such as {unused[0]}, take no part in predicting the next "
                "token of a text. They are left out, and an export will lack them"
            )

        if self.config.ties_head:
            self._drop_tied_head(stored_names)
        elif self.config.reward_head:
            head = self.family.modules["head"]
            stored_names = {hf_name: name for hf_name, name in stored_names.items() if not hf_name.startswith(head)}
        self._validate_names(set(stored_names))
        return stored_names

    def _drop_tied_head(self, stored_names: dict[str, str]) -> None:
        """Files of a tied model may hold the embedding, the head, or both. Keep one, as the embedding."""
        embedding = self._map.embedding_weight
        stored_head = stored_names.pop(self.family.head_weight, None)
        if stored_head is None:
            return
        stored_embedding = stored_names.setdefault(embedding, stored_head)
        if not torch.equal(self._files.read(stored_embedding), self._files.read(stored_head)):
            raise UserError(
                f"{self.source}/{CONFIG} ties the head to the embedding, but {stored_head} differs from {embedding}.\n"
                "Set `tie_word_embeddings` to false there if the head is its own."
            )

    def _validate_names(self, found: set[str]) -> None:
        needed = {hf_name for link in self._map.links for hf_name in link.hf_names}
        missing = needed - found - self.optional_tensors
        unexpected = found - needed
        problems = []
        if missing:
            problems.append(f"lack {_list_some(missing)}")
        if unexpected:
            problems.append(f"also hold {_list_some(unexpected)}")
        if problems:
            raise UserError(
                f"{self.source} is not the {self.family.architecture} that its {CONFIG} describes.\n"
                f"The weights {'; and '.join(problems)}."
            )

    def _read_part(self, hf_name: str, shape: tuple[int, ...]) -> Tensor:
        part = self._files.read(self._stored_names[hf_name])
        if part.shape != shape:
            raise UserError(f"{self.source}: {hf_name} has shape {tuple(part.shape)}, and {CONFIG} asks for {shape}.")
        if hf_name in self._scale_names:
            return self._dequantize(part, self._scale_names[hf_name])
        if part.dtype not in _FLOAT_DTYPES.values():
            raise UserError(f"{self.source}: {hf_name} is of type {part.dtype}. Use the unquantised model.")
        return part

    def _dequantize(self, weight: Tensor, scale_name: str) -> Tensor:
        """Multiply each block of an FP8 matrix by its scale, and cast to the dtype of the model's other weights."""
        block_shape = fp8_block_shape(self.config_json)
        assert block_shape is not None
        scales = self._files.read(scale_name).float()  # [..., row blocks, column blocks]
        num_blocks = [math.ceil(size / step) for size, step in zip(weight.shape[-2:], block_shape, strict=False)]
        if weight.ndim < 2 or scales.shape != (*weight.shape[:-2], *num_blocks):
            raise UserError(f"{self.source}: the shape of {scale_name} does not fit `weight_block_size` in {CONFIG}.")
        block_of_row = torch.arange(weight.shape[-2]) // block_shape[0]
        block_of_column = torch.arange(weight.shape[-1]) // block_shape[1]
        dtype_name = self.config_json.get("dtype") or self.config_json.get("torch_dtype")
        dtype = _FLOAT_DTYPES.get(str(dtype_name), torch.bfloat16)
        return (weight.float() * scales[..., block_of_row, :][..., block_of_column]).to(dtype)

    def _generation_keys_of_config(self) -> dict[str, Any]:
        """Return the generation settings in config.json, which transformers uses if there is no generation config."""
        from transformers import GenerationConfig

        keys = GenerationConfig().to_dict().keys()
        return {key: value for key, value in self.config_json.items() if key in keys and value is not None}


def read_card_history(repository: Repository) -> tuple[Stage, ...]:
    """Return the training history that an export wrote into the model card, or no stages if it has none."""
    try:
        return _STAGES.validate_python(read_card_metadata(repository).get(CARD_STAGES_KEY, ()))
    except ValidationError:  # anyone may have edited the card
        return ()


def _list_some(names: Collection[str]) -> str:
    text = ", ".join(sorted(names)[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        text += f" and {len(names) - _MAX_NAMES_SHOWN} more"
    return text

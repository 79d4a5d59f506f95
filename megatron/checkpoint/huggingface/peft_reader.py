"""A LoRA adapter of PEFT's as a StoredModel: its base model, with the adapter merged in."""

import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.files import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ADAPTER_WEIGHTS,
    WeightFiles,
    written_earlier,
)
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.huggingface.weights import Link, TensorMap
from megatron.checkpoint.stored import WEIGHTS, View
from megatron.checkpoint.views import VOCAB_TENSORS
from megatron.config.errors import show
from megatron.files import read_json
from megatron.messages import UserError
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.pretrained import from_repository
from megatron.tokenizer.repository import Repository

ADAPTER_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")
BASE_FOLDER = "base"
"""Inside an adapter's folder: the model that Deepy wrote for it to go on."""
TOKEN_ROWS_END = ".token_adapter.trainable_tokens_delta"

# With any of these on, the adapter is no change to the base's matrices.
_VARIANTS = (
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# These leave the base's weights as they are.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# These take a part out of them, which can be worked out again from the base alone.
_RESIDUAL_STARTS = ("pissa", "olora")
_MERGE = "Merge it with PEFT's `merge_and_unload`, and name the result."
# The steps from a module to what PEFT has wrapped in it.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter(?=\.base_layer))(?=\.)")
_STACKED_FACTOR = re.compile(r"(.*\.experts)((?:\.base_layer)?)(\.lora_[AB]\.weight)")


def read_adapter_config(adapter: Repository) -> dict[str, Any]:
    content = read_json(adapter.require(ADAPTER_CONFIG))
    source = f"{adapter.name}/{ADAPTER_CONFIG}"
    wrong = [key for key in _VARIANTS if content.get(key)]
    if content.get("peft_type") != "LORA":
        wrong.append("peft_type")
    if content.get("init_lora_weights", True) not in _PLAIN_STARTS + _RESIDUAL_STARTS:
        wrong.append("init_lora_weights")
    if wrong:
        raise UserError(f"{source}: Deepy cannot merge `{wrong[0]}`: {show(content.get(wrong[0]))}.\n{_MERGE}")
    alphas = content.get("alpha_pattern") or {}
    numbers: list[Any] = [content.get("lora_alpha"), *(alphas.values() if isinstance(alphas, dict) else [None])]
    if any(type(number) not in (int, float) or not abs(number) < 1e30 for number in numbers):
        raise UserError(f"{source}: `lora_alpha` and the values of `alpha_pattern` must be numbers.")
    indices = content.get("trainable_token_indices") or []
    for ids in indices.values() if isinstance(indices, dict) else [indices]:
        if not isinstance(ids, list) or any(type(i) is not int or not 0 <= i < 2**24 for i in ids):
            raise UserError(f"{source}: `trainable_token_indices` must hold lists of token ids.")
    if not isinstance(content.get("base_model_name_or_path"), str) or not content["base_model_name_or_path"]:
        raise UserError(f"{source} does not name its base model. Write that into `base_model_name_or_path`.")
    return content


class _Base(HuggingFaceModel):
    @property
    def _supplied(self) -> set[str]:
        return {"score.weight"}  # a classifier's adapter brings its own

    def usual_spelling(self, name: str) -> str:
        return self._usual_spelling(name)

    def holds_score(self) -> bool:
        return "score.weight" in self._stored_names


class AdaptedModel(View):
    """It may have more tokens than its base, and a head of its own where the base's is tied."""

    stored: _Base

    def __init__(self, adapter: Repository, content: dict[str, Any], base: Repository) -> None:
        self.repository = adapter
        self._content = content
        self._files = WeightFiles(adapter, ADAPTER_FILES)
        has_score = any(name.startswith(f"{ADAPTER_PREFIX}score.") for name in self._files.places)
        model = _Base(base, scores=has_score or content.get("task_type") == "SEQ_CLS")
        super().__init__(model, model.config)
        self.source = adapter.name
        self._names = self._spellings()
        self._embedding = TensorMap(model.family, model.config, model.config_json).link_of["embed.weight"].theirs[0]
        self._head = f"{model.family.modules['head']}.weight"
        changes: dict[str, Any] = {"padded_vocab_size": self._vocabulary_rows()}
        if model.config.ties_head and self._unties_head():
            changes["no_weight_tying"] = True
        if model.config.reward_head:
            changes["reward_pad_token_id"] = self._reward_pad_token_id()
        self.config = model.config.model_copy(update=changes)
        is_stacked = any(re.search(r"\.experts\.(gate_up|down)_proj", name) for name in self._names)
        self._map = TensorMap(model.family, self.config, model.config_json, is_stacked)
        self._check_all_is_used()

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and name in self._map.link_of

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        link = self._map.link_of[name]
        if not any(self._names.keys() & _spellings_of(theirs) for theirs in link.theirs):
            return self._of_base(name, link)
        if self._names.keys() >= set(link.theirs):
            parts = [self._tensor(theirs) for theirs in link.theirs]
        else:
            parts = link.outwards([self._of_base(ours, link) for ours in link.ours])
        return link.inwards(name, (self._adapted(link, *pair) for pair in zip(link.theirs, parts, strict=True)))

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return from_repository(self.repository) or self.stored.tokenizer()

    def _reward_pad_token_id(self) -> int | None:
        """A trainer sets it in the base's config, which an adapter does not keep. Its tokenizer still tells."""
        # Deepy's own adapters are read at the last token, unless their base is a classifier.
        if written_earlier(self.repository.folder):
            return HuggingFaceModel(self.stored.repository).config.reward_pad_token_id
        tokenizer = from_repository(self.repository)
        if tokenizer and "pad_token" in tokenizer.special_tokens:
            return tokenizer.backend.token_to_id(tokenizer.special_tokens["pad_token"])
        return self.stored.config.reward_pad_token_id

    def _spellings(self) -> dict[str, str]:
        """How the adapter's file spells each of its tensors. One on a part that text never reaches is left out."""
        family = self.stored.family
        unused = family.unused and family.unused(self.stored.config_json)
        names: dict[str, str] = {}
        # A module's trained copy wins over its original.
        for spelt in sorted(self._files.places, key=lambda name: ".original_module." not in name):
            name = spelt.removeprefix(ADAPTER_PREFIX)
            if unused and re.match(unused, name):
                continue
            if stacked := _STACKED_FACTOR.fullmatch(name):
                name = (
                    f"{stacked[1]}.{self._stacked_parameter(is_inner=bool(stacked[2]), experts=stacked[1])}{stacked[3]}"
                )
            name = _WRAPPERS.sub("", name).replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
            names[self.stored.usual_spelling(name)] = spelt
        return names

    def _stacked_parameter(self, is_inner: bool, experts: str) -> str:
        """PEFT wraps the experts once for each parameter, `gate_up_proj` innermost, and stores no parameter's name."""
        if is_inner:
            return "gate_up_proj"
        if f"{ADAPTER_PREFIX}{experts}.base_layer.lora_A.weight" in self._files.places:
            return "down_proj"
        targets = self._content.get("target_parameters")
        whole = f".{experts}.gate_up_proj"
        is_first = isinstance(targets, list) and any(whole.endswith(f".{target}") for target in targets)
        return "gate_up_proj" if is_first else "down_proj"

    def _vocabulary_rows(self) -> int:
        """PEFT stores the embedding whole once it has been resized."""
        for name in (self._embedding, self._head):
            if name in self._names and (matrix := self._tensor(name)).dim() == 2:
                return len(matrix)
        ids = [i for name in (self._embedding, self._head) for i in self._token_ids(name)]
        return max([self.stored.config.vocab_rows, *(i + 1 for i in ids)])

    def _unties_head(self) -> bool:
        """PEFT's factors and saved copies belong to one of a tied matrix's two uses, unless it is told otherwise."""
        if self._content.get("ensure_weight_tying"):
            return False
        pair = (self._embedding, self._head)
        if any(self._factors_of(name) for name in pair):
            return True
        head_ids = self._token_ids(self._head)
        if head_ids and head_ids != self._token_ids(self._embedding):
            return True
        whole = [name for name in pair if name in self._names]
        if len(whole) == 2:
            return not torch.equal(self._tensor(self._embedding), self._tensor(self._head))
        return bool(whole) and self._is_saved_copy(whole[0])

    def _is_saved_copy(self, theirs: str) -> bool:
        module = self._module_in_memory(theirs)
        saved = self._content.get("modules_to_save")
        return isinstance(saved, list) and any(module.endswith(str(name)) for name in saved)

    def _check_all_is_used(self) -> None:
        tensors = [theirs for link in self._map.links for theirs in link.theirs]
        if self.config.ties_head:
            tensors.append(self._head)
        known = set(tensors)
        for theirs in tensors:
            module = theirs.removesuffix(".weight")
            if factors := self._factors_of(theirs):
                known.update([*factors, f"{module}.lora_magnitude_vector"])
            if theirs in (self._embedding, self._head):
                known.add(module + TOKEN_ROWS_END)
        if strange := sorted(self._names.keys() - known):
            raise UserError(
                f"{self.source} holds {self._names[strange[0]]}, which Deepy cannot merge into {self.stored.source}.\n"
                f"{_MERGE}"
            )

    def _of_base(self, name: str, link: Link) -> Tensor:
        if name == "score.weight" and not self.stored.holds_score():
            raise UserError(f"{self.source} is a classifier's adapter, and neither it nor its base holds score.weight.")
        if name == "head.weight" and self.stored.config.ties_head:
            name = "embed.weight"
        tensor = self.stored.read(name)
        if name not in VOCAB_TENSORS or len(tensor) == self.config.vocab_rows:
            return tensor
        # As `resize_token_embeddings` does, but for its noise.
        resized = tensor.float().mean(0).to(tensor.dtype).expand(self.config.vocab_rows, *tensor.shape[1:]).clone()
        resized[: len(tensor)] = tensor[: len(resized)]
        return resized

    def _adapted(self, link: Link, theirs: str, part: Tensor) -> Tensor:
        if theirs in self._names:
            part = self._tensor(theirs)
        if part.shape != link.shapes[theirs]:
            raise self._misfit(theirs)
        if self._factors_of(theirs):
            # PEFT's factors make a matrix of [out, in].
            is_turned = link.transposed or theirs == self._embedding
            part = self._merged(theirs, part.float().T).T if is_turned else self._merged(theirs, part.float())
        if ids := self._token_ids(theirs):
            rows = self._tensor(theirs.removesuffix(".weight") + TOKEN_ROWS_END)
            if rows.shape != (len(ids), part.shape[1]) or max(ids) >= len(part):
                raise self._misfit(theirs)
            part = part.float().index_copy(0, torch.tensor(ids), rows.float())
        return part

    def _merged(self, theirs: str, weight: Tensor) -> Tensor:
        """`weight` is [out, in], or [experts, out, in]."""
        names = self._factors_of(theirs)
        a, b = (self._tensor(name).float() for name in names)
        experts = len(weight) if weight.dim() == 3 else 1
        outputs, inputs = weight.shape[-2:]
        if a.dim() != 2 or not len(a) or len(a) % experts or a.shape[1] != inputs or b.shape != (outputs, len(a)):
            raise self._misfit(theirs)
        rank = len(a) // experts
        scale = self._alpha(theirs, names[0]) / (rank**0.5 if self._content.get("use_rslora") else rank)
        if weight.dim() == 3:
            a = a.view(experts, rank, inputs)
            b = b.view(outputs, rank, experts).permute(2, 0, 1)
        elif theirs != self._embedding:
            weight = _residual(weight, self._content.get("init_lora_weights"), rank, scale)
        weight = weight + scale * b @ a
        # DoRA: the factors give each output's direction, and this its length.
        if (magnitude := f"{theirs.removesuffix('.weight')}.lora_magnitude_vector") in self._names:
            lengths = self._tensor(magnitude).float()
            if lengths.shape != (outputs,):
                raise self._misfit(theirs)
            weight = weight * (lengths / weight.norm(dim=-1)).unsqueeze(-1)
        return weight

    def _alpha(self, theirs: str, factor: str) -> float:
        """A pattern is for a module's name, or for a parameter's where that is what PEFT was aimed at."""
        module = self._module_in_memory(factor)
        names = [module, f"{module}.weight"] if theirs.endswith(".weight") else [f"{module}.{theirs.split('.')[-1]}"]
        if not self._content.get("target_parameters"):
            names = names[:1]
        for key, alpha in (self._content.get("alpha_pattern") or {}).items():
            try:
                if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in names):
                    return alpha
            except re.error as error:
                raise UserError(f"{self.source}: a key of `alpha_pattern` is not a pattern: {error}.") from None
        return self._content["lora_alpha"]

    def _factors_of(self, theirs: str) -> tuple[str, ...]:
        module = theirs.removesuffix(".weight")
        for first, second in (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")):
            if self._names.keys() >= set(pair := (f"{module}.{first}", f"{module}.{second}")):
                return pair
        return ()

    def _token_ids(self, theirs: str) -> list[int]:
        """Those of a matrix's rows that the adapter replaces."""
        if (name := theirs.removesuffix(".weight") + TOKEN_ROWS_END) not in self._names:
            return []
        indices = self._content.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            module = self._module_in_memory(name)
            # A tied head follows the embedding without being named.
            fitting = [ids for key, ids in indices.items() if module.endswith(key)] or list(indices.values())
            indices = fitting[0]
        if not indices:
            raise UserError(f"{self.source} holds {self._names[name]}, and no `trainable_token_indices` for it.")
        return indices

    def _module_in_memory(self, name: str) -> str:
        """The name that PEFT's settings are matched against."""
        spelt = _WRAPPERS.sub("", self._names[name].removeprefix(ADAPTER_PREFIX))
        return re.sub(r"\.(lora_.*|token_adapter\..*|weight)$", "", spelt)

    def _tensor(self, name: str) -> Tensor:
        return self._files.read(self._names[name])

    def _misfit(self, theirs: str) -> UserError:
        return UserError(f"{self.source} does not fit {self.stored.source}: {theirs} has another shape there.")


def _spellings_of(theirs: str) -> set[str]:
    """An adapter that changes a tensor holds one of these."""
    module = theirs.removesuffix(".weight")
    return {theirs, f"{module}.lora_A.weight", f"{module}.lora_embedding_A", module + TOKEN_ROWS_END}


def _residual(weight: Tensor, start: object, rank: int, scale: float) -> Tensor:
    """What PiSSA and OLoRA leave of a matrix when they make their first factors from it."""
    if start == "pissa":
        left, values, right = torch.linalg.svd(weight, full_matrices=False)
        return weight - left[:, :rank] * values[:rank] @ right[:rank]
    if start == "olora":
        orthogonal, triangular = torch.linalg.qr(weight)
        return weight - scale * orthogonal[:, :rank] @ triangular[:rank]
    return weight

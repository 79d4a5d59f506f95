"""A LoRA adapter of PEFT's as a StoredModel: its base model, with the adapter merged in."""

import re
from functools import cached_property
from typing import Any

from torch import Tensor

from megatron.checkpoint.huggingface.files import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, WeightFiles
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.config.report import show
from megatron.files import read_json
from megatron.messages import UserError
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.pretrained import from_repository
from megatron.tokenizer.repository import Repository

# With any of these on, the adapter is more than a product of two matrices.
_VARIANTS = ("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters")
# The others change the base model's weights as they start, and the adapter then belongs on those.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_adapter_config(adapter: Repository) -> dict[str, Any]:
    content, source = read_json(adapter.require(ADAPTER_CONFIG)), f"{adapter.name}/{ADAPTER_CONFIG}"
    wrong = [key for key in _VARIANTS if content.get(key)]
    wrong += ["peft_type"] * (content.get("peft_type") != "LORA")
    wrong += ["init_lora_weights"] * (content.get("init_lora_weights", True) not in _PLAIN_STARTS)
    if wrong:
        raise UserError(
            f"{source}: Deepy reads only plain LoRA, and this has `{wrong[0]}`: {show(content.get(wrong[0]))}.\n"
            "Merge it with PEFT's `merge_and_unload`, and name the result."
        )
    alphas = content.get("alpha_pattern") or {}
    numbers = [content.get("lora_alpha"), *(alphas.values() if isinstance(alphas, dict) else [None])]
    if any(type(number) not in (int, float) for number in numbers):
        raise UserError(f"{source}: `lora_alpha` and the values of `alpha_pattern` must be numbers.")
    if not isinstance(content.get("base_model_name_or_path"), str) or not content["base_model_name_or_path"]:
        raise UserError(f"{source} does not name its base model. Write that into `base_model_name_or_path`.")
    return content


class AdaptedModel(HuggingFaceModel):
    def __init__(self, adapter: Repository, content: dict[str, Any], base: Repository) -> None:
        super().__init__(base, scores=content.get("task_type") == "SEQ_CLS")
        self.source, self._adapter, self._content = adapter.name, adapter, content

    def _read_part(self, theirs: str, shape: tuple[int, ...]) -> Tensor:
        names, module = self._adapter_names, theirs.removesuffix(".weight")
        # PEFT stores whole the modules that it was told to save, and a classifier's score.
        part = self._adapter_files.read(names[theirs]) if theirs in names else super()._read_part(theirs, shape)
        if factors := [self._adapter_files.read(names[n]).float() for n in _factor_names(module) if n in names]:
            a, b = factors
            rank = len(a) ** 0.5 if self._content.get("use_rslora") else len(a)
            change = b @ a * (self._alpha(names[_factor_names(module)[0]]) / rank)
            change = change.T if self.family.transposed and module != self.family.modules["head"] else change
            part = part.float() + change if change.shape == part.shape else change
        if part.shape != shape:
            raise UserError(f"{self.source} does not fit {self.repository.name}: {theirs} has another shape there.")
        return part

    def _alpha(self, stored_name: str) -> float:
        module = stored_name.removeprefix(ADAPTER_PREFIX).removesuffix(".lora_A.weight")
        try:
            own = (
                n
                for key, n in (self._content.get("alpha_pattern") or {}).items()
                if re.fullmatch(rf"(.*\.)?({key})", module)
            )
            return next(own, self._content["lora_alpha"])
        except re.error as error:
            raise UserError(f"{self.source}: a key of `alpha_pattern` is not a pattern: {error}.") from None

    @cached_property
    def _adapter_files(self) -> WeightFiles:
        return WeightFiles(self._adapter, (ADAPTER_WEIGHTS, "adapter_model.bin"))

    @cached_property
    def _adapter_names(self) -> dict[str, str]:
        """How the adapter's file spells each of its tensors."""
        plain = {
            name: name.removeprefix(ADAPTER_PREFIX).replace(".base_layer.", ".") for name in self._adapter_files.places
        }
        names = {self._usual_spelling(name): stored for stored, name in plain.items()}
        known = {theirs for link in self._map.links for theirs in link.shapes}
        pairs = (_factor_names(name.removesuffix(".weight")) for name in list(known))
        known.update(name for pair in pairs if names.keys() >= set(pair) for name in pair)
        if self.config.ties_head:  # PEFT changes a tied matrix for one of its two uses
            known = {name for name in known if name not in self._map.link_of["embed.weight"].shapes}
        if strange := sorted(names.keys() - known):
            raise UserError(
                f"{self.source} holds {names[strange[0]]}, which Deepy cannot merge into {self.repository.name}.\n"
                "Merge it with PEFT's `merge_and_unload`, and name the result."
            )
        return names

    @property
    def _supplied(self) -> set[str]:
        return set(self._adapter_names)

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return from_repository(self._adapter) or from_repository(self.repository)


def _factor_names(module: str) -> tuple[str, str]:
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"

"""Export of a run's LoRA adapters alone, in PEFT's format.

An adapter needs a base model. That is the run's origin if the frozen weights are still the origin's. Otherwise they are
exported too, into the subfolder `base/`.

A run can train three kinds of thing, and each has its form in PEFT:

- LoRA factors, rearranged from Deepy's matrices into the family's;
- whole weights, such as norms or a reward head, as `modules_to_save`;
- the embedding and head rows of a few tokens, as LoRA factors if possible and otherwise as `trainable_token_indices`.

vLLM and llama.cpp read only LoRA factors.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from megatron.checkpoint.huggingface.card import write_card
from megatron.checkpoint.huggingface.config import origin_family, read_origin_config, write_config
from megatron.checkpoint.huggingface.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    FILE_LIST_KEY,
    previous_output,
    staged_output,
    validate_no_foreign_files,
)
from megatron.checkpoint.huggingface.peft_reader import ADAPTER_PREFIX, BASE_FOLDER, TOKEN_ROWS_SUFFIX
from megatron.checkpoint.huggingface.portability import SCALED_QUERIES, Fit, usable_fits
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.huggingface.weights import FittedWeights, Link, TensorMap
from megatron.checkpoint.huggingface.writer import (
    ExportOptions,
    base_keeps_rewards,
    build_metadata,
    checked_cast,
    export_model,
    with_padding_token,
)
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.stored import VOCAB_TENSORS, StoredModel, View, tensor_specs
from megatron.checkpoint.views import merge_adapters, read_lora_factors
from megatron.config.architecture import architecture_differences
from megatron.config.schema.model import TOKEN_ROWS, ModelConfig
from megatron.files import read_json
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.model.lora import LoRAAdapter, find_adapters
from megatron.tokenizer.base import Tokenizer, write_json
from megatron.tokenizer.build import new_ids
from megatron.tokenizer.repository import Repository

_MERGE_HINT = "Leave out --adapter to export the merged model."
# The differences from its base's architecture that an adapter can hold itself.
_ADAPTABLE_KEYS = {"reward_head", "padded_vocab_size"}


@dataclass(frozen=True)
class _AdapterBase:
    """The model that an adapter is loaded onto."""

    name: str
    revision: str | None
    vocab_rows: int
    added_ids: frozenset[int] = frozenset()
    """The run's tokens that the base lacks."""
    is_multimodal: bool = False
    """If so, the language model is a submodule, and its tensors have longer names."""


class _LoraFactors(NamedTuple):
    module: str
    """The name in `transformers`."""
    a: Tensor
    """[rank, in]"""
    b: Tensor
    """[out, rank]"""


def export_adapter(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> str:
    """Write the run's adapter to `folder`, with a base model if it needs one. Return a summary for the user."""
    config = stored.config
    if not config.lora_rank:
        raise UserError(f"{stored.source} has no adapters. Only a run with `lora_rank` keeps them apart. {_MERGE_HINT}")
    metadata = build_metadata(stored, tokenizer, options.pad_token_id)
    origin = metadata.origin
    fit = _choose_fit(stored, origin, options)

    base = None
    if origin and origin_family(origin) is fit.family:
        base = _origin_as_base(stored, origin)
    if config.reward_head and origin and not base_keeps_rewards(stored, tokenizer, origin):
        base = None
    writes_base = base is None
    adapter_tokenizer = tokenizer
    if base is None:
        base = _AdapterBase(str(folder.resolve() / BASE_FOLDER), revision=None, vocab_rows=config.vocab_rows)
        if config.reward_head:
            # The exported base may get a new padding token, which the adapter's tokenizer then needs too.
            padded, adapter_tokenizer = with_padding_token(
                stored, tokenizer, options.pad_token_id, options.save_tokenizer
            )
            metadata = build_metadata(padded, adapter_tokenizer, options.pad_token_id)
    else:
        _validate_base_is_kept(base, folder)

    adapter = _PeftAdapter(stored, fit, origin, base)
    dtype = options.dtype or torch.float32
    tensors = {}
    for name, tensor in adapter.tensors.items():
        tensors[ADAPTER_PREFIX + name] = checked_cast(name, tensor, dtype).contiguous()

    with staged_output(folder) as staging:
        write_json(staging / ADAPTER_CONFIG, adapter.settings)
        if adapter_tokenizer is not None and options.save_tokenizer:
            metadata.write_tokenizer(staging, adapter_tokenizer)
        files = sorted([ADAPTER_WEIGHTS, *(path.name for path in staging.iterdir())])
        if writes_base:
            files.append(BASE_FOLDER)
        validate_no_foreign_files(folder, files)
        save_file(tensors, staging / ADAPTER_WEIGHTS, {"format": "pt", FILE_LIST_KEY: json.dumps(files)})
        # safetensors writes through a private temporary file, which a server's user could not read.
        (staging / ADAPTER_WEIGHTS).chmod((staging / ADAPTER_CONFIG).stat().st_mode)
        if writes_base:
            _write_base(stored, tokenizer, staging / BASE_FOLDER, replace(options, family=fit.family))

    summary = f"a LoRA adapter of {sum(map(Tensor.numel, tensors.values())):,} parameters for {base.name}"
    if writes_base:
        summary += ", which holds the run's frozen weights"
    if adapter.settings.keys() & {"modules_to_save", "trainable_token_indices"} and not config.reward_head:
        summary += ".\nIt holds trained weights besides, which only PEFT reads. For vLLM or llama.cpp, omit --adapter"
    return summary


def _choose_fit(stored: StoredModel, origin: Origin | None, options: ExportOptions) -> Fit:
    """Return the best fit. Refuse one that changes the QKV matrix, since the factors would then not match it."""
    fit = usable_fits(stored.config.without_adapters(), stored.source, options.family, origin_family(origin))[0]
    architecture = fit.family.architecture
    if "num_kv_heads" in architecture_differences(fit.config, stored.config):
        raise UserError(f"{architecture} has no grouped queries, so the adapters do not fit it. {_MERGE_HINT}")
    if SCALED_QUERIES in fit.additions:
        raise UserError(f"{architecture} has no `attention_scale`, so the adapters do not fit it. {_MERGE_HINT}")
    return fit


# The base model


def _origin_as_base(stored: StoredModel, origin: Origin) -> _AdapterBase | None:
    """Return the run's origin as a base, or None if training has changed it in a way that the adapter cannot hold."""
    origin_config = read_origin_config(origin)
    if not _has_same_architecture(origin_config, stored):
        return None
    load = stored.settings.get("load")
    loaded_directly = bool(load) and Path(origin.name) == Path(str(load))
    if load and not loaded_directly and stored.settings.get("finetune"):
        return None  # the run started from another run

    tokenizer = stored.tokenizer()
    added_ids: set[int] = set()
    if tokenizer:
        added_ids.update(range(origin_config.vocab_rows, min(tokenizer.vocab_size, stored.config.vocab_rows)))
    # Bias-based load balancing updates a router's bias, although that counts as frozen.
    is_known_unchanged = loaded_directly and not stored.config.moe_bias_update_rate
    name = origin.repository_name
    try:
        if origin.commit:
            repository = Repository(f"{name}@{origin.commit}", on_hub=True)
        else:
            repository = Repository(name)
        model = HuggingFaceModel(repository)
        if tokenizer and (base_tokenizer := model.tokenizer()):
            added_ids.update(new_ids(base_tokenizer, tokenizer))
        # A commit on the hub cannot have changed, so its weights need not be downloaded. A folder can have.
        needs_comparison = not (is_known_unchanged and origin.commit)
        if needs_comparison and not _has_same_frozen_weights(model, stored, added_ids):
            return None
        is_multimodal = "text_config" in read_json(repository.require(CONFIG))
    except UserError:  # the origin is on another machine
        if not is_known_unchanged:
            return None
        is_multimodal = not origin.config.get("architectures")  # only a multimodal model's outer config has this key
    return _AdapterBase(name, origin.commit, origin_config.vocab_rows, frozenset(added_ids), is_multimodal)


def _has_same_architecture(base_config: ModelConfig, stored: StoredModel) -> bool:
    return architecture_differences(base_config, stored.config.without_adapters()).keys() <= _ADAPTABLE_KEYS


def _has_same_frozen_weights(base: HuggingFaceModel, stored: StoredModel, added_ids: set[int]) -> bool:
    if not _has_same_architecture(base.config, stored):
        return False
    for name, spec in tensor_specs(stored.config).items():
        if spec.trainable or ".adapter." in name or name == "score.weight":
            continue
        frozen = stored.read(name)
        original = base.read(name)
        if name in VOCAB_TENSORS:
            common_ids = [i for i in range(min(len(original), len(frozen))) if i not in added_ids]
            frozen = frozen[common_ids]
            original = original[common_ids]
        # A run holds its frozen weights rounded to the precision that it computes in.
        precisions = (torch.bfloat16, torch.float16, torch.float32)
        if not any(torch.equal(frozen, original.to(dtype).float()) for dtype in precisions):
            return False
    return True


def _validate_base_is_kept(base: _AdapterBase, folder: Path) -> None:
    """Refuse an export that would replace its own base model."""
    replaced = [folder, *(folder / name for name in previous_output(folder))]
    if Path(base.name).resolve() in map(Path.resolve, replaced):
        raise UserError(f"{folder} holds the model that this adapter belongs on. Choose another --output_dir.")


def _write_base(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> None:
    """Export the run's frozen weights, with a model card that carries their licence and history."""
    frozen = View(stored, stored.config.without_adapters())
    export_model(frozen, tokenizer, folder, options)
    # This run did not train these weights, so the card leaves it out.
    frozen.settings = {}
    frozen.progress = None
    write_card(frozen, folder, adapter=False)


# The adapter


class _PeftAdapter:
    """Builds the content of PEFT's two files: `tensors`, and the `settings` of adapter_config.json."""

    def __init__(self, stored: StoredModel, fit: Fit, origin: Origin | None, base: _AdapterBase) -> None:
        config = stored.config
        self._stored = stored
        self._family = fit.family
        self._base = base
        self._model = LanguageModel(config)
        self._merged = FittedWeights(merge_adapters(stored), fit)
        if origin:
            content = origin.config
        else:
            content = write_config(fit.family, fit.config)
        self._map = TensorMap(fit.family, fit.config, content)
        self._token_ids = sorted({*base.added_ids, *(config.trainable_token_ids or ())})
        # `transformers` loads Qwen3.5 with or without its vision tower, depending on the class, and names differ.
        self._has_two_name_forms = base.is_multimodal and fit.family.model_type.startswith("qwen")

        self.tensors: dict[str, Tensor] = {}
        self.settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if config.reward_head else "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "lora_dropout": config.lora_dropout,
            "fan_in_fan_out": fit.family.transposed,
        }
        whole_modules = self._find_whole_modules()
        self._add_whole_modules(whole_modules)
        self._add_lora_factors(whole_modules)
        if not self._token_ids:
            return
        # Factors are preferred for token rows, because vLLM and llama.cpp read them too. But they can change only rows
        # that the base has, and only one use of a tied matrix.
        needs_rows = base.added_ids or config.ties_head or whole_modules or len(self._token_ids) > self.settings["r"]
        if needs_rows:
            self._add_token_rows(whole_modules)
        else:
            self._add_token_factors()

    def _find_whole_modules(self) -> set[str]:
        """Return the family's modules in which a weight was trained directly. PEFT stores such modules whole."""
        config = self._stored.config
        names = [name for name in self._model.trainable_specs() if ".adapter." not in name]
        if config.reward_head:
            names.append("score.weight")  # the base has none, so it is needed even if it stayed frozen
        elif self._base.added_ids and config.use_bias_in_head:
            names.append("head.bias")  # PEFT's token rows have no bias
        modules = set()
        for name in names:
            for hf_name in self._map.link_of[name].hf_names:
                module, _, parameter = hf_name.rpartition(".")
                if parameter not in ("weight", "bias") or ".experts." in name or ".router." in name:
                    raise UserError(
                        f"{self._stored.source} also trained {name}, which an adapter cannot hold. {_MERGE_HINT}"
                    )
                modules.add(module)
        return modules

    def _add_whole_modules(self, modules: set[str]) -> None:
        # The size to which PEFT resizes the base for the adapter's tokenizer.
        vocab_rows = max(self._base.vocab_rows, max(self._base.added_ids, default=-1) + 1)
        saved = {}
        for link in self._map.links:
            if modules.isdisjoint(map(_parent_module, link.hf_names)):
                continue
            parts = link.to_hf([self._merged.read(name, spec) for name, spec in link.specs.items()])
            has_token_rows = not link.specs.keys().isdisjoint(VOCAB_TENSORS)
            for hf_name, part in zip(link.hf_names, parts, strict=True):
                if _parent_module(hf_name) in modules:
                    saved[hf_name] = part[:vocab_rows] if has_token_rows else part
        if not saved:
            return
        # PEFT's copy of the embedding is no longer tied to the head, so the head needs a copy too.
        if self._map.embedding_weight in saved and self._stored.config.ties_head:
            saved[self._family.head_weight] = saved[self._map.embedding_weight].clone()
        for hf_name, tensor in saved.items():
            self._add_tensor(hf_name, tensor)
        self.settings["modules_to_save"] = sorted({self._target_name(_parent_module(name)) for name in saved})

    def _add_lora_factors(self, whole_modules: set[str]) -> None:
        adapters = find_adapters(self._model)
        all_factors = []
        for link in self._map.links:
            for factors in _convert_factors(link, self._stored, adapters):
                if factors.module not in whole_modules:
                    all_factors.append(factors)
        modules = [factors.module for factors in all_factors]
        if not modules:
            raise UserError(f"{self._stored.source} has trained in full each matrix that has an adapter. {_MERGE_HINT}")
        if self._family.model_type == "mamba" and any(module.endswith("out_proj") for module in modules):
            raise UserError(
                f"PEFT has no adapter for Mamba's `out`. Train with `lora_targets: [up, gate]`. {_MERGE_HINT}"
            )

        # The rank of a fused matrix is the sum of its parts' ranks. All other factors are zero-padded to the largest
        # rank, because llama.cpp and vLLM read neither `rank_pattern` nor `alpha_pattern`.
        rank = max(len(factors.a) for factors in all_factors)
        for module, a, b in all_factors:
            padding = rank - len(a)
            self._add_tensor(f"{module}.lora_A.weight", F.pad(a, (0, 0, 0, padding)))
            self._add_tensor(f"{module}.lora_B.weight", F.pad(b, (0, padding)))
        self.settings["target_modules"] = [self._target_name(module) for module in modules]
        self.settings["r"] = rank
        self.settings["lora_alpha"] = self._stored.config.lora_scale * rank  # PEFT's scale is alpha / r

    def _add_token_factors(self) -> None:
        """Express the tokens' offsets as LoRA: one factor is a one-hot row for each token, the other its offset."""
        rank = self.settings["r"]
        one_hot = torch.zeros(rank, self._base.vocab_rows)
        one_hot[range(len(self._token_ids)), self._token_ids] = 1
        for matrix in ("embed", "head"):
            module = _parent_module(self._map.link_of[f"{matrix}.weight"].hf_names[0])
            offsets = self._stored.read(matrix + TOKEN_ROWS) / self._stored.config.lora_scale
            offsets = F.pad(offsets, (0, 0, 0, rank - len(offsets)))  # [tokens, hidden] -> [rank, hidden]
            if matrix == "embed":
                self._add_tensor(f"{module}.lora_embedding_A", one_hot)
                self._add_tensor(f"{module}.lora_embedding_B", offsets.T)
            else:
                self._add_tensor(f"{module}.lora_A.weight", offsets)
                self._add_tensor(f"{module}.lora_B.weight", one_hot.T)
            self.settings["target_modules"].append(self._target_name(module))

    def _add_token_rows(self, whole_modules: set[str]) -> None:
        """Store the tokens' final rows. They replace the base's, so the rows of a resized base do not matter."""
        for name in ("embed.weight", "head.weight"):
            link = self._map.link_of.get(name)
            if link is None:
                continue
            module = _parent_module(link.hf_names[0])
            if module in whole_modules:
                continue
            self._add_tensor(module + TOKEN_ROWS_SUFFIX, self._merged.read(name, link.specs[name])[self._token_ids])
            self.settings.setdefault("trainable_token_indices", {})[self._target_name(module)] = self._token_ids

    def _add_tensor(self, hf_name: str, tensor: Tensor) -> None:
        runtime_name = self._runtime_name(hf_name)
        self.tensors[runtime_name] = tensor
        if self._has_two_name_forms and runtime_name != hf_name:
            self.tensors[hf_name] = tensor.clone()  # PEFT ignores the names of whichever form is not loaded

    def _runtime_name(self, hf_name: str) -> str:
        """Return the name that `transformers` uses in memory, which is not always the one in its files."""
        head = self._family.modules["head"]
        prefix = self._family.base_prefix
        if hf_name.startswith(f"{head}."):
            return "lm_head" + hf_name.removeprefix(head)
        if self._base.is_multimodal and hf_name.startswith(prefix):
            return f"{prefix}language_model.{hf_name.removeprefix(prefix)}"
        return hf_name

    def _target_name(self, module: str) -> str:
        """Return the module's name for adapter_config.json, where PEFT matches it against the ends of names.

        A short name matches both forms of Qwen3.5. Gemma needs the full name, or its vision tower would match too.
        """
        name = self._runtime_name(f"{module}.").removesuffix(".")
        if self._has_two_name_forms:
            return name.rpartition("language_model.")[2]
        return name


def _parent_module(hf_name: str) -> str:
    return hf_name.rpartition(".")[0]


def _convert_factors(link: Link, stored: StoredModel, adapters: dict[str, LoRAAdapter]) -> Iterator[_LoraFactors]:
    """Yield LoRA factors for each of the link's Hugging Face matrices that has adapted rows.

    The link's matrices, stacked, have the update block_diag(B_1, ..., B_n) @ cat(A_1, ..., A_n). A Hugging Face matrix
    is a selection of those rows, so its B is the same selection from the block-diagonal matrix. Ranks that cannot
    affect the selected rows are then dropped. A mask of the structure of B finds those, whatever its values.
    """
    if adapters.keys().isdisjoint(link.specs):
        return
    a_parts = []
    b_parts = []
    mask_parts = []
    for name, spec in link.specs.items():
        adapter = adapters.get(name)
        if adapter is None:  # factors of rank 0
            a = torch.empty(0, spec.shape[1])
            b = torch.empty(spec.shape[0], 0)
            mask = b
        else:
            a, b = read_lora_factors(stored, adapter)
            _, mask = adapter.factors({key: torch.ones(part.shape) for key, part in adapter.shard_specs.items()})
        a_parts.append(a)
        b_parts.append(b)
        mask_parts.append(mask)

    def select_rows(parts: list[Tensor]) -> list[Tensor]:
        """Return one [out, total rank] matrix for each Hugging Face matrix."""
        selected = link.to_hf(torch.block_diag(*parts).split([len(part) for part in parts]))
        if link.transposed:
            return [part.T for part in selected]
        return selected

    stacked_a = torch.cat(a_parts)  # [total rank, in]
    for hf_name, b, mask in zip(link.hf_names, select_rows(b_parts), select_rows(mask_parts), strict=True):
        is_used = mask.any(0)  # [total rank]
        if is_used.any():
            yield _LoraFactors(hf_name.removesuffix(".weight"), stacked_a[is_used], b[:, is_used])

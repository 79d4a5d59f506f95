"""Finds the Hugging Face model that a run's adapters belong on, if there is one.

Writes a run's adapters alone, as PEFT loads them.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from megatron.checkpoint.huggingface.card import write_card
from megatron.checkpoint.huggingface.config import read_config, write_config
from megatron.checkpoint.huggingface.families import FAMILIES
from megatron.checkpoint.huggingface.files import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ADAPTER_WEIGHTS,
    CONFIG,
    FILE_LIST,
    check_room,
    staged,
    written_earlier,
)
from megatron.checkpoint.huggingface.metadata import Description, base_keeps_rewards, with_padding_token
from megatron.checkpoint.huggingface.peft_reader import BASE_FOLDER, TOKEN_ROWS_END
from megatron.checkpoint.huggingface.portability import SCALED_QUERIES, Fit, usable_fits
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.huggingface.weights import FittedWeights, Link, TensorMap
from megatron.checkpoint.huggingface.writer import ExportOptions, cast, export_model
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.stored import StoredModel, View, tensor_specs
from megatron.checkpoint.views import VOCAB_TENSORS, merge_adapters, read_factors
from megatron.config.architecture import architecture_differences
from megatron.config.schema.model import TOKEN_ROWS
from megatron.files import read_json
from megatron.messages import UserError
from megatron.model import LanguageModel
from megatron.model.lora import LoRAAdapter, find_adapters
from megatron.tokenizer.additions import new_ids
from megatron.tokenizer.base import Tokenizer, write_json
from megatron.tokenizer.repository import Repository

# An adapter can hold these changes itself.
_CARRIED = {"reward_head", "padded_vocab_size"}


@dataclass(frozen=True)
class Base:
    name: str
    revision: str | None
    rows: int
    """Of its embedding."""
    added_ids: frozenset[int] = frozenset()
    """The run's tokens that it lacks."""
    sees_images: bool = False
    """Its language model is then one part of it, and has longer names."""


def base_of(stored: StoredModel, origin: Origin | None) -> Base | None:
    """The run's origin, unless training has changed that since in a way that the adapters do not hold."""
    if origin is None:
        return None
    config = read_config(origin.config, origin.name)[1]
    if architecture_differences(config, stored.config.without_adapters()).keys() - _CARRIED:
        return None
    load = stored.settings.get("load")
    loaded_directly = bool(load) and Path(origin.name) == Path(str(load))
    if load and not loaded_directly and stored.settings.get("finetune"):
        return None

    name = origin.name.partition("@")[0] if origin.commit else origin.name
    tokenizer = stored.tokenizer()
    ids_with_rows = min(tokenizer.vocab_size, stored.config.vocab_rows) if tokenizer else 0
    added = set(range(config.vocab_rows, ids_with_rows))
    # The balancer moves a router's bias, although that counts as frozen.
    surely_unchanged = loaded_directly and not stored.config.moe_bias_update_rate
    try:
        files = Repository(f"{name}@{origin.commit}", on_hub=True) if origin.commit else Repository(name)
        model = HuggingFaceModel(files)
        if tokenizer and (own := model.tokenizer()):
            added.update(new_ids(own, tokenizer))
        # A commit cannot have changed, and its weights need not be fetched. A folder can have.
        if not (surely_unchanged and origin.commit) and not _has_frozen_weights(model, stored, added):
            return None
        sees_images = "text_config" in read_json(files.require(CONFIG))
    except UserError:  # it is on another machine
        if not surely_unchanged:
            return None
        sees_images = not origin.config.get("architectures")  # only the outer config has them
    return Base(name, origin.commit, config.vocab_rows, frozenset(added), sees_images)


def _has_frozen_weights(model: HuggingFaceModel, stored: StoredModel, added: set[int]) -> bool:
    if architecture_differences(model.config, stored.config.without_adapters()).keys() - _CARRIED:
        return False
    for name, spec in tensor_specs(stored.config).items():
        if spec.trainable or ".adapter." in name or name == "score.weight":
            continue
        ours = stored.read(name)
        theirs = model.read(name)
        if name in VOCAB_TENSORS:
            kept = [i for i in range(min(len(theirs), len(ours))) if i not in added]
            ours = ours[kept]
            theirs = theirs[kept]
        if not _is_rounding_of(ours, theirs):
            return False
    return True


def _is_rounding_of(ours: Tensor, theirs: Tensor) -> bool:
    """A run holds its frozen weights in the precision that it computes in."""
    return any(torch.equal(ours, theirs.to(dtype).float()) for dtype in (torch.bfloat16, torch.float16, torch.float32))


_MERGE = "Leave out --adapter to export the merged model."


def export_adapter(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> str:
    """Returns a few words on what was written."""
    config = stored.config
    own_tokenizer = tokenizer
    if not config.lora_rank:
        raise UserError(f"{stored.source} has no adapters. Only a run with `lora_rank` keeps them apart. {_MERGE}")
    description = Description.of(stored, tokenizer, options.pad_token_id)
    origin = description.origin
    fit = _fit(stored, origin, options)
    found = base_of(stored, origin) if origin and origin.config["model_type"] == fit.family.model_type else None
    if config.reward_head and origin and not base_keeps_rewards(stored, tokenizer, origin):
        found = None
    if config.reward_head and found is None:
        padded, tokenizer = with_padding_token(stored, tokenizer, options.pad_token_id, options.save_tokenizer)
        description = Description.of(padded, tokenizer, options.pad_token_id)
    base = found or Base(str(folder.resolve() / BASE_FOLDER), None, config.vocab_rows)
    replaced = [folder, *(folder / name for name in written_earlier(folder))]
    if found and Path(found.name).resolve() in map(Path.resolve, replaced):
        raise UserError(f"{folder} holds the model that this adapter belongs on. Choose another --output_dir.")
    adapter = _PeftAdapter(stored, fit, origin, base)
    dtype = options.dtype or torch.float32
    tensors = {ADAPTER_PREFIX + name: cast(name, value, dtype).contiguous() for name, value in adapter.tensors.items()}
    with staged(folder) as staging:
        write_json(staging / ADAPTER_CONFIG, adapter.settings)
        if tokenizer is not None and options.save_tokenizer:
            description.write_tokenizer(staging, tokenizer)
        files = sorted([ADAPTER_WEIGHTS, *(path.name for path in staging.iterdir())])
        if found is None:
            files.append(BASE_FOLDER)
        check_room(folder, files)
        save_file(tensors, staging / ADAPTER_WEIGHTS, {"format": "pt", FILE_LIST: json.dumps(files)})
        # safetensors writes through a private temporary file, which a server's user could not read.
        (staging / ADAPTER_WEIGHTS).chmod((staging / ADAPTER_CONFIG).stat().st_mode)
        if found is None:
            _write_base(stored, own_tokenizer, staging / BASE_FOLDER, replace(options, family=fit.family))
    summary = f"a LoRA adapter of {sum(map(Tensor.numel, tensors.values())):,} parameters for {base.name}"
    if found is None:
        summary += ", which holds the run's frozen weights"
    if adapter.settings.keys() & {"modules_to_save", "trainable_token_indices"} and not config.reward_head:
        summary += ".\nIt holds trained weights besides, which only PEFT reads. For vLLM or llama.cpp, omit --adapter"
    return summary


def _write_base(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> None:
    """The run's frozen weights, with a card that hands on their licence and the stages before this run."""
    frozen = View(stored, stored.config.without_adapters())
    export_model(frozen, tokenizer, folder, options)
    frozen.settings = {}
    frozen.progress = None
    write_card(frozen, folder, adapter=False)


def _fit(stored: StoredModel, origin: Origin | None, options: ExportOptions) -> Fit:
    own_family = FAMILIES[origin.config["model_type"]] if origin else None
    fit = usable_fits(stored.config.without_adapters(), stored.source, options.family, own_family)[0]
    if "num_kv_heads" in architecture_differences(fit.config, stored.config):
        raise UserError(f"{fit.family.architecture} has no grouped queries, so the adapters do not fit it. {_MERGE}")
    if SCALED_QUERIES in fit.additions:
        raise UserError(f"{fit.family.architecture} has no `attention_scale`, so the adapters do not fit it. {_MERGE}")
    return fit


class _PeftAdapter:
    """The `tensors` and the `settings` of PEFT's two files."""

    def __init__(self, stored: StoredModel, fit: Fit, origin: Origin | None, base: Base) -> None:
        self._stored = stored
        self._fit = fit
        self._base = base
        self._model = LanguageModel(stored.config)
        self._merged = FittedWeights(merge_adapters(stored), fit)
        self._map = TensorMap(fit.family, fit.config, origin.config if origin else write_config(fit.family, fit.config))
        self._ids = sorted({*base.added_ids, *(stored.config.trainable_token_ids or ())})
        # `transformers` loads Qwen3.5 with or without its vision tower, as the class asks.
        self._has_two_forms = base.sees_images and fit.family.model_type.startswith("qwen")
        self.tensors: dict[str, Tensor] = {}
        self.settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if stored.config.reward_head else "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "lora_dropout": stored.config.lora_dropout,
            "fan_in_fan_out": fit.family.transposed,
        }
        whole = self._whole_modules()
        self._add_whole(whole)
        self._add_factors(whole)
        # Factors can say a change to rows that the base has, and to one use of a matrix. All three tools read those.
        fit_factors = len(self._ids) <= self.settings["r"] and not (base.added_ids or stored.config.ties_head or whole)
        if self._ids and fit_factors:
            self._add_token_factors()
        else:
            self._add_token_rows(whole)

    def _whole_modules(self) -> set[str]:
        """The family's modules that have trained a weight of their own. PEFT stores those whole."""
        config = self._stored.config
        names = [name for name in self._model.trainable_specs() if ".adapter." not in name]
        if config.reward_head:
            names.append("score.weight")  # the base has none, even where it stayed frozen
        elif self._base.added_ids and config.use_bias_in_head:
            names.append("head.bias")  # PEFT's token rows come without a bias
        modules = set()
        for name in names:
            for theirs in self._map.link_of[name].theirs:
                module, _, kind = theirs.rpartition(".")
                if kind not in ("weight", "bias") or ".experts." in name or ".router." in name:
                    raise UserError(
                        f"{self._stored.source} also trained {name}, which an adapter cannot hold. {_MERGE}"
                    )
                modules.add(module)
        return modules

    def _add_whole(self, modules: set[str]) -> None:
        # The size that PEFT gives the base for the adapter's tokenizer.
        rows = max([self._base.rows, *(i + 1 for i in self._base.added_ids)])
        saved = {}
        for link in self._map.links:
            if modules.isdisjoint(map(_module_of, link.theirs)):
                continue
            parts = link.outwards([self._merged.read(name, spec) for name, spec in link.ours.items()])
            for theirs, part in zip(link.theirs, parts, strict=True):
                if _module_of(theirs) in modules:
                    saved[theirs] = part[:rows] if link.ours.keys() & VOCAB_TENSORS else part
        [embedding] = self._map.link_of["embed.weight"].theirs
        if embedding in saved and self._stored.config.ties_head:  # PEFT's copy of one is no longer tied to the other
            saved[f"{self._fit.family.modules['head']}.weight"] = saved[embedding].clone()
        if saved:
            for name, value in saved.items():
                self._add(name, value)
            self.settings["modules_to_save"] = sorted({self._target(_module_of(name)) for name in saved})

    def _add_factors(self, whole: set[str]) -> None:
        adapters = find_adapters(self._model)
        pairs = [pair for link in self._map.links for pair in _pairs(link, self._stored, adapters)]
        pairs = [(module, a, b) for module, a, b in pairs if module not in whole]
        if not pairs:
            raise UserError(f"{self._stored.source} has trained in full each matrix that has an adapter. {_MERGE}")
        if self._fit.family.model_type == "mamba" and any(module.endswith("out_proj") for module, _, _ in pairs):
            raise UserError(f"PEFT has no adapter for Mamba's `out`. Train with `lora_targets: [up, gate]`. {_MERGE}")
        # A fused matrix has the ranks of its parts added up. Zeros give all others that rank too, because llama.cpp
        # and vLLM read neither `rank_pattern` nor `alpha_pattern`.
        rank = max(len(a) for _, a, _ in pairs)
        for module, a, b in pairs:
            self._add(f"{module}.lora_A.weight", F.pad(a, (0, 0, 0, rank - len(a))))
            self._add(f"{module}.lora_B.weight", F.pad(b, (0, rank - len(a))))
        self.settings["target_modules"] = [self._target(module) for module, _, _ in pairs]
        self.settings["r"] = rank
        self.settings["lora_alpha"] = self._stored.config.lora_scale * rank

    def _add_token_factors(self) -> None:
        """One factor picks out each token, and the other holds its offset."""
        rank = self.settings["r"]
        picks = torch.zeros(rank, self._base.rows)
        picks[range(len(self._ids)), self._ids] = 1
        for matrix in ("embed", "head"):
            module = _module_of(self._map.link_of[f"{matrix}.weight"].theirs[0])
            offsets = self._stored.read(matrix + TOKEN_ROWS) / self._stored.config.lora_scale
            offsets = F.pad(offsets, (0, 0, 0, rank - len(offsets)))
            if matrix == "embed":
                self._add(f"{module}.lora_embedding_A", picks)
                self._add(f"{module}.lora_embedding_B", offsets.T)
            else:
                self._add(f"{module}.lora_A.weight", offsets)
                self._add(f"{module}.lora_B.weight", picks.T)
            self.settings["target_modules"].append(self._target(module))

    def _add_token_rows(self, whole: set[str]) -> None:
        """PEFT's rows replace the base's, so it does not matter what a resized base has in their place."""
        for name in ("embed.weight", "head.weight"):
            link = self._map.link_of.get(name)
            if not self._ids or link is None or (module := _module_of(link.theirs[0])) in whole:
                continue
            self._add(module + TOKEN_ROWS_END, self._merged.read(name, link.ours[name])[self._ids])
            self.settings.setdefault("trainable_token_indices", {})[self._target(module)] = self._ids

    def _add(self, name: str, value: Tensor) -> None:
        self.tensors[self._spelt(name)] = value
        if self._has_two_forms and self._spelt(name) != name:  # PEFT passes over the other form's names
            self.tensors[name] = value.clone()

    def _spelt(self, name: str) -> str:
        """As `transformers` has it in memory, which its files do not always."""
        family = self._fit.family
        if name.startswith(f"{family.modules['head']}."):
            return "lm_head" + name.removeprefix(family.modules["head"])
        if self._base.sees_images and name.startswith(family.base):
            return f"{family.base}language_model.{name.removeprefix(family.base)}"
        return name

    def _target(self, module: str) -> str:
        """PEFT matches the end of a name. That of a block of Gemma's would match one of its vision tower too."""
        name = self._spelt(f"{module}.").removesuffix(".")
        return name.rpartition("language_model.")[2] if self._has_two_forms else name


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _pairs(link: Link, stored: StoredModel, adapters: dict[str, LoRAAdapter]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A family's matrix is made of rows of ours. So its second factor is made of the same rows of our factors."""
    if not adapters.keys() & link.ours.keys():
        return
    parts = []
    for name, spec in link.ours.items():
        a, b = torch.empty(0, spec.shape[1]), torch.empty(spec.shape[0], 0)
        mark = b
        if adapter := adapters.get(name):
            a, b = read_factors(stored, adapter)
            mark = adapter.factors({key: torch.ones(own.shape) for key, own in adapter.shard_specs.items()})[1]
        parts.append((a, b, mark))
    firsts, seconds, marks = map(list, zip(*parts, strict=True))

    def theirs(parts: list[Tensor]) -> list[Tensor]:
        turned = link.outwards(torch.block_diag(*parts).split([len(part) for part in parts]))
        return [part.T if link.transposed else part for part in turned]

    for name, b, mark in zip(link.theirs, theirs(seconds), theirs(marks), strict=True):
        if (used := mark.any(0)).any():
            yield name.removesuffix(".weight"), torch.cat(firsts)[used], b[:, used]

"""Writes a run's adapters alone, as PEFT loads them."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatron.checkpoint.adapted import read_factors
from megatron.checkpoint.huggingface.config_json import read_config, write_config
from megatron.checkpoint.huggingface.description import Description
from megatron.checkpoint.huggingface.destination import FILE_LIST, check_room, staged
from megatron.checkpoint.huggingface.families import FAMILIES
from megatron.checkpoint.huggingface.files import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS
from megatron.checkpoint.huggingface.fitting import SCALED_QUERIES, Fit, usable_fits
from megatron.checkpoint.huggingface.tensors import Link, TensorMap
from megatron.checkpoint.huggingface.writer import ExportOptions, cast
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.stored import StoredModel
from megatron.messages import UserError, notice
from megatron.model import LanguageModel
from megatron.model.adapters import Adapter, adapters_of
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.protocol import write_json

_MERGE = "Leave out --adapter to export the merged model."


def export_adapter(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> str:
    """Returns a few words on what was written."""
    config, description = stored.config, Description.of(stored, tokenizer, options.pad_token_id)
    if not config.lora_rank:
        raise UserError(f"{stored.source} has no adapters, since it was trained without `lora_rank`. {_MERGE}")
    model, fit = LanguageModel(config), _fit(stored, description.origin, options)
    if whole := [name for name in model.trainable_specs() if ".adapter." not in name and name != "score.weight"]:
        raise UserError(f"{stored.source} also trained {whole[0]}, which an adapter does not hold. {_MERGE}")
    adapters, content = adapters_of(model), description.origin.config if description.origin else None
    tensors = {"score.weight": stored.read("score.weight")} if config.reward_head else {}
    ranks = {}
    for link in TensorMap(fit.family, fit.config, content or write_config(fit.family, fit.config)).links:
        for module, a, b in _pairs(link, stored, adapters):
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            ranks[module] = len(a)
    if fit.family.model_type == "mamba" and any(module.endswith("out_proj") for module in ranks):
        raise UserError(f"PEFT has no adapter for Mamba's `out`. Train with `lora_targets: [up, gate]`. {_MERGE}")
    rank = Counter(ranks.values()).most_common(1)[0][0]
    others = {module: own for module, own in ranks.items() if own != rank}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if config.reward_head else "CAUSAL_LM",
        **_base(stored, description.origin),
        "target_modules": list(ranks),
        "r": rank,
        "lora_alpha": config.lora_scale * rank,
        "rank_pattern": others,
        "alpha_pattern": {module: config.lora_scale * own for module, own in others.items()},
        "lora_dropout": config.lora_dropout,
        "fan_in_fan_out": fit.family.transposed,
    }
    dtype = options.dtype or torch.float32
    named = {ADAPTER_PREFIX + name: cast(name, value, dtype).contiguous() for name, value in tensors.items()}
    with staged(folder) as staging:
        write_json(staging / ADAPTER_CONFIG, settings)
        if tokenizer is not None and options.save_tokenizer:
            description.write_tokenizer(staging, tokenizer)
        files = sorted([ADAPTER_WEIGHTS, *(path.name for path in staging.iterdir())])
        check_room(folder, files)
        save_file(named, staging / ADAPTER_WEIGHTS, {"format": "pt", FILE_LIST: json.dumps(files)})
    return f"a LoRA adapter for {fit.family.architecture}, {sum(map(Tensor.numel, named.values())):,} parameters"


def _fit(stored: StoredModel, origin: Origin | None, options: ExportOptions) -> Fit:
    own_family = FAMILIES[origin.config["model_type"]] if origin else None
    fit = usable_fits(stored.config.without_adapters(), stored.source, options.family, own_family)[0]
    if "num_kv_heads" in fit.config.differences(stored.config):
        raise UserError(f"{fit.family.architecture} has no grouped queries, so the adapters do not fit it. {_MERGE}")
    if SCALED_QUERIES in fit.additions:
        raise UserError(f"{fit.family.architecture} has no `attention_scale`, so the adapters do not fit it. {_MERGE}")
    return fit


def _base(stored: StoredModel, origin: Origin | None) -> dict[str, str | None]:
    load = stored.settings.get("load")
    if origin and load and Path(origin.name) == Path(load):
        changes = read_config(origin.config, origin.name)[1].differences(stored.config.without_adapters())
        if changed := sorted(changes.keys() - {"reward_head"}):
            raise UserError(f"the run changed `{changed[0]}` of {load}, which an adapter cannot say. {_MERGE}")
        name, _, revision = origin.name.partition("@") if origin.commit else (origin.name, "", "")
        return {"base_model_name_or_path": name, "revision": revision or None}
    notice(
        f"this adapter belongs on the model that the run started from ({load}). Export that too, and write its folder "
        f"into `base_model_name_or_path` of {ADAPTER_CONFIG}"
    )
    return {"base_model_name_or_path": None}


def _pairs(link: Link, stored: StoredModel, adapters: dict[str, Adapter]) -> Iterator[tuple[str, Tensor, Tensor]]:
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

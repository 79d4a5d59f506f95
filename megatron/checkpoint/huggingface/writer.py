"""Exports any stored model as a Hugging Face folder, holding one tensor at a time."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.config_json import write_config
from megatron.checkpoint.huggingface.destination import FILE_LIST, check_room, staged
from megatron.checkpoint.huggingface.families import Family
from megatron.checkpoint.huggingface.files import CONFIG, INDEX, read_json
from megatron.checkpoint.huggingface.fitting import FittedWeights, choose_fit
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.huggingface.shards import plan_shards, write_shard
from megatron.checkpoint.huggingface.tensors import TensorMap
from megatron.checkpoint.stored import StoredModel
from megatron.messages import UserError, notice
from megatron.tokenizer import Tokenizer

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}
_GENERATION_CONFIG = "generation_config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class ExportOptions:
    family: Family | None = None
    """By default the one that fits best."""
    dtype: torch.dtype | None = None
    """By default the precision that the model was trained or stored in."""
    save_tokenizer: bool = True
    pad_token_id: int | None = None
    max_shard_bytes: int = 5 * 10**9


def export_model(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> str:
    """Returns a few words on what was written."""
    if tokenizer is not None and options.save_tokenizer and tokenizer.vocab_size > stored.config.vocab_rows:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and {stored.source} only {stored.config.vocab_rows} "
            "embedding rows. Name the right one with --tokenizer, or add --no_save_tokenizer."
        )
    own_family = stored.family if isinstance(stored, HuggingFaceModel) else None
    fit = choose_fit(stored.config, stored.source, options.family or own_family)
    if fit.additions:
        additions = "; ".join(dict.fromkeys(fit.additions))
        notice(f"{fit.family.architecture} needs tensors that the model lacks. The logits stay the same: {additions}")
    weights, tensor_map = FittedWeights(stored, fit), TensorMap(fit.family, fit.config)
    dtype = options.dtype or _own_dtype(stored, weights)
    shapes = {theirs: shape for name in tensor_map.specs for theirs, shape in tensor_map.shapes(name).items()}
    shards = plan_shards(shapes, dtype, options.max_shard_bytes)
    parameters = sum(map(math.prod, shapes.values()))
    type_name = str(dtype).removeprefix("torch.")
    token_ids, generation = _generation_settings(stored, tokenizer, options.pad_token_id)
    with staged(folder) as staging:
        if tokenizer is not None and options.save_tokenizer:
            _save_tokenizer(tokenizer, staging, options.pad_token_id)
        types = {"dtype": type_name, "torch_dtype": type_name}
        _write_json(staging / CONFIG, write_config(fit.family, stored.config) | token_ids | types)
        _write_json(staging / _GENERATION_CONFIG, generation)
        if len(shards) > 1:
            places = {name: file for file, shard in shards.items() for name in shard}
            _write_json(
                staging / INDEX, {"metadata": {"total_size": parameters * dtype.itemsize}, "weight_map": places}
            )
        files = sorted([*shards, *(path.name for path in staging.iterdir())])
        check_room(folder, files)
        tensors = _converted(weights, tensor_map, dtype)
        for file, shard in shards.items():
            write_shard(staging / file, shard, dtype, tensors, {FILE_LIST: json.dumps(files)})
    return f"{fit.family.architecture}, {parameters:,} parameters in {type_name}"


def _own_dtype(stored: StoredModel, weights: FittedWeights) -> torch.dtype:
    if stored.settings.get("precision") in PRECISIONS:
        return PRECISIONS[stored.settings["precision"]]
    # Some models keep their norms in a wider type than their matrices.
    last = (name for name in weights.own if name.startswith(("final_norm.", "blocks.0.attention.out.")))
    dtypes = {stored.read(name).dtype for name in last}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _converted(weights: FittedWeights, tensor_map: TensorMap, dtype: torch.dtype) -> Iterator[Tensor]:
    for name, spec in tensor_map.specs.items():
        yield from tensor_map.outwards(name, _cast(name, weights.read(name, spec), dtype))


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    largest = float(torch.stack(tensor.aminmax()).abs().max())
    if not math.isfinite(largest):
        raise UserError(f"{name} holds NaN or infinity, so the model is of no use. Export an earlier step.")
    if largest > torch.finfo(dtype).max:
        raise UserError(f"{name} holds the value {largest:g}, which {dtype} cannot. Use --precision bf16 or fp32.")
    return tensor.to(dtype)


def _generation_settings(
    stored: StoredModel, tokenizer: Tokenizer | None, pad_token_id: int | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The token ids of config.json, and the whole generation config."""
    ids: dict[str, Any] = dict.fromkeys(_TOKEN_IDS)
    generation: dict[str, Any] = {}
    rows = stored.config.vocab_rows
    if tokenizer is not None:
        ids |= {"bos_token_id": [*tokenizer.encode(""), tokenizer.eod_id][0], "eos_token_id": tokenizer.eod_id}
    if isinstance(stored, HuggingFaceModel):
        ids |= {key: stored.config_json[key] for key in _TOKEN_IDS if stored.config_json.get(key) is not None}
        if path := stored.repository.find(_GENERATION_CONFIG):
            # With this mark, transformers may make the generation config anew from config.json.
            generation = {key: value for key, value in read_json(path).items() if key != "_from_model_config"}
    if pad_token_id is not None:
        if not 0 <= pad_token_id < (tokenizer.vocab_size if tokenizer else rows):
            raise UserError(f"--pad-token-id {pad_token_id} is not a token of the vocabulary.")
        ids["pad_token_id"] = generation["pad_token_id"] = pad_token_id
    generation = {key: value for key, value in ids.items() if value is not None} | generation
    if tokenizer is not None:
        generation.setdefault("pad_token_id", tokenizer.eod_id)
        if suppressed := {*(generation.get("suppress_tokens") or ()), *range(tokenizer.vocab_size, rows)}:
            generation["suppress_tokens"] = sorted(suppressed)
    return ids, generation


def _save_tokenizer(tokenizer: Tokenizer, folder: Path, pad_token_id: int | None) -> None:
    tokenizer.save_huggingface(folder)
    if pad_token_id is not None:
        import tokenizers

        token = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).id_to_token(pad_token_id)
        settings = folder / "tokenizer_config.json"
        _write_json(settings, {**read_json(settings), "pad_token": token})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

"""Exports any stored model as a Hugging Face folder, holding one tensor at a time."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.families.base import Family
from megatron.checkpoint.huggingface.files import CONFIG, FILE_LIST, INDEX, check_room, plan_shards, staged, write_shard
from megatron.checkpoint.huggingface.metadata import Description, find_difference, with_padding_token
from megatron.checkpoint.huggingface.portability import (
    Fit,
    explain_misreading,
    misread_settings,
    needs_copy_of_head,
    overlooked_window,
    own_family,
    portable_fits,
    rope_flags,
    usable_fits,
)
from megatron.checkpoint.huggingface.weights import FittedWeights, Link, TensorMap
from megatron.checkpoint.neox.reader import NeoXCheckpoint
from megatron.checkpoint.stored import StoredModel, tensor_specs, unwrap_views
from megatron.config.schema.model import ModelConfig
from megatron.files import read_json
from megatron.messages import UserError, notice
from megatron.tokenizer.base import Tokenizer, write_json
from megatron.tokenizer.compatibility import fits_embedding

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class ExportOptions:
    family: Family | None = None
    """By default that of the model's origin, or else the one that fits best."""
    dtype: torch.dtype | None = None
    """By default the precision that the model was trained or stored in."""
    save_tokenizer: bool = True
    pad_token_id: int | None = None
    max_shard_bytes: int = 5 * 10**9
    adapter: bool = False
    """Write the adapters alone, and do not merge them."""
    transformers_only: bool = False
    """Write a model that llama.cpp would compute differently."""


def export_model(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> str:
    """Returns a few words on what was written."""
    if tokenizer is not None and options.save_tokenizer:
        _check_rows(stored, tokenizer)
    if stored.config.reward_head:
        stored, tokenizer = with_padding_token(stored, tokenizer, options.pad_token_id, options.save_tokenizer)
    description = Description.of(stored, tokenizer, options.pad_token_id)
    fits = usable_fits(stored.config, stored.source, options.family, own_family(description.origin))
    # What GPT-NeoX's own script converts is not refused here.
    if not (options.transformers_only or isinstance(unwrap_views(stored), NeoXCheckpoint)):
        fits = portable_fits(fits, stored.source, description.origin, stored.settings.get("seq_length"))
    dtype = options.dtype or _own_dtype(stored)
    type_name = str(dtype).removeprefix("torch.")
    with staged(folder) as staging:
        fit = _describe(staging, description, fits, tokenizer if options.save_tokenizer else None, type_name)
        if advice := llama_cpp_advice(fit.family, fit.config):
            notice(advice)
        tensor_map = TensorMap(fit.family, fit.config, content := read_json(staging / CONFIG))
        links = list(tensor_map.links)
        parameters = sum(math.prod(shape) for link in links for shape in link.shapes.values())
        if needs_copy_of_head(fit.family, fit.config):
            links.append(Link(tensor_map.link_of["embed.weight"].ours, [f"{fit.family.modules['head']}.weight"]))
        shapes = {theirs: shape for link in links for theirs, shape in link.shapes.items()}
        dtypes = {theirs: _dtype_of(link, dtype) for link in links for theirs in link.theirs}
        shards = plan_shards(shapes, dtypes, options.max_shard_bytes)
        if len(shards) > 1:
            places = {name: file for file, shard in shards.items() for name in shard}
            size = sum(math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items())
            write_json(staging / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
        files = sorted([*shards, *(path.name for path in staging.iterdir())])
        check_room(folder, files)
        tensors = _converted(FittedWeights(stored, fit), links, dtype)
        for file, shard in shards.items():
            write_shard(staging / file, shard, dtypes, tensors, {FILE_LIST: json.dumps(files)})
    summary = f"{content['architectures'][0]}, {parameters:,} parameters in {type_name}"
    if fit.additions:
        summary += f", with {' and '.join(dict.fromkeys(fit.additions))}"
    return summary


def llama_cpp_advice(family: Family, config: ModelConfig) -> str | None:
    """What whoever runs the export in llama.cpp must know."""
    misread = misread_settings(family, config)
    if misread.keys() == {"sliding_window_width"} and (width := overlooked_window(misread)):
        return f"llama.cpp overlooks `sliding_window_width: {width}`, so it is right only for texts up to that length."
    if misread:
        return f"llama.cpp computes another function than this model. {explain_misreading(family, misread)}"
    if flags := rope_flags(family, config):
        return f"llama.cpp's converter drops this model's RoPE settings, so run it there with `{' '.join(flags)}`."
    return None


def _describe(
    staging: Path, description: Description, fits: list[Fit], tokenizer: Tokenizer | None, type_name: str
) -> Fit:
    """Writes all but the weights, for the first family under which transformers reads them as the run meant them."""
    failures: list[str] = []
    # Settings that transformers refuses, in the source as well, must not keep trained weights from their owner.
    for attempt, fit in product([description, description.bare()], fits):
        if tokenizer is not None:
            description.write_tokenizer(staging, tokenizer, fit.family)
        attempt.write_configs(staging, fit, type_name)
        if difference := find_difference(staging, fit, tokenizer):
            failures.append(f"as {fit.family.architecture}, {difference}")
            continue
        if attempt is not description:
            notice(
                f"of its source's config and generation config, the export keeps only token ids, because {failures[0]}"
            )
        elif failures:
            notice(f"the export is a {fit.family.architecture}, because {failures[0]}")
        return fit
    raise UserError(
        f"the export would not behave as the run did: {failures[0]}.\n"
        "Leave out --architecture if you gave it. For the weights without the tokenizer, add --no_save_tokenizer."
    )


def _own_dtype(stored: StoredModel) -> torch.dtype:
    if stored.settings.get("precision") in PRECISIONS:
        return PRECISIONS[stored.settings["precision"]]
    # Some models keep their norms in a wider type than their matrices.
    last = (name for name in tensor_specs(stored.config) if name.startswith(("final_norm.", "blocks.0.attention.out.")))
    dtypes = {stored.read(name).dtype for name in last}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def _converted(weights: FittedWeights, links: list[Link], dtype: torch.dtype) -> Iterator[Tensor]:
    for link in links:
        own = _dtype_of(link, dtype)
        yield from link.outwards([cast(name, weights.read(name, spec), own) for name, spec in link.ours.items()])


def _dtype_of(link: Link, usual: torch.dtype) -> torch.dtype:
    return torch.float32 if any(spec.keeps_fp32 for spec in link.ours.values()) else usual


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    largest = float(torch.stack(tensor.aminmax()).abs().max())
    if not math.isfinite(largest):
        raise UserError(f"{name} holds NaN or infinity, so the model is of no use. Export an earlier step.")
    if largest > torch.finfo(dtype).max:
        raise UserError(f"{name} holds the value {largest:g}, which {dtype} cannot. Use --precision bf16 or fp32.")
    return tensor.to(dtype)


def _check_rows(stored: StoredModel, tokenizer: Tokenizer) -> None:
    rows = stored.config.vocab_rows
    # The model's own tokenizer is read only if it must be, since --tokenizer may stand in for a damaged one.
    if tokenizer.vocab_size > rows and not fits_embedding(tokenizer, rows, stored.tokenizer()):
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and {stored.source} only {rows} embedding rows. "
            "Name the right one with --tokenizer, or add --no_save_tokenizer."
        )

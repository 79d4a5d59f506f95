"""Export: writes any stored model as a Hugging Face folder.

1. portability.py ranks the architectures that can express the model.
2. metadata.py writes the config and tokenizer files for the best one, and checks that `transformers` loads them as the
   run had them. If it does not, the next architecture is tried.
3. The weights are converted and streamed into safetensors shards, so memory use does not grow with the model.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.config import origin_family
from megatron.checkpoint.huggingface.families.base import Family
from megatron.checkpoint.huggingface.files import (
    CONFIG,
    FILE_LIST_KEY,
    plan_shards,
    staged_output,
    validate_no_foreign_files,
    write_shard,
    write_shard_index,
)
from megatron.checkpoint.huggingface.metadata import (
    ExportMetadata,
    build_metadata,
    find_round_trip_problem,
    with_padding_token,
)
from megatron.checkpoint.huggingface.portability import (
    Fit,
    llama_cpp_advice,
    needs_copy_of_head,
    portable_fits,
    usable_fits,
)
from megatron.checkpoint.huggingface.weights import FittedWeights, Link, TensorMap
from megatron.checkpoint.neox.reader import NeoXCheckpoint
from megatron.checkpoint.stored import StoredModel, tensor_specs, unwrap_views
from megatron.files import read_json
from megatron.kernels.device import DTYPES
from megatron.messages import UserError, notice
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.compatibility import fits_embedding


@dataclass(frozen=True)
class ExportOptions:
    family: Family | None = None
    """By default the family of the model's origin, or else the one that fits best."""
    dtype: torch.dtype | None = None
    """By default the precision that the model was trained or stored in."""
    save_tokenizer: bool = True
    pad_token_id: int | None = None
    max_shard_bytes: int = 5 * 10**9
    adapter: bool = False
    """Write the LoRA adapters alone, in PEFT's format, instead of merging them."""
    transformers_only: bool = False
    """Write the model even if llama.cpp would compute it differently."""


def export_model(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path, options: ExportOptions) -> str:
    """Write the model's config, tokenizer and weights to `folder`, and return a summary for the user."""
    if tokenizer is not None and options.save_tokenizer:
        _validate_vocab_size(stored, tokenizer)
    if stored.config.reward_head:
        stored, tokenizer = with_padding_token(stored, tokenizer, options.pad_token_id, options.save_tokenizer)
    metadata = build_metadata(stored, tokenizer, options.pad_token_id)
    fits = usable_fits(stored.config, stored.source, options.family, origin_family(metadata.origin))
    # A model that GPT-NeoX's own script converts is never refused for llama.cpp's sake.
    if not (options.transformers_only or isinstance(unwrap_views(stored), NeoXCheckpoint)):
        fits = portable_fits(fits, stored.source, metadata.origin, stored.settings.get("seq_length"))
    dtype = options.dtype or _default_dtype(stored)
    dtype_name = str(dtype).removeprefix("torch.")
    if not options.save_tokenizer:
        tokenizer = None

    with staged_output(folder) as staging:
        fit = _write_metadata(staging, metadata, fits, tokenizer, dtype_name)
        advice = llama_cpp_advice(fit.family, fit.config)
        if advice:
            notice(advice)

        content = read_json(staging / CONFIG)
        tensor_map = TensorMap(fit.family, fit.config, content)
        links = list(tensor_map.links)
        if needs_copy_of_head(fit.family, fit.config):
            links.append(Link(tensor_map.link_of["embed.weight"].specs, [fit.family.head_weight]))
        shapes: dict[str, tuple[int, ...]] = {}
        dtypes: dict[str, torch.dtype] = {}
        for link in links:
            shapes.update(link.hf_shapes)
            dtypes.update(dict.fromkeys(link.hf_names, _link_dtype(link, dtype)))
        shards = plan_shards(shapes, dtypes, options.max_shard_bytes)
        if len(shards) > 1:
            write_shard_index(staging, shards, dtypes)

        files = sorted([*shards, *(path.name for path in staging.iterdir())])
        validate_no_foreign_files(folder, files)
        tensors = _convert_tensors(FittedWeights(stored, fit), links, dtype)
        for file, shard in shards.items():
            write_shard(staging / file, shard, dtypes, tensors, {FILE_LIST_KEY: json.dumps(files)})

    num_parameters = sum(math.prod(shape) for link in tensor_map.links for shape in link.hf_shapes.values())
    summary = f"{content['architectures'][0]}, {num_parameters:,} parameters in {dtype_name}"
    if fit.additions:
        summary += f", with {' and '.join(dict.fromkeys(fit.additions))}"
    return summary


def checked_cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a tensor for export. Refuse one that is not finite, or that would overflow `dtype`."""
    largest = float(torch.stack(tensor.aminmax()).abs().max())
    if not math.isfinite(largest):
        raise UserError(f"{name} holds NaN or infinity, so the model is of no use. Export an earlier step.")
    if largest > torch.finfo(dtype).max:
        raise UserError(f"{name} holds the value {largest:g}, which {dtype} cannot. Use --precision bf16 or fp32.")
    return tensor.to(dtype)


def _validate_vocab_size(stored: StoredModel, tokenizer: Tokenizer) -> None:
    rows = stored.config.vocab_rows
    # The model's own tokenizer is read only if necessary, since --tokenizer may be replacing a damaged one.
    if tokenizer.vocab_size > rows and not fits_embedding(tokenizer, rows, stored.tokenizer()):
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and {stored.source} only {rows} embedding rows. "
            "Name the right one with --tokenizer, or add --no_save_tokenizer."
        )


def _write_metadata(
    staging: Path, metadata: ExportMetadata, fits: list[Fit], tokenizer: Tokenizer | None, dtype_name: str
) -> Fit:
    """Write all but the weights for each fit in turn, and return the first that `transformers` loads correctly."""
    failures: list[str] = []
    # The origin's own files may have settings that transformers refuses. That must not block the export of trained
    # weights, so all fits are tried again without those settings.
    for attempt, fit in product([metadata, metadata.without_origin()], fits):
        if tokenizer is not None:
            metadata.write_tokenizer(staging, tokenizer, fit.family)
        attempt.write_configs(staging, fit, dtype_name)
        problem = find_round_trip_problem(staging, fit, tokenizer)
        if problem:
            failures.append(f"as {fit.family.architecture}, {problem}")
            continue
        if attempt is not metadata:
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


def _default_dtype(stored: StoredModel) -> torch.dtype:
    """Return the run's precision, or else the dtype in which the weights are stored."""
    if stored.settings.get("precision") in DTYPES:
        return DTYPES[stored.settings["precision"]]
    # Check a norm and a matrix, since some models keep their norms in a wider dtype than their matrices.
    prefixes = ("final_norm.", "blocks.0.attention.out.")
    dtypes = {stored.read(name).dtype for name in tensor_specs(stored.config) if name.startswith(prefixes)}
    if len(dtypes) == 1:
        return dtypes.pop()
    return torch.float32


def _link_dtype(link: Link, default: torch.dtype) -> torch.dtype:
    if any(spec.keeps_fp32 for spec in link.specs.values()):
        return torch.float32
    return default


def _convert_tensors(weights: FittedWeights, links: list[Link], default_dtype: torch.dtype) -> Iterator[Tensor]:
    for link in links:
        dtype = _link_dtype(link, default_dtype)
        yield from link.to_hf(
            [checked_cast(name, weights.read(name, spec), dtype) for name, spec in link.specs.items()]
        )

"""Writes the weighted mean of stored models as a checkpoint, with two tensors in memory at a time."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.files import FILE_LIST, staged, write_shard, written_earlier
from megatron.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER, Piece, TensorEntry, describe_file, tensor_file
from megatron.checkpoint.opening import origin_of
from megatron.checkpoint.provenance import all_stages
from megatron.checkpoint.stored import WEIGHTS, Progress, StoredModel, read_shard, tensor_specs
from megatron.checkpoint.views import merge_adapters
from megatron.checkpoint.writer import RunDescription, describe_folder
from megatron.config.architecture import architecture_differences
from megatron.config.schema.model import ModelConfig
from megatron.files import is_draft
from megatron.messages import UserError
from megatron.parallel.layers import ShardSpec
from megatron.storage.bucket import storage_path
from megatron.tokenizer.additions import added_tokens
from megatron.tokenizer.compatibility import find_vocabulary_mismatch, sample_vocabulary

# The cosine between the matrices of models that began apart is about 0. Tuning leaves it near 1.
_LEAST_RELATED_COSINE = 0.1


def average(
    models: Sequence[StoredModel], shares: Sequence[float], folder: Path, allow_unrelated: bool = False
) -> None:
    """`shares` add up to 1. The settings, the tokenizer and the origin are those of the last model."""
    _check_room(folder)
    models = [merge_adapters(model) for model in models]
    _check_alike(models)
    if not allow_unrelated:
        _check_related(models)
    last, specs = models[-1], tensor_specs(models[-1].config)
    shapes = {name: spec.shape for name, spec in specs.items()}
    entries = {
        name: TensorEntry(shape=shape, kinds=(WEIGHTS,), pieces=[Piece(rank=0, count=math.prod(shape))]).model_dump()
        for name, shape in shapes.items()
    }
    settings = {**last.settings, **last.config.model_dump(mode="json")}
    description = RunDescription(settings, last.tokenizer(), origin=origin_of(last), history=all_stages(last))
    with staged(folder) as staging:
        path = staging / tensor_file(WEIGHTS, 0)
        metadata = {FILE_LIST: json.dumps([path.name, TOKENIZER_FOLDER, MANIFEST])}
        write_shard(path, shapes, dict.fromkeys(shapes, torch.float32), _means(models, shares, specs), metadata)
        part = {"files": {path.name: describe_file(path).model_dump()}, "tensors": entries}
        manifest = describe_folder(staging, [part], Progress(0, 0, 1, 0), description)
        manifest.averaged = {model.source: share for model, share in zip(models, shares, strict=True)}
        (staging / MANIFEST).write_bytes(manifest.to_json().encode())


def _check_room(folder: Path) -> None:
    """The folder may hold what a killed attempt left, and nothing else."""
    if not folder.exists():
        return
    if folder.is_dir():
        names = {path.name for path in folder.iterdir() if not is_draft(path)}
        half_moved = {tensor_file(WEIGHTS, 0), TOKENIZER_FOLDER} & written_earlier(folder)
        if names <= half_moved:
            return
    raise UserError(f"{folder} is already there. Give --output a new folder.")


def _means(models: Sequence[StoredModel], shares: Sequence[float], specs: dict[str, ShardSpec]) -> Iterator[Tensor]:
    for name, spec in specs.items():
        total = torch.zeros(spec.shape, dtype=torch.float64)
        for model, share in zip(models, shares, strict=True):
            total.add_(read_shard(model, name, spec), alpha=share)
            if not total.sum().isfinite():
                raise UserError(f"{name} of {model.source} holds NaN or infinity. Leave that model out.")
        yield total.float()


def _check_alike(models: Sequence[StoredModel]) -> None:
    last, seen = models[-1], set()
    for model in models:
        if (location := Path(model.source).resolve()) in seen:
            raise UserError(f"{model.source} is named twice. To count it for more, use --weights.")
        seen.add(location)
        if model.progress and model.progress.diverged:
            raise UserError(f"{model.source} has diverged. Leave it out.")
        for key, (own, other) in architecture_differences(model.config, last.config).items():
            raise UserError(
                f"only models of one architecture have a mean: `{key}` is {own} in {model.source}, "
                f"and {other} in {last.source}."
            )
        own, other = model.tokenizer(), last.tokenizer()
        if own and other and find_vocabulary_mismatch(sample_vocabulary(own), other):
            raise UserError(f"{model.source} and {last.source} have different tokenizers, so their mean is no model.")
        if own and other:
            tokens = added_tokens(other)
            for i, token in added_tokens(own).items():
                if i in tokens and tokens[i].text != token.text:
                    raise UserError(
                        f"id {i} is {token.text!r} in {model.source} and {tokens[i].text!r} in {last.source}, so "
                        "their mean would know neither. Leave one out."
                    )


def _check_related(models: Sequence[StoredModel]) -> None:
    """By the weights themselves, since a model need not record where it began."""
    last = models[-1]
    for model in models[:-1]:
        if model.progress and last.progress and storage_path(model.source).parent == storage_path(last.source).parent:
            continue  # however far one run has moved
        cosine = _cosine(model, last)
        if cosine < _LEAST_RELATED_COSINE:
            raise UserError(
                f"{model.source} and {last.source} are unrelated: the cosine between their weights is {cosine:.2f}, "
                "so their mean would be a poor model.\nName checkpoints of one run, or models that were tuned from one "
                "base. To average these all the same, add --allow-unrelated."
            )


def _cosine(first: StoredModel, second: StoredModel) -> float:
    """NaN, which is below no bound, if there is nothing to compare."""
    products = torch.zeros(3, dtype=torch.float64)
    for name, spec in _middle_matrices(first.config).items():
        one = read_shard(first, name, spec).float()
        other = read_shard(second, name, spec).float()
        products += torch.stack([(one * other).sum(), one.square().sum(), other.square().sum()])
    return float(products[0] / (products[1] * products[2]).sqrt())


def _middle_matrices(config: ModelConfig) -> dict[str, ShardSpec]:
    """Those of one block. Gains and biases start alike in any two models, so they say nothing."""
    block = f"blocks.{config.num_layers // 2}."
    return {
        name: spec
        for name, spec in tensor_specs(config).items()
        if name.startswith(block) and spec.role.endswith("projection")
    }

"""Checkpoint averaging (a model soup): writes the weighted mean of several models as a Deepy checkpoint.

The mean is accumulated in fp64 one parameter at a time, so only two tensors are in memory. The result has weights
only, and its manifest's `averaged` field lists the models.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.format import (
    MANIFEST,
    TOKENIZER_FOLDER,
    Piece,
    Progress,
    TensorEntry,
    describe_file,
    tensor_file,
)
from megatron.checkpoint.huggingface.files import FILE_LIST_KEY, previous_output, staged_output, write_shard
from megatron.checkpoint.provenance import training_stages
from megatron.checkpoint.stored import WEIGHTS, StoredModel, read_shard, tensor_specs
from megatron.checkpoint.views import merge_adapters
from megatron.checkpoint.writer import RunDescription, build_manifest
from megatron.config.architecture import architecture_differences
from megatron.files import is_draft
from megatron.messages import UserError
from megatron.parallel.layers import ShardSpec
from megatron.storage.bucket import storage_path
from megatron.tokenizer.build import added_tokens
from megatron.tokenizer.compatibility import find_vocabulary_mismatch, sample_vocabulary

# The cosine similarity of two models' matrices is about 0 for different initialisations, and near 1 after fine-tuning.
_MIN_RELATED_COSINE = 0.1


def average(
    models: Sequence[StoredModel], weights: Sequence[float], folder: Path, allow_unrelated: bool = False
) -> None:
    """Write the mean of `models` to `folder`. The `weights` must add up to 1.

    The settings, tokenizer, origin and history are those of the last model.
    """
    _validate_output_folder(folder)
    models = [merge_adapters(model) for model in models]
    _validate_compatible(models)
    if not allow_unrelated:
        _validate_related(models)

    last = models[-1]
    specs = tensor_specs(last.config)
    shapes = {}
    entries = {}
    for name, spec in specs.items():
        shapes[name] = spec.shape
        piece = Piece(rank=0, count=math.prod(spec.shape))
        entries[name] = TensorEntry(shape=spec.shape, kinds=(WEIGHTS,), pieces=[piece]).model_dump()
    settings = {**last.settings, **last.config.model_dump(mode="json")}
    description = RunDescription(settings, last.tokenizer(), origin=last.origin, history=training_stages(last))

    with staged_output(folder) as staging:
        path = staging / tensor_file(WEIGHTS, 0)
        dtypes = dict.fromkeys(shapes, torch.float32)
        metadata = {FILE_LIST_KEY: json.dumps([path.name, TOKENIZER_FOLDER, MANIFEST])}
        write_shard(path, shapes, dtypes, _mean_tensors(models, weights, specs), metadata)
        index = {"files": {path.name: describe_file(path).model_dump()}, "tensors": entries}
        placeholder = Progress(step=0, samples_consumed=0, global_batch=1, optimizer_steps=0)
        manifest = build_manifest(staging, [index], placeholder, description)
        manifest.averaged = {model.source: weight for model, weight in zip(models, weights, strict=True)}
        (staging / MANIFEST).write_bytes(manifest.to_json().encode())


def _mean_tensors(
    models: Sequence[StoredModel], weights: Sequence[float], specs: Mapping[str, ShardSpec]
) -> Iterator[Tensor]:
    for name, spec in specs.items():
        total = torch.zeros(spec.shape, dtype=torch.float64)
        for model, weight in zip(models, weights, strict=True):
            total.add_(read_shard(model, name, spec), alpha=weight)
            if not total.sum().isfinite():
                raise UserError(f"{name} of {model.source} holds NaN or infinity. Leave that model out.")
        yield total.float()


def _validate_output_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but the leftovers of a killed attempt."""
    if not folder.exists():
        return
    if folder.is_dir():
        names = {path.name for path in folder.iterdir() if not is_draft(path)}
        leftovers = {tensor_file(WEIGHTS, 0), TOKENIZER_FOLDER} & previous_output(folder)
        if names <= leftovers:
            return
    raise UserError(f"{folder} is already there. Give --output a new folder.")


def _validate_compatible(models: Sequence[StoredModel]) -> None:
    """Require distinct models that have not diverged, with one architecture and one tokenizer."""
    last = models[-1]
    seen = set()
    for model in models:
        path = Path(model.source).resolve()
        if path in seen:
            raise UserError(f"{model.source} is named twice. To count it for more, use --weights.")
        seen.add(path)
        if model.progress and model.progress.diverged:
            raise UserError(f"{model.source} has diverged. Leave it out.")
        differences = architecture_differences(model.config, last.config)
        if differences:
            key, (value, last_value) = next(iter(differences.items()))
            raise UserError(
                f"only models of one architecture have a mean: `{key}` is {value} in {model.source}, "
                f"and {last_value} in {last.source}."
            )
        _validate_same_tokenizer(model, last)


def _validate_same_tokenizer(model: StoredModel, last: StoredModel) -> None:
    tokenizer = model.tokenizer()
    last_tokenizer = last.tokenizer()
    if not (tokenizer and last_tokenizer):
        return
    if find_vocabulary_mismatch(sample_vocabulary(tokenizer), last_tokenizer):
        raise UserError(f"{model.source} and {last.source} have different tokenizers, so their mean is no model.")
    last_tokens = added_tokens(last_tokenizer)
    for i, token in added_tokens(tokenizer).items():
        if i in last_tokens and last_tokens[i].text != token.text:
            raise UserError(
                f"id {i} is {token.text!r} in {model.source} and {last_tokens[i].text!r} in {last.source}, so "
                "their mean would know neither. Leave one out."
            )


def _validate_related(models: Sequence[StoredModel]) -> None:
    """Require a common starting point. The weights are compared, since a model need not record where it started."""
    last = models[-1]
    for model in models[:-1]:
        if model.progress and last.progress and storage_path(model.source).parent == storage_path(last.source).parent:
            continue  # checkpoints of one run are related, however far the weights have moved
        cosine = _cosine_similarity(model, last)
        if cosine < _MIN_RELATED_COSINE:
            raise UserError(
                f"{model.source} and {last.source} are unrelated: the cosine between their weights is {cosine:.2f}, "
                "so their mean would be a poor model.\nName checkpoints of one run, or models that were tuned from one "
                "base. To average these all the same, add --allow-unrelated."
            )


def _cosine_similarity(first: StoredModel, second: StoredModel) -> float:
    """Compare the matrices of the middle block. If it has none, return NaN, which is below no threshold.

    Norm weights and biases are left out, because they start at the same values in any two models.
    """
    block = f"blocks.{first.config.num_layers // 2}."
    sums = torch.zeros(3, dtype=torch.float64)
    for name, spec in tensor_specs(first.config).items():
        if name.startswith(block) and spec.role.endswith("projection"):
            x = read_shard(first, name, spec).float()
            y = read_shard(second, name, spec).float()
            sums += torch.stack([(x * y).sum(), x.square().sum(), y.square().sum()])
    dot, x_squared, y_squared = sums
    return float(dot / (x_squared * y_squared).sqrt())

"""Writes the weighted mean of stored models as a checkpoint, with two tensors in memory at a time."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.adapted import merged
from megatron.checkpoint.huggingface.destination import staged
from megatron.checkpoint.huggingface.shards import write_shard
from megatron.checkpoint.manifest import MANIFEST, Piece, TensorEntry, describe_file, tensor_file
from megatron.checkpoint.opening import origin_of
from megatron.checkpoint.stored import WEIGHTS, Progress, StoredModel, read_shard
from megatron.checkpoint.tensor_names import declared_tensors
from megatron.checkpoint.writer import RunDescription, describe_folder
from megatron.messages import UserError, notice
from megatron.parallel.shard import ShardSpec
from megatron.tokenizer.kinship import first_difference, sample_vocabulary


def average(models: Sequence[StoredModel], shares: Sequence[float], folder: Path) -> None:
    """`shares` add up to 1. The settings, the tokenizer and the origin are those of the last model."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is already there. Give --output a new folder.")
    models = [merged(model) for model in models]
    _check_alike(models)
    last, specs = models[-1], declared_tensors(models[-1].config)
    shapes = {name: spec.shape for name, spec in specs.items()}
    entries = {
        name: TensorEntry(shape=shape, kinds=(WEIGHTS,), pieces=[Piece(rank=0, count=math.prod(shape))]).model_dump()
        for name, shape in shapes.items()
    }
    settings = {**last.settings, **last.config.model_dump(mode="json")}
    description = RunDescription(settings, last.tokenizer(), origin=origin_of(last))
    with staged(folder) as staging:
        path = staging / tensor_file(WEIGHTS, 0)
        write_shard(path, shapes, dict.fromkeys(shapes, torch.float32), _means(models, shares, specs), {})
        part = {"files": {path.name: describe_file(path).model_dump()}, "tensors": entries}
        manifest = describe_folder(staging, [part], Progress(0, 0, 1, 0), description)
        manifest.averaged = {model.source: share for model, share in zip(models, shares, strict=True)}
        (staging / MANIFEST).write_bytes(manifest.to_json().encode())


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
        if (place := Path(model.source).resolve()) in seen:
            raise UserError(f"{model.source} is named twice. To count it for more, use --weights.")
        seen.add(place)
        if model.progress and model.progress.diverged:
            raise UserError(f"{model.source} has diverged. Leave it out.")
        for key, (own, other) in model.config.differences(last.config).items():
            raise UserError(
                f"only models of one architecture have a mean: `{key}` is {own} in {model.source}, "
                f"and {other} in {last.source}."
            )
        own, other = model.tokenizer(), last.tokenizer()
        if own and other and first_difference(sample_vocabulary(own), other):
            raise UserError(f"{model.source} and {last.source} have different tokenizers, so their mean is no model.")
    if (
        len({model.settings["seed"] for model in models if "seed" in model.settings and not model.settings.get("load")})
        > 1
    ):
        notice("warning: these runs began from different random weights, so their mean will be a poor model.")

"""The runs that a model's weights have been through. Checkpoints and model cards hand the list on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatron.checkpoint.huggingface.adapter_reader import AdaptedModel
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.licence import read_card_head
from megatron.checkpoint.manifest import Stage
from megatron.checkpoint.opening import origin_of
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel, View
from megatron.data.position import DataPosition
from megatron.tokenizer.repository import Repository

CARD_KEY = "deepy_stages"

_STAGES = TypeAdapter(tuple[Stage, ...])


def earlier_stages(stored: StoredModel) -> tuple[Stage, ...]:
    """Those before the run that wrote `stored`, oldest first."""
    if isinstance(stored, DeepyCheckpoint):
        return stored.manifest.history
    if isinstance(stored, HuggingFaceModel | AdaptedModel) and (stages := _stages_in_card(stored.repository)):
        return stages
    return earlier_stages(stored.stored) if isinstance(stored, View) else ()


def _stages_in_card(model: Repository) -> tuple[Stage, ...]:
    try:
        return _STAGES.validate_python(read_card_head(model).get(CARD_KEY, ()))
    except ValidationError:  # anyone may have edited the card
        return ()


def all_stages(stored: StoredModel) -> tuple[Stage, ...]:
    earlier = earlier_stages(stored)
    progress = stored.progress
    length = stored.settings.get("seq_length")
    if not (progress and progress.step and length):
        return earlier
    stage = Stage(
        objective=_objective(stored.settings),
        start=None if earlier else _start(stored),
        steps=progress.step,
        tokens=progress.samples_consumed * length,
        data=_tokens_by_source(progress.data_position, length) if progress.data_position else {},
    )
    return (*earlier, stage)


def stages_before_run(stored: StoredModel | None, goes_on: bool) -> tuple[Stage, ...]:
    """For a run that starts from `stored`. One that `goes_on` counts its steps and data as its own."""
    if stored is None:
        return ()
    return earlier_stages(stored) if goes_on else all_stages(stored)


def public_name(origin: Origin) -> str:
    """Folders go by their names alone, since a card gets published."""
    return f"{origin.name.partition('@')[0]}@{origin.commit}" if origin.commit else Path(origin.name).name


def _start(stored: StoredModel) -> str | None:
    origin = origin_of(stored)
    load = stored.settings.get("load") if stored.settings.get("finetune") else None
    if load and not (origin and Path(origin.name) == Path(load)):
        return Path(load).name  # such as a run whose checkpoints keep no history
    return public_name(origin) if origin else None


def _objective(settings: Mapping[str, Any]) -> str:
    name = str(settings.get("train_impl") or "normal")
    return "next token" if name == "normal" else name


def _tokens_by_source(stored: Mapping[str, Any], length: int) -> dict[str, int]:
    position = DataPosition.from_json(stored)
    totals: dict[str, int] = {}
    for source, samples in zip(position.sources, position.consumed, strict=True):
        name = Path(source.name).name
        totals[name] = totals.get(name, 0) + samples * length
    return totals

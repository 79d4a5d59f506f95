"""What the points of a sweep must share, so that its table never mixes two experiments."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue, ValidationError

from megatron.config.keys import own_name
from megatron.config.training import CheckpointConfig
from megatron.files import read_json, replacing
from megatron.messages import UserError
from megatron.plan.continuation import changed_settings, in_words, without
from megatron.plan.reading import position_of, splits_of_run
from megatron.plan.resolve import ResolvedRun

RECORD_FILE = "sweep.json"
RECORD_VERSION = 1
_FILLED_IN_AT_START = {"precompute_model_id"}


class Record(BaseModel):
    """What the points' checkpoints do not tell."""

    version: int = RECORD_VERSION
    defaults: dict[str, JsonValue] = {}
    """By dotted key, those of the release that began the sweep, where they differ from today's."""
    models: dict[str, str] = {}
    """The digest of each model that a point has started from, by its name."""

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        path = folder / RECORD_FILE
        if not path.exists():
            return None
        content = read_json(path)
        if content.get("version") != RECORD_VERSION:
            raise UserError(f"{path} has format version {content.get('version')!r}. Upgrade Deepy to read it.")
        try:
            return cls.model_validate(content)
        except ValidationError:
            raise UserError(f"{path} is damaged. Restore it, or give the sweep another --output.") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / RECORD_FILE) as file:
            file.write(self.model_dump_json(indent=2).encode())

    def defaults_beside(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Those for keys that the user has not written, under any name."""
        taken = {own_name(key) for key, value in _flattened(written) if value is not None}
        return {key: value for key, value in self.defaults.items() if key not in taken}


def earlier_defaults(points: Sequence[tuple[ResolvedRun, ResolvedRun]]) -> dict[str, Any]:
    """What all these points take from their checkpoints. Each is given as it goes on, and as it would start today."""
    ignored = CheckpointConfig.model_fields.keys() | _FILLED_IN_AT_START
    found = []
    for begun, new in points:
        today = dict(_flattened(new.config.to_flat()))
        own = _flattened(begun.config.to_flat())
        found.append({key: value for key, value in own if key not in ignored and value != today.get(key)})
        if begun.progress and any(source.version == 1 for source in position_of(begun.progress).sources):
            found[-1]["sample_order_version"] = 1
    first = found[0] if found else {}
    return {key: value for key, value in first.items() if all((key, value) in other.items() for other in found)}


def start_name(run: ResolvedRun) -> str | None:
    keys = run.config.checkpoint
    return keys.load and keys.load + f" at step {keys.iteration}" * (keys.iteration is not None)


def start_digest(run: ResolvedRun) -> str:
    """Of the model in `load`, without what the run adds to it."""
    from megatron.checkpoint import open_model
    from megatron.checkpoint.identity import model_digest

    keys = run.config.checkpoint
    return model_digest(open_model(str(keys.load), keys.iteration))


def changes_of(begun: ResolvedRun, new: ResolvedRun) -> list[str]:
    """Between a point's checkpoint and the run that its config would start.

    A run that goes on takes some defaults from its checkpoint, which would hide a key that was removed.
    """
    assert begun.stored and begun.progress and begun.tokenizer
    changes = changed_settings(new.config, begun.stored)
    if new.config.data.precompute_model_id is None:
        changes = without(changes, _FILLED_IN_AT_START)
    if changes:
        return in_words(changes)
    strict = begun.config.checkpoint.model_copy(update={"allow_data_change": False})
    config = begun.config.model_copy(update={"checkpoint": strict})
    try:
        with redirect_stderr(io.StringIO()):  # the point's own run has given these notes
            splits = splits_of_run(config, begun.tokenizer, begun.progress, begun.progress.global_batch)
    except UserError as error:
        return [f"its training data ({str(error).splitlines()[0].rstrip('.:')})"]
    if splits.valid and begun.progress.validation not in (None, splits.validation_fingerprint):
        return ["its validation data"]
    return []


def _flattened(values: Mapping[str, Any], block: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{block}{key}.")
        else:
            yield f"{block}{key}", value

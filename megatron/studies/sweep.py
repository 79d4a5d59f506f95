"""The points of a sweep, from its `--grid` options.

What the points of a sweep must share, so that its table never mixes two experiments.

Trains each point of a grid in a folder of its own, one after the other.
"""

import gc
import hashlib
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue, ValidationError

from megatron.config import yaml_text
from megatron.config.build import check_trainable
from megatron.config.errors import show
from megatron.config.loading import Settings
from megatron.config.neox_keys import canonical_key
from megatron.config.schema.training import CheckpointConfig
from megatron.files import atomic_file, read_json
from megatron.messages import UserError, notice, say
from megatron.plan.continuation import changed_settings, format_changes, loads_itself, without_keys
from megatron.plan.resolve import ResolvedRun, build_run_splits, data_position_of, resolve_run
from megatron.plan.resuming import resolve_as_new
from megatron.plan.save_folder import evaluation_marker, lock_save_folder, read_run_curves
from megatron.plan.settings import settings_for
from megatron.tracking.metrics_file import Curves
from megatron.train import job

MOST_POINTS = 1000
_OWN_KEYS = ("save", "log_dir", "tensorboard_dir")
_LONGEST_NAME = 120

Values = dict[str, Any]


@dataclass(frozen=True)
class Point:
    values: Values

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={json.dumps(value)}" for key, value in self.values.items()]

    @property
    def name(self) -> str:
        """Of its folder. It does not depend on the order of the options, or on the other points."""
        plain = ",".join(f"{key}={written(value)}" for key, value in sorted(self.values.items()))
        safe = re.sub(r"[^\w.,=+-]+", "_", plain, flags=re.ASCII)[:_LONGEST_NAME]
        return plain if safe == plain else f"{safe}-{hashlib.sha256(plain.encode()).hexdigest()[:8]}"


def written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def parse_axis(option: str) -> list[Values]:
    """`lr=1e-3,2e-3`, or for keys that change together, `hidden_size,num_attention_heads=[64,2],[128,4]`."""
    names, equals, text = option.partition("=")
    keys = [name.strip().replace("-", "_") for name in names.split(",")]
    values = yaml_text.parse(f"[{text}]", f"--grid {names}").value if equals and all(keys) else None
    if not values or not isinstance(values, list):
        raise UserError(f"--grid {show(option)}: write it as key=value,value, such as --grid lr=1e-3,2e-3.")
    rows = [[value] for value in values] if len(keys) == 1 else values
    if not all(isinstance(row, list) and len(row) == len(keys) for row in rows):
        raise UserError(f"--grid {names}: give lists of {len(keys)} values, as in a,b=[1,2],[3,4].")
    if len({written(row) for row in rows}) < len(rows):
        raise UserError(f"--grid {names} has a value twice. Give each once.")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def points_of(axes: Sequence[list[Values]]) -> list[Point]:
    """The last axis changes fastest."""
    keys = [canonical_key(key) for axis in axes for key in axis[0]]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise UserError(f"`{twice[0]}` is in the grid twice. Give all its values in one --grid.")
    if taken := [key for key in keys if key in _OWN_KEYS]:
        raise UserError(f"a sweep sets `{taken[0]}` itself, to a folder in --output. Take it out of the grid.")
    if (count := math.prod(map(len, axes))) > MOST_POINTS:
        raise UserError(f"the grid has {count:,} points, and the limit is {MOST_POINTS:,}.")
    return [Point({key: value for part in parts for key, value in part.items()}) for parts in product(*axes)]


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
        with atomic_file(folder / RECORD_FILE) as file:
            file.write(self.model_dump_json(indent=2).encode())

    def defaults_beside(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Those for keys that the user has not written, under any name."""
        taken = {canonical_key(key) for key, value in _flattened(written) if value is not None}
        return {key: value for key, value in self.defaults.items() if key not in taken}


def earlier_defaults(points: Sequence[tuple[ResolvedRun, ResolvedRun]]) -> dict[str, Any]:
    """What all these points take from their checkpoints. Each is given as it goes on, and as it would start today."""
    ignored = CheckpointConfig.model_fields.keys() | _FILLED_IN_AT_START
    found = []
    for begun, new in points:
        today = dict(_flattened(new.config.to_flat()))
        own = _flattened(begun.config.to_flat())
        found.append({key: value for key, value in own if key not in ignored and value != today.get(key)})
        if begun.progress and any(source.version == 1 for source in data_position_of(begun.progress).sources):
            found[-1]["sample_order_version"] = 1
    first = found[0] if found else {}
    return {key: value for key, value in first.items() if all((key, value) in other.items() for other in found)}


def start_name(run: ResolvedRun) -> str | None:
    keys = run.config.checkpoint
    return keys.load and keys.load + f" at step {keys.iteration}" * (keys.iteration is not None)


def start_digest(run: ResolvedRun) -> str:
    """Of the model in `load`, without what the run adds to it."""
    from megatron.checkpoint.opening import open_model
    from megatron.checkpoint.stored import model_digest

    keys = run.config.checkpoint
    return model_digest(open_model(str(keys.load), keys.iteration))


def changes_of(begun: ResolvedRun, new: ResolvedRun) -> list[str]:
    """Between a point's checkpoint and the run that its config would start.

    A run that goes on takes some defaults from its checkpoint, which would hide a key that was removed.
    """
    assert begun.stored and begun.progress and begun.tokenizer
    changes = changed_settings(new.config, begun.stored)
    if new.config.data.precompute_model_id is None:
        changes = without_keys(changes, _FILLED_IN_AT_START)
    if changes:
        return format_changes(changes)
    strict = begun.config.checkpoint.model_copy(update={"allow_data_change": False})
    config = begun.config.model_copy(update={"checkpoint": strict})
    try:
        with redirect_stderr(io.StringIO()):  # the point's own run has given these notes
            splits = build_run_splits(config, begun.tokenizer, begun.progress, begun.progress.global_batch)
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


@dataclass(frozen=True)
class Outcome:
    point: Point
    curves: Curves
    last_step: int | None
    """None if the run has not come to a sound end."""

    def final(self, metric: str) -> float:
        return self.curves.get(metric, {}).get(self.last_step or -1, math.nan)


@dataclass
class Sweep:
    configs: Sequence[str]
    overrides: Sequence[str]
    conf_dir: str | None
    folder: Path
    _record: Record = field(default_factory=Record)

    def run(self, points: Sequence[Point]) -> Iterator[Outcome]:
        """Every point is checked before the first is trained. One that fails does not stop the others.

        One that is stopped, by a signal or `exit_interval`, ends the sweep before its own outcome.
        """
        if not self.folder.exists():  # a mistake leaves no folder behind
            for point in points:
                self._resolve(point)
        with self._holding_folder():
            self._record = Record.read(self.folder) or self._first_record(points)
            finished = self._check(points)
            for number, (point, last_step) in enumerate(zip(points, finished, strict=True), 1):
                say(f"== {number} of {len(points)}: {point.name}" + " has already run" * bool(last_step))
                if not last_step:
                    self._record_start(point)
                    failed = self._train(point)
                    last_step = None if failed else _last_step(self._resolve(point))
                    if not (failed or last_step):
                        return
                yield Outcome(point, read_run_curves(str(self.folder / point.name)), last_step)
            if not all(finished):
                self._check(points)  # each run reads the config and the data anew, and they may have changed since

    @contextmanager
    def _holding_folder(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_save_folder(self.folder))
            except UserError as error:
                raise UserError(str(error).replace("`save`", "--output")) from None
            yield

    def _first_record(self, points: Sequence[Point]) -> Record:
        """Points that have begun without one are an earlier release's, whose defaults then hold for the rest."""
        runs = ((point, self._resolve(point)) for point in points if (self.folder / point.name).exists())
        begun = [(run, self._as_new(point, run) or run) for point, run in runs if run.resuming]
        return Record(defaults=earlier_defaults(begun))

    def _check(self, points: Sequence[Point]) -> list[int | None]:
        """Refuses a point that began as another experiment. Returns the last step of each that is finished."""
        last_steps = []
        compared_models: set[str | None] = set()
        for point in points:
            run = self._resolve(point)
            new = self._as_new(point, run) if run.resuming else run
            if run.resuming and (changes := changes_of(run, new or run)):
                raise self._other_experiment(f"{self.folder / point.name} was trained with", changes)
            if new and (name := start_name(new)) in self._record.models.keys() - compared_models:
                self._check_start(new)
                compared_models.add(name)
            last_steps.append(_last_step(run))
        return last_steps

    def _record_start(self, point: Point) -> None:
        run = self._resolve(point)
        if not run.resuming and run.stored:
            self._check_start(run)
        self._record.write(self.folder)

    def _check_start(self, run: ResolvedRun) -> None:
        name, digest = str(start_name(run)), start_digest(run)
        if self._record.models.setdefault(name, digest) != digest:
            raise self._other_experiment(f"{self.folder} began with", [f"the model in `load`, {name}, was another"])

    def _other_experiment(self, subject: str, changes: Sequence[str]) -> UserError:
        return UserError(
            f"{subject} other settings: {', '.join(changes)}.\nRestore them, or give the sweep another --output."
        )

    def _train(self, point: Point) -> bool:
        """Returns whether it failed."""
        try:
            if job.train(self.configs, self._overrides(point), self.conf_dir):
                raise KeyboardInterrupt
        except UserError as error:
            notice(f"warning: {point.name} failed, and the sweep goes on: {error}")
            return True
        finally:
            gc.collect()  # the engine's parts refer to each other, and would keep their memory
        return False

    def _settings(self, overrides: Sequence[str]) -> Settings:
        return settings_for("train", self.configs, overrides, self.conf_dir)

    def _overrides(self, point: Point) -> list[str]:
        given = [*self.overrides, *point.overrides]
        own = [f"save={json.dumps(str(self.folder / point.name))}", "log_dir=null", "tensorboard_dir=null"]
        values = self._settings(given).values
        if loads_itself(CheckpointConfig.model_construct(load=_text(values, "load"), save=_text(values, "save"))):
            own.append("load=null")  # it only says to resume, and names no model to start from
        return [*given, *Point(self._record.defaults_beside(values)).overrides, *own]

    def _resolve(self, point: Point) -> ResolvedRun:
        try:
            run = resolve_run(self._settings(self._overrides(point)))
            check_trainable(run.config)
        except UserError as error:
            raise UserError(f"at {point.name}: {error}") from None
        return run

    def _as_new(self, point: Point, run: ResolvedRun) -> ResolvedRun | None:
        return resolve_as_new(self._settings(self._overrides(point)), run)


def _text(values: Mapping[str, Any], key: str) -> str | None:
    return value if isinstance(value := values.get(key), str) else None


def _last_step(run: ResolvedRun) -> int | None:
    if not (run.resuming and (progress := run.progress)) or progress.diverged or progress.step != progress.train_iters:
        return None
    return None if evaluation_marker(str(run.config.checkpoint.save), progress.step).is_file() else progress.step

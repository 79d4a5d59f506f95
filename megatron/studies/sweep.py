"""Grid search: train each point of a grid in a folder of its own, one after the other.

A sweep resumes like a run does. Its table must never mix two experiments, so before anything trains, each point that
has begun is compared with what its config would start today: the keys, the data and the initial model. `sweep.json`
holds what the points' checkpoints cannot tell.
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

MAX_POINTS = 1000
RECORD_FILE = "sweep.json"
RECORD_VERSION = 1

_OUTPUT_KEYS = ("save", "log_dir", "tensorboard_dir")  # a sweep sets these for each point
_KEYS_SET_AT_STARTUP = {"precompute_model_id"}  # a checkpoint has them, and a new run does not yet
_MAX_NAME_LENGTH = 120

Values = dict[str, Any]
GridAxis = list[Values]
"""The settings that one `--grid` option lists. Each has a value for the same keys."""


@dataclass(frozen=True)
class Point:
    """One combination of the grid's values."""

    values: Values

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={json.dumps(value)}" for key, value in self.values.items()]

    @property
    def name(self) -> str:
        """The name of its folder, which depends neither on the order of the options nor on the other points."""
        readable = ",".join(f"{key}={format_value(value)}" for key, value in sorted(self.values.items()))
        safe = re.sub(r"[^\w.,=+-]+", "_", readable, flags=re.ASCII)[:_MAX_NAME_LENGTH]
        if safe == readable:
            return readable
        # The hash keeps two points apart that differ only in what was replaced or cut.
        return f"{safe}-{hashlib.sha256(readable.encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Outcome:
    """What one point's run logged."""

    point: Point
    curves: Curves
    last_step: int | None
    """None if the run failed or diverged."""

    def final(self, metric: str) -> float:
        """Return the metric at the last step, or NaN if there is none."""
        return self.curves.get(metric, {}).get(self.last_step or -1, math.nan)


class SweepRecord(BaseModel):
    """The content of `sweep.json`."""

    version: int = RECORD_VERSION
    defaults: dict[str, JsonValue] = {}
    """The defaults of the release that began the sweep, by dotted key, where they differ from today's."""
    models: dict[str, str] = {}
    """The digest of each model that a point has started from, by the model's name."""

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord | None":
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

    def unset_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the recorded defaults of the keys that the user has not set, under any alias."""
        given_keys = {canonical_key(key) for key, value in _flatten(given) if value is not None}
        return {key: value for key, value in self.defaults.items() if key not in given_keys}


def parse_axis(option: str) -> GridAxis:
    """Parse `lr=1e-3,2e-3`, or for keys that change together, `hidden_size,num_attention_heads=[64,2],[128,4]`."""
    names, equals, text = option.partition("=")
    keys = [name.strip().replace("-", "_") for name in names.split(",")]
    values = None
    if equals and all(keys):
        values = yaml_text.parse(f"[{text}]", f"--grid {names}").value
    if not values or not isinstance(values, list):
        raise UserError(f"--grid {show(option)}: write it as key=value,value, such as --grid lr=1e-3,2e-3.")

    rows = values
    if len(keys) == 1:
        rows = [[value] for value in values]
    if not all(isinstance(row, list) and len(row) == len(keys) for row in rows):
        raise UserError(f"--grid {names}: give lists of {len(keys)} values, as in a,b=[1,2],[3,4].")
    if len(set(map(format_value, rows))) < len(rows):
        raise UserError(f"--grid {names} has a value twice. Give each once.")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def grid_points(axes: Sequence[GridAxis]) -> list[Point]:
    """Return the Cartesian product of the axes, with the last one changing fastest."""
    keys = [canonical_key(key) for axis in axes for key in axis[0]]
    for key in keys:
        if keys.count(key) > 1:
            raise UserError(f"`{key}` is in the grid twice. Give all its values in one --grid.")
    for key in keys:
        if key in _OUTPUT_KEYS:
            raise UserError(f"a sweep sets `{key}` itself, to a folder in --output. Take it out of the grid.")
    num_points = math.prod(map(len, axes))
    if num_points > MAX_POINTS:
        raise UserError(f"the grid has {num_points:,} points, and the limit is {MAX_POINTS:,}.")

    points = []
    for combination in product(*axes):
        values: Values = {}
        for part in combination:
            values |= part
        points.append(Point(values))
    return points


def format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"))


@dataclass
class Sweep:
    """The runs of one config in one output folder."""

    configs: Sequence[str]
    overrides: Sequence[str]
    conf_dir: str | None
    folder: Path
    _record: SweepRecord = field(default_factory=SweepRecord)

    def run(self, points: Sequence[Point]) -> Iterator[Outcome]:
        """Validate every point, and then train the unfinished ones and yield each outcome.

        A point that fails does not stop the others. One that is stopped, by a signal or `exit_interval`, ends the sweep
        without an outcome of its own.
        """
        if not self.folder.exists():  # validate first, so that a mistake leaves no folder behind
            for point in points:
                self._resolve(point)
        with self._lock_folder():
            self._record = SweepRecord.read(self.folder) or self._new_record(points)
            last_steps = self._validate(points)
            for number, (point, last_step) in enumerate(zip(points, last_steps, strict=True), 1):
                heading = f"== {number} of {len(points)}: {point.name}"
                if last_step:
                    say(f"{heading} has already run")
                else:
                    say(heading)
                    self._record_initial_model(point)
                    if self._train(point):
                        last_step = _finished_step(self._resolve(point))
                        if not last_step:
                            return
                yield Outcome(point, read_run_curves(str(self.folder / point.name)), last_step)
            if not all(last_steps):
                # Each run reads the config and the data anew, and they may have changed during the sweep.
                self._validate(points)

    @contextmanager
    def _lock_folder(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_save_folder(self.folder))
            except UserError as error:
                raise UserError(str(error).replace("`save`", "--output")) from None
            yield

    def _new_record(self, points: Sequence[Point]) -> SweepRecord:
        """Create the record of a sweep that has none.

        If points have begun all the same, an earlier release began them. The defaults that they all took from it are
        recorded, so that the remaining points use them too.
        """
        started = []
        for point in points:
            if not (self.folder / point.name).exists():
                continue
            run = self._resolve(point)
            if run.resuming:
                started.append(_inherited_defaults(run, self._resolve_as_new(point, run) or run))
        shared = started[0] if started else {}
        for defaults in started[1:]:
            shared = {key: value for key, value in shared.items() if (key, value) in defaults.items()}
        return SweepRecord(defaults=shared)

    def _validate(self, points: Sequence[Point]) -> list[int | None]:
        """Refuse a point that began as another experiment. Return each point's last step, or None if unfinished."""
        last_steps = []
        unverified_models = set(self._record.models)  # hashing a model is slow, so each is verified once
        for point in points:
            run = self._resolve(point)
            new_run: ResolvedRun | None = run
            if run.resuming:
                new_run = self._resolve_as_new(point, run)
                changes = _changes_since_start(run, new_run or run)
                if changes:
                    raise _other_experiment_error(f"{self.folder / point.name} was trained with", changes)
            if new_run and _initial_model_name(new_run) in unverified_models:
                self._verify_initial_model(new_run)
                unverified_models.remove(_initial_model_name(new_run))
            last_steps.append(_finished_step(run))
        return last_steps

    def _record_initial_model(self, point: Point) -> None:
        run = self._resolve(point)
        if not run.resuming and run.stored:
            self._verify_initial_model(run)
        self._record.write(self.folder)

    def _verify_initial_model(self, run: ResolvedRun) -> None:
        """Record the digest of the model in `load`, or refuse it if another was recorded under its name."""
        from megatron.checkpoint.opening import open_model
        from megatron.checkpoint.stored import model_digest

        keys = run.config.checkpoint
        name = _initial_model_name(run)
        digest = model_digest(open_model(str(keys.load), keys.iteration))
        if self._record.models.setdefault(name, digest) != digest:
            raise _other_experiment_error(f"{self.folder} began with", [f"the model in `load`, {name}, was another"])

    def _train(self, point: Point) -> bool:
        """Train one point, and return whether it ended without an error."""
        try:
            if job.train(self.configs, self._overrides(point), self.conf_dir):
                raise KeyboardInterrupt
        except UserError as error:
            notice(f"warning: {point.name} failed, and the sweep goes on: {error}")
            return False
        finally:
            gc.collect()  # the engine's parts refer to each other, and would keep their memory
        return True

    def _settings(self, overrides: Sequence[str]) -> Settings:
        return settings_for("train", self.configs, overrides, self.conf_dir)

    def _overrides(self, point: Point) -> list[str]:
        """Return a point's `--set` values: the user's, the grid's, the recorded defaults and its output folder."""
        given = [*self.overrides, *point.overrides]
        values = self._settings(given).values
        defaults = Point(self._record.unset_defaults(values)).overrides
        outputs = [f"save={json.dumps(str(self.folder / point.name))}", "log_dir=null", "tensorboard_dir=null"]
        paths = CheckpointConfig.model_construct(load=_text_value(values, "load"), save=_text_value(values, "save"))
        if loads_itself(paths):
            outputs.append("load=null")  # it only says to resume, and names no model to start from
        return [*given, *defaults, *outputs]

    def _resolve(self, point: Point) -> ResolvedRun:
        try:
            run = resolve_run(self._settings(self._overrides(point)))
            check_trainable(run.config)
        except UserError as error:
            raise UserError(f"at {point.name}: {error}") from None
        return run

    def _resolve_as_new(self, point: Point, run: ResolvedRun) -> ResolvedRun | None:
        return resolve_as_new(self._settings(self._overrides(point)), run)


def _inherited_defaults(resumed: ResolvedRun, new_run: ResolvedRun) -> dict[str, Any]:
    """Return the values that a resumed point takes from its checkpoint, and that a new run would not have."""
    ignored = CheckpointConfig.model_fields.keys() | _KEYS_SET_AT_STARTUP
    current = dict(_flatten(new_run.config.to_flat()))
    inherited = {}
    for key, value in _flatten(resumed.config.to_flat()):
        if key not in ignored and value != current.get(key):
            inherited[key] = value
    if resumed.progress and any(source.version == 1 for source in data_position_of(resumed.progress).sources):
        inherited["sample_order_version"] = 1
    return inherited


def _changes_since_start(resumed: ResolvedRun, new_run: ResolvedRun) -> list[str]:
    """Describe how a point's checkpoint differs from the run that its config would start today.

    A resumed run takes some defaults from its checkpoint, which would hide a key that was removed from the config.
    """
    assert resumed.stored and resumed.progress and resumed.tokenizer
    changes = changed_settings(new_run.config, resumed.stored)
    if new_run.config.data.precompute_model_id is None:
        changes = without_keys(changes, _KEYS_SET_AT_STARTUP)
    if changes:
        return format_changes(changes)

    strict = resumed.config.checkpoint.model_copy(update={"allow_data_change": False})
    config = resumed.config.model_copy(update={"checkpoint": strict})
    try:
        with redirect_stderr(io.StringIO()):  # the point's own run has printed these notices
            splits = build_run_splits(config, resumed.tokenizer, resumed.progress, resumed.progress.global_batch)
    except UserError as error:
        return [f"its training data ({str(error).splitlines()[0].rstrip('.:')})"]
    if splits.valid and resumed.progress.validation not in (None, splits.validation_fingerprint):
        return ["its validation data"]
    return []


def _other_experiment_error(subject: str, changes: Sequence[str]) -> UserError:
    return UserError(
        f"{subject} other settings: {', '.join(changes)}.\nRestore them, or give the sweep another --output."
    )


def _initial_model_name(run: ResolvedRun) -> str:
    """Return the name of the model in `load`, which is empty for a run from scratch."""
    keys = run.config.checkpoint
    if not keys.load:
        return ""
    if keys.iteration is None:
        return keys.load
    return f"{keys.load} at step {keys.iteration}"


def _finished_step(run: ResolvedRun) -> int | None:
    """Return the run's last step if it has been trained and evaluated to the end, and otherwise None."""
    progress = run.progress
    if not run.resuming or not progress or progress.diverged or progress.step != progress.train_iters:
        return None
    if evaluation_marker(str(run.config.checkpoint.save), progress.step).is_file():  # it was stopped while evaluating
        return None
    return progress.step


def _text_value(values: Mapping[str, Any], key: str) -> str | None:
    value = values.get(key)
    return value if isinstance(value, str) else None


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested blocks under its dotted key."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

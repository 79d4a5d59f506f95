"""Trains each point of a grid in a folder of its own, one after the other."""

import gc
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.config.loading import Settings
from megatron.config.root import check_trainable
from megatron.config.training import CheckpointConfig
from megatron.messages import UserError, notice, say
from megatron.plan.beginning import loads_itself
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.resuming import as_new
from megatron.plan.save_folder import claimed, curves_of_run, evaluation_marker
from megatron.plan.settings import settings_for
from megatron.studies.experiment import Record, changes_of, earlier_defaults, start_digest, start_name
from megatron.studies.grid import Point
from megatron.tracking.metrics_file import Curves
from megatron.train import job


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
                yield Outcome(point, curves_of_run(str(self.folder / point.name)), last_step)
            if not all(finished):
                self._check(points)  # each run reads the config and the data anew, and they may have changed since

    @contextmanager
    def _holding_folder(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(claimed(self.folder))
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
        return as_new(self._settings(self._overrides(point)), run)


def _text(values: Mapping[str, Any], key: str) -> str | None:
    return value if isinstance(value := values.get(key), str) else None


def _last_step(run: ResolvedRun) -> int | None:
    if not (run.resuming and (progress := run.progress)) or progress.diverged or progress.step != progress.train_iters:
        return None
    return None if evaluation_marker(str(run.config.checkpoint.save), progress.step).is_file() else progress.step

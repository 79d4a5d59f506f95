"""Trains each point of a grid in a folder of its own, one after the other."""

import gc
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron.config.root import check_trainable
from megatron.messages import UserError, notice, say
from megatron.plan.continuation import all_changes
from megatron.plan.resolve import ResolvedRun, resolve_run
from megatron.plan.save_folder import evaluation_marker
from megatron.plan.settings import settings_for
from megatron.studies.grid import Point
from megatron.tracking.metrics_file import FILE_NAME, Curves, read_metrics
from megatron.train import job


@dataclass(frozen=True)
class Outcome:
    point: Point
    curves: Curves
    last_step: int | None
    """None if the run has not come to a sound end."""

    def final(self, metric: str) -> float:
        return self.curves.get(metric, {}).get(self.last_step or -1, math.nan)


@dataclass(frozen=True)
class Sweep:
    configs: Sequence[str]
    overrides: Sequence[str]
    conf_dir: str | None
    folder: Path

    def run(self, points: Sequence[Point]) -> Iterator[Outcome]:
        """Every point is checked before the first is trained. One that fails does not stop the others.

        One that is stopped, by a signal or `exit_interval`, ends the sweep before its own outcome.
        """
        finished = [_last_step(self._resolve(point)) for point in points]
        for number, (point, last_step) in enumerate(zip(points, finished, strict=True), 1):
            say(f"== {number} of {len(points)}: {point.name}" + " has already run" * bool(last_step))
            if not last_step:
                failed = self._train(point)
                last_step = None if failed else _last_step(self._resolve(point))
                if not (failed or last_step):
                    return
            path = self.folder / point.name / FILE_NAME
            curves = next(reversed(read_metrics(path).runs.values()), {}) if path.exists() else {}
            yield Outcome(point, curves, last_step)

    def _train(self, point: Point) -> bool:
        """Returns whether it failed."""
        try:
            if job.train(self.configs, self._overrides(point), self.conf_dir):
                raise KeyboardInterrupt  # before it could save
        except UserError as error:
            notice(f"warning: {point.name} failed, and the sweep goes on: {error}")
            return True
        finally:
            gc.collect()  # the engine's parts refer to each other, and would keep their memory
        return False

    def _overrides(self, point: Point) -> list[str]:
        own = [f"save={json.dumps(str(self.folder / point.name))}", "log_dir=null", "tensorboard_dir=null"]
        return [*self.overrides, *point.overrides, *own]

    def _resolve(self, point: Point) -> ResolvedRun:
        try:
            run = resolve_run(settings_for("train", self.configs, self._overrides(point), self.conf_dir))
            check_trainable(run.config)
        except UserError as error:
            raise UserError(f"at {point.name}: {error}") from None
        if run.resuming and run.stored and (changes := all_changes(run.config, run.stored)):
            raise UserError(
                f"{self.folder / point.name} was trained with other settings: {', '.join(changes)}.\n"
                "Restore them, or give the sweep another --output."
            )
        return run


def _last_step(run: ResolvedRun) -> int | None:
    if not (run.resuming and (progress := run.progress)) or progress.diverged or progress.step != progress.train_iters:
        return None
    return None if evaluation_marker(str(run.config.checkpoint.save), progress.step).is_file() else progress.step

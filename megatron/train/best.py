"""Follows the metric by which a run keeps its best checkpoint."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from megatron.checkpoint.best import BEST_FILE, Best, read_best, write_best
from megatron.checkpoint.bucket_reader import BucketCheckpoint
from megatron.checkpoint.manifest import MANIFEST
from megatron.checkpoint.pruning import best_folder
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel
from megatron.config.training import CheckpointConfig
from megatron.engine.engine import Engine
from megatron.messages import UserError, notice
from megatron.parallel.host_group import HostGroup
from megatron.storage.place import BucketError, BucketPath, Place, place
from megatron.train.saver import Saver


class BestKeeper:
    """Keeps the best value of `keep_best_checkpoint`'s metric, and `best.json`. All ranks make the same calls."""

    def __init__(self, config: CheckpointConfig, resumed: StoredModel | None, measured: str, ranks: HostGroup) -> None:
        """`resumed` is the run's own checkpoint. `measured` is a digest of how this start measures its metrics."""
        self.metric = config.keep_best_checkpoint if config.save else None
        self._run = place(config.save or "")
        self._resumed = resumed
        self._measured = measured
        self._ranks = ranks
        self._best: Best | None = None
        if self.metric and resumed:
            self._best = read_best(self._run)
        self.outdated: Place | None = None
        """The best checkpoint, if its value was measured in another way than the values to come."""
        if self._best is None:
            return
        folder = best_folder(self._run, self._best)
        if not (folder / MANIFEST).is_file():
            self._best = None
        elif (self._best.metric, self._best.measured) != (self.metric, measured):
            self.outdated = folder

    def measure_again(self, engine: Engine, saver: Saver, measure: Callable[[], Mapping[str, float]]) -> None:
        """Evaluate an outdated best again, so that it can be compared. The engine holds its weights meanwhile."""
        if self.outdated is None:
            return
        assert self._best and self._resumed and self.metric
        best = self._best
        value = math.nan
        loaded = _try_weights(engine, self.outdated)
        if not self._ranks.any(not loaded)[0]:
            value = measure().get(self.metric, math.nan)
        engine.hold_weights(self._resumed)
        if math.isfinite(value):
            notice(f"the best checkpoint, of step {best.step}, has {self.metric} {value:.4g} as this run measures it.")
            self._keep(Best(step=best.step, metric=self.metric, value=value, stretch=best.stretch), saver)
        else:
            notice(
                f"{self.outdated} cannot be measured by this run. It is kept, and {BEST_FILE} will name a later one."
            )
            self._best = None

    def is_beaten(self, values: Mapping[str, float], rising: set[str]) -> bool:
        """Whether `values` hold a new best. `rising` names the task scores for which higher is better."""
        metric = self.metric
        if not metric:
            return False
        if metric not in values:
            # Either its group, such as `valid/`, was not measured at this step, or the name is wrong.
            group = metric.partition("/")[0]
            alike = [name for name in values if name.partition("/")[0] == group]
            if alike:
                raise UserError(f"`keep_best_checkpoint` names {metric}, and the run has {', '.join(alike[:20])}.")
            return False
        value = values[metric]
        if not math.isfinite(value):
            return False
        if not self._best:
            return True
        if metric in rising or metric.endswith(("/accuracy", "/margin", "/chosen_reward")):
            return value > self._best.value
        return value < self._best.value

    def record(self, step: int, values: Mapping[str, float], stretch: str | None, saver: Saver) -> None:
        assert self.metric
        self._keep(Best(step=step, metric=self.metric, value=values[self.metric], stretch=stretch), saver)

    def _keep(self, best: Best, saver: Saver) -> None:
        self._best = best.model_copy(update={"measured": self._measured})
        if self._ranks.rank == 0:
            saver.deliver(partial(write_best, self._run, self._best))


def _try_weights(engine: Engine, folder: Place) -> bool:
    try:
        if isinstance(folder, BucketPath):
            engine.hold_weights(BucketCheckpoint(folder))
        else:
            engine.hold_weights(DeepyCheckpoint(folder))
    except BucketError:
        raise
    except UserError:  # it is damaged, or from before the vocabulary grew
        return False
    return True

"""Follows the metric by which a run keeps its best checkpoint."""

import math
from collections.abc import Callable, Mapping
from functools import partial

from megatron.checkpoint.best import BEST_FILE, Best, read_best, write_best
from megatron.config.training import CheckpointConfig
from megatron.messages import UserError, notice
from megatron.parallel.host_group import HostGroup
from megatron.storage.place import place


class BestKeeper:
    """All ranks make the same calls."""

    def __init__(
        self,
        config: CheckpointConfig,
        step: int,
        comparable: bool,
        ranks: HostGroup,
        deliver: Callable[[Callable[[], None]], None],
    ) -> None:
        """`comparable` is false where validation reads other samples than before."""
        self._deliver = deliver
        self._metric = config.keep_best_checkpoint if config.save else None
        self._run, self._writes = place(config.save or ""), ranks.rank == 0
        self._best = read_best(self._run) if config.save else None
        if not (self._metric and (best := self._best)):
            return
        if best.metric != self._metric or best.step > step or not (comparable or best.metric.startswith("eval/")):
            notice(f"{BEST_FILE} names step {best.step}, which this run cannot be compared with. It will be replaced.")
            self._best = None

    def is_beaten(self, values: Mapping[str, float], rising: set[str]) -> bool:
        """`rising` names the scores of which more is better."""
        if not (metric := self._metric):
            return False
        if metric not in values:
            if alike := [name for name in values if name.partition("/")[0] == metric.partition("/")[0]]:
                raise UserError(f"`keep_best_checkpoint` names {metric}, and the run has {', '.join(alike[:20])}.")
            return False
        sign = 1 if metric in rising or metric.endswith(("/accuracy", "/margin", "/chosen_reward")) else -1
        return math.isfinite(values[metric]) and (not self._best or sign * values[metric] > sign * self._best.value)

    def record(self, step: int, values: Mapping[str, float]) -> None:
        assert self._metric
        self._best = Best(step=step, metric=self._metric, value=values[self._metric])
        if self._writes:
            self._deliver(partial(write_best, self._run, self._best))

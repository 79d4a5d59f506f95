"""When checkpoints are written, and writing them beside training."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from megatron.checkpoint.stored import Progress
from megatron.checkpoint.writer import RunDescription, SaveError, save_checkpoint
from megatron.config.training import CheckpointConfig
from megatron.engine.state import ShardedState
from megatron.parallel.host_group import HostGroup


def is_save_step(config: CheckpointConfig, step: int) -> bool:
    factor = config.checkpoint_factor
    if step in (config.extra_save_iters or ()):
        return True
    if not factor or step == 0:
        return False
    if config.checkpoint_scale == "linear":
        return step % max(round(factor), 1) == 0
    power = 1.0
    while round(power) < step and factor > 1:
        power *= factor
    return round(power) == step


class Saver:
    """All ranks make the same calls. `ranks` is for this object alone, since its thread talks on it."""

    def __init__(
        self,
        config: CheckpointConfig,
        state: ShardedState,
        description: RunDescription,
        ranks: HostGroup,
        say: Callable[[str], None],
    ) -> None:
        self._config, self._state, self._description, self._ranks, self._say = config, state, description, ranks, say
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._last_time = time.monotonic()

    @property
    def time_is_up(self) -> bool:
        minutes = self._config.checkpoint_minutes
        return minutes is not None and time.monotonic() - self._last_time >= 60 * minutes

    def save(self, progress: Progress, last: bool = False, prune: bool = True) -> None:
        """A failure ends the run only if this is its `last` save. Otherwise training goes on, and the next is tried."""
        if self._config.save is None:
            return
        self.wait()
        run, keep = Path(self._config.save), self._config.keep_last_n_checkpoints if prune else None
        background = self._config.checkpoint_in_background and not last
        fragments = self._state.fragments(with_optimizer=not self._config.no_save_optim)
        if background:
            fragments = [fragment.snapshot() for fragment in fragments]

        def write() -> None:
            try:
                self._say(f"saved {save_checkpoint(run, fragments, progress, self._description, self._ranks, keep)}")
            except SaveError as error:
                if last:
                    raise
                self._say(f"warning: {error} Training goes on, and the next save will be tried.")

        if background:
            self._pending = self._writer.submit(write)
        else:
            write()
        self._last_time = time.monotonic()

    def wait(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            pending.result()

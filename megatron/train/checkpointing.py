"""The checkpoint schedule, and asynchronous saving to a disk or a bucket.

Follows the metric by which a run keeps its best checkpoint.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from megatron.checkpoint import retention
from megatron.checkpoint.best import BEST_FILE, BestRecord, read_best, write_best
from megatron.checkpoint.folders import find_step_folder, read_latest
from megatron.checkpoint.manifest import MANIFEST
from megatron.checkpoint.reader import BucketCheckpoint, DeepyCheckpoint
from megatron.checkpoint.retention import best_folder
from megatron.checkpoint.stored import Progress, StoredModel
from megatron.checkpoint.writer import (
    Fragment,
    RunDescription,
    SaveError,
    copy_to_bucket,
    save_checkpoint,
    save_to_bucket,
)
from megatron.config.schema.training import CheckpointConfig
from megatron.engine.engine import Engine
from megatron.engine.state import ShardedState
from megatron.messages import UserError, notice
from megatron.parallel.mesh import HostGroup
from megatron.plan.save_folder import UNEVALUATED, RunBucket, evaluation_marker
from megatron.storage.bucket import BucketError, BucketPath, StoragePath, storage_path
from megatron.transfers import resume_retries, stop_retries, stop_retries_on_interrupt


def is_save_step(config: CheckpointConfig, step: int) -> bool:
    """`extra_save_iters`, and the multiples of `checkpoint_factor`, or its powers under the log scale."""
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


def make_up_for_copy(config: CheckpointConfig) -> None:
    """When a run ends without having saved, an earlier attempt may still owe `s3_path` its last checkpoint."""
    bucket = RunBucket.of(config)
    if bucket and bucket.is_copy and (folder := find_step_folder(bucket.on_disk)) and (folder / MANIFEST).is_file():
        bucket.send_records()
        if read_latest(bucket.folder) != folder.name:
            notice(f"saved {copy_to_bucket(folder, bucket.folder)}")
            bucket.send_best()
        for name in bucket.folder.names():
            if name.startswith(UNEVALUATED) and not (bucket.on_disk / name).exists():
                (bucket.folder / name).unlink()


class _Worker:
    """Does one job at a time, on its own thread or on the caller's, where Ctrl-C can end it."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self.pending: Future[None] | None = None

    def start(self, job: Callable[[], None], in_background: bool) -> None:
        self.wait()
        if in_background:
            self.pending = self._thread.submit(job)
        else:
            job()

    @property
    def is_busy(self) -> bool:
        return self.pending is not None and not self.pending.done()

    def wait(self) -> None:
        pending = self.pending
        self.pending = None
        if pending is not None:
            pending.result()


class CheckpointSaver:
    """All ranks make the same calls. `new_group` gives a group to each thread of this object that talks to other ranks.

    A save to the disk never waits for a bucket, since a scheduler's grace time is shorter than an outage. So writing,
    the copy to `s3_path` and the errands each have a thread.

    An errand is the upload or removal of one of the run's small files, such as `best.json`, in a bucket. Errands run in
    order. One that fails stays queued ("owed"), with those behind it. It is tried again with the next errand or save,
    and at the latest when this context ends.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        state: ShardedState,
        description: RunDescription,
        kept: Collection[str],
        new_group: Callable[[], HostGroup],
        say: Callable[[str], None],
    ) -> None:
        self._config = config
        self._state = state
        self._description = description
        self._kept = kept
        self._say = say
        self._bucket = RunBucket.of(config)
        self._ranks = new_group()
        self._copying_ranks = new_group() if self._bucket and self._bucket.is_copy else None
        self._writer = _Worker("checkpoint")
        self._copier = _Worker("copy")
        self._messenger = ThreadPoolExecutor(1, thread_name_prefix="errands")
        self._errands: deque[Callable[[], None]] = deque()
        self._saved_step: int | None = None
        self._saved_optimizer = False
        self._last_time = time.monotonic()

    def __enter__(self) -> "CheckpointSaver":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and not issubclass(kind, Exception):
            stop_retries()
        if kind is not None and self._ranks.size > 1:
            return  # a failure must not wait for a save that the other ranks may never finish
        with stop_retries_on_interrupt():
            self.wait()
            problem = self._wait_for_errands()
        if problem and kind is None:
            raise UserError(f"{problem}\nThe run's last results are not in the bucket. The same command delivers them.")

    def is_due(self, step: int, voters: HostGroup) -> bool:
        """Under `checkpoint_minutes` this is a collective, since the ranks' clocks may disagree."""
        minutes = self._config.checkpoint_minutes
        timed = minutes is not None and voters.any(time.monotonic() - self._last_time >= 60 * minutes)[0]
        return self._config.save is not None and (timed or is_save_step(self._config, step))

    def save(self, progress: Progress, with_optimizer: bool, last: bool = False, prune: bool = True) -> None:
        """A failure ends the run only if this is its `last` save. Otherwise training goes on, and the next is tried."""
        step = progress.step
        if self._config.save is None or (self.has_saved(step) and (self._saved_optimizer or not with_optimizer)):
            return
        run = storage_path(self._config.save)
        background = self._config.checkpoint_in_background and not last
        fragments = self._state.fragments(with_optimizer)
        if background:
            # Training goes on changing the tensors, so the writer's thread gets copies.
            fragments = [fragment.snapshot() for fragment in fragments]
        if last:
            resume_retries()
        written: list[Path] = []

        def write() -> None:
            with self._warning_unless(last):
                folder = self._write(run, fragments, progress)
                self._saved_step = step
                self._saved_optimizer = with_optimizer
                if self._copying_ranks and isinstance(folder, Path):
                    written.append(folder)
                elif prune:
                    self._prune(run, step)
                self._say(f"saved {folder}")

        self._writer.start(write, background)
        writing = self._writer.pending

        def copy() -> None:
            wait([writing] if writing else [])
            for folder in written:
                with self._warning_unless(last):
                    copied = self._copy(folder)
                    if prune:
                        self._prune(run, step)
                    self._say(f"saved {copied}")

        if self._copying_ranks:
            self._copier.start(copy, background)
        self._last_time = time.monotonic()

    @contextmanager
    def _warning_unless(self, last: bool) -> Iterator[None]:
        try:
            yield
        except SaveError as error:
            if last:
                raise
            self._say(f"warning: {error} Training goes on, and the next save will be tried.")

    def _write(self, run: StoragePath, fragments: list[Fragment], progress: Progress) -> StoragePath:
        if not isinstance(run, BucketPath):
            return save_checkpoint(run, fragments, progress, self._description, self._ranks)
        assert self._bucket
        self._wait_for_errands()  # they reach the bucket before the checkpoint does
        return save_to_bucket(self._bucket.folder, fragments, progress, self._description, self._ranks)

    def _copy(self, folder: Path) -> BucketPath:
        assert self._bucket
        self._wait_for_errands()
        try:
            copied = copy_to_bucket(folder, self._bucket.folder, self._copying_ranks)
        except SaveError as error:
            raise SaveError(f"{error} {folder} is saved.") from None
        if self._ranks.rank == 0:
            self._owe(self._bucket.send_best)
        return copied

    def _prune(self, run: StoragePath, step: int) -> None:
        # While an errand is owed, `best.json` may not yet name a checkpoint that has to stay.
        if self._ranks.rank > 0 or self._wait_for_errands():
            return
        keys = self._config
        with suppress(BucketError):  # the next save prunes these too
            retention.prune(run, step, keys.keep_last_n_checkpoints, keys.extra_save_iters or (), self._kept)
            if self._bucket and self._bucket.is_copy:  # the copy keeps all but the temporary ones
                retention.prune(self._bucket.folder, step, None, (), self._kept)

    def deliver(self, errand: Callable[[], None]) -> None:
        """For one rank's write of a small file into `save`. In a bucket, training does not wait for it."""
        if self._bucket and not self._bucket.is_copy:
            self._owe(errand)
        else:
            errand()

    def _owe(self, *errands: Callable[[], None]) -> None:
        self._errands.extend(errands)
        self._messenger.submit(self._run_errands)

    def _wait_for_errands(self) -> Exception | None:
        return self._messenger.submit(self._run_errands).result() if self._bucket else None

    def _run_errands(self) -> Exception | None:
        """Returns the failure that has left some owed."""
        while self._errands:
            try:
                self._errands[0]()
            except (OSError, UserError) as error:
                return error
            self._errands.popleft()
        return None

    @property
    def is_busy(self) -> bool:
        return self._writer.is_busy or self._copier.is_busy

    def wait(self) -> None:
        self._writer.wait()
        self._copier.wait()

    def mark_evaluation(self, step: int, due: bool) -> None:
        """Create or remove the marker which tells a restart that this step's evaluation is still to be done."""
        if self._config.save is None or self._ranks.rank > 0:
            return
        marker = evaluation_marker(self._config.save, step)
        if not isinstance(marker, BucketPath):
            with suppress(OSError):  # the save itself will say that the disk is full
                if due:
                    marker.touch()
                else:
                    marker.unlink()
        if bucket := self._bucket:
            # The evaluation is done only once its results are safe.
            marker = bucket.folder / marker.name
            errands = (marker.touch, bucket.send_records) if due else (bucket.send_records, marker.unlink)
            self._owe(*errands)

    def has_saved(self, step: int) -> bool:
        self._writer.wait()
        return self._saved_step == step

    def whereabouts(self, step: int) -> str:
        return f"Step {step} is saved." if self._saved_step == step else "No checkpoint was written."

    def way_back(self, step: int) -> str:
        return (
            retention.rollback_hint(storage_path(self._config.save), step)
            if self._config.save
            else "Lower the learning rate."
        )


class BestCheckpointTracker:
    """Keeps the best value of `keep_best_checkpoint`'s metric, and `best.json`. All ranks make the same calls."""

    def __init__(self, config: CheckpointConfig, resumed: StoredModel | None, measured: str, ranks: HostGroup) -> None:
        """`resumed` is the run's own checkpoint. `measured` is a digest of how this start measures its metrics."""
        self.metric = config.keep_best_checkpoint if config.save else None
        self._run = storage_path(config.save or "")
        self._resumed = resumed
        self._measured = measured
        self._ranks = ranks
        self._best: BestRecord | None = None
        if self.metric and resumed:
            self._best = read_best(self._run)
        self.outdated: StoragePath | None = None
        """The best checkpoint, if its value was measured in another way than the values to come."""
        if self._best is None:
            return
        folder = best_folder(self._run, self._best)
        if not (folder / MANIFEST).is_file():
            self._best = None
        elif (self._best.metric, self._best.measured) != (self.metric, measured):
            self.outdated = folder

    def measure_again(self, engine: Engine, saver: CheckpointSaver, measure: Callable[[], Mapping[str, float]]) -> None:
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
            self._keep(BestRecord(step=best.step, metric=self.metric, value=value, stretch=best.stretch), saver)
        else:
            notice(
                f"{self.outdated} cannot be measured by this run. It is kept, and {BEST_FILE} will name a later one."
            )
            self._best = None

    def is_beaten(self, values: Mapping[str, float], rising: set[str]) -> bool:
        """Whether `values` hold a new best. `rising` names the metrics for which higher is better."""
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
        if metric in rising or metric.endswith("/accuracy"):
            return value > self._best.value
        return value < self._best.value

    def record(self, step: int, values: Mapping[str, float], stretch: str | None, saver: CheckpointSaver) -> None:
        assert self.metric
        self._keep(BestRecord(step=step, metric=self.metric, value=values[self.metric], stretch=stretch), saver)

    def _keep(self, best: BestRecord, saver: CheckpointSaver) -> None:
        self._best = best.model_copy(update={"measured": self._measured})
        if self._ranks.rank == 0:
            saver.deliver(partial(write_best, self._run, self._best))


def _try_weights(engine: Engine, folder: StoragePath) -> bool:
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

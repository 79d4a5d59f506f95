"""When and how a training run saves checkpoints.

`CheckpointSaver` writes them in the background, to a disk or a bucket, and prunes old ones. `BestCheckpointTracker`
follows the metric of `keep_best_checkpoint`. The format itself is in `megatron/checkpoint/`.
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
from megatron.checkpoint.format import MANIFEST, Progress, find_step_folder, read_latest
from megatron.checkpoint.reader import BucketCheckpoint, DeepyCheckpoint
from megatron.checkpoint.retention import BEST_FILE, BestRecord, best_folder, read_best, write_best
from megatron.checkpoint.stored import StoredModel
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

# A harness task need not declare that higher is better. Its scores with these names are maximised all the same.
_MAXIMISED_SCORES = ("/accuracy", "/margin", "/chosen_reward")


class CheckpointSaver:
    """Saves checkpoints, in the background if the config allows. All ranks make the same calls.

    A save to the disk never waits for a bucket, because a scheduler's grace period is shorter than an outage. So there
    are three threads: one writes the checkpoint, one copies it to `s3_path`, and one runs the sync queue.

    The sync queue uploads or removes the run's small files in a bucket, such as `best.json`, in order. A task that
    fails stays queued with those behind it. It is retried with the next task or save, and at the latest when this
    context exits.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        state: ShardedState,
        description: RunDescription,
        never_pruned: Collection[str],
        new_group: Callable[[], HostGroup],
        say: Callable[[str], None],
    ) -> None:
        """`new_group` is called once for each thread that talks to other ranks, so that their collectives never mix."""
        self._config = config
        self._state = state
        self._description = description
        self._never_pruned = never_pruned
        self._say = say
        self._bucket = RunBucket.of(config)
        self._ranks = new_group()
        self._copy_ranks = None
        if self._bucket and self._bucket.is_copy:
            self._copy_ranks = new_group()
        self._writer = _SerialWorker("checkpoint")
        self._copier = _SerialWorker("copy")
        self._sync_thread = ThreadPoolExecutor(1, thread_name_prefix="bucket-sync")
        self._sync_queue: deque[Callable[[], None]] = deque()
        self._saved_step: int | None = None
        self._saved_optimizer = False
        self._last_save_time = time.monotonic()

    def __enter__(self) -> "CheckpointSaver":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and not issubclass(kind, Exception):
            stop_retries()
        if kind is not None and self._ranks.size > 1:
            return  # a failure must not wait for a save that the other ranks may never finish
        with stop_retries_on_interrupt():
            self.wait()
            problem = self._flush_sync_queue()
        if problem and kind is None:
            raise UserError(f"{problem}\nThe run's last results are not in the bucket. The same command delivers them.")

    def is_due(self, step: int, ranks: HostGroup) -> bool:
        """Return whether to save at this step. Under `checkpoint_minutes` the ranks vote, since clocks differ."""
        minutes = self._config.checkpoint_minutes
        is_time = False
        if minutes is not None:
            is_time = ranks.any(time.monotonic() - self._last_save_time >= 60 * minutes)[0]
        return self._config.save is not None and (is_time or is_save_step(self._config, step))

    def save(self, progress: Progress, with_optimizer: bool, last: bool = False, prune: bool = True) -> None:
        """Write a checkpoint, unless this step is saved already, and then prune older ones.

        The `last` save blocks, and its failure ends the run. Any other failure is a warning, and training goes on.
        """
        step = progress.step
        if self._config.save is None:
            return
        if self.has_saved(step) and (self._saved_optimizer or not with_optimizer):
            return
        run = storage_path(self._config.save)
        background = self._config.checkpoint_in_background and not last
        fragments = self._state.fragments(with_optimizer)
        if background:
            # Training goes on changing the tensors, so the writer's thread gets copies.
            fragments = [fragment.snapshot() for fragment in fragments]
        if last:
            resume_retries()
        # The folder that `write` leaves for `copy`. With a copy to make, pruning waits until that is done.
        written: list[Path] = []

        def write() -> None:
            with self._tolerate_failure(last):
                folder = self._write(run, fragments, progress)
                self._saved_step = step
                self._saved_optimizer = with_optimizer
                if self._copy_ranks and isinstance(folder, Path):
                    written.append(folder)
                elif prune:
                    self._prune(run, step)
                self._say(f"saved {folder}")

        self._writer.start(write, background)
        pending_write = self._writer.pending

        def copy() -> None:
            if pending_write:
                wait([pending_write])
            for folder in written:
                with self._tolerate_failure(last):
                    copied = self._copy(folder)
                    if prune:
                        self._prune(run, step)
                    self._say(f"saved {copied}")

        if self._copy_ranks:
            self._copier.start(copy, background)
        self._last_save_time = time.monotonic()

    @contextmanager
    def _tolerate_failure(self, last: bool) -> Iterator[None]:
        """Turn a failed save into a warning, unless it is the run's last."""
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
        self._flush_sync_queue()  # the small files reach the bucket before the checkpoint does
        return save_to_bucket(self._bucket.folder, fragments, progress, self._description, self._ranks)

    def _copy(self, folder: Path) -> BucketPath:
        assert self._bucket
        self._flush_sync_queue()
        try:
            copied = copy_to_bucket(folder, self._bucket.folder, self._copy_ranks)
        except SaveError as error:
            raise SaveError(f"{error} {folder} is saved.") from None
        if self._ranks.rank == 0:
            self._enqueue_sync(self._bucket.send_best)
        return copied

    def _prune(self, run: StoragePath, step: int) -> None:
        # While a sync task is still queued, `best.json` may not yet name a checkpoint that has to stay.
        if self._ranks.rank > 0 or self._flush_sync_queue():
            return
        config = self._config
        with suppress(BucketError):  # the next save prunes these too
            retention.prune(
                run, step, config.keep_last_n_checkpoints, config.extra_save_iters or (), self._never_pruned
            )
            if self._bucket and self._bucket.is_copy:  # the copy keeps all but the temporary ones
                retention.prune(self._bucket.folder, step, None, (), self._never_pruned)

    def write_small_file(self, write: Callable[[], None]) -> None:
        """Run one rank's write of a small file into `save`. If `save` is a bucket, training does not wait for it."""
        if self._bucket and not self._bucket.is_copy:
            self._enqueue_sync(write)
        else:
            write()

    def _enqueue_sync(self, *tasks: Callable[[], None]) -> None:
        self._sync_queue.extend(tasks)
        self._sync_thread.submit(self._drain_sync_queue)

    def _flush_sync_queue(self) -> Exception | None:
        """Wait for the sync thread to try all queued tasks. Return the error that left some queued, if any."""
        if not self._bucket:
            return None
        return self._sync_thread.submit(self._drain_sync_queue).result()

    def _drain_sync_queue(self) -> Exception | None:
        """Run the queued tasks until one fails, and return its error."""
        while self._sync_queue:
            try:
                self._sync_queue[0]()
            except (OSError, UserError) as error:
                return error
            self._sync_queue.popleft()
        return None

    @property
    def is_busy(self) -> bool:
        return self._writer.is_busy or self._copier.is_busy

    def wait(self) -> None:
        """Wait for the save and the copy that are under way."""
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
        bucket = self._bucket
        if not bucket:
            return
        marker = bucket.folder / marker.name
        if due:
            self._enqueue_sync(marker.touch, bucket.send_records)
        else:
            # The evaluation counts as done only once its results are in the bucket.
            self._enqueue_sync(bucket.send_records, marker.unlink)

    def has_saved(self, step: int) -> bool:
        """Return whether `step` is the last one saved, after waiting for a write that is under way."""
        self._writer.wait()
        return self._saved_step == step

    def describe_saved(self, step: int) -> str:
        """Return a sentence for an error message that says whether `step` was saved."""
        if self._saved_step == step:
            return f"Step {step} is saved."
        return "No checkpoint was written."

    def rollback_hint(self, step: int) -> str:
        """Return advice on how to recover from diverged weights at `step`."""
        if not self._config.save:
            return "Lower the learning rate."
        return retention.rollback_hint(storage_path(self._config.save), step)


class BestCheckpointTracker:
    """Tracks `keep_best_checkpoint`'s metric, and writes `best.json`. All ranks make the same calls."""

    def __init__(self, config: CheckpointConfig, resumed: StoredModel | None, measured: str, ranks: HostGroup) -> None:
        """`resumed` is the run's own checkpoint, and `measured` a digest of all that this start's metrics depend on."""
        self.metric = config.keep_best_checkpoint if config.save else None
        self._run = storage_path(config.save or "")
        self._resumed = resumed
        self._metrics_digest = measured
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
        """Re-evaluate an outdated best checkpoint, so that later values can be compared with it.

        The engine holds that checkpoint's weights during the evaluation, and gets the resumed ones back afterwards.
        """
        if self.outdated is None:
            return
        assert self._best and self._resumed and self.metric
        best = self._best
        value = math.nan
        loaded = _try_load_weights(engine, self.outdated)
        if not self._ranks.any(not loaded)[0]:
            value = measure().get(self.metric, math.nan)
        engine.load_eval_weights(self._resumed)
        if math.isfinite(value):
            notice(f"the best checkpoint, of step {best.step}, has {self.metric} {value:.4g} as this run measures it.")
            self._set_best(BestRecord(step=best.step, metric=self.metric, value=value, stretch=best.stretch), saver)
        else:
            notice(
                f"{self.outdated} cannot be measured by this run. It is kept, and {BEST_FILE} will name a later one."
            )
            self._best = None

    def is_new_best(self, values: Mapping[str, float], higher_is_better: set[str]) -> bool:
        """Return whether the tracked metric in `values` beats the best so far."""
        metric = self.metric
        if not metric:
            return False
        if metric not in values:
            # Either its group, such as `valid/`, was not measured at this step, or the name is wrong.
            group = metric.partition("/")[0]
            same_group = [name for name in values if name.partition("/")[0] == group]
            if same_group:
                raise UserError(f"`keep_best_checkpoint` names {metric}, and the run has {', '.join(same_group[:20])}.")
            return False
        value = values[metric]
        if not math.isfinite(value):
            return False
        if not self._best:
            return True
        is_known_score = metric.startswith("eval/") and metric.endswith(_MAXIMISED_SCORES)
        if metric in higher_is_better or is_known_score:
            return value > self._best.value
        return value < self._best.value

    def record(self, step: int, values: Mapping[str, float], stretch: str | None, saver: CheckpointSaver) -> None:
        """Record the checkpoint of `step` as the best."""
        assert self.metric
        self._set_best(BestRecord(step=step, metric=self.metric, value=values[self.metric], stretch=stretch), saver)

    def _set_best(self, best: BestRecord, saver: CheckpointSaver) -> None:
        self._best = best.model_copy(update={"measured": self._metrics_digest})
        if self._ranks.rank == 0:
            saver.write_small_file(partial(write_best, self._run, self._best))


def is_save_step(config: CheckpointConfig, step: int) -> bool:
    """Return whether `step` is in `extra_save_iters`, or a multiple (on the log scale a power) of the factor."""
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


def finish_bucket_copy(config: CheckpointConfig) -> None:
    """Copy the latest checkpoint and the run's records to `s3_path`, if they are not there yet.

    An earlier attempt may have died before its copy, and this one may end without saving anything.
    """
    bucket = RunBucket.of(config)
    if not (bucket and bucket.is_copy):
        return
    folder = find_step_folder(bucket.on_disk)
    if not (folder and (folder / MANIFEST).is_file()):
        return
    bucket.send_records()
    if read_latest(bucket.folder) != folder.name:
        notice(f"saved {copy_to_bucket(folder, bucket.folder)}")
        bucket.send_best()
    for name in bucket.folder.names():
        if name.startswith(UNEVALUATED) and not (bucket.on_disk / name).exists():
            (bucket.folder / name).unlink()


class _SerialWorker:
    """Runs one job at a time: on its own thread, or on the caller's, where Ctrl-C can interrupt it."""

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


def _try_load_weights(engine: Engine, folder: StoragePath) -> bool:
    """Load a checkpoint's weights into the engine for evaluation. Return False if they do not fit this run."""
    try:
        if isinstance(folder, BucketPath):
            engine.load_eval_weights(BucketCheckpoint(folder))
        else:
            engine.load_eval_weights(DeepyCheckpoint(folder))
    except BucketError:
        raise
    except UserError:  # it is damaged, or from before the vocabulary grew
        return False
    return True

"""When checkpoints are written, and writing them beside training."""

import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from megatron.checkpoint import pruning
from megatron.checkpoint.folders import find_step_folder, named_latest
from megatron.checkpoint.manifest import MANIFEST
from megatron.checkpoint.stored import Progress
from megatron.checkpoint.uploading import copy_to_bucket, save_to_bucket
from megatron.checkpoint.writer import Fragment, RunDescription, SaveError, save_checkpoint
from megatron.config.training import CheckpointConfig
from megatron.engine.state import ShardedState
from megatron.messages import UserError, notice
from megatron.parallel.host_group import HostGroup
from megatron.plan.run_bucket import RunBucket
from megatron.plan.save_folder import UNEVALUATED, evaluation_marker
from megatron.storage.place import BucketError, BucketPath, Place, place
from megatron.transfers import give_up, giving_up_on_interrupt, renew_patience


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


def make_up_for_copy(config: CheckpointConfig) -> None:
    """When a run ends without having saved, an earlier attempt may still owe `s3_path` its last checkpoint."""
    bucket = RunBucket.of(config)
    if bucket and bucket.is_copy and (folder := find_step_folder(bucket.on_disk)) and (folder / MANIFEST).is_file():
        bucket.send_records()
        if named_latest(bucket.folder) != folder.name:
            notice(f"saved {copy_to_bucket(folder, bucket.folder)}")
        for name in bucket.folder.names():
            if name.startswith(UNEVALUATED) and not (bucket.on_disk / name).exists():
                (bucket.folder / name).unlink()


class Saver:
    """All ranks make the same calls. `ranks` is for this object alone, since its thread talks on it.

    A run's small files reach a bucket as errands: in order, on the writer's thread. One that fails stays owed, with
    those behind it. It is tried again with the next errand or save, and at the latest when this context ends.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        state: ShardedState,
        description: RunDescription,
        kept: Collection[str],
        ranks: HostGroup,
        say: Callable[[str], None],
    ) -> None:
        self._config, self._state, self._description, self._ranks, self._say = config, state, description, ranks, say
        self._kept, self._bucket = kept, RunBucket.of(config)
        self._saved_step: int | None = None
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._last_time = time.monotonic()
        self._errands: deque[Callable[[], None]] = deque()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and not issubclass(kind, Exception):
            give_up()
        if kind is not None and self._ranks.size > 1:
            return  # a failure must not wait for a save that the other ranks may never finish
        with giving_up_on_interrupt():
            self.wait()
            problem = self._wait_for_errands()
        if problem and kind is None:
            raise UserError(f"{problem}\nThe run's last results are not in the bucket. The same command delivers them.")

    def is_due(self, step: int, voters: HostGroup) -> bool:
        minutes = self._config.checkpoint_minutes
        timed = minutes is not None and voters.any(time.monotonic() - self._last_time >= 60 * minutes)[0]
        return self._config.save is not None and (timed or is_save_step(self._config, step))

    def save(self, progress: Progress, last: bool = False, prune: bool = True) -> None:
        """A failure ends the run only if this is its `last` save. Otherwise training goes on, and the next is tried."""
        self.wait()
        if self._config.save is None or self._saved_step == progress.step:
            return
        run, keep_last = place(self._config.save), self._config.keep_last_n_checkpoints
        background = self._config.checkpoint_in_background and not last
        fragments = self._state.fragments(with_optimizer=progress.temporary or not self._config.no_save_optim)
        if background:
            fragments = [fragment.snapshot() for fragment in fragments]

        # A background save is itself on the writer's thread.
        run_errands = self._run_errands if background else self._wait_for_errands

        def write() -> None:
            if last:
                renew_patience()
            try:
                folders = self._write(run, fragments, progress, run_errands)
            except SaveError as error:
                if last:
                    raise
                self._say(f"warning: {error} Training goes on, and the next save will be tried.")
                return
            self._saved_step = progress.step
            # While an errand is owed, `best.json` may not yet name a checkpoint that has to stay.
            owing = run_errands() is not None
            if prune and self._ranks.rank == 0 and not owing:
                with suppress(BucketError):  # the next save prunes these too
                    pruning.prune(run, progress.step, keep_last, self._config.extra_save_iters or (), self._kept)
                    if self._bucket and self._bucket.is_copy:  # the copy keeps all but the temporary ones
                        pruning.prune(self._bucket.folder, progress.step, None, (), self._kept)
            self._say(f"saved {folders}")

        if background:
            self._pending = self._writer.submit(write)
        else:
            write()
        self._last_time = time.monotonic()

    def _write(
        self, run: Place, fragments: list[Fragment], progress: Progress, run_errands: Callable[[], object]
    ) -> str:
        """The errands reach the bucket before the checkpoint does. A save to the disk does not wait for them."""
        if isinstance(run, BucketPath):
            assert self._bucket
            run_errands()
            return str(save_to_bucket(self._bucket.folder, fragments, progress, self._description, self._ranks))
        folder = save_checkpoint(run, fragments, progress, self._description, self._ranks)
        if not self._bucket:
            return str(folder)
        self._saved_step = progress.step
        run_errands()
        try:
            return f"{folder} and {copy_to_bucket(folder, self._bucket.folder, self._ranks)}"
        except SaveError as error:
            raise SaveError(f"{error} {folder} is saved.") from None

    def deliver(self, errand: Callable[[], None]) -> None:
        """For one rank's write of a small file into `save`. In a bucket, training does not wait for it."""
        if self._bucket and not self._bucket.is_copy:
            self._owe(errand)
        else:
            errand()

    def _owe(self, *errands: Callable[[], None]) -> None:
        self._errands.extend(errands)
        self._writer.submit(self._run_errands)

    def _wait_for_errands(self) -> Exception | None:
        return self._writer.submit(self._run_errands).result() if self._bucket else None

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
        return self._pending is not None and not self._pending.done()

    def wait(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            pending.result()

    def mark_evaluation(self, step: int, due: bool) -> None:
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
        self.wait()
        return self._saved_step == step

    def whereabouts(self, step: int) -> str:
        return f"Step {step} is saved." if self._saved_step == step else "No checkpoint was written."

    def way_back(self, step: int) -> str:
        return pruning.offer_sound(place(self._config.save), step) if self._config.save else "Lower the learning rate."

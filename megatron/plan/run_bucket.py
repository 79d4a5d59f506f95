"""The bucket of a run, which is its `save` or holds a copy of that, and the small files that go there from the disk."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from megatron.checkpoint.best import BEST_FILE, read_best, write_best
from megatron.checkpoint.folders import saved_steps
from megatron.config.paths import BUCKET_EXTRAS, cache_dir, is_url
from megatron.config.training import CheckpointConfig
from megatron.plan.save_folder import RUN_FILE, UNEVALUATED, checkpoints_in
from megatron.storage.fetching import fetch_file
from megatron.storage.lease import confirm
from megatron.storage.place import BucketPath
from megatron.tracking.metrics_file import FILE_NAME


@dataclass(frozen=True)
class RunBucket:
    folder: BucketPath
    on_disk: Path
    is_copy: bool
    """Whether `s3_path` names it. The checkpoints are then in `on_disk` too."""

    @classmethod
    def of(cls, keys: CheckpointConfig) -> "RunBucket | None":
        if keys.save and is_url(keys.save):
            return cls(BucketPath(keys.save.rstrip("/"), keys.s3_chunk_size), folder_on_disk(keys.save), False)
        if not (keys.save and keys.s3_path and is_url(keys.s3_path)):
            return None
        acl = "bucket-owner-full-control" if BUCKET_EXTRAS.get(keys.s3_path.partition(":")[0]) == "s3" else None
        name = os.path.basename(os.path.abspath(keys.save))
        return cls(BucketPath(keys.s3_path.rstrip("/"), keys.s3_chunk_size, acl) / name, Path(keys.save), True)

    def send_records(self) -> None:
        confirm(self.folder)
        for name in self._records:
            if name == BEST_FILE:
                self.send_best()
            elif (self.on_disk / name).is_file():
                content = (self.on_disk / name).read_bytes()
                if name == FILE_NAME:  # training may be in the middle of a line
                    content = content[: content.rfind(b"\n") + 1]
                (self.folder / name).write_bytes(content)

    def send_best(self) -> None:
        """To a copy, once that has the checkpoint. Until then it goes on naming the best that it has."""
        best = read_best(self.on_disk)
        if best and best.step in saved_steps(self.folder):
            write_best(self.folder, best)

    def fetch_records(self) -> None:
        """A disk that has the checkpoints has the newer records. In the cache, they may be a deleted run's."""
        if self.is_copy and checkpoints_in(str(self.on_disk)):
            return
        self.on_disk.mkdir(parents=True, exist_ok=True)
        markers = [name for name in self.folder.names() if name.startswith(UNEVALUATED)] if self.is_copy else []
        for name in [*self._records, *markers]:
            copy = fetch_file(self.folder / name)
            if not self.is_copy and not _continues(self.on_disk / name, copy):
                (self.on_disk / name).unlink(missing_ok=True)
            if copy.is_file() and not (self.on_disk / name).exists():
                shutil.copyfile(copy, self.on_disk / name)

    @property
    def _records(self) -> list[str]:
        return [FILE_NAME, RUN_FILE, BEST_FILE] if self.is_copy else [FILE_NAME]


def _continues(own: Path, fetched: Path) -> bool:
    """Whether a file on the disk is the bucket's, with lines that an outage kept from being sent."""
    sent = fetched.read_bytes() if fetched.is_file() else b""
    return bool(sent) and own.is_file() and own.read_bytes().startswith(sent)


def folder_on_disk(save: str) -> Path:
    """Where a run's logs go by default."""
    return cache_dir() / "runs" / save.replace("://", "/", 1) if is_url(save) else Path(save)


def home_of(keys: CheckpointConfig) -> str | None:
    """Where the run's checkpoints are: in `save`, unless only its copy has any."""
    bucket = RunBucket.of(keys)
    lost = bucket and bucket.is_copy and not checkpoints_in(keys.save) and checkpoints_in(str(bucket.folder))
    return str(bucket.folder) if bucket and lost else keys.save

"""What `deepy generate`, `chat` and `eval` share: the flags that name a model, and the care for output files."""

import argparse
import io
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from megatron.files import atomic_file
from megatron.jobs.loading import DEFAULT_BATCH_SIZE, InferenceJob, open_job
from megatron.launch import current_rank
from megatron.messages import UserError, notice
from megatron.run.arguments import add_config_arguments, settings_from


def add_model_arguments(parser: argparse.ArgumentParser, batched: bool = True) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--model", help="a run, a checkpoint or a Hugging Face model, in place of the config's `save` and `load`"
    )
    parser.add_argument(
        "--devices", type=int, default=1, metavar="N", help="split the model's layers across N GPUs (default: 1)"
    )
    parser.set_defaults(batch_size=None)
    if batched:
        usual = f"`train_micro_batch_size_per_gpu`, or else {DEFAULT_BATCH_SIZE}"
        text = f"the number of sequences in a batch (default: {usual})"
        parser.add_argument("--batch_size", "--batch-size", type=int, metavar="N", help=text)


def is_spare_rank() -> bool:
    """True in all but the first of the processes that torchrun or srun started."""
    rank = current_rank()
    return rank is not None and rank.rank > 0


def open_job_from_args(args: argparse.Namespace) -> InferenceJob:
    if isinstance(sys.stdout, io.TextIOWrapper):  # samples and tables hold characters that a locale may lack
        sys.stdout.reconfigure(errors="backslashreplace")
    job = open_job(settings_from(args), args.model, args.batch_size, args.devices)
    job.require_head()
    return job


class OutputFile:
    """A file that is written without losing what has its name.

    What the same command wrote earlier moves to a numbered name, so that a command can be run again as it is. Any other
    file stays: a default name gives way to it, and one that the user chose is refused.
    """

    def __init__(self, path: Path, named_by: str | None, overwrite: bool, is_ours: Callable[[Path], bool]) -> None:
        """`named_by` is the flag or key, and None for a default. Nothing is touched until it is written."""
        self.path = path
        self._replaces = overwrite
        self._moves_earlier = False
        if path.is_dir() and named_by:
            raise UserError(f"{named_by} {path} is a folder. Name a file.")
        if not path.is_dir() and (overwrite or not path.is_file() or path.stat().st_size == 0):
            self._replaces = overwrite or os.path.lexists(path)  # it may be a pipe or a terminal
        elif path.is_file() and not path.is_symlink() and is_ours(path):
            self._moves_earlier = True
        elif named_by:
            raise UserError(f"{named_by} {path} exists. Choose another name, or add --overwrite to replace it.")
        else:
            self.path = _numbered(path)

    def open(self) -> BinaryIO:
        """For output that grows."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._make_room()
        return self.path.open("wb" if self._replaces else "xb")

    def write_whole(self, content: bytes) -> None:
        if self.path.exists() and not self.path.is_file():  # such as /dev/stdout
            self.path.write_bytes(content)
            return
        self._make_room()
        with atomic_file(self.path.resolve()) as file:
            file.write(content)

    def _make_room(self) -> None:
        if self._replaces or not os.path.lexists(self.path):
            return
        if self._moves_earlier:
            notice(f"the earlier {self.path} is kept as {self.path.rename(_numbered(self.path))}")
        else:  # another command has taken the name meanwhile
            self.path = _numbered(self.path)


def _numbered(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))

"""The file that `deepy generate` or `deepy eval` writes, which never replaces a user's file unasked."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from megatron.files import atomic_file
from megatron.messages import UserError, notice


class OutputFile:
    """Decides at once what happens to an existing file of the same name, and touches nothing until it is written.

    What the same command wrote earlier moves to a numbered name, so that a command can be run again as it is. Any other
    file stays: a default name gives way to it, and one that the user chose is refused.
    """

    def __init__(self, path: Path, named_by: str | None, overwrite: bool, is_ours: Callable[[Path], bool]) -> None:
        """`named_by` is the flag or key, or None for a default name. `is_ours` recognises this command's output."""
        self.path = path
        self._replaces = overwrite
        self._keeps_backup = False
        if path.is_dir() and named_by:
            raise UserError(f"{named_by} {path} is a folder. Name a file.")
        if not path.is_dir() and (overwrite or not _has_content(path)):
            self._replaces = overwrite or os.path.lexists(path)  # it may be a pipe or a terminal
        elif path.is_file() and not path.is_symlink() and is_ours(path):
            self._keeps_backup = True
        elif named_by:
            raise UserError(f"{named_by} {path} exists. Choose another name, or add --overwrite to replace it.")
        else:
            self.path = _next_free_name(path)

    def open(self) -> BinaryIO:
        """Open the file for output that is written piece by piece."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._make_room()
        return self.path.open("wb" if self._replaces else "xb")

    def write_whole(self, content: bytes) -> None:
        """Write the file atomically."""
        if self.path.exists() and not self.path.is_file():  # such as /dev/stdout
            self.path.write_bytes(content)
            return
        self._make_room()
        with atomic_file(self.path.resolve()) as file:
            file.write(content)

    def _make_room(self) -> None:
        if self._replaces or not os.path.lexists(self.path):
            return
        if self._keeps_backup:
            backup = self.path.rename(_next_free_name(self.path))
            notice(f"the earlier {self.path} is kept as {backup}")
        else:  # another command has taken the name meanwhile
            self.path = _next_free_name(self.path)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _next_free_name(path: Path) -> Path:
    """Return the first of `name-1.ext`, `name-2.ext` and so on that does not exist."""
    names = (path.with_name(f"{path.stem}-{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))

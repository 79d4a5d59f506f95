"""Keeps arrays that are slow to build, shared by the ranks of a node and by later runs."""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from megatron.messages import notice

FORMAT_VERSION = 1
MAPPED_BYTES = 1 << 25

Arrays = tuple[np.ndarray, ...]


def digest(*inputs: object) -> str:
    """A short name for plain values."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


class IndexCache:
    """One file per entry, holding .npy records end to end. No rank relies on another to have written it."""

    def __init__(self, root: Path) -> None:
        self.folder = root / "indexes"
        self._writable = True

    def get(self, inputs: tuple[object, ...], build: Callable[[], Arrays], *, worth_keeping: bool) -> Arrays:
        """The flat arrays that `build` returns. `inputs` must hold everything that they depend on."""
        if not worth_keeping:
            return build()
        path = self.folder / f"{digest(*inputs)}.v{FORMAT_VERSION}"
        if found := _read(path):
            return found
        with _lock(path):
            if found := _read(path):
                return found
            arrays = build()
            self._write(path, arrays)
        # The mapped copy is shared between processes, and lets the built one go.
        return _read(path) or arrays

    def _write(self, path: Path, arrays: Arrays) -> None:
        if not self._writable:
            return
        partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                for array in (np.array([len(arrays)]), *arrays):
                    file.write(bytes(-file.tell() % 8))
                    np.lib.format.write_array(file, array, version=(1, 0), allow_pickle=False)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            self._writable = False
            notice(
                f"indexes cannot be cached in {self.folder} ({error.strerror or error}), so each start rebuilds them. "
                "Set data_cache_dir to a writable folder."
            )
        finally:
            with suppress(OSError):
                partial.unlink()


@contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Spare other processes the same work. Correctness rests on the rename, so going without a lock is fine."""
    descriptor = None
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _read(path: Path) -> Arrays | None:
    try:
        with path.open("rb") as file:
            return tuple(_read_array(file) for _ in range(int(_read_array(file)[0])))
    except (OSError, ValueError, EOFError, IndexError):
        return None


def _read_array(file: BinaryIO) -> np.ndarray:
    file.seek(-file.tell() % 8, os.SEEK_CUR)
    np.lib.format.read_magic(file)
    (length,), _, dtype = np.lib.format.read_array_header_1_0(file)
    start, size = file.tell(), length * dtype.itemsize
    if size < MAPPED_BYTES:
        return np.frombuffer(file.read(size), dtype, length)
    array = np.asarray(np.memmap(file, dtype, "r", start, length))
    file.seek(start + size)
    return array

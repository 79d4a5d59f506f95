"""Keeps arrays that are slow to build, shared by the ranks of a node and by later runs."""

import hashlib
import io
import os
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from megatron.data.indexed import map_file
from megatron.files import atomic_cache_file, file_lock
from megatron.messages import UserError, notice

FORMAT_VERSION = 2
ALIGNMENT = 8
HEADER_BYTES = 256

Arrays = tuple[np.ndarray, ...]


def digest(*inputs: object) -> str:
    """A short name for plain values."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


class IndexCache:
    """One file per entry, holding .npy records end to end. No rank relies on another to have written it.

    The first record has a checksum for each of the others.
    """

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
        with file_lock(path.with_suffix(".lock")):
            existed = os.path.exists(path)
            if found := _read(path):
                return found
            if existed:
                with suppress(OSError):
                    path.unlink()  # it is damaged
            arrays = build()
            self._write(path, arrays)
        # The mapped copy is shared between processes, and lets the built one go.
        return _read(path) or arrays

    def _write(self, path: Path, arrays: Arrays) -> None:
        if not self._writable:
            return
        try:
            with atomic_cache_file(path) as file:
                for array in (_checksums(arrays), *arrays):
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    np.lib.format.write_array(file, array, version=(1, 0), allow_pickle=False)
        except OSError as error:
            self._writable = False
            notice(
                f"indexes cannot be cached in {self.folder} ({error.strerror or error}), so each start rebuilds them. "
                "Set data_cache_dir to a writable folder."
            )


def _checksums(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(np.ascontiguousarray(array).data) for array in arrays], np.int64)


def _read(path: Path) -> Arrays | None:
    try:
        content = map_file(str(path))
        checksums, end = _array_at(content, 0)
        arrays = []
        for _ in checksums:
            array, end = _array_at(content, end)
            arrays.append(array)
    except (UserError, ValueError, EOFError, IndexError):
        return None
    return tuple(arrays) if np.array_equal(_checksums(arrays), checksums) else None


def _array_at(content: np.ndarray, offset: int) -> tuple[np.ndarray, int]:
    """The next record, and where it ends."""
    offset += -offset % ALIGNMENT
    header = io.BytesIO(content[offset : offset + HEADER_BYTES].tobytes())
    np.lib.format.read_magic(header)
    (length,), _, dtype = np.lib.format.read_array_header_1_0(header)
    start = offset + header.tell()
    array = np.frombuffer(content, dtype, length, start)
    return array, start + array.nbytes

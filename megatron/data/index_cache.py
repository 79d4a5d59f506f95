"""An on-disk cache of arrays that are slow to build, shared by the ranks of a node and by later runs.

Each entry is one file of `.npy` records, end to end and aligned so that they can be memory-mapped. The first record
holds a CRC-32 of each of the others, and a damaged entry is rebuilt. A lock lets one process build an entry while the
others wait, but no rank relies on another to have written it.
"""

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
_ALIGNMENT = 8
_MAX_HEADER_BYTES = 256

Arrays = tuple[np.ndarray, ...]


def digest(*inputs: object) -> str:
    """Return a short hash of the `repr` of plain values."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


class IndexCache:
    """The cache in `<root>/indexes`. If that cannot be written, every entry is built in memory."""

    def __init__(self, root: Path) -> None:
        self.folder = root / "indexes"
        self._is_writable = True

    def get(self, key: tuple[object, ...], build: Callable[[], Arrays], *, worth_keeping: bool) -> Arrays:
        """Return the 1-D arrays that `build` returns. `key` must hold everything that they depend on."""
        if not worth_keeping:
            return build()
        path = self.folder / f"{digest(*key)}.v{FORMAT_VERSION}"
        cached = _read_entry(path)
        if cached:
            return cached
        with file_lock(path.with_suffix(".lock")):
            # Another process may have built it while this one waited for the lock.
            existed = os.path.exists(path)
            cached = _read_entry(path)
            if cached:
                return cached
            if existed:
                with suppress(OSError):
                    path.unlink()  # it is damaged
            arrays = build()
            self._write_entry(path, arrays)
        # Prefer the mapped copy: processes share its pages, and the built one can be freed.
        return _read_entry(path) or arrays

    def _write_entry(self, path: Path, arrays: Arrays) -> None:
        if not self._is_writable:
            return
        try:
            with atomic_cache_file(path) as file:
                for array in (_checksums(arrays), *arrays):
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    np.lib.format.write_array(file, array, version=(1, 0), allow_pickle=False)
        except OSError as error:
            self._is_writable = False
            notice(
                f"indexes cannot be cached in {self.folder} ({error.strerror or error}), so each start rebuilds them. "
                "Set data_cache_dir to a writable folder."
            )


def _read_entry(path: Path) -> Arrays | None:
    """Map an entry's arrays. Returns None if it is missing or damaged."""
    try:
        content = map_file(str(path))
        checksums, end = _read_record(content, 0)
        arrays = []
        for _ in checksums:
            array, end = _read_record(content, end)
            arrays.append(array)
    except (UserError, ValueError, EOFError, IndexError):
        return None
    if not np.array_equal(_checksums(arrays), checksums):
        return None
    return tuple(arrays)


def _read_record(content: np.ndarray, offset: int) -> tuple[np.ndarray, int]:
    """Return a view of the next record's array, and the offset at which it ends."""
    offset += -offset % _ALIGNMENT
    header = io.BytesIO(content[offset : offset + _MAX_HEADER_BYTES].tobytes())
    np.lib.format.read_magic(header)
    (length,), _, dtype = np.lib.format.read_array_header_1_0(header)
    start = offset + header.tell()
    array = np.frombuffer(content, dtype, length, start)
    return array, start + array.nbytes


def _checksums(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(np.ascontiguousarray(array).data) for array in arrays], np.int64)

"""GPT-NeoX's `.bin/.idx` datasets: token ids end to end, and an index of the documents' lengths and offsets."""

import ctypes
import glob
import mmap
import os
import struct
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatron.files import draft_for
from megatron.messages import UserError
from megatron.paths import expand_path

if TYPE_CHECKING:
    from megatron.data.digests import WatchedFile

DESCRIPTION_END = ".deepy.json"
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, element type, entries, length of the boundary table
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
_FLOAT_DTYPES: dict[int, np.dtype] = {6: np.dtype("<f4"), 7: np.dtype("<f8")}
_BLOCK = 1 << 18  # index entries handled at a time
_REMEDY = "Copy both files again, or rebuild them with `deepy preprocess`."


def dataset_exists(prefix: str | Path) -> bool:
    return os.path.isfile(f"{prefix}.idx") and os.path.isfile(f"{prefix}.bin")


def find_datasets(names: Sequence[str]) -> list[str]:
    """The prefixes that the user means by prefixes, `.bin` or `.idx` files, globs and folders."""
    prefixes: list[str] = []
    previous = ""
    for name in map(expand_path, names):
        if name.endswith(DESCRIPTION_END) and len(names) > 1:  # a shell's glob names the description too
            continue
        prefix = name.removesuffix(".bin").removesuffix(".idx")
        if (previous, name) == (f"{prefix}.bin", f"{prefix}.idx"):  # a shell's glob names both files of a dataset
            continue
        previous = name
        pattern = os.path.join(glob.escape(name), "*") if os.path.isdir(name) else prefix
        # Either file counts, so that half a dataset is reported and not passed over.
        files = [] if dataset_exists(prefix) else [*glob.glob(f"{pattern}.bin"), *glob.glob(f"{pattern}.idx")]
        prefixes += sorted({file[:-4] for file in files}) or [prefix]
    return prefixes


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class IndexedDataset:
    """The documents of `<prefix>.bin`. Opening checks the whole index, and keeps no file descriptor."""

    def __init__(self, prefix: str | Path, allow_floats: bool = False) -> None:
        """Rewards and log-probabilities are kept as datasets too, and may be floats."""
        self.prefix = str(prefix)
        if not dataset_exists(prefix):
            raise UserError(_explain_missing(self.prefix))
        index, data = map_file(f"{prefix}.idx"), map_file(f"{prefix}.bin")
        self.dtype, count = _read_header(f"{prefix}.idx", index, allow_floats)
        offsets_start = _HEADER.size + 4 * count
        # The file leaves its arrays unaligned, which compiled code cannot take, so the lengths are copied.
        self.sizes: np.ndarray = index[_HEADER.size : offsets_start].view("<i4").copy()
        self._offsets = index[offsets_start : offsets_start + 8 * count].view("<i8")
        self.token_count = self._check_entries()
        expected = self.token_count * self.dtype.itemsize
        if len(data) != expected:
            problem = "is truncated" if len(data) < expected else "does not belong to its index"
            raise UserError(f"{prefix}.bin {problem}: it has {len(data):,} bytes, not {expected:,}.\n{_REMEDY}")
        self.tokens: np.ndarray = data.view(self.dtype)  # all documents end to end, read-only
        self.watched: list[WatchedFile] = []  # see survey.survey_all

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, document: int) -> np.ndarray:
        return self.read(document, 0, int(self.sizes[document]))

    def read(self, document: int, offset: int, length: int) -> np.ndarray:
        offset, length = int(offset), int(length)
        if offset < 0 or length < 0 or offset + length > int(self.sizes[document]):
            raise IndexError(f"document {document} of {self.prefix} has no tokens {offset} to {offset + length}")
        start = int(self._offsets[document]) // self.dtype.itemsize + offset
        return self.tokens[start : start + length].copy()

    def check_unchanged(self) -> None:
        for file in self.watched:
            file.check()

    def __reduce__(self) -> tuple[type, tuple[str, bool]]:
        return type(self), (self.prefix, self.dtype.kind == "f")

    def _check_entries(self) -> int:
        """Every document must start where the one before it ends. Returns the number of tokens."""
        total = 0
        for first in range(0, len(self), _BLOCK):
            sizes = self.sizes[first : first + _BLOCK]
            ends = total + np.cumsum(sizes, dtype=np.int64)
            wrong = (sizes < 0) | (self._offsets[first : first + _BLOCK] != (ends - sizes) * self.dtype.itemsize)
            if wrong.any():
                raise UserError(
                    f"{self.prefix}.idx is damaged: its lengths and offsets disagree at document "
                    f"{first + int(wrong.argmax()):,}.\n{_REMEDY}"
                )
            total = int(ends[-1])
        return total


def _explain_missing(prefix: str) -> str:
    for present, absent in (("bin", "idx"), ("idx", "bin")):
        if os.path.isfile(f"{prefix}.{present}"):
            return f"{prefix}.{absent} is missing, though {prefix}.{present} is there.\n{_REMEDY}"
    problem = f"There is no dataset {prefix}: {prefix}.bin and {prefix}.idx do not exist."
    path = Path(prefix.removesuffix(".bin").removesuffix(".idx"))
    with suppress(OSError):
        folder, start = (path, "") if path.is_dir() else (path.parent, path.name)
        near = sorted(f.with_suffix("") for f in folder.glob("*.idx") if f.name.startswith(start))
        if near:
            return f"{problem}\nDid you mean {' or '.join(map(str, near[:3]))}?"
    return f"{problem}\nMake it with `deepy preprocess`. Relative paths start at {Path.cwd()}."


def _read_header(path: str, index: np.ndarray, allow_floats: bool) -> tuple[np.dtype, int]:
    dtypes = _DTYPES | _FLOAT_DTYPES if allow_floats else _DTYPES
    head = index[: _HEADER.size].tobytes()
    if head.startswith(b"TNTIDX"):
        raise UserError(f"{path} is in the `lazy` or `cached` format. Rebuild it with `deepy preprocess`.")
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        raise UserError(f"{path} is not the index of a dataset: it does not start with MMIDIDX.\n{_REMEDY}")
    if len(head) < _HEADER.size:
        raise UserError(f"{path} is truncated: it has only {len(head)} bytes.\n{_REMEDY}")
    _, version, code, count, boundaries = _HEADER.unpack(head)
    if version != 1:
        raise UserError(f"{path} has format version {version}, and only version 1 is known.\n{_REMEDY}")
    if code not in dtypes:
        raise UserError(f"{path} has element type {code}, which is not a type of token ids.\n{_REMEDY}")
    expected = _HEADER.size + 12 * count + 8 * boundaries
    if len(index) != expected:
        problem = "truncated" if len(index) < expected else "damaged"
        raise UserError(f"{path} is {problem}: it has {len(index):,} bytes, not {expected:,}.\n{_REMEDY}")
    return dtypes[code], count


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def map_file(path: str) -> np.ndarray:
    """A file's bytes, read-only. Python's own mmap keeps a descriptor open, and a blend has thousands of files."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= mmap.PAGESIZE:
                return np.frombuffer(file.read(), np.uint8)
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == ctypes.c_void_p(-1).value:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise UserError(f"{path} cannot be mapped into memory: {error.strerror}.") from None
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


class IndexedWriter:
    """Writes a dataset in constant memory. It appears under its name only when the `with` block ends well."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike) -> None:
        self.prefix = str(prefix)
        self.dtype = np.dtype(dtype)
        self.document_count = 0
        self.token_count = 0
        self._code = {dtype: code for code, dtype in (_DTYPES | _FLOAT_DTYPES).items()}[self.dtype]
        self._finished = False

    def __enter__(self) -> Self:
        self._drafts = ExitStack()
        self._data: BinaryIO = open(self._drafts.enter_context(draft_for(Path(f"{self.prefix}.bin"))), "wb")
        self._index: BinaryIO = open(self._drafts.enter_context(draft_for(Path(f"{self.prefix}.idx"))), "w+b")
        self._index.write(bytes(_HEADER.size))
        return self

    def add(self, tokens: ArrayLike) -> None:
        """Append one document."""
        self.add_many(tokens, [np.size(tokens)])

    def add_many(self, tokens: ArrayLike, sizes: ArrayLike) -> None:
        """Append documents that lie end to end in `tokens`."""
        tokens, sizes = np.asarray(tokens), np.asarray(sizes, np.int64)
        if sizes.sum() != tokens.size:
            raise ValueError(f"the lengths add up to {sizes.sum()}, but there are {tokens.size} tokens")
        self._data.write(_narrow(tokens, self.dtype).data)
        self._index.write(_narrow(sizes, np.dtype("<i4")).data)
        self.document_count += sizes.size
        self.token_count += tokens.size

    def finish(self) -> None:
        """Do all that may fail on a full disk. Datasets that belong together each call this before any appears."""
        if self._finished:
            return
        index, count, total = self._index, self.document_count, 0
        for first in range(0, count, _BLOCK):
            index.seek(_HEADER.size + 4 * first)
            sizes = np.frombuffer(index.read(4 * min(_BLOCK, count - first)), "<i4")
            ends = total + np.cumsum(sizes, dtype=np.int64)
            index.seek(0, os.SEEK_END)
            index.write(((ends - sizes) * self.dtype.itemsize).astype("<i8").data)
            total = int(ends[-1])
        for first in range(0, count + 1, _BLOCK):
            index.write(np.arange(first, min(first + _BLOCK, count + 1), dtype="<i8").data)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, self._code, count, count + 1))
        for file in (self._data, index):
            file.flush()
            os.fsync(file.fileno())
        self._finished = True

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.finish()
                # The old index goes first, so that a kill between the renames cannot pair it with the new tokens.
                Path(f"{self.prefix}.idx").unlink(missing_ok=True)
                os.replace(self._data.name, f"{self.prefix}.bin")
                os.replace(self._index.name, f"{self.prefix}.idx")
        finally:
            for file in (self._data, self._index):
                with suppress(OSError):
                    file.close()
            self._drafts.close()


def _narrow(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if values.size and values.dtype != dtype and (values.min() < limits.min or values.max() > limits.max):
        raise ValueError(f"values from {values.min()} to {values.max()} do not fit {dtype}")
    return np.ascontiguousarray(values, dtype)

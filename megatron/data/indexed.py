"""Reads and writes GPT-NeoX's `.bin/.idx` datasets (Megatron-LM's `mmap` format).

The `.bin` file holds the token ids of all documents, end to end. The `.idx` file holds, in little-endian order:

    header      magic, version, dtype code, number of documents, length of `boundaries`
    sizes       int32 [docs]      each document's length, in tokens
    offsets     int64 [docs]      each document's start in the .bin, in bytes
    boundaries  int64 [docs + 1]  groups entries into documents. Deepy writes 0, 1, 2, ... and never reads it

Labels, rewards and precomputed log-probabilities are stored in the same format, beside their tokens.
"""

import ctypes
import glob
import mmap
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatron.files import draft_for
from megatron.messages import UserError, notice
from megatron.paths import expand_path

DESCRIPTION_SUFFIX = ".deepy.json"
IGNORED_LABEL = -100  # in a label dataset, marks a token that gets no loss

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_INTEGER_DTYPES: dict[int, np.dtype] = {
    1: np.dtype("u1"),
    2: np.dtype("i1"),
    3: np.dtype("<i2"),
    4: np.dtype("<i4"),
    5: np.dtype("<i8"),
    8: np.dtype("<u2"),
}
_ALL_DTYPES: dict[int, np.dtype] = _INTEGER_DTYPES | {6: np.dtype("<f4"), 7: np.dtype("<f8")}
_BLOCK = 1 << 18  # index entries handled at a time
_REBUILD_HINT = "Copy both files again, or rebuild them with `deepy preprocess`."

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class IndexedDataset:
    """A memory-mapped dataset. Opening it validates the whole index, and keeps no file descriptor.

    `allow_floats` is for rewards and log-probabilities.
    """

    def __init__(self, prefix: str | Path, allow_floats: bool = False) -> None:
        self.prefix = str(prefix)
        if not dataset_exists(prefix):
            raise UserError(_explain_missing(self.prefix))
        index = map_file(f"{prefix}.idx")
        data = map_file(f"{prefix}.bin")
        self.dtype, num_documents = _read_header(f"{prefix}.idx", index, allow_floats)

        offsets_start = _HEADER.size + 4 * num_documents
        # The file leaves its arrays unaligned, which compiled code cannot take, so the lengths are copied.
        self.sizes: np.ndarray = index[_HEADER.size : offsets_start].view("<i4").copy()
        self._offsets = index[offsets_start : offsets_start + 8 * num_documents].view("<i8")
        self.token_count = self._validate_index()

        expected = self.token_count * self.dtype.itemsize
        if len(data) != expected:
            problem = "is truncated" if len(data) < expected else "does not belong to its index"
            raise UserError(f"{prefix}.bin {problem}: it has {len(data):,} bytes, not {expected:,}.\n{_REBUILD_HINT}")
        self.tokens: np.ndarray = data.view(self.dtype)  # all documents end to end, read-only
        self.change_checks: list[Callable[[], None]] = []  # set by `scan_datasets`

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, document: int) -> np.ndarray:
        return self.read(document, 0, int(self.sizes[document]))

    def read(self, document: int, offset: int, length: int) -> np.ndarray:
        """Return a copy of `length` tokens of a document, from `offset` on."""
        offset = int(offset)
        length = int(length)
        if offset < 0 or length < 0 or offset + length > int(self.sizes[document]):
            raise IndexError(f"document {document} of {self.prefix} has no tokens {offset} to {offset + length}")
        start = int(self._offsets[document]) // self.dtype.itemsize + offset
        return self.tokens[start : start + length].copy()

    def check_unchanged(self) -> None:
        """Raise `UserError` if one of the files has been overwritten in place since it was scanned."""
        for check in self.change_checks:
            check()

    def __reduce__(self) -> tuple[type, tuple[str, bool]]:
        # Pickle the name and not the tokens. The receiver maps the files again.
        return type(self), (self.prefix, self.dtype.kind == "f")

    def _validate_index(self) -> int:
        """Check that every document starts where the one before it ends. Returns the number of tokens."""
        num_tokens = 0
        for first in range(0, len(self), _BLOCK):
            sizes = self.sizes[first : first + _BLOCK]
            ends = num_tokens + np.cumsum(sizes, dtype=np.int64)
            is_wrong = (sizes < 0) | (self._offsets[first : first + _BLOCK] != (ends - sizes) * self.dtype.itemsize)
            if is_wrong.any():
                raise UserError(
                    f"{self.prefix}.idx is damaged: its lengths and offsets disagree at document "
                    f"{first + int(is_wrong.argmax()):,}.\n{_REBUILD_HINT}"
                )
            num_tokens = int(ends[-1])
        return num_tokens


class IndexedWriter:
    """Writes a dataset in constant memory. The files get their names only if the `with` block ends without an error."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike) -> None:
        self.prefix = str(prefix)
        self.dtype = np.dtype(dtype)
        self.document_count = 0
        self.token_count = 0
        self._dtype_code = {dtype: code for code, dtype in _ALL_DTYPES.items()}[self.dtype]
        self._finished = False

    def __enter__(self) -> Self:
        self._drafts = ExitStack()
        self._data: BinaryIO = open(self._drafts.enter_context(draft_for(Path(f"{self.prefix}.bin"))), "wb")
        self._index: BinaryIO = open(self._drafts.enter_context(draft_for(Path(f"{self.prefix}.idx"))), "w+b")
        self._index.write(bytes(_HEADER.size))  # `finish` fills it in
        return self

    def add(self, tokens: ArrayLike) -> None:
        """Append one document."""
        self.add_many(tokens, [np.size(tokens)])

    def add_many(self, tokens: ArrayLike, sizes: ArrayLike) -> None:
        """Append documents of these `sizes`, which lie end to end in `tokens`."""
        tokens = np.asarray(tokens)
        sizes = np.asarray(sizes, np.int64)
        if sizes.sum() != tokens.size:
            raise ValueError(f"the lengths add up to {sizes.sum()}, but there are {tokens.size} tokens")
        self._data.write(_checked_cast(tokens, self.dtype).data)
        self._index.write(_checked_cast(sizes, np.dtype("<i4")).data)
        self.document_count += sizes.size
        self.token_count += tokens.size

    def finish(self) -> None:
        """Complete the index and flush both files, which is all that can fail on a full disk.

        Call it on each of several datasets that belong together, so that either all of them appear or none does.
        """
        if self._finished:
            return
        index = self._index
        num_documents = self.document_count
        # The offsets follow from the sizes, which are read back from the file in blocks.
        num_tokens = 0
        for first in range(0, num_documents, _BLOCK):
            index.seek(_HEADER.size + 4 * first)
            sizes = np.frombuffer(index.read(4 * min(_BLOCK, num_documents - first)), "<i4")
            ends = num_tokens + np.cumsum(sizes, dtype=np.int64)
            index.seek(0, os.SEEK_END)
            index.write(((ends - sizes) * self.dtype.itemsize).astype("<i8").data)
            num_tokens = int(ends[-1])
        num_boundaries = num_documents + 1
        for first in range(0, num_boundaries, _BLOCK):
            index.write(np.arange(first, min(first + _BLOCK, num_boundaries), dtype="<i8").data)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, 1, self._dtype_code, num_documents, num_boundaries))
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


def dataset_exists(prefix: str | Path) -> bool:
    return os.path.isfile(f"{prefix}.idx") and os.path.isfile(f"{prefix}.bin")


def find_datasets(names: Sequence[str]) -> list[str]:
    """Resolve prefixes, `.bin` or `.idx` files, globs and folders to dataset prefixes.

    A name that matches nothing is passed through, so that opening it gives the error.
    """
    prefixes: list[str] = []
    previous = ""
    for name in map(expand_path, names):
        # A glob that the shell has expanded names a dataset's description and both of its files.
        if name.endswith(DESCRIPTION_SUFFIX) and len(names) > 1:
            continue
        prefix = name.removesuffix(".bin").removesuffix(".idx")
        if previous == f"{prefix}.bin" and name == f"{prefix}.idx":
            continue
        previous = name
        if dataset_exists(prefix):
            prefixes.append(prefix)
            continue
        pattern = os.path.join(glob.escape(name), "*") if os.path.isdir(name) else prefix
        # Either file counts, so that half a dataset is reported and not skipped.
        files = [*glob.glob(f"{pattern}.bin"), *glob.glob(f"{pattern}.idx")]
        prefixes += sorted({file[: -len(".bin")] for file in files}) or [prefix]
    return prefixes


def without_links(prefixes: list[str]) -> list[str]:
    """Drop the prefixes that are links to an earlier one. A prefix that is simply given twice is meant to repeat."""
    first_names: dict[str, str] = {}
    links = {}
    for prefix in prefixes:
        first_name = first_names.setdefault(os.path.realpath(f"{prefix}.bin"), prefix)
        if first_name != prefix:
            links[prefix] = first_name
    for link, name in links.items():
        notice(f"{link} is left out: it is the same dataset as {name}.")
    return [prefix for prefix in prefixes if prefix not in links]


def token_dtype(vocab_size: int) -> np.dtype:
    """Return the dtype for the token ids of a vocabulary of this size."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def map_file(path: str) -> np.ndarray:
    """Map a file into memory, as read-only bytes.

    This calls libc, because Python's `mmap` keeps a descriptor open, and a blend can have thousands of files.
    """
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= mmap.PAGESIZE:
                return np.frombuffer(file.read(), np.uint8)
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == ctypes.c_void_p(-1).value:  # MAP_FAILED
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise UserError(f"{path} cannot be mapped into memory: {error.strerror}.") from None
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # unmaps when the last view is gone
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)


def _read_header(path: str, index: np.ndarray, allow_floats: bool) -> tuple[np.dtype, int]:
    """Validate the header and the size of an index. Returns its dtype and its number of documents."""
    dtypes = _ALL_DTYPES if allow_floats else _INTEGER_DTYPES
    head = index[: _HEADER.size].tobytes()
    if head.startswith(b"TNTIDX"):
        raise UserError(f"{path} is in the `lazy` or `cached` format. Rebuild it with `deepy preprocess`.")
    if not _MAGIC.startswith(head[: len(_MAGIC)]):
        raise UserError(f"{path} is not the index of a dataset: it does not start with MMIDIDX.\n{_REBUILD_HINT}")
    if len(head) < _HEADER.size:
        raise UserError(f"{path} is truncated: it has only {len(head)} bytes.\n{_REBUILD_HINT}")
    _, version, code, num_documents, num_boundaries = _HEADER.unpack(head)
    if version != 1:
        raise UserError(f"{path} has format version {version}, and only version 1 is known.\n{_REBUILD_HINT}")
    if code not in dtypes:
        raise UserError(f"{path} has element type {code}, which is not a type of token ids.\n{_REBUILD_HINT}")
    expected = _HEADER.size + (4 + 8) * num_documents + 8 * num_boundaries
    if len(index) != expected:
        problem = "truncated" if len(index) < expected else "damaged"
        raise UserError(f"{path} is {problem}: it has {len(index):,} bytes, not {expected:,}.\n{_REBUILD_HINT}")
    return dtypes[code], num_documents


def _explain_missing(prefix: str) -> str:
    for present, absent in (("bin", "idx"), ("idx", "bin")):
        if os.path.isfile(f"{prefix}.{present}"):
            return f"{prefix}.{absent} is missing, though {prefix}.{present} is there.\n{_REBUILD_HINT}"
    problem = f"There is no dataset {prefix}: {prefix}.bin and {prefix}.idx do not exist."
    path = Path(prefix.removesuffix(".bin").removesuffix(".idx"))
    with suppress(OSError):
        if path.is_dir():
            indexes = list(path.glob("*.idx"))
        else:
            indexes = [file for file in path.parent.glob("*.idx") if file.name.startswith(path.name)]
        if indexes:
            similar = sorted(file.with_suffix("") for file in indexes)
            return f"{problem}\nDid you mean {' or '.join(map(str, similar[:3]))}?"
    return f"{problem}\nMake it with `deepy preprocess`. Relative paths start at {Path.cwd()}."


def _checked_cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast to a contiguous array of `dtype`. Raises `ValueError` where NumPy would overflow in silence."""
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if values.size and values.dtype != dtype and (values.min() < limits.min or values.max() > limits.max):
        raise ValueError(f"values from {values.min()} to {values.max()} do not fit {dtype}")
    return np.ascontiguousarray(values, dtype)

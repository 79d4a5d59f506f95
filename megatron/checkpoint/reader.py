"""Reads a Deepy checkpoint, from a disk or a bucket, under any parallel layout.

Each tensor is reassembled from the pieces that the manifest lists (see format.py). No bytes are used before their
checksum has been verified: the whole file's SHA-256 on a disk, and in a bucket each piece's CRC-32, if the manifest
has one.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpoint.format import (
    MANIFEST,
    TOKENIZER_FOLDER,
    Piece,
    Progress,
    damage_error,
    describe_file,
    read_manifest,
    tensor_file,
)
from megatron.checkpoint.stored import WEIGHTS
from megatron.config.errors import show
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.parallel.layers import ShardSpec
from megatron.storage.bucket import BucketPath, StoragePath
from megatron.storage.cache import fetch_folder
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import load_tokenizer

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_FP32_BYTES = 4


class DeepyCheckpoint:
    """A `global_step<n>` folder on a disk, as a StoredModel."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self.source = str(folder)
        self.manifest = read_manifest(folder)
        self.settings: Mapping[str, Any] = self.manifest.config
        self.progress: Progress | None = None if self.manifest.averaged else self.manifest.progress
        self.origin = self.manifest.origin
        self.history = self.manifest.history
        self.config = self._build_model_config()
        self.verified: set[str] = set()
        """The files whose checksums are known to match."""

    @property
    def checks_pieces(self) -> bool:
        """Whether each piece is verified as it is read, so that files need not be verified whole."""
        return False

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return name in self.manifest.tensors and kind in self.manifest.tensors[name].kinds

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        return self._assemble(name, kind, lambda piece: True)

    def read_partly(self, name: str, kind: str, spec: ShardSpec, elements: range) -> Tensor:
        """Return a full-size tensor, but read only the pieces that may overlap these `elements` of the slice `spec`.

        The other pieces are filled with NaN.
        """
        return self._assemble(name, kind, lambda piece: _may_overlap(piece, spec, elements))

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def verify(self, files: Iterable[str] | None = None) -> None:
        """Check the size and checksum of `files`, by default all, against the manifest."""
        if files is None:
            files = self.manifest.files
        for name in files:
            if name in self.verified:
                continue
            expected = self.manifest.files.get(name)
            if expected is None or not (self.folder / name).is_file():
                raise damage_error(self.folder, name, "is missing")
            found = describe_file(self.folder / name)
            if found.bytes != expected.bytes:
                raise damage_error(self.folder, name, f"has {found.bytes} bytes instead of {expected.bytes}")
            if found.sha256 != expected.sha256:
                raise damage_error(self.folder, name, "does not match its checksum")
            self.verified.add(name)

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        files = [name for name in self.manifest.files if name.startswith(f"{TOKENIZER_FOLDER}/")]
        if not files:
            return None
        self.verify(files)
        folder = self._local_tokenizer_folder()
        return load_tokenizer(folder) if folder else None

    def _local_tokenizer_folder(self) -> Path | None:
        return Path(self.source, TOKENIZER_FOLDER)

    def _build_model_config(self) -> ModelConfig:
        """Build the architecture from the stored keys. Refuse one that needs a key or value of a newer release."""
        known = ModelConfig.model_fields
        unsupported = [key for key in self.manifest.needs if key not in known]
        if not unsupported:
            try:
                return ModelConfig.model_validate({key: self.settings[key] for key in known if key in self.settings})
            except ValidationError as error:
                unsupported = list(dict.fromkeys(str(problem["loc"][0]) for problem in error.errors()))
        needed = ", ".join(f"`{key}: {show(self.settings.get(key))}`" for key in unsupported)
        raise UserError(f"the model in {self.folder} needs {needed}, which this Deepy does not have. Upgrade Deepy.")

    def _assemble(self, name: str, kind: str, is_needed: Callable[[Piece], bool]) -> Tensor:
        """Concatenate the ZeRO partitions of each slice, then copy the slices into the full tensor."""
        entry = self.manifest.tensors[name]
        if sum(piece.count for piece in entry.pieces) != math.prod(entry.shape):
            raise damage_error(self.folder, MANIFEST, f"does not cover all of {name}")
        pieces_by_start: dict[int, list[Piece]] = {}
        for piece in sorted(entry.pieces, key=lambda piece: (piece.start, piece.offset)):
            pieces_by_start.setdefault(piece.start, []).append(piece)

        dim = entry.pieces[0].dim
        if dim is None:
            return self._read_flat_slice(name, kind, pieces_by_start[0], is_needed).view(entry.shape)
        full = torch.empty(entry.shape)
        for start, pieces in pieces_by_start.items():
            target = full.narrow(dim, start, pieces[0].stop - start)
            target.copy_(self._read_flat_slice(name, kind, pieces, is_needed).view(target.shape))
        return full

    def _read_flat_slice(self, name: str, kind: str, pieces: list[Piece], is_needed: Callable[[Piece], bool]) -> Tensor:
        parts = []
        for piece in pieces:
            if is_needed(piece):
                parts.append(self._read_piece(name, kind, piece))
            else:
                parts.append(torch.tensor(math.nan).expand(piece.count))
        if len(parts) == 1:
            return parts[0].contiguous()
        return torch.cat(parts)

    def _read_piece(self, name: str, kind: str, piece: Piece) -> Tensor:
        file = tensor_file(kind, piece.rank)
        self.verify([file])
        try:
            # Reopened for each piece, so that the pages of tensors read earlier do not stay mapped.
            with safe_open(Path(self.source, file), framework="pt") as tensors:
                return tensors.get_tensor(name).flatten()
        except SafetensorError as error:
            raise damage_error(self.folder, file, f"cannot be read ({error})") from None


class BucketCheckpoint(DeepyCheckpoint):
    """A checkpoint in a bucket, read in place. Range requests fetch only the pieces that are needed."""

    folder: BucketPath

    def __init__(self, folder: BucketPath) -> None:
        super().__init__(folder)
        self._byte_ranges: dict[str, dict[str, tuple[int, int]]] = {}  # by file, then by tensor

    @property
    def checks_pieces(self) -> bool:
        return all(piece.crc32 for entry in self.manifest.tensors.values() for piece in entry.pieces)

    def _local_tokenizer_folder(self) -> Path | None:
        return fetch_folder(self.folder / TOKENIZER_FOLDER)

    def _read_piece(self, name: str, kind: str, piece: Piece) -> Tensor:
        file = tensor_file(kind, piece.rank)
        if not piece.crc32:
            self.verify([file])
        if file not in self._byte_ranges:
            self._byte_ranges[file] = self._read_header(file)

        start, stop = self._byte_ranges[file].get(name, (0, -1))
        is_inside_file = 0 <= start <= stop <= self.manifest.files[file].bytes
        if is_inside_file and stop - start == _FP32_BYTES * piece.count:
            data = (self.folder / file).read_range(start, stop)
            if not piece.crc32 or zlib.crc32(data) == piece.crc32[self.manifest.tensors[name].kinds.index(kind)]:
                return torch.from_numpy(np.frombuffer(data, "<f4"))
        raise damage_error(self.folder, file, f"does not match the checksum of {name}")

    def _read_header(self, file: str) -> dict[str, tuple[int, int]]:
        """Return each tensor's byte range in a safetensors file. The library itself reads only local files."""
        path = self.folder / file
        expected = self.manifest.files.get(file)
        if expected is None or (info := path.info()) is None:
            raise damage_error(self.folder, file, "is missing")
        if info.size != expected.bytes:
            raise damage_error(self.folder, file, f"has {info.size} bytes instead of {expected.bytes}")

        # The file is the header's length in 8 bytes, the JSON header, and the data.
        data_start = 8 + int.from_bytes(path.read_range(0, 8), "little")
        try:
            if data_start > min(info.size, _MAX_HEADER_BYTES):
                raise ValueError("the header is too long")
            ranges = {}
            for name, entry in json.loads(path.read_range(8, data_start)).items():
                if name != "__metadata__":
                    start, stop = entry["data_offsets"]
                    ranges[name] = (data_start + int(start), data_start + int(stop))
            return ranges
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise damage_error(self.folder, file, "has a header that cannot be read") from None


def _may_overlap(piece: Piece, spec: ShardSpec, elements: range) -> bool:
    """Return False only if the piece certainly holds none of these flat `elements` of the slice `spec`."""
    if piece.dim != spec.dim:
        return True
    is_same_slice = piece.dim is None or (piece.start, piece.stop) == (spec.start, spec.stop)
    if is_same_slice:
        return piece.offset < elements.stop and elements.start < piece.offset + piece.count
    return piece.start < spec.stop and spec.start < piece.stop

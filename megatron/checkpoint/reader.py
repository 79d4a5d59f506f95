"""Reads a Deepy checkpoint, whatever layout wrote it.

Reads a Deepy checkpoint where it lies in a bucket. Only the bytes of the pieces that are asked for are fetched.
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

from megatron.checkpoint.manifest import (
    MANIFEST,
    TOKENIZER_FOLDER,
    Piece,
    damaged,
    describe_file,
    read_manifest,
    tensor_file,
)
from megatron.checkpoint.stored import WEIGHTS, Progress
from megatron.config.errors import show
from megatron.config.schema.model import ModelConfig
from megatron.messages import UserError
from megatron.parallel.layers import ShardSpec
from megatron.storage.bucket import BucketPath, StoragePath
from megatron.storage.cache import fetch_folder
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import load_tokenizer


class DeepyCheckpoint:
    """A StoredModel. No file is used before its checksum has been checked."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self.source = str(folder)
        self.manifest = read_manifest(folder)
        self.settings: Mapping[str, Any] = self.manifest.config
        self.progress: Progress | None = None if self.manifest.averaged else self.manifest.progress
        self.config = self._model_config()
        self.verified: set[str] = set()

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return name in self.manifest.tensors and kind in self.manifest.tensors[name].kinds

    @property
    def checks_pieces(self) -> bool:
        """Whether a tensor's file can be read from without being verified whole."""
        return False

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        return self._assemble(name, kind, lambda piece: True)

    def read_for(self, name: str, kind: str, spec: ShardSpec, elements: range) -> Tensor:
        """Pieces that hold none of these elements of the slice are not read, and are NaN."""
        return self._assemble(name, kind, lambda piece: _may_overlap(piece, spec, elements))

    def _assemble(self, name: str, kind: str, is_wanted: Callable[[Piece], bool]) -> Tensor:
        entry = self.manifest.tensors[name]
        if sum(piece.count for piece in entry.pieces) != math.prod(entry.shape):
            raise damaged(self.folder, MANIFEST, f"does not cover all of {name}")
        slices: dict[int, list[Piece]] = {}
        for piece in sorted(entry.pieces, key=lambda piece: (piece.start, piece.offset)):
            slices.setdefault(piece.start, []).append(piece)
        dim = entry.pieces[0].dim
        if dim is None:
            return self._join(name, kind, slices[0], is_wanted).view(entry.shape)
        full = torch.empty(entry.shape)
        for start, pieces in slices.items():
            target = full.narrow(dim, start, pieces[0].stop - start)
            target.copy_(self._join(name, kind, pieces, is_wanted).view(target.shape))
        return full

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        self.verify(files := self._tokenizer_files)
        return load_tokenizer(Path(self.source, TOKENIZER_FOLDER)) if files else None

    @property
    def _tokenizer_files(self) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(f"{TOKENIZER_FOLDER}/")]

    def verify(self, files: Iterable[str] | None = None) -> None:
        """Check these files, by default all, against the manifest."""
        for name in self.manifest.files if files is None else files:
            if name in self.verified:
                continue
            expected = self.manifest.files.get(name)
            if expected is None or not (self.folder / name).is_file():
                raise damaged(self.folder, name, "is missing")
            found = describe_file(self.folder / name)
            if found.bytes != expected.bytes:
                raise damaged(self.folder, name, f"has {found.bytes} bytes instead of {expected.bytes}")
            if found.sha256 != expected.sha256:
                raise damaged(self.folder, name, "does not match its checksum")
            self.verified.add(name)

    def _model_config(self) -> ModelConfig:
        known = ModelConfig.model_fields
        lacking = [key for key in self.manifest.needs if key not in known]
        if not lacking:
            try:
                return ModelConfig.model_validate({key: self.settings[key] for key in known if key in self.settings})
            except ValidationError as error:
                lacking = list(dict.fromkeys(str(problem["loc"][0]) for problem in error.errors()))
        named = ", ".join(f"`{key}: {show(self.settings.get(key))}`" for key in lacking)
        raise UserError(f"the model in {self.folder} needs {named}, which this Deepy does not have. Upgrade Deepy.")

    def _join(self, name: str, kind: str, pieces: list[Piece], is_wanted: Callable[[Piece], bool]) -> Tensor:
        parts = [
            self._read_piece(name, kind, piece) if is_wanted(piece) else torch.tensor(math.nan).expand(piece.count)
            for piece in pieces
        ]
        return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)

    def _read_piece(self, name: str, kind: str, piece: Piece) -> Tensor:
        self.verify([file := tensor_file(kind, piece.rank)])
        # Opened anew each time, so that the pages of tensors read earlier do not stay mapped.
        try:
            with safe_open(Path(self.source, file), framework="pt") as tensors:
                return tensors.get_tensor(name).flatten()
        except SafetensorError as error:
            raise damaged(self.folder, file, f"cannot be read ({error})") from None


def _may_overlap(piece: Piece, spec: ShardSpec, elements: range) -> bool:
    if piece.dim != spec.dim:
        return True
    if piece.dim is None or (piece.start, piece.stop) == (spec.start, spec.stop):
        return piece.offset < elements.stop and elements.start < piece.offset + piece.count
    return piece.start < spec.stop and spec.start < piece.stop


_LARGEST_HEADER = 100_000_000  # safetensors' own limit


class BucketCheckpoint(DeepyCheckpoint):
    folder: BucketPath

    def __init__(self, folder: BucketPath) -> None:
        super().__init__(folder)
        self._spans: dict[str, dict[str, tuple[int, int]]] = {}

    @property
    def checks_pieces(self) -> bool:
        return all(piece.crc32 for entry in self.manifest.tensors.values() for piece in entry.pieces)

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        self.verify(files := self._tokenizer_files)
        copy = fetch_folder(self.folder / TOKENIZER_FOLDER) if files else None
        return load_tokenizer(copy) if copy else None

    def _read_piece(self, name: str, kind: str, piece: Piece) -> Tensor:
        file = tensor_file(kind, piece.rank)
        if not piece.crc32:
            self.verify([file])
        if file not in self._spans:
            self._spans[file] = self._read_header(file)
        start, stop = self._spans[file].get(name, (0, -1))
        if stop - start == 4 * piece.count and 0 <= start <= stop <= self.manifest.files[file].bytes:
            data = (self.folder / file).read_range(start, stop)
            if not piece.crc32 or zlib.crc32(data) == piece.crc32[self.manifest.tensors[name].kinds.index(kind)]:
                return torch.from_numpy(np.frombuffer(data, "<f4"))
        raise damaged(self.folder, file, f"does not match the checksum of {name}")

    def _read_header(self, file: str) -> dict[str, tuple[int, int]]:
        """Where each tensor's bytes lie. safetensors itself reads only local files."""
        path, expected = self.folder / file, self.manifest.files.get(file)
        if expected is None or (stamp := path.stamp()) is None:
            raise damaged(self.folder, file, "is missing")
        if stamp.size != expected.bytes:
            raise damaged(self.folder, file, f"has {stamp.size} bytes instead of {expected.bytes}")
        end = 8 + int.from_bytes(path.read_range(0, 8), "little")
        try:
            header = json.loads(path.read_range(8, end) if end <= min(stamp.size, _LARGEST_HEADER) else b"")
            offsets = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
            return {name: (end + int(start), end + int(stop)) for name, (start, stop) in offsets.items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise damaged(self.folder, file, "has a header that cannot be read") from None

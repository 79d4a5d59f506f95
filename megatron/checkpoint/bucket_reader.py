"""Reads a Deepy checkpoint where it lies in a bucket. Only the bytes of the pieces that are asked for are fetched."""

import json
import zlib
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from megatron.checkpoint.manifest import TOKENIZER_FOLDER, Piece, damaged, tensor_file
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.storage.fetching import fetch_folder
from megatron.storage.place import BucketPath
from megatron.tokenizer.base import Tokenizer
from megatron.tokenizer.build import load_tokenizer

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

"""`manifest.json`, which describes a Deepy checkpoint. docs/checkpoints.md specifies the format."""

import hashlib
import json
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel, ConfigDict, ValidationError

from megatron.checkpoint.folders import offer_previous
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.stored import Progress
from megatron.messages import UserError
from megatron.storage.bucket import StoragePath

MANIFEST = "manifest.json"
TOKENIZER_FOLDER = "tokenizer"
FORMAT = "deepy-checkpoint"
VERSION = 1


class UnreadableCheckpointError(UserError):
    """The checkpoint itself is at fault, and not the way to it."""


class Piece(BaseModel):
    """The part of a tensor that one rank wrote: a flat range of a slice along one dimension."""

    model_config = ConfigDict(frozen=True)

    rank: int
    dim: int | None = None
    start: int = 0
    stop: int = 0
    offset: int = 0
    count: int
    crc32: tuple[int, ...] = ()
    """Of its bytes, for each of the tensor's kinds. With these, a piece is checked without the rest of its file."""


class TensorEntry(BaseModel):
    shape: tuple[int, ...]
    kinds: tuple[str, ...]
    pieces: list[Piece]


class FileEntry(BaseModel):
    bytes: int
    sha256: str


class Stage(BaseModel):
    """One run that the weights have been through."""

    model_config = ConfigDict(frozen=True)

    objective: str
    start: str | None = None
    """The model that the first stage began from, unless it began from nothing."""
    steps: int
    tokens: int
    data: dict[str, int] = {}
    """The tokens from each dataset, by the file's name."""


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    progress: Progress
    config: dict[str, Any]
    tensors: dict[str, TensorEntry]
    files: dict[str, FileEntry]
    origin: Origin | None = None
    history: tuple[Stage, ...] = ()
    """The runs before this one, oldest first."""
    needs: tuple[str, ...] = ()
    """The model keys that are not at their default. A release that lacks one would compute another function."""

    averaged: dict[str, float] = {}
    """The models that this one is the mean of, with their shares. `progress` is then a placeholder."""

    def to_json(self) -> str:
        content = self.model_dump(mode="json", exclude=None if self.averaged else {"averaged"})
        return json.dumps({**content, "sha256": _digest(content)}, indent=1)


def tensor_file(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05d}.safetensors"


def describe_file(path: StoragePath) -> FileEntry:
    with path.open("rb") as file:
        digest = hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()
        return FileEntry(bytes=file.tell(), sha256=digest)


def damaged(folder: StoragePath, file: str, problem: str) -> UserError:
    return UnreadableCheckpointError(f"the checkpoint {folder} is damaged: {file} {problem}.\n{offer_previous(folder)}")


def read_manifest(folder: StoragePath) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, MANIFEST, f"cannot be read ({error})") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise damaged(folder, MANIFEST, "is not a Deepy manifest")
    if isinstance(content.get("version"), int) and content["version"] > VERSION:
        raise UnreadableCheckpointError(
            f"{folder} has checkpoint format {content['version']}, and this Deepy reads up to {VERSION}. Upgrade Deepy."
        )
    if content.pop("sha256", None) != _digest(content):
        raise damaged(folder, MANIFEST, "does not match its own checksum")
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        raise damaged(folder, MANIFEST, f"is malformed at {error.errors()[0]['loc']}") from None
    if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.files):
        raise damaged(folder, MANIFEST, "names a file outside its folder")
    return manifest


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

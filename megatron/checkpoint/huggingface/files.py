"""The files of a Hugging Face folder: reading and writing weights a tensor at a time, and replacing an export.

An export, or an average, is written to a staging folder and then moved into place. The destination gains the whole
result or nothing, and loses only files that Deepy wrote there earlier. To recognise those, each weights file lists the
files that were written with it, in its safetensors metadata under `FILE_LIST_KEY`.
"""

import json
import math
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpoint.format import MANIFEST
from megatron.checkpoint.pickles import PickledFiles
from megatron.files import draft_for, read_json, remove_abandoned_drafts
from megatron.messages import UserError
from megatron.tokenizer.base import write_json
from megatron.tokenizer.repository import Repository

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX = f"{WEIGHTS_FILE}.index.json"
WEIGHT_FILES = (WEIGHTS_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In order of preference."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_WEIGHT_FILES = (ADAPTER_WEIGHTS, "adapter_model.bin")

FILE_LIST_KEY = "deepy_export_files"
"""Another program that saves the model again drops this entry, so its files do not count as Deepy's."""

Shapes = Mapping[str, tuple[int, ...]]
Dtypes = Mapping[str, torch.dtype]

_SAFETENSORS_DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}
# A folder loads as a model only while it has one of these.
_CONFIG_FILES = (CONFIG, ADAPTER_CONFIG, MANIFEST)
# transformers reads these together with any tokenizer in the same folder.
_TOKENIZER_EXTRAS = ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "additional_chat_templates")
# The staging folders that killed exports of earlier releases have left.
_OLD_STAGING_GLOB = ".unfinished-export-" + "[0-9a-f]" * 8


class WeightFiles:
    """Reads tensors by name from a model's safetensors or PyTorch files, sharded or not."""

    def __init__(self, repository: Repository, candidates: Sequence[str] = WEIGHT_FILES) -> None:
        self._pickles = PickledFiles()
        self.paths: dict[str, Path] = {}
        """The file that holds each tensor."""
        for path in _find_weight_paths(repository, candidates):
            for name in self._tensor_names(path):
                if self.paths.setdefault(name, path) != path:
                    raise UserError(f"{name} is in both {self.paths[name]} and {path}. Download the model again.")

    def read(self, name: str) -> Tensor:
        path = self.paths[name]
        if path.suffix != ".safetensors":
            return self._pickles.copy(self._pickles.load(path)[name])
        # Reopened for each tensor, so that the pages of tensors read earlier do not stay mapped.
        with _open_safetensors(path) as file:
            return file.get_tensor(name)

    def _tensor_names(self, path: Path) -> list[str]:
        if path.suffix != ".safetensors":
            return [name for name, value in self._pickles.load(path).items() if isinstance(value, Tensor)]
        with _open_safetensors(path) as file:
            return list(file.keys())


def plan_shards(shapes: Shapes, dtypes: Dtypes, max_bytes: int) -> dict[str, Shapes]:
    """Assign tensors to files of at most `max_bytes`, in order. A larger tensor gets a file of its own."""
    shards: list[dict[str, tuple[int, ...]]] = []
    free_bytes = 0
    for name, shape in shapes.items():
        size = _num_bytes(shape, dtypes[name])
        if size > free_bytes:
            shards.append({})
            free_bytes = max_bytes
        shards[-1][name] = shape
        free_bytes -= size
    if len(shards) == 1:
        return {WEIGHTS_FILE: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_shard_index(folder: Path, shards: Mapping[str, Shapes], dtypes: Dtypes) -> None:
    """Write the index file that a model in several shards needs."""
    weight_map = {}
    total_size = 0
    for file, shapes in shards.items():
        for name, shape in shapes.items():
            weight_map[name] = file
            total_size += _num_bytes(shape, dtypes[name])
    write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def write_shard(
    path: Path, shapes: Shapes, dtypes: Dtypes, tensors: Iterator[Tensor], metadata: Mapping[str, str]
) -> None:
    """Stream a safetensors file to disk, taking one tensor from `tensors` for each entry of `shapes`.

    The library's own writer would need the whole shard in memory.
    """
    entries = {}
    offset = 0
    for name, shape in shapes.items():
        end = offset + _num_bytes(shape, dtypes[name])
        entries[name] = {"dtype": _SAFETENSORS_DTYPES[dtypes[name]], "shape": shape, "data_offsets": [offset, end]}
        offset = end
    header = json.dumps({"__metadata__": {"format": "pt", **metadata}, **entries}).encode()
    header += b" " * (-len(header) % 8)  # aligns the data to 8 bytes

    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            tensor = next(tensors)
            assert (tensor.shape, tensor.dtype) == (shape, dtypes[name]), name
            file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
            del tensor  # before the next one is made
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def staged_output(folder: Path) -> Iterator[Path]:
    """Yield an empty staging folder. If the block succeeds, its files replace the previous output in `folder`."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    # The staging folder goes inside `folder` if that exists, and otherwise beside it. Either way it is on the same file
    # system, so moving the files takes no space and next to no time. A killed attempt may have left one in either.
    inside = folder / "model"
    for target in (folder, inside):
        remove_abandoned_drafts(target.parent, taken_over=target)
    for leftover in folder.glob(_OLD_STAGING_GLOB):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        with draft_for(inside if folder.is_dir() else folder) as staging:
            staging.mkdir()
            yield staging
            _publish(staging, folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {folder}: {error}. Free some space, or choose another folder.") from None


def validate_no_foreign_files(folder: Path, files: Collection[str]) -> None:
    """Refuse a folder in which an export's `files` would replace, or be loaded with, files that no export wrote."""
    conflicting = {*files, *_CONFIG_FILES, INDEX, ADAPTER_WEIGHTS}
    conflicting.update(path.name for path in folder.glob("model*.safetensors"))
    if TOKENIZER_CONFIG in files:
        conflicting.update(_TOKENIZER_EXTRAS)
    replaceable = previous_output(folder) - {MANIFEST}  # an export must not replace an average
    foreign = sorted(name for name in conflicting - replaceable if (folder / name).exists())
    if foreign:
        raise UserError(
            f"{folder} holds files that no Deepy export wrote: {', '.join(foreign[:5])}.\n"
            "Choose another --output_dir, or move them away."
        )


def previous_output(folder: Path) -> set[str]:
    """Return the names in `folder` that an earlier export or average wrote."""
    listed: set[str] = set()
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, framework="pt") as file:
                names = json.loads((file.metadata() or {}).get(FILE_LIST_KEY, "[]"))
            if path.name in names:  # a renamed copy belongs to the user
                listed.update(names)
        except (SafetensorError, OSError, ValueError, TypeError):
            continue
    return {path.name for path in folder.glob("*") if path.name in listed}


def _publish(staging: Path, folder: Path) -> None:
    if not folder.is_dir():
        staging.rename(folder)
        return

    # New files arrive in the order weights, others, config, and old ones leave in reverse. A mix of two results then
    # has no config, so it never loads, and whatever a kill leaves behind is still listed in a weights file.
    def arrival_order(name: str) -> tuple[bool, bool]:
        return name in _CONFIG_FILES, not name.endswith(".safetensors")

    for name in sorted(previous_output(folder), key=arrival_order, reverse=True):
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink()
    for name in sorted(os.listdir(staging), key=arrival_order):
        (staging / name).replace(folder / name)


def _find_weight_paths(repository: Repository, candidates: Sequence[str]) -> list[Path]:
    """Return the first of `candidates` that exists. If that is an index, return the shards that it names."""
    for candidate in candidates:
        path = repository.find(candidate)
        if path is not None:
            break
    else:
        raise UserError(f"{repository.name} has no weights. Deepy looks for {', '.join(candidates)}.")
    if path.suffix != ".json":
        return [path]

    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise UserError(f"{path} has no `weight_map` from tensors to files. Copy or download it again.")
    for file in weight_map.values():
        if Path(file).name != file:
            raise UserError(f"{path} names {file!r}, which is not in its folder.")
    return [repository.require(file) for file in sorted(set(weight_map.values()))]


def _open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read ({error}). Copy or download it again.") from None


def _num_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) * dtype.itemsize

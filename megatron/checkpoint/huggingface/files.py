"""The files of a Hugging Face model, in a folder or on the hub.

Writes safetensors shards tensor by tensor. The library's own writer needs a whole shard in memory.

The folder that an export or a mean goes to. It gains the whole result or nothing, and loses only an earlier one.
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

from megatron.checkpoint.manifest import MANIFEST
from megatron.checkpoint.pickles import PickledFiles
from megatron.files import draft_for, read_json, remove_abandoned_drafts
from megatron.messages import UserError
from megatron.tokenizer.repository import Repository

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX = f"{WEIGHTS_FILE}.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_PREFIX = "base_model.model."
WEIGHT_FILES = (WEIGHTS_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


class WeightFiles:
    """Knows which file holds each tensor, and reads one tensor at a time."""

    def __init__(self, repository: Repository, files: Sequence[str] = WEIGHT_FILES) -> None:
        self._pickles = PickledFiles()
        self.places: dict[str, Path] = {}
        for path in _weight_paths(repository, files):
            for name in self._names(path):
                if self.places.setdefault(name, path) != path:
                    raise UserError(f"{name} is in both {self.places[name]} and {path}. Download the model again.")

    def read(self, name: str) -> Tensor:
        path = self.places[name]
        if path.suffix != ".safetensors":
            return self._pickles.copy(self._pickles.load(path)[name])
        # Opened anew each time, so that the pages of tensors read earlier do not stay mapped.
        with _open(path) as file:
            return file.get_tensor(name)

    def _names(self, path: Path) -> list[str]:
        if path.suffix != ".safetensors":
            return [name for name, value in self._pickles.load(path).items() if isinstance(value, Tensor)]
        with _open(path) as file:
            return list(file.keys())


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read ({error}). Copy or download it again.") from None


def _weight_paths(repository: Repository, files: Sequence[str]) -> list[Path]:
    path = next(filter(None, map(repository.find, files)), None)
    if path is None:
        raise UserError(f"{repository.name} has no weights. Deepy looks for {', '.join(files)}.")
    if path.suffix != ".json":
        return [path]
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise UserError(f"{path} has no `weight_map` from tensors to files. Copy or download it again.")
    if outside := [file for file in places.values() if Path(file).name != file]:
        raise UserError(f"{path} names {outside[0]!r}, which is not in its folder.")
    return [repository.require(file) for file in sorted(set(places.values()))]


Shapes = Mapping[str, tuple[int, ...]]
Dtypes = Mapping[str, torch.dtype]

_TYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}


def plan_shards(shapes: Shapes, dtypes: Dtypes, max_bytes: int) -> dict[str, Shapes]:
    """The tensors of each file, in the order given. A tensor above the limit gets a file of its own."""
    shards: list[dict[str, tuple[int, ...]]] = []
    free = 0
    for name, shape in shapes.items():
        size = math.prod(shape) * dtypes[name].itemsize
        if size > free:
            shards.append({})
            free = max_bytes
        shards[-1][name] = shape
        free -= size
    if len(shards) == 1:
        return {WEIGHTS_FILE: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_shard(
    path: Path, shapes: Shapes, dtypes: Dtypes, tensors: Iterator[Tensor], metadata: Mapping[str, str]
) -> None:
    """Takes one tensor from `tensors` for each entry of `shapes`."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtypes[name].itemsize
        entries[name] = {"dtype": _TYPE_NAMES[dtypes[name]], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "pt", **metadata}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            tensor = next(tensors)
            assert (tensor.shape, tensor.dtype) == (shape, dtypes[name]), name
            file.write(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
            del tensor
        file.flush()
        os.fsync(file.fileno())


FILE_LIST = "deepy_export_files"
"""The entry of each shard's metadata that lists the export's files. Saving the model again elsewhere drops it."""

_READ_WITH_TOKENIZER = (
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates",
)
# A folder is a model only while it has one of these.
_DESCRIPTIONS = (CONFIG, ADAPTER_CONFIG, MANIFEST)
# How earlier releases named the draft that a killed export leaves.
_EARLIER_DRAFTS = ".unfinished-export-" + "[0-9a-f]" * 8


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, whose files move into `folder` if the block ends without an error."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    inside = folder / "model"
    for target in (folder, inside):  # a killed attempt has its draft beside the folder if that did not exist yet
        remove_abandoned_drafts(target.parent, taken_over=target)
    for draft in folder.glob(_EARLIER_DRAFTS):
        shutil.rmtree(draft, ignore_errors=True)
    try:
        # On the same file system, so that moving the files takes no space and next to no time.
        with draft_for(inside if folder.is_dir() else folder) as staging:
            staging.mkdir()
            yield staging
            _publish(staging, folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {folder}: {error}. Free some space, or choose another folder.") from None


def check_room(folder: Path, files: Collection[str]) -> None:
    """Refuse a folder where the export would replace, or be read together with, files of another origin."""
    in_the_way = {*files, *_DESCRIPTIONS, INDEX, ADAPTER_WEIGHTS}
    in_the_way.update(path.name for path in folder.glob("model*.safetensors"))
    if "tokenizer_config.json" in files:
        in_the_way.update(_READ_WITH_TOKENIZER)
    replaceable = written_earlier(folder) - {MANIFEST}  # a mean is no export
    foreign = sorted(name for name in in_the_way - replaceable if (folder / name).exists())
    if foreign:
        raise UserError(
            f"{folder} holds files that no Deepy export wrote: {', '.join(foreign[:5])}.\n"
            "Choose another --output_dir, or move them away."
        )


def written_earlier(folder: Path) -> set[str]:
    """The names in `folder` that its weights list as written with them."""
    listed: set[str] = set()
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, framework="pt") as file:
                names = json.loads((file.metadata() or {}).get(FILE_LIST, "[]"))
            if path.name in names:  # a renamed copy is the user's
                listed.update(names)
        except (SafetensorError, OSError, ValueError, TypeError):
            continue
    return {path.name for path in folder.glob("*") if path.name in listed}


def _publish(staging: Path, folder: Path) -> None:
    if not folder.is_dir():
        staging.rename(folder)
        return

    def order_of_arrival(name: str) -> tuple[bool, bool]:
        return name in _DESCRIPTIONS, not name.endswith(".safetensors")

    # The description goes first and comes last, so that a mix of two results never loads. The weights go last and
    # come first, so that whatever a kill leaves is still listed as Deepy's own.
    for name in sorted(written_earlier(folder), key=order_of_arrival, reverse=True):
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink()
    for name in sorted((path.name for path in staging.iterdir()), key=order_of_arrival):
        (staging / name).replace(folder / name)

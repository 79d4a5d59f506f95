"""Writes safetensors shards tensor by tensor. The library's own writer needs a whole shard in memory."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.files import WEIGHTS_FILE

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

"""Turns whatever names a model into a StoredModel."""

from pathlib import Path

from megatron.checkpoint.folders import find_step_folder
from megatron.checkpoint.manifest import MANIFEST
from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import StoredModel
from megatron.messages import UserError


def open_model(name: str | Path, iteration: int | None = None) -> StoredModel:
    """`name` is a Deepy or GPT-NeoX run folder, one step's folder of either, or a Hugging Face folder or hub id."""
    path = Path(name).expanduser()
    folder = find_step_folder(path, iteration) or path
    if (folder / MANIFEST).is_file() or any(folder.glob("weights-*.safetensors")):
        return DeepyCheckpoint(folder)
    raise UserError(f"{name} is not a checkpoint.")

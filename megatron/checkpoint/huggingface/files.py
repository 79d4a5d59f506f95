"""The files of a Hugging Face model, in a folder or on the hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.checkpoint.pickles import PickledFiles
from megatron.files import read_json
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

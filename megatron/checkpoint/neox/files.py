"""Finds each tensor shard in the model files of a GPT-NeoX checkpoint, in either pipeline layout."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from megatron.checkpoint.pickles import PickledFiles
from megatron.messages import UserError

_LAYER_FILE = re.compile(r"layer_(\d+)-model_(\d+)-model_states\.pt")
_STATE_FILE = re.compile(r"mp_rank_(\d+)_model_states\.pt")


def is_neox_folder(folder: Path) -> bool:
    return any(folder.glob("*model_states.pt"))


def bare_key(key: str) -> str:
    """`<module number>.<key>`, from any of the spellings of the flat and pipelined models."""
    return re.sub(r"^tied_modules\.embed\.", "0.", key.removeprefix("module.").removeprefix("sequential."))


class ModelFiles:
    def __init__(self, folder: Path, pickles: PickledFiles) -> None:
        self.folder, self.pickles = folder, pickles
        if any(folder.glob("*zero_pp_rank_*_model_states.pt")):
            raise UserError(f"{folder} was saved by ZeRO stage 3, which Deepy does not read. It reads stages 0 to 2.")
        names = [path.name for path in folder.iterdir()]
        layers = [(int(match[1]), int(match[2])) for match in map(_LAYER_FILE.fullmatch, names) if match]
        self.state_ranks = sorted(int(match[1]) for match in map(_STATE_FILE.fullmatch, names) if match)
        self.pipelined = bool(layers)
        # Published weights sometimes come without the `mp_rank` files.
        state = pickles.load(self.state_file(0)) if self.state_ranks or not layers else {}
        self.state = {key: value for key, value in state.items() if key not in ("module", "optimizer")}
        self.recorded: Mapping[str, Any] = state["args"] if isinstance(state.get("args"), dict) else {}
        ranks = [rank for _, rank in layers] or self.state_ranks
        self.tensor_ranks: int = self.recorded.get("model_parallel_size") or max(ranks) + 1
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the first tensor rank's shards, by bare key."""
        for number in sorted({number for number, _ in layers} or {0}):
            self.shapes |= {key: tuple(tensor.shape) for key, tensor in self._tensors(number, 0).items()}

    def state_file(self, rank: int) -> Path:
        return self.folder / f"mp_rank_{rank:02d}_model_states.pt"

    def shard(self, key: str, rank: int) -> Tensor:
        number = int(key.partition(".")[0])
        tensor = self._tensors(number, rank).get(key)
        if tensor is None or tensor.shape != self.shapes[key]:
            raise UserError(f"{self._file(number, rank)} does not hold {key} as the first tensor rank's file does.")
        return self.pickles.copy(tensor)

    def _file(self, number: int, rank: int) -> Path:
        if self.pipelined:
            return self.folder / f"layer_{number:02d}-model_{rank:02d}-model_states.pt"
        return self.state_file(rank)

    def _tensors(self, number: int, rank: int) -> dict[str, Tensor]:
        content = self.pickles.load(self._file(number, rank))
        if self.pipelined:
            return {f"{number}.{key}": value for key, value in content.items() if isinstance(value, Tensor)}
        if not isinstance(content.get("module"), dict):
            raise UserError(f"{self.folder} lacks the layer_*-model_states.pt files that hold its weights.")
        return {bare_key(key): value for key, value in content["module"].items() if isinstance(value, Tensor)}

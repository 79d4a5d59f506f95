"""Reads `torch.save` files without running code from them, and without holding them in memory."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.messages import UserError

_MAPPED_BYTES = 128 << 20


class Record:
    """Stands in for an object of DeepSpeed or numpy. It keeps the attributes and has no behaviour."""

    def __new__(cls, *arguments: object) -> "Record":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


_STAND_INS = (
    "argparse.Namespace",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
)
# A class each, because torch takes a class off its list together with one of its names.
_ALLOWED: list[Any] = [(type("Record", (Record,), {}), name) for name in _STAND_INS]


class PickledFiles:
    """Keeps files mapped between reads. Pages that were read count as memory in use, so it lets go now and then."""

    def __init__(self) -> None:
        self._open: dict[Path, dict[str, Any]] = {}
        self._copied_bytes = 0

    def load(self, path: Path) -> dict[str, Any]:
        if path not in self._open:
            self._open[path] = _load(path)
        return self._open[path]

    def copy(self, mapped: Tensor) -> Tensor:
        self._copied_bytes += mapped.nbytes
        if self._copied_bytes > _MAPPED_BYTES:
            self._open.clear()
            self._copied_bytes = 0
        return mapped.detach().clone(memory_format=torch.contiguous_format)


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy or download the checkpoint again.")
    try:
        with torch.serialization.safe_globals(_ALLOWED), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{path} holds a Python object of type {found[1]}. Unpickling it could run code, so it is refused.\n"
                "If you trust the file, load it with torch.load and save it again without that object."
            ) from None
        if isinstance(error, PermissionError):
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        raise UserError(f"{path} is cut short, damaged or not from torch.save. Copy or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, where a dictionary of tensors is expected.")
    return content

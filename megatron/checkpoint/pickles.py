"""Reads `torch.save` files without running code from them, and without loading them into memory.

GPT-NeoX's checkpoints and older Hugging Face models are pickles. They are opened with `weights_only=True` and
memory-mapped. The DeepSpeed, numpy and argparse objects that GPT-NeoX stores are replaced by inert stubs.
"""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.messages import UserError

_MAX_MAPPED_BYTES = 128 << 20
_STUBBED_GLOBALS = (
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


class _Stub:
    """Replaces a pickled object. It keeps the object's attributes, and has no behaviour."""

    def __new__(cls, *arguments: object) -> "_Stub":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


# Each name needs its own subclass, because torch drops a class from its allowlist together with any one of its names.
_SAFE_GLOBALS: list[Any] = [(type("Stub", (_Stub,), {}), name) for name in _STUBBED_GLOBALS]


class PickledFiles:
    """A cache of memory-mapped pickles.

    Mapped pages count as resident memory once they have been read, so the cache is cleared after every
    `_MAX_MAPPED_BYTES` that are copied out of it.
    """

    def __init__(self) -> None:
        self._contents: dict[Path, dict[str, Any]] = {}
        self._copied_bytes = 0

    def load(self, path: Path) -> dict[str, Any]:
        """Return the file's content. Its tensors are memory-mapped, so pass one through `copy` to keep it."""
        if path not in self._contents:
            self._contents[path] = _load_safely(path)
        return self._contents[path]

    def copy(self, mapped: Tensor) -> Tensor:
        """Return a contiguous copy of a mapped tensor."""
        self._copied_bytes += mapped.nbytes
        if self._copied_bytes > _MAX_MAPPED_BYTES:
            self._contents.clear()
            self._copied_bytes = 0
        return mapped.detach().clone(memory_format=torch.contiguous_format)


def _load_safely(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy or download the checkpoint again.")
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS), warnings.catch_warnings(action="ignore"):
            # torch can map only its zip format.
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(_explain_load_error(path, error)) from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, where a dictionary of tensors is expected.")
    return content


def _explain_load_error(path: Path, error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError):
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if refused:
            return (
                f"{path} holds a Python object of type {refused[1]}. Unpickling it could run code, so it is refused.\n"
                "If you trust the file, load it with torch.load and save it again without that object."
            )
    if isinstance(error, PermissionError):
        return f"{path} cannot be read: {error.strerror}."
    return f"{path} is cut short, damaged or not from torch.save. Copy or download it again."

"""Follows the bytes of all tensors that are alive, as a GPU's allocator would report them."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveTensors(TorchDispatchMode):
    """Counts what is made inside the block. An operator's scratch space is not seen."""

    def __init__(self, existing=()):
        super().__init__()
        self.now = self.peak = 0
        self._existing = [tensor.untyped_storage() for tensor in existing]  # or their views would count as new
        self._sizes = dict.fromkeys(map(id, self._existing), 0)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in [result] if isinstance(result, torch.Tensor) else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        self.peak = max(self.peak, self.now)
        return result

    def _count(self, storage):
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            self.now += storage.nbytes()
            weakref.finalize(storage, self._forget, id(storage))

    def _forget(self, key):
        self.now -= self._sizes.pop(key)

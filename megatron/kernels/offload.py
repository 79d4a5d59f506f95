"""Activation offloading: tensors saved for the backward pass wait in pinned host memory.

Copies run on a side stream, so that they overlap with the computation.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass
class _Offloaded:
    host: Tensor
    device: torch.device
    previous: "_Offloaded | None"
    """The tensor saved before this one, which the backward pass will want next."""
    returned: Tensor | None = None
    """The copy back on the device, once it has been started."""
    arrived: torch.cuda.Event | None = None
    """The end of that copy."""


class HostOffload:
    """For one forward pass. The backward pass wants tensors in reverse order, so unpacking one prefetches the next."""

    def __init__(self) -> None:
        self._last: _Offloaded | None = None
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)

    def finish(self) -> None:
        """Let go of the tensor being copied, once the computation is sure not to reuse its memory too early."""
        if self._in_flight is not None:
            torch.cuda.current_stream().wait_event(self._in_flight[1])
            self._in_flight = None

    def _pack(self, tensor: Tensor) -> _Offloaded | Tensor:
        if tensor.numel() == 0:
            return tensor
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        if tensor.is_cuda:
            self.finish()
            stream = _copy_stream(tensor.device)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                host.copy_(tensor.detach(), non_blocking=True)
            self._in_flight = tensor, stream.record_event()
        else:
            host.copy_(tensor.detach())
        self._last = _Offloaded(host, tensor.device, self._last)
        return self._last


def _unpack(offloaded: _Offloaded | Tensor) -> Tensor:
    if isinstance(offloaded, Tensor):
        return offloaded
    tensor = _fetch(offloaded)
    if offloaded.arrived is not None:
        torch.cuda.current_stream().wait_event(offloaded.arrived)
    if offloaded.previous is not None:
        _fetch(offloaded.previous)
    offloaded.returned = None
    return tensor


def _fetch(offloaded: _Offloaded) -> Tensor:
    """Start the copy back to the device, unless it has been started."""
    if offloaded.returned is None:
        offloaded.returned = torch.empty_like(offloaded.host, device=offloaded.device)
        if offloaded.device.type == "cuda":
            stream = _copy_stream(offloaded.device)
            # The new tensor's memory may still be in use by kernels that are queued.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                offloaded.returned.copy_(offloaded.host, non_blocking=True)
            offloaded.arrived = stream.record_event()
        else:
            offloaded.returned.copy_(offloaded.host)
    return offloaded.returned


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

"""Keeps tensors that are saved for the backward pass in host memory, copying beside the computation."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass
class _Parked:
    host: Tensor
    device: torch.device
    previous: "_Parked | None"
    returned: Tensor | None = None
    arrived: torch.cuda.Event | None = None


class HostOffload:
    """For one forward pass. The backward pass wants tensors in reverse order, so fetching one starts the next."""

    def __init__(self) -> None:
        self._last: _Parked | None = None
        self._in_flight: tuple[Tensor, torch.cuda.Event] | None = None

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._park, _take)

    def finish(self) -> None:
        """Let go of the tensor being copied, once the computation is sure not to reuse its memory too early."""
        if self._in_flight is not None:
            torch.cuda.current_stream().wait_event(self._in_flight[1])
            self._in_flight = None

    def _park(self, tensor: Tensor) -> _Parked | Tensor:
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
        self._last = _Parked(host, tensor.device, self._last)
        return self._last


def _take(parked: _Parked | Tensor) -> Tensor:
    if isinstance(parked, Tensor):
        return parked
    tensor = _fetch(parked)
    if parked.arrived is not None:
        torch.cuda.current_stream().wait_event(parked.arrived)
    if parked.previous is not None:
        _fetch(parked.previous)
    parked.returned = None
    return tensor


def _fetch(parked: _Parked) -> Tensor:
    if parked.returned is None:
        parked.returned = torch.empty_like(parked.host, device=parked.device)
        if parked.device.type == "cuda":
            stream = _copy_stream(parked.device)
            # The new tensor's memory may still be in use by kernels that are queued.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                parked.returned.copy_(parked.host, non_blocking=True)
            parked.arrived = stream.record_event()
        else:
            parked.returned.copy_(parked.host)
    return parked.returned


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

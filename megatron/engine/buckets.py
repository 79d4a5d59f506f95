"""Parameters that share one flat buffer, of which each replica updates an equal share."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch
from deepspeed import comm
from torch import Tensor, nn

from megatron.engine.partition import Partition
from megatron.kernels.linear import attach_gradient_sum
from megatron.parallel.mesh import Axis
from megatron.parallel.shard import ShardSpec

# In elements. cuBLAS and Inductor take their fast paths only on aligned tensors.
ALIGNMENT = 64


class Bucket:
    """`master` is this replica's share in fp32. After `finish_reduction`, `master.grad` is its summed gradient.

    With `keeps_whole` (ZeRO-1), a step's gradients are summed here and reduced once. Without (ZeRO-2), those of each
    micro-batch are reduced as they come, and only the share is kept.
    """

    def __init__(
        self, members: Mapping[str, nn.Parameter], replicas: Axis, keeps_whole: bool, wire: torch.dtype
    ) -> None:
        self.members, self._replicas, self._wire = dict(members), replicas, wire
        *starts, end = accumulate((_aligned(member.numel()) for member in members.values()), initial=0)
        self._starts = dict(zip(members, starts, strict=True))
        self._weights = next(iter(members.values())).new_zeros(_aligned(-(-end // replicas.size)) * replicas.size)
        for member, place in zip(members.values(), self._places(self._weights), strict=True):
            member.data = place.copy_(member.data)
        # In fp32 the master is the weights themselves.
        self.master = replicas.shard(self._weights, 0).detach().float()
        self.sums = torch.zeros_like(self._weights if keeps_whole else self.master, dtype=torch.float32)
        self._totals = self._places(self.sums) if keeps_whole else None
        self.gradient = self.master.grad = replicas.shard(self.sums, 0) if keeps_whole else self.sums
        self._in_flight: tuple[Any, Tensor, Tensor] | None = None
        for member, total in zip(members.values(), self._totals or (), strict=False):
            attach_gradient_sum(member, total)

    def partitions(self, specs: Mapping[str, ShardSpec]) -> Iterator[Partition]:
        first, end = self._replicas.bounds(len(self._weights))
        for name, start in self._starts.items():
            low, high = max(start, first), min(start + specs[name].local_size, end)
            if low < high:
                yield Partition(name, specs[name], low - start, high - low, self.master, low - first)

    def take_gradient(self, index: int, member: nn.Parameter) -> None:
        """For the gradients that no kernel has added to their sum already."""
        if self._totals is not None and member.grad is not None:
            self._totals[index].add_(member.grad)
            member.grad = None

    def start_reduction(self) -> None:
        if self._replicas.size == 1:
            return
        self.finish_reduction()
        outgoing = self._collected() if self._totals is None else self.sums.to(self._wire)
        incoming = self.gradient if outgoing is self.sums else self._replicas.shard(outgoing, 0)
        work = comm.reduce_scatter_tensor(incoming, outgoing, group=self._replicas.group, async_op=True)
        self._in_flight = work, incoming, outgoing

    def finish_reduction(self) -> None:
        if self._in_flight is None:
            return
        (work, incoming, _), self._in_flight = self._in_flight, None
        work.wait()
        if self._totals is None:
            self.gradient.add_(incoming)
        elif incoming is not self.gradient:
            self.gradient.copy_(incoming)

    def all_gather_params(self) -> Any:
        """Start to give every replica this one's updated share. Returns what to wait for, if anything."""
        own = self._replicas.shard(self._weights, 0)
        if own.dtype != self.master.dtype:
            own.copy_(self.master)
        if self._replicas.size == 1:
            return None
        return comm.all_gather_into_tensor(self._weights, own, group=self._replicas.group, async_op=True)

    def _collected(self) -> Tensor:
        flat = torch.zeros_like(self._weights, dtype=self._wire)
        pairs = zip(self._places(flat), self.members.values(), strict=True)
        places, gradients = zip(*((place, member.grad) for place, member in pairs), strict=True)
        torch._foreach_copy_(places, gradients)
        for member in self.members.values():
            member.grad = None
        return flat

    def _places(self, flat: Tensor) -> list[Tensor]:
        return [
            flat[start : start + member.numel()].view(member.shape)
            for member, start in zip(self.members.values(), self._starts.values(), strict=True)
        ]


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT

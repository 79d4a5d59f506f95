"""ZeRO's unit of communication: parameters in one flat buffer, of which each replica updates an equal shard."""

from collections.abc import Iterator, Mapping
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
    """`master` is this replica's shard of the weights in fp32. After `finish_reduction`, `master.grad` is its gradient.

    With `keeps_whole` (ZeRO-1), a step's gradients accumulate here in full and are reduce-scattered once. Without
    (ZeRO-2), those of each micro-batch are reduce-scattered as they come, and only the shard is kept.
    """

    def __init__(
        self, members: Mapping[str, nn.Parameter], replicas: Axis, keeps_whole: bool, reduce_dtype: torch.dtype
    ) -> None:
        self.members = dict(members)
        self._replicas = replicas
        self._reduce_dtype = reduce_dtype

        # Padding aligns the start of each parameter, and of each replica's shard.
        self._starts: dict[str, int] = {}
        size = 0
        for name, member in members.items():
            self._starts[name] = size
            size += _aligned(member.numel())
        shard_size = _aligned(-(-size // replicas.size))  # rounded up
        self._weights = next(iter(members.values())).new_zeros(shard_size * replicas.size)
        # The parameters become views of the buffer, so that one all-gather updates them all.
        for member, view in zip(members.values(), self._views(self._weights), strict=True):
            member.data = view.copy_(member.data)
        # In fp32 the master is the weights themselves.
        self.master = replicas.shard(self._weights, 0).detach().float()

        # `sums` accumulates gradients in fp32, and `gradient` is this replica's shard of it.
        self._main_grads: list[Tensor] | None = None  # under ZeRO-1, each member's view of `sums`
        if keeps_whole:
            self.sums = torch.zeros_like(self._weights, dtype=torch.float32)
            self._main_grads = self._views(self.sums)
            self.gradient = replicas.shard(self.sums, 0)
            # Gradient accumulation fusion: a matmul's backward pass may add straight to these.
            for member, main_grad in zip(members.values(), self._main_grads, strict=True):
                attach_gradient_sum(member, main_grad)
        else:
            self.sums = torch.zeros_like(self.master, dtype=torch.float32)
            self.gradient = self.sums
        self.master.grad = self.gradient
        self._in_flight: tuple[Any, Tensor, Tensor] | None = None  # a reduce-scatter's handle, output and input

    def partitions(self, specs: Mapping[str, ShardSpec]) -> Iterator[Partition]:
        """Where each member overlaps this replica's shard."""
        shard_start, shard_stop = self._replicas.bounds(len(self._weights))
        for name, start in self._starts.items():
            low = max(start, shard_start)
            high = min(start + specs[name].local_size, shard_stop)
            if low < high:
                yield Partition(
                    name, specs[name], offset=low - start, count=high - low, flat=self.master, start=low - shard_start
                )

    def take_gradient(self, index: int, member: nn.Parameter) -> None:
        """Under ZeRO-1, accumulate and free a gradient that no kernel has added to `sums` already."""
        if self._main_grads is not None and member.grad is not None:
            self._main_grads[index].add_(member.grad)
            member.grad = None

    def start_reduction(self) -> None:
        """Launch an asynchronous reduce-scatter of the gradients, whose output is a shard of its input."""
        if self._replicas.size == 1:
            return
        self.finish_reduction()
        outgoing = self._flatten_gradients() if self._main_grads is None else self.sums.to(self._reduce_dtype)
        incoming = self.gradient  # ZeRO-1 with an fp32 reduction works in `sums` itself, with no copy
        if outgoing is not self.sums:
            incoming = self._replicas.shard(outgoing, 0)
        work = comm.reduce_scatter_tensor(incoming, outgoing, group=self._replicas.group, async_op=True)
        self._in_flight = (work, incoming, outgoing)

    def finish_reduction(self) -> None:
        if self._in_flight is None:
            return
        work, incoming, _ = self._in_flight
        self._in_flight = None
        work.wait()
        if self._main_grads is None:  # ZeRO-2 accumulates after the reduction
            self.gradient.add_(incoming)
        elif incoming is not self.gradient:
            self.gradient.copy_(incoming)

    def all_gather_params(self) -> Any:
        """Launch an asynchronous all-gather of the updated shards. Returns what to wait for, if anything."""
        shard = self._replicas.shard(self._weights, 0)
        if shard.dtype != self.master.dtype:
            shard.copy_(self.master)
        if self._replicas.size == 1:
            return None
        return comm.all_gather_into_tensor(self._weights, shard, group=self._replicas.group, async_op=True)

    def _flatten_gradients(self) -> Tensor:
        """Move the members' `.grad` into a new buffer that is laid out like the weights."""
        flat = torch.zeros_like(self._weights, dtype=self._reduce_dtype)
        gradients: list[Any] = [member.grad for member in self.members.values()]
        torch._foreach_copy_(self._views(flat), gradients)
        for member in self.members.values():
            member.grad = None
        return flat

    def _views(self, flat: Tensor) -> list[Tensor]:
        """Each member's part of a buffer that is laid out like the weights, in the member's shape."""
        return [
            flat[start : start + member.numel()].view(member.shape)
            for member, start in zip(self.members.values(), self._starts.values(), strict=True)
        ]


def _aligned(size: int) -> int:
    """Rounded up to a multiple of ALIGNMENT."""
    return size + -size % ALIGNMENT

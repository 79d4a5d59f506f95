"""The process groups of a job.

`Mesh` has a group for each axis of parallelism, on the training backend. `HostGroup` spans all ranks on gloo, for
flags and other small values on the host.
"""

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.config.schema.parallel import ParallelConfig


@dataclass(frozen=True)
class Axis:
    """A group of ranks, and this process's rank within it. With a size of 1 its collectives are identities."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_reduce_max_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self.group)
        return tensor

    def bounds(self, length: int) -> tuple[int, int]:
        """Return the start and stop of this rank's shard of `length` items. Shards differ by at most one item."""
        return length * self.rank // self.size, length * (self.rank + 1) // self.size

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        """Return a view of this rank's shard of `dim`."""
        if self.size == 1:
            return tensor
        start, stop = self.bounds(tensor.shape[dim])
        return tensor.narrow(dim, start, stop - start)


@dataclass(frozen=True)
class Mesh:
    """This rank's place on each axis. Ranks are numbered with tensor innermost, then context, data and pipe."""

    tensor: Axis = Axis()
    context: Axis = Axis()
    data: Axis = Axis()
    pipe: Axis = Axis()
    replicas: Axis = Axis()
    """Data and context together: the ranks that hold the same weights, and over which ZeRO shards."""
    expert: Axis = Axis()
    """Neighbouring replicas that divide the experts among them."""
    expert_replicas: Axis = Axis()
    """The replicas that hold the same experts."""
    stage: Axis = Axis()
    """All ranks of this pipeline stage."""
    embedding: Axis = Axis()
    """The first and the last stage, which both hold a tied embedding. A stage between them is alone."""
    world: Axis = Axis()
    sequence_parallel: bool = False

    @classmethod
    def single(cls) -> "Mesh":
        """Return the mesh of one process, which needs no process group."""
        return cls()

    @classmethod
    def create(cls, config: ParallelConfig, timeout: timedelta | None = None) -> "Mesh":
        """Split the default process group. Every rank must call this."""
        ranks = _rank_grid(config, dist.get_world_size())  # [pipe, data, context, tensor]
        # The same ranks as [pipe, expert replicas, expert, tensor].
        expert_grid = ranks.view(config.stages, -1, config.moe_expert_parallel_size, config.model_parallel_size)
        process_groups: dict[tuple[int, ...], dist.ProcessGroup] = {}

        def axis(*dims: int, grid: Tensor = ranks) -> Axis:
            """Return the ranks whose place in `grid` differs from this one's only along `dims`."""
            rows = grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))  # [..., group size]
            groups = [tuple(row) for row in rows.reshape(-1, rows.shape[-1]).tolist()]
            # torch needs every rank to create every group, in the same order. Axes with the same ranks share one.
            for members in groups:
                if members not in process_groups:
                    process_groups[members] = dist.new_group(list(members), timeout=timeout)
            rank = dist.get_rank()
            for members in groups:
                if rank in members:
                    return Axis(len(members), members.index(rank), process_groups[members])
            return Axis()

        return cls(
            tensor=axis(3),
            context=axis(2),
            data=axis(1),
            pipe=axis(0),
            replicas=axis(1, 2),
            expert=axis(2, grid=expert_grid) if config.moe_expert_parallel_size > 1 else Axis(),
            expert_replicas=axis(1, grid=expert_grid),
            stage=axis(1, 2, 3),
            embedding=axis(0, grid=ranks[sorted({0, config.stages - 1})]),
            world=axis(0, 1, 2, 3),
            sequence_parallel=config.sequence_parallel and config.model_parallel_size > 1,
        )


class HostGroup:
    """Collectives on small host values, over all ranks.

    They run on gloo, so they never wait for a GPU. A thread that talks to other ranks needs a group of its own.
    """

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.size = 1
        self.rank = 0
        if dist.is_initialized():
            self.size = dist.get_world_size()
            self.rank = dist.get_rank()
        self._group = None
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=timeout)

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is set on some rank."""
        if self.size == 1:
            return list(flags)
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self._group)
        return votes.bool().tolist()

    def gather(self, value: Any) -> list[Any]:
        """All-gather one value from each rank. Values travel as JSON, because torch's object collectives unpickle."""
        if self.size == 1:
            return [value]
        payload = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        # An all-gather needs equal lengths, and JSON ignores trailing spaces.
        longest = torch.tensor(len(payload))
        dist.all_reduce(longest, op=dist.ReduceOp.MAX, group=self._group)
        padded = torch.nn.functional.pad(payload, (0, int(longest) - len(payload)), value=ord(" "))
        received = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(received, padded, group=self._group)
        return [json.loads(part.numpy().tobytes()) for part in received]


def data_rank_of(rank: int, config: ParallelConfig, data_parallel: int) -> int:
    """Return what `Mesh.create` will give as `data.rank`, for use before the rendezvous."""
    grid = _rank_grid(config, data_parallel * config.ranks_per_replica)
    coordinates = (grid == rank).nonzero()[0]
    return int(coordinates[1])


def _rank_grid(config: ParallelConfig, world_size: int) -> Tensor:
    """Return the global ranks as [pipe, data, context, tensor]."""
    return torch.arange(world_size).view(config.stages, -1, config.context_parallel_size, config.model_parallel_size)

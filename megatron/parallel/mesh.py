"""Which ranks work together, along each axis of parallelism."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.config.parallel import ParallelConfig


@dataclass(frozen=True)
class Axis:
    """A group of ranks. With a size of 1 its collectives are identities."""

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
        """This rank's contiguous share of `length` items. Shares differ by at most one item."""
        return length * self.rank // self.size, length * (self.rank + 1) // self.size

    def shard(self, tensor: Tensor, dim: int) -> Tensor:
        if self.size == 1:
            return tensor
        start, stop = self.bounds(tensor.shape[dim])
        return tensor.narrow(dim, start, stop - start)


@dataclass(frozen=True)
class Mesh:
    """Ranks are numbered with the tensor axis innermost, then context, data and pipe."""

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
    ends: Axis = Axis()
    """The first and the last stage, which both hold a tied embedding. A stage between them is alone."""
    world: Axis = Axis()
    sequence_parallel: bool = False

    @classmethod
    def single(cls) -> "Mesh":
        return cls()

    @classmethod
    def create(cls, config: ParallelConfig, timeout: timedelta | None = None) -> "Mesh":
        """Split the default process group. Every rank must call this."""
        ranks = _rank_grid(config, dist.get_world_size())
        by_experts = ranks.view(config.stages, -1, config.moe_expert_parallel_size, config.model_parallel_size)
        made: dict[tuple[int, ...], dist.ProcessGroup] = {}

        def axis(*dims: int, among: Tensor = ranks) -> Axis:
            rows = among.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
            groups = [tuple(row) for row in rows.reshape(-1, rows.shape[-1]).tolist()]
            for members in groups:
                if members not in made:
                    made[members] = dist.new_group(list(members), timeout=timeout)
            mine = next((members for members in groups if dist.get_rank() in members), None)
            return Axis() if mine is None else Axis(len(mine), mine.index(dist.get_rank()), made[mine])

        return cls(
            tensor=axis(3),
            context=axis(2),
            data=axis(1),
            pipe=axis(0),
            replicas=axis(1, 2),
            expert=axis(2, among=by_experts) if config.moe_expert_parallel_size > 1 else Axis(),
            expert_replicas=axis(1, among=by_experts),
            stage=axis(1, 2, 3),
            ends=axis(0, among=ranks[sorted({0, config.stages - 1})]),
            world=axis(0, 1, 2, 3),
            sequence_parallel=config.sequence_parallel and config.model_parallel_size > 1,
        )


def data_rank_of(rank: int, config: ParallelConfig, data_parallel: int) -> int:
    """What `Mesh.create` will give as `data.rank`, for use before the ranks have met."""
    return int((_rank_grid(config, data_parallel * config.ranks_per_replica) == rank).nonzero()[0, 1])


def _rank_grid(config: ParallelConfig, world_size: int) -> Tensor:
    """The ranks, by their place along the pipeline, data, context and tensor axes."""
    return torch.arange(world_size).view(config.stages, -1, config.context_parallel_size, config.model_parallel_size)

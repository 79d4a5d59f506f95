"""Muon for the blocks' matrices and AdamW for the rest, on ZeRO's flat partitions.

It runs after ZeRO has reduced and clipped the gradient. Momentum is sharded like any optimizer state. Only the
orthogonalisation needs whole matrices, and it takes those of one shape together. Each expert is a matrix.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.config.optimizer import MUON_BATCH
from megatron.engine.partition import Partition
from megatron.engine.scattered import ScatteredMatrices
from megatron.parallel.mesh import Axis
from megatron.parallel.shard import ShardSpec

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
# Scales an update to the size that AdamW's has, so that one learning rate and weight decay serve both.
ADAMW_RMS = 0.2


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push all singular values of [count, rows, columns] towards 1, keeping the singular vectors."""
    linear, cubic, quintic = NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    wide = ((matrices.mT if tall else matrices) / norms).to(dtype)
    for _ in range(ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.mT if tall else wide


class MuonAdamW(torch.optim.AdamW):
    """Groups marked `muon` take Muon's update. `attach` must be called once ZeRO has partitioned them."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype, **adam: Any) -> None:
        super().__init__(groups, fused=True, **adam)
        self.momentum, self.dtype = momentum, dtype

    def attach(
        self,
        specs: Mapping[str, ShardSpec],
        rate_factors: Mapping[str, float],
        partitions: Sequence[Partition],
        stage: Axis,
        device: torch.device,
    ) -> None:
        self.device, self.ranks = device, stage.size
        matrices = {name: spec for name, spec in specs.items() if spec.role.endswith("projection")}
        held = {part.name: part for part in partitions if part.name in matrices}
        self.rescaled = [(part, rate_factors[name]) for name, part in held.items() if rate_factors[name] != 1]
        self.scattered = ScatteredMatrices(matrices, held, stage, device)
        self.held = {matrix.name: matrix for part in held.values() for matrix in part.by_matrix()}
        scattered = set(self.scattered.names)
        self.whole = [name for name in self.held if name not in scattered]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        for group in groups:
            if group["muon"]:
                self._muon_step(group)
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _muon_step(self, group: dict[str, Any]) -> None:
        """The gradient's own memory holds first the Nesterov direction, and then the update."""
        flats = group["params"]
        directions, momenta = [flat.grad for flat in flats], [self.state[flat]["momentum_buffer"] for flat in flats]
        torch._foreach_lerp_(momenta, directions, 1 - self.momentum)
        torch._foreach_lerp_(directions, momenta, self.momentum)
        pieces = {name: part.within(part.flat.grad) for name, part in self.held.items() if part.flat.grad is not None}
        # Scattered matrices first: nobody then waits in a collective for a rank that is busy with its own.
        for names in self._batches(self.scattered.names, self.ranks):
            self.scattered.transform(names, pieces, self._updates)
        for names in self._batches(self.whole, 1):
            wholes = [pieces[name].view(self.scattered.shapes[name]) for name in names]
            torch._foreach_copy_(wholes, self._updates(torch.stack(wholes).to(self.device)).unbind())
        for part, factor in self.rescaled:
            if part.flat.grad is not None:
                part.within(part.flat.grad).mul_(factor)
        torch._foreach_mul_(flats, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(flats, directions, alpha=-group["lr"])

    def _updates(self, directions: Tensor) -> Tensor:
        size = ADAMW_RMS * math.sqrt(max(directions.shape[1:]))
        return directions.copy_(orthogonalise(directions, self.dtype)).mul_(size)

    def _batches(self, names: Sequence[str], ranks: int) -> Iterator[list[str]]:
        """Matrices of one shape, as many as that number of ranks should hold at once."""
        by_shape = defaultdict(list)
        for name in names:
            by_shape[self.scattered.shapes[name]].append(name)
        for shape, alike in by_shape.items():
            count = ranks * max(MUON_BATCH // math.prod(shape), 1)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))

"""Muon for the blocks' matrices and AdamW for the rest, on ZeRO's flat partitions.

It runs after ZeRO has reduced and clipped the gradient. Momentum is sharded like any optimizer state. Only the
orthogonalisation needs a whole matrix, so only matrices that lie on several ranks are put together.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron.engine.partition import Partition
from megatron.parallel.mesh import Axis
from megatron.parallel.shard import ShardSpec

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
# Scales an update to the size that AdamW's has, so that one learning rate and weight decay serve both.
ADAMW_RMS = 0.2


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Push all singular values towards 1, keeping the singular vectors."""
    linear, cubic, quintic = NEWTON_SCHULZ
    tall = matrix.shape[0] > matrix.shape[1]
    wide = ((matrix.T if tall else matrix) / matrix.norm().clamp(min=1e-7)).to(dtype)
    for _ in range(ITERATIONS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if tall else wide


class MuonAdamW(torch.optim.AdamW):
    """Groups marked `muon` take Muon's update. `attach` must be called once ZeRO has partitioned them."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype, **adam: Any) -> None:
        super().__init__(groups, fused=True, **adam)
        self.momentum, self.dtype = momentum, dtype

    def attach(
        self, specs: Mapping[str, ShardSpec], partitions: Sequence[Partition], stage: Axis, device: torch.device
    ) -> None:
        self.stage, self.device = stage, device
        self.matrices = {name: spec for name, spec in specs.items() if spec.role.endswith("projection")}
        self.held = {part.name: part for part in partitions if part.name in self.matrices}
        holders = stage.sum_(torch.tensor([int(name in self.held) for name in self.matrices], device=device))
        self.scattered = {name for name, count in zip(self.matrices, holders.tolist(), strict=True) if count > 1}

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
        (flat,) = group["params"]
        momentum = self.state[flat]["momentum_buffer"].lerp_(flat.grad, 1 - self.momentum)
        flat.mul_(1 - group["lr"] * group["weight_decay"])
        # Scattered matrices first: nobody then waits in a collective for a rank that is busy with its own.
        for name in sorted(self.matrices, key=lambda name: name not in self.scattered):
            part, spec = self.held.get(name), self.matrices[name]
            nesterov = None if part is None else part.within(flat.grad).lerp(part.within(momentum), self.momentum)
            whole = self._assemble(spec, part, nesterov) if name in self.scattered else nesterov
            if part is not None and whole is not None:
                update = orthogonalise(whole.to(self.device).view(spec.shape), self.dtype)
                size = group["lr"] * ADAMW_RMS * math.sqrt(max(spec.shape))
                part.within(flat).sub_(part.of(spec.slice(update)).to(flat.device), alpha=size)

    def _assemble(self, spec: ShardSpec, part: Partition | None, values: Tensor | None) -> Tensor:
        whole = torch.zeros(spec.shape, device=self.device)
        if part is not None and values is not None:
            local = torch.zeros(spec.local_shape, device=self.device)
            part.of(local).copy_(values)
            spec.slice(whole).copy_(local)
        return self.stage.sum_(whole)

"""Muon for the blocks' matrices and AdamW for the other parameters, on ZeRO's flat partitions.

The step runs after ZeRO has reduced and clipped the gradient, and momentum is sharded like any optimizer state. Only
the Newton-Schulz orthogonalisation needs whole matrices. It runs on batches of matrices of one shape, and each expert
counts as one matrix. `ShardedMatrices` assembles those that ZeRO or tensor parallelism has split over several ranks.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.config.schema.training import MUON_BATCH
from megatron.engine.state import Partition, matrix_ranges
from megatron.parallel.layers import ShardSpec
from megatron.parallel.mesh import Axis

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # a, b and c
NEWTON_SCHULZ_STEPS = 5
# Scales an update to the size that AdamW's has, so that one learning rate and weight decay serve both.
ADAMW_RMS = 0.2


class MuonAdamW(torch.optim.AdamW):
    """Gives Muon's update to the groups marked `muon`. Call `attach` once ZeRO has partitioned the parameters."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype, **adam: Any) -> None:
        super().__init__(groups, fused=True, **adam)
        self.momentum = momentum
        self.dtype = dtype

    def attach(
        self,
        specs: Mapping[str, ShardSpec],
        lr_factors: Mapping[str, float],
        partitions: Sequence[Partition],
        stage: Axis,
        device: torch.device,
    ) -> None:
        """Work out which matrices this rank holds whole, and which are split over the ranks of `stage`."""
        self.device = device
        self.num_ranks = stage.size
        matrices = {name: spec for name, spec in specs.items() if spec.role.endswith("projection")}
        held = {part.name: part for part in partitions if part.name in matrices}
        # The partitions whose update muP scales, each with its factor.
        self.rescaled = [(part, lr_factors[name]) for name, part in held.items() if lr_factors[name] != 1]
        self.sharded = ShardedMatrices(matrices, held, stage, device)
        # From here on, each expert's matrix has a name and a partition of its own.
        self.held = {matrix.name: matrix for part in held.values() for matrix in part.split_by_matrix()}
        sharded_names = set(self.sharded.names)
        self.whole_names = [name for name in self.held if name not in sharded_names]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        for group in groups:
            if group["muon"]:
                self._muon_step(group)
        # AdamW steps every group that it sees, so Muon's are hidden from it.
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _muon_step(self, group: dict[str, Any]) -> None:
        """Update one group. The gradient's own memory holds first the Nesterov direction, and then the update."""
        flats = group["params"]
        directions = [flat.grad for flat in flats]
        momenta = [self.state[flat]["momentum_buffer"] for flat in flats]
        torch._foreach_lerp_(momenta, directions, 1 - self.momentum)
        torch._foreach_lerp_(directions, momenta, self.momentum)

        pieces = {name: part.view_in(part.flat.grad) for name, part in self.held.items() if part.flat.grad is not None}
        # Sharded matrices go first, so that no rank waits in a collective for a rank that is busy with its own.
        for names in self._batch_by_shape(self.sharded.names, self.num_ranks):
            self.sharded.transform(names, pieces, self._directions_to_updates)
        for names in self._batch_by_shape(self.whole_names, 1):
            wholes = [pieces[name].view(self.sharded.shapes[name]) for name in names]
            torch._foreach_copy_(wholes, self._directions_to_updates(torch.stack(wholes).to(self.device)).unbind())

        # muP's learning-rate factors go on the updates, because all matrices share one group.
        for part, factor in self.rescaled:
            if part.flat.grad is not None:
                part.view_in(part.flat.grad).mul_(factor)
        torch._foreach_mul_(flats, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(flats, directions, alpha=-group["lr"])

    def _directions_to_updates(self, directions: Tensor) -> Tensor:
        """Turn [count, rows, columns] of directions into updates, in place."""
        # An orthogonal matrix has an RMS of 1 / sqrt(max(rows, columns)).
        scale = ADAMW_RMS * math.sqrt(max(directions.shape[1:]))
        return directions.copy_(orthogonalise(directions, self.dtype)).mul_(scale)

    def _batch_by_shape(self, names: Sequence[str], num_ranks: int) -> Iterator[list[str]]:
        """Yield batches of matrices of one shape, with about MUON_BATCH elements for each of `num_ranks` ranks."""
        by_shape = defaultdict(list)
        for name in names:
            by_shape[self.sharded.shapes[name]].append(name)
        for shape, same_shape in by_shape.items():
            count = num_ranks * max(MUON_BATCH // math.prod(shape), 1)
            for start in range(0, len(same_shape), count):
                yield same_shape[start : start + count]


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Push all singular values of [count, rows, columns] towards 1, keeping the singular vectors.

    This is the quintic Newton-Schulz iteration: X <- aX + (bG + cG^2)X, where G = XX^T.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    # A tall matrix is transposed, which makes G the smaller of its two Gram matrices.
    is_tall = matrices.shape[1] > matrices.shape[2]
    # Dividing by the Frobenius norm leaves no singular value above 1.
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if is_tall:
        matrices = matrices.mT
    x = (matrices / norms).to(dtype)  # [count, short, long]
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT  # [count, short, short]
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


@dataclass(frozen=True)
class _Piece:
    """Elements [offset, offset + count) of the slice `spec` of a matrix."""

    spec: ShardSpec
    offset: int
    count: int

    def select_from(self, local: Tensor) -> Tensor:
        return local.flatten()[self.offset : self.offset + self.count]


class ShardedMatrices:
    """Applies a function to whole matrices whose pieces lie on several ranks. All ranks of `stage` make the same calls.

    Each matrix gets an owner, round-robin. One all-to-all brings its pieces to the owner, which assembles and
    transforms it, and a second all-to-all returns them.
    """

    def __init__(
        self, specs: Mapping[str, ShardSpec], held: Mapping[str, Partition], stage: Axis, device: torch.device
    ) -> None:
        self._stage = stage
        self._device = device
        self._pieces = _pieces_by_rank(specs, held, stage, device)
        self.shapes = {name: next(iter(pieces.values())).spec.shape for name, pieces in self._pieces.items()}
        """The full shape of every matrix of the stage, sharded or not."""
        self.names = [name for name, pieces in self._pieces.items() if len(pieces) > 1]
        """The matrices that lie on more than one rank."""

    def transform(
        self, names: Sequence[str], pieces: Mapping[str, Tensor], function: Callable[[Tensor], Tensor]
    ) -> None:
        """Overwrite this rank's `pieces` with `function` of the stacked matrices, which must have one shape."""
        num_ranks = self._stage.size
        owned = names[self._stage.rank :: num_ranks]
        sent: list[Tensor] = []
        sent_sizes = []
        received: list[tuple[str, _Piece]] = []
        received_sizes = []
        for peer in range(num_ranks):
            to_peer = [pieces[name] for name in names[peer::num_ranks] if name in pieces]
            sent += to_peer
            sent_sizes.append(sum(len(part) for part in to_peer))
            from_peer = [(name, self._pieces[name][peer]) for name in owned if peer in self._pieces[name]]
            received += from_peer
            received_sizes.append(sum(piece.count for _, piece in from_peer))

        # The empty tensor is for a rank that has nothing to send.
        outgoing = torch.cat([torch.empty(0, device=self._device), *(part.to(self._device) for part in sent)])
        incoming = outgoing.new_empty(sum(received_sizes))
        dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, group=self._stage.group)
        if owned:
            self._apply(function, owned, received, incoming.split([piece.count for _, piece in received]))
        dist.all_to_all_single(outgoing, incoming, sent_sizes, received_sizes, group=self._stage.group)
        for part, result in zip(sent, outgoing.split([len(part) for part in sent]), strict=True):
            part.copy_(result)

    def _apply(
        self,
        function: Callable[[Tensor], Tensor],
        names: Sequence[str],
        pieces: Sequence[tuple[str, _Piece]],
        values: tuple[Tensor, ...],
    ) -> None:
        """Assemble the matrices from the pieces' `values`, apply `function`, and write its results back to them."""
        # ZeRO's flat pieces -> tensor-parallel slices -> whole matrices, and back the same way.
        slices = {(name, piece.spec): values[0].new_empty(piece.spec.local_shape) for name, piece in pieces}
        views = [piece.select_from(slices[name, piece.spec]) for name, piece in pieces]
        torch._foreach_copy_(views, values)
        wholes = values[0].new_empty(len(names), *pieces[0][1].spec.shape)  # [matrices, rows, columns]
        for (name, spec), local in slices.items():
            spec.slice(wholes[names.index(name)]).copy_(local)
        results = function(wholes)
        for (name, spec), local in slices.items():
            local.copy_(spec.slice(results[names.index(name)]))
        torch._foreach_copy_(values, views)


def _pieces_by_rank(
    specs: Mapping[str, ShardSpec], held: Mapping[str, Partition], stage: Axis, device: torch.device
) -> dict[str, dict[int, _Piece]]:
    """Return, for each matrix, the piece that each rank holds."""
    # Each rank fills in its own entries of [parameters, ranks, 4], so an all-reduce gathers them.
    table = torch.zeros(len(specs), stage.size, 4, dtype=torch.int64)
    for row, name in zip(table, specs, strict=True):
        part = held.get(name)
        if part is not None:
            row[stage.rank] = torch.tensor([part.spec.start, part.spec.stop, part.offset, part.count])
    gathered = stage.all_reduce_(table.to(device)).tolist()

    pieces: dict[str, dict[int, _Piece]] = defaultdict(dict)
    for (name, spec), entries in zip(specs.items(), gathered, strict=True):
        for rank, (start, stop, offset, count) in enumerate(entries):
            if not count:
                continue
            rank_spec = replace(spec, start=start, stop=stop)
            for matrix, matrix_spec, matrix_offset, matrix_count in matrix_ranges(name, rank_spec, offset, count):
                pieces[matrix][rank] = _Piece(matrix_spec, matrix_offset, matrix_count)
    return dict(pieces)

"""Muon's work on whole matrices that ZeRO or tensor parallelism has sharded over several ranks.

Each matrix gets an owner, round-robin. One all-to-all brings its pieces to the owner, which assembles and transforms
it, and a second all-to-all returns them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from megatron.engine.partition import Partition, matrix_ranges
from megatron.parallel.mesh import Axis
from megatron.parallel.shard import ShardSpec


@dataclass(frozen=True)
class _Piece:
    """Elements [offset, offset + count) of the slice `spec` of a matrix."""

    spec: ShardSpec
    offset: int
    count: int

    def of(self, local: Tensor) -> Tensor:
        return local.flatten()[self.offset : self.offset + self.count]


class ScatteredMatrices:
    """All ranks of `stage` make the same calls."""

    def __init__(
        self, specs: Mapping[str, ShardSpec], held: Mapping[str, Partition], stage: Axis, device: torch.device
    ) -> None:
        self._stage = stage
        self._device = device
        self._pieces = _pieces_by_rank(specs, held, stage, device)
        self.shapes = {name: next(iter(pieces.values())).spec.shape for name, pieces in self._pieces.items()}
        """Of all of the stage's matrices, with each expert's as one."""
        self.names = [name for name, pieces in self._pieces.items() if len(pieces) > 1]
        """The matrices that lie on more than one rank."""

    def transform(
        self, names: Sequence[str], pieces: Mapping[str, Tensor], function: Callable[[Tensor], Tensor]
    ) -> None:
        """Overwrite this rank's `pieces` with `function` of the stacked matrices, which must have one shape."""
        ranks = self._stage.size
        owned = names[self._stage.rank :: ranks]
        sent: list[Tensor] = []
        sent_sizes = []
        received: list[tuple[str, _Piece]] = []
        received_sizes = []
        for peer in range(ranks):
            to_peer = [pieces[name] for name in names[peer::ranks] if name in pieces]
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
        views = [piece.of(slices[name, piece.spec]) for name, piece in pieces]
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
    """For each matrix, the piece that each rank holds."""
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

"""Work on whole matrices whose elements lie on several ranks. One rank does it for each matrix."""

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
        self._stage, self._device = stage, device
        self._pieces = _pieces_by_rank(specs, held, stage, device)
        self.shapes = {name: next(iter(pieces.values())).spec.shape for name, pieces in self._pieces.items()}
        """Of all of the stage's matrices, with each expert's as one."""
        self.names = [name for name, pieces in self._pieces.items() if len(pieces) > 1]

    def transform(
        self, names: Sequence[str], pieces: Mapping[str, Tensor], function: Callable[[Tensor], Tensor]
    ) -> None:
        """Overwrite this rank's `pieces` with `function` of the stacked matrices, which must have one shape."""
        ranks = range(self._stage.size)
        sent = [[pieces[name] for name in names[owner :: len(ranks)] if name in pieces] for owner in ranks]
        owned = names[self._stage.rank :: len(ranks)]
        wanted = [[(name, self._pieces[name][rank]) for name in owned if rank in self._pieces[name]] for rank in ranks]
        sent_sizes = [sum(map(len, parts)) for parts in sent]
        wanted_sizes = [sum(piece.count for _, piece in parts) for parts in wanted]
        mine, theirs = [part for parts in sent for part in parts], [pair for parts in wanted for pair in parts]

        outgoing = torch.cat([torch.empty(0, device=self._device), *(part.to(self._device) for part in mine)])
        incoming = outgoing.new_empty(sum(wanted_sizes))
        dist.all_to_all_single(incoming, outgoing, wanted_sizes, sent_sizes, group=self._stage.group)
        if owned:
            self._apply(function, owned, theirs, incoming.split([piece.count for _, piece in theirs]))
        dist.all_to_all_single(outgoing, incoming, sent_sizes, wanted_sizes, group=self._stage.group)
        for part, result in zip(mine, outgoing.split(list(map(len, mine))), strict=True):
            part.copy_(result)

    def _apply(
        self,
        function: Callable[[Tensor], Tensor],
        names: Sequence[str],
        pieces: Sequence[tuple[str, _Piece]],
        values: tuple[Tensor, ...],
    ) -> None:
        slices = {(name, piece.spec): values[0].new_empty(piece.spec.local_shape) for name, piece in pieces}
        places = [piece.of(slices[name, piece.spec]) for name, piece in pieces]
        torch._foreach_copy_(places, values)
        wholes = values[0].new_empty(len(names), *pieces[0][1].spec.shape)
        for (name, spec), local in slices.items():
            spec.slice(wholes[names.index(name)]).copy_(local)
        results = function(wholes)
        for (name, spec), local in slices.items():
            local.copy_(spec.slice(results[names.index(name)]))
        torch._foreach_copy_(values, places)


def _pieces_by_rank(
    specs: Mapping[str, ShardSpec], held: Mapping[str, Partition], stage: Axis, device: torch.device
) -> dict[str, dict[int, _Piece]]:
    table = torch.zeros(len(specs), stage.size, 4, dtype=torch.int64)
    for row, name in zip(table, specs, strict=True):
        if part := held.get(name):
            row[stage.rank] = torch.tensor([part.spec.start, part.spec.stop, part.offset, part.count])
    pieces: dict[str, dict[int, _Piece]] = defaultdict(dict)
    for (name, spec), places in zip(specs.items(), stage.all_reduce_(table.to(device)).tolist(), strict=True):
        for rank, (start, stop, offset, count) in enumerate(places):
            held_there = replace(spec, start=start, stop=stop), offset, count
            for matrix, its_slice, first, length in matrix_ranges(name, *held_there) if count else ():
                pieces[matrix][rank] = _Piece(its_slice, first, length)
    return dict(pieces)

"""Where a parameter's elements lie in ZeRO's flat fp32 buffers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from megatron.parallel.layers import ShardSpec


@dataclass(frozen=True, eq=False)
class Partition:
    """Elements [offset, offset + count) of this rank's slice of a parameter, at `start` in the buffer `flat`."""

    name: str
    spec: ShardSpec
    offset: int
    count: int
    flat: Tensor
    start: int

    def within(self, buffer: Tensor) -> Tensor:
        """The view of any buffer that is laid out like `flat`, such as its gradient or an optimizer state."""
        return buffer.detach()[self.start : self.start + self.count]

    def of(self, local: Tensor) -> Tensor:
        """These elements, out of this rank's whole slice."""
        return local.flatten()[self.offset : self.offset + self.count]

    def by_matrix(self) -> Iterator["Partition"]:
        """Itself, or for a stack its part of each expert's matrix."""
        start = self.start
        for name, spec, offset, count in matrix_ranges(self.name, self.spec, self.offset, self.count):
            yield replace(self, name=name, spec=spec, offset=offset, count=count, start=start)
            start += count


def matrix_ranges(name: str, spec: ShardSpec, offset: int, count: int) -> Iterator[tuple[str, ShardSpec, int, int]]:
    """Split a flat range of stacked expert weights into one range for each expert, named `name.expert`.

    Yields (name, spec, offset, count). Any other parameter's range is yielded as it is.
    """
    if not spec.is_stack:
        yield name, spec, offset, count
        return
    experts, matrix = spec.held_matrices()
    size = matrix.local_size
    end = offset + count
    for index in range(offset // size, -(-end // size)):  # the stop is rounded up
        low = max(offset - index * size, 0)
        high = min(end - index * size, size)
        yield f"{name}.{experts[index]}", matrix, low, high - low

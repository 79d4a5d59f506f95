"""Where a parameter's elements lie in ZeRO's flat fp32 buffers."""

from dataclasses import dataclass

from torch import Tensor

from megatron.parallel.shard import ShardSpec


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

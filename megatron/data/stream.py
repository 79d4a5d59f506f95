"""One split as an endless stream of samples."""

from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

from megatron.data.blend import Blend
from megatron.data.members import Source
from megatron.data.order import Order, Row
from megatron.data.position import DataPosition
from megatron.data.preferences import build_any_sample
from megatron.data.samples import Sample, SampleRules
from megatron.messages import UserError


class Origin(NamedTuple):
    """Where a sample comes from."""

    source_id: int
    number: int
    """How many samples that source gave before it."""
    row: Row


class Split:
    """The sample at each of the positions 0, 1, 2 and so on. It has no length."""

    def __init__(self, sources: list[Source], orders: list[Order], plan: DataPosition, rules: SampleRules) -> None:
        self.sources, self.orders, self.plan, self.rules = sources, orders, plan, rules
        self.source_names = [source.name for source in sources]
        self._source_ids = {record: source_id for source_id, record in enumerate(plan.mixes[-1].members)}
        self._blends = [Blend(mix.weights, mix.period) for mix in plan.mixes]
        latest = plan.mixes[-1]
        if plan.consumed:
            used = [plan.consumed[member] - latest.consumed[member] for member in latest.members]
            self._blends[-1].remember(plan.samples_consumed - latest.start, used)

    def __getitem__(self, position: int) -> Sample:
        source_id, _, row = self.origin(position)
        return build_any_sample(self.sources[source_id], row, self.rules, position, source_id)

    def origin(self, position: int) -> Origin:
        number, draw = self._place(position)
        mix = self.plan.mixes[number]
        member, index = self._blends[number].draw(draw)
        record = mix.members[member]
        if record not in self._source_ids:
            name = self.plan.sources[record].name
            raise UserError(f"Sample {position:,} came from {name}, which the run no longer reads in that form.")
        source_id = self._source_ids[record]
        order = self.orders[source_id]
        index += mix.consumed[record]
        wraps = mix.replay and 1 < order.first_length <= index
        return Origin(source_id, index, order.row(index % (order.first_length - 1) if wraps else index))

    def position_after(self, samples_consumed: int) -> DataPosition:
        number, draws = self._place(samples_consumed)
        mix = self.plan.mixes[number]
        consumed = list(mix.consumed)
        for record, used in zip(mix.members, self._blends[number].used(draws), strict=True):
            consumed[record] += used
        return replace(
            self.plan,
            samples_consumed=samples_consumed,
            sources=self.plan.sources[: len(consumed)],
            consumed=tuple(consumed),
            mixes=self.plan.mixes[: number + 1],
        )

    def _place(self, position: int) -> tuple[int, int]:
        """The mix in force at a position, and the number of the draw within it."""
        if position < 0:
            raise IndexError(f"there is no sample {position}")
        number = bisect_right(self.plan.mixes, position, key=lambda mix: mix.start) - 1
        mix = self.plan.mixes[number]
        draw = position - mix.start
        return number, draw % mix.period if mix.replay and mix.period else draw

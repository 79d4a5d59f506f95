"""Which member of a blend each sample comes from.

One split as an endless stream of samples.

The samples of a validation or a test: the same ones at every step, under every seed and layout, and each once.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from megatron.data.index_cache import IndexCache, digest
from megatron.data.numpy_helpers import index_helpers
from megatron.data.order import Order, OrderRules, Row, SinglePassOrder, WholeDocumentOrder
from megatron.data.position import DataPosition
from megatron.data.samples import SampleRules, TrainingSample, build_sample
from megatron.data.sources import Source, SplitSources
from megatron.messages import UserError

WINDOW = 1 << 12
STRIDE = 1 << 18


def normalise(weights: Sequence[float]) -> list[float]:
    # Added from the left: Python's `sum` rounds differently from 3.12 on, and the last bit decides ties.
    total = float(np.cumsum(weights, dtype=np.float64)[-1])
    return [weight / total for weight in weights]


def weights_by_documents(document_counts: Sequence[int], alpha: float) -> list[float]:
    if len(document_counts) == 1:
        return [1.0]
    shares = np.array(document_counts) / sum(document_counts)
    boosted = shares**alpha
    return normalise((boosted / boosted.sum() * (1 - shares)).tolist())


class Blend:
    """Each draw goes to the member that is furthest behind its share. Draws are worked out as they are read.

    With a `period`, the pattern starts again after that many draws, so that a far draw is quick to find.
    """

    def __init__(self, weights: Sequence[float], period: int | None = None) -> None:
        self._size = len(weights)
        # A member of weight 0 would win ties.
        self._members = np.flatnonzero(weights)
        self._weights = np.array(weights, np.float64)[self._members]
        self._weights /= self._weights.sum()
        self._period = period
        self._known = {0: np.zeros(len(self._members), np.int64)}
        self._latest = (0, self._known[0])
        self._window = (0, np.empty(0, np.int32), np.empty(0, np.int64))

    def remember(self, draws: int, used: Sequence[int]) -> None:
        """Take what `used(draws)` gave in an earlier process, and save going through those draws again."""
        if self._period is None:
            self._known[draws] = np.array(used, np.int64)[self._members]

    def draw(self, number: int) -> tuple[int, int]:
        """The member, and how many samples it has given before."""
        if len(self._members) == 1:
            return int(self._members[0]), number
        cycles, number = divmod(number, self._period) if self._period else (0, number)
        start, sources, indexes = self._window
        if not start <= number < start + len(sources):
            start = number
            sources, indexes = index_helpers().blend_draws(self._weights, self._used_after(start), start, WINDOW)
            self._window = start, sources, indexes
        source = sources[number - start]
        earlier = cycles * int(self._used_per_period[source]) if cycles else 0
        return int(self._members[source]), earlier + int(indexes[number - start])

    def used(self, draws: int) -> list[int]:
        """Samples taken from each member in the first `draws` draws."""
        cycles, draws = divmod(draws, self._period) if self._period else (0, draws)
        used = np.zeros(self._size, np.int64)
        used[self._members] = self._used_after(draws) + (cycles * self._used_per_period if cycles else 0)
        return used.tolist()

    @cached_property
    def _used_per_period(self) -> np.ndarray:
        return self._used_after(self._period or 0)

    def _used_after(self, draws: int) -> np.ndarray:
        if len(self._members) == 1:
            return np.array([draws])
        earlier = (state for state in (*self._known.items(), self._latest) if state[0] <= draws)
        done, used = max(earlier, key=lambda state: state[0])
        while done < draws:
            count = min(draws - done, STRIDE)
            sources, _ = index_helpers().blend_draws(self._weights, used, done, count)
            done, used = done + count, used + np.bincount(sources, minlength=len(used))
        self._latest = done, used
        return used


class SampleOrigin(NamedTuple):
    """Where a sample comes from."""

    source_id: int
    number: int
    """How many samples that source gave before it."""
    row: Row


class SampleStream:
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

    def __getitem__(self, position: int) -> TrainingSample:
        source_id, _, row = self.origin(position)
        return build_sample(self.sources[source_id], row, self.rules, position, source_id)

    def origin(self, position: int) -> SampleOrigin:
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
        return SampleOrigin(source_id, index, order.row(index % (order.first_length - 1) if wraps else index))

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


class HeldOutSet:
    """About `most_samples` samples, shared out by the sources' weights. Past its end lie samples of padding alone."""

    def __init__(
        self,
        members: SplitSources,
        order_rules: list[OrderRules],
        rules: SampleRules,
        most_samples: int,
        cache: IndexCache,
    ) -> None:
        """`order_rules` has an entry for each source."""
        self.sources, self.rules = members.sources, rules
        self.source_names = [source.name for source in self.sources]
        unseeded = [replace(own, seed=0) for own in order_rules]
        self._orders = [
            SinglePassOrder(source, own) if own.pack_impl == "packed" else WholeDocumentOrder(source, own, 0, cache)
            for source, own in zip(self.sources, unseeded, strict=True)
        ]
        counts = [
            min(order.epoch_length, max(round(weight * most_samples), 1)) if weight else 0
            for order, weight in zip(self._orders, members.weights, strict=True)
        ]
        self._starts = [0, *accumulate(counts)]
        self.sample_weights = [weight / max(count, 1) for weight, count in zip(members.weights, counts, strict=True)]
        """What one sample of each source counts for, so that a source with few samples keeps its weight."""
        contents = self._identify(unseeded, cache)
        self.fingerprint = digest(
            contents, counts, members.weights, unseeded[0], rules.document_masking, rules.masked_input_id
        )

    def _identify(self, order_rules: list[OrderRules], cache: IndexCache) -> list[str]:
        """A run that began with version 1 keeps that fingerprint, and with it its best checkpoint."""
        return [
            source.fingerprint_v1(cache) if source.version == 1 else digest(source.fingerprint, source.examples, own)
            for source, own in zip(self.sources, order_rules, strict=True)
        ]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> TrainingSample:
        if position >= len(self):
            return build_sample(self.sources[0], Row([]), self.rules, position, 0)
        source_id = bisect_right(self._starts, position) - 1
        row = self._orders[source_id].row(position - self._starts[source_id])
        return build_sample(self.sources[source_id], row, self.rules, position, source_id)

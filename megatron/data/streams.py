"""Random access to the samples of a split: an endless blended stream for training, or a fixed set for evaluation.

A stream looks up a sample in three steps. The `Blend` maps its position to a source and an index in that source, the
source's `Order` maps that index to a row, and `build_sample` reads the row.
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

# A blend computes this many draws at a time while it is read, and this many while it skips ahead.
_WINDOW_DRAWS = 1 << 12
_SKIP_DRAWS = 1 << 18


class SampleOrigin(NamedTuple):
    """Where a sample comes from."""

    source_id: int
    number: int
    """The number of samples taken from that source before it."""
    row: Row


class SampleStream:
    """A split as an endless sequence of samples, indexed by position. It has no length.

    `sources` and `orders` are those of the config, which are the members of the plan's last mix. Earlier mixes serve
    the positions from before a resume changed the blend.
    """

    def __init__(self, sources: list[Source], orders: list[Order], plan: DataPosition, rules: SampleRules) -> None:
        self.sources = sources
        self.orders = orders
        self.plan = plan
        self.rules = rules
        self.source_names = [source.name for source in sources]
        self._blends = [Blend(mix.weights, mix.period) for mix in plan.mixes]
        current = plan.mixes[-1]
        # From an index into `plan.sources` to one into `sources`.
        self._source_ids = {record_id: source_id for source_id, record_id in enumerate(current.members)}
        if plan.consumed:
            used = [plan.consumed[record_id] - current.consumed[record_id] for record_id in current.members]
            self._blends[-1].remember(plan.samples_consumed - current.start, used)

    def __getitem__(self, position: int) -> TrainingSample:
        source_id, _, row = self.origin(position)
        return build_sample(self.sources[source_id], row, self.rules, position, source_id)

    def origin(self, position: int) -> SampleOrigin:
        """Find the source and the row of the sample at a position, without reading its tokens."""
        mix_id, draw = self._find_draw(position)
        mix = self.plan.mixes[mix_id]
        member, index = self._blends[mix_id].draw(draw)
        record_id = mix.members[member]
        if record_id not in self._source_ids:
            name = self.plan.sources[record_id].name
            raise UserError(f"Sample {position:,} came from {name}, which the run no longer reads in that form.")
        source_id = self._source_ids[record_id]
        order = self.orders[source_id]
        index += mix.consumed[record_id]
        if mix.replay and 1 < order.initial_length <= index:
            # A replayed epoch wraps round, as GPT-NeoX's does, and never goes on to fresh epochs.
            return SampleOrigin(source_id, index, order.row(index % (order.initial_length - 1)))
        return SampleOrigin(source_id, index, order.row(index))

    def position_after(self, samples_consumed: int) -> DataPosition:
        """Return the position to store in a checkpoint after this many samples."""
        mix_id, num_draws = self._find_draw(samples_consumed)
        mix = self.plan.mixes[mix_id]
        consumed = list(mix.consumed)
        for record_id, used in zip(mix.members, self._blends[mix_id].used(num_draws), strict=True):
            consumed[record_id] += used
        return replace(
            self.plan,
            samples_consumed=samples_consumed,
            sources=self.plan.sources[: len(consumed)],
            consumed=tuple(consumed),
            mixes=self.plan.mixes[: mix_id + 1],
        )

    def _find_draw(self, position: int) -> tuple[int, int]:
        """Return the index of the mix in force at a position, and the number of the draw within that mix."""
        if position < 0:
            raise IndexError(f"there is no sample {position}")
        mix_id = bisect_right(self.plan.mixes, position, key=lambda mix: mix.start) - 1
        mix = self.plan.mixes[mix_id]
        draw = position - mix.start
        if mix.replay and mix.period:
            draw %= mix.period
        return mix_id, draw


class HeldOutSet:
    """A fixed validation or test set: the same samples at every step, under every seed and layout, and each once.

    It has about `max_samples` samples, divided among the sources by their weights. Positions past its end give samples
    of padding alone, which fill the last batch. `order_rules` has an entry for each source.
    """

    def __init__(
        self,
        split: SplitSources,
        order_rules: list[OrderRules],
        rules: SampleRules,
        max_samples: int,
        cache: IndexCache,
    ) -> None:
        self.sources = split.sources
        self.rules = rules
        self.source_names = [source.name for source in self.sources]

        self._orders: list[SinglePassOrder | WholeDocumentOrder] = []
        self.sample_weights: list[float] = []
        """The weight of one sample of each source, so that a source with few samples keeps its share of the loss."""
        unseeded = [replace(source_rules, seed=0) for source_rules in order_rules]
        counts = []
        contents = []
        for source, source_rules, weight in zip(self.sources, unseeded, split.weights, strict=True):
            order = _single_pass(source, source_rules, cache)
            count = 0
            if weight:
                count = min(order.epoch_length, max(round(weight * max_samples), 1))
            self._orders.append(order)
            self.sample_weights.append(weight / max(count, 1))
            counts.append(count)
            contents.append(_held_out_fingerprint(source, source_rules, cache))

        self._starts = [0, *accumulate(counts)]  # the sources follow one another
        self.fingerprint = digest(
            contents, counts, split.weights, unseeded[0], rules.document_masking, rules.masked_input_id
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> TrainingSample:
        if position >= len(self):
            return build_sample(self.sources[0], Row([]), self.rules, position, 0)
        source_id = bisect_right(self._starts, position) - 1
        row = self._orders[source_id].row(position - self._starts[source_id])
        return build_sample(self.sources[source_id], row, self.rules, position, source_id)


class Blend:
    """Interleaves sources by their weights, with GPT-NeoX's deterministic rule.

    Draw `n` goes to the source that is furthest behind its share: the largest `weight * max(n, 1) - used`, and the
    first of them in a tie. With weights of 0.75 and 0.25:

        draw               0  1  2  3  4  5
        source             0  1  0  0  0  1
        index in source    0  0  1  2  3  1

    GPT-NeoX stores both rows for the whole run. Here they are computed a window at a time, as they are read, from
    `used` [sources], the count of samples taken from each source. Reaching a far draw means making all the draws before
    it. With a `period`, the pattern repeats after that many draws, which bounds that cost.
    """

    def __init__(self, weights: Sequence[float], period: int | None = None) -> None:
        self._num_sources = len(weights)
        # Sources of weight 0 are left out, because they would win ties. The arrays below cover only the others.
        self._active = np.flatnonzero(weights)
        self._weights = np.array(weights, np.float64)[self._active]
        self._weights /= self._weights.sum()
        self._period = period
        # Points to go on from: `used` after some numbers of draws, and after the number that was last asked for.
        self._known = {0: np.zeros(len(self._active), np.int64)}
        self._latest = (0, self._known[0])
        # The current window: its first draw, and each of its draws' source and index.
        self._window = (0, np.empty(0, np.int32), np.empty(0, np.int64))

    def remember(self, num_draws: int, used: Sequence[int]) -> None:
        """Record what `used(num_draws)` returned in an earlier process, so that a resume need not repeat the draws."""
        if self._period is None:
            self._known[num_draws] = np.array(used, np.int64)[self._active]

    def draw(self, number: int) -> tuple[int, int]:
        """Return a draw's source, and the number of samples taken from that source before it."""
        if len(self._active) == 1:
            return int(self._active[0]), number
        cycles = 0
        if self._period:
            cycles, number = divmod(number, self._period)
        start, sources, indexes = self._window
        if not start <= number < start + len(sources):
            start = number
            sources, indexes = index_helpers().blend_draws(self._weights, self._used_after(start), start, _WINDOW_DRAWS)
            self._window = (start, sources, indexes)
        source = sources[number - start]
        index = int(indexes[number - start])
        if cycles:
            index += cycles * int(self._used_per_period[source])
        return int(self._active[source]), index

    def used(self, num_draws: int) -> list[int]:
        """Return the number of samples that the first `num_draws` draws take from each source."""
        cycles = 0
        if self._period:
            cycles, num_draws = divmod(num_draws, self._period)
        used = np.zeros(self._num_sources, np.int64)
        used[self._active] = self._used_after(num_draws)
        if cycles:
            used[self._active] += cycles * self._used_per_period
        return used.tolist()

    @cached_property
    def _used_per_period(self) -> np.ndarray:
        return self._used_after(self._period or 0)

    def _used_after(self, num_draws: int) -> np.ndarray:
        """Compute `used` after this many draws, from the nearest earlier point at which it is known."""
        if len(self._active) == 1:
            return np.array([num_draws])
        earlier = (state for state in (*self._known.items(), self._latest) if state[0] <= num_draws)
        done, used = max(earlier, key=lambda state: state[0])
        while done < num_draws:
            count = min(num_draws - done, _SKIP_DRAWS)
            sources, _ = index_helpers().blend_draws(self._weights, used, done, count)
            used = used + np.bincount(sources, minlength=len(used))  # a new array: the old one may be in `_known`
            done += count
        self._latest = (done, used)
        return used


def _single_pass(source: Source, rules: OrderRules, cache: IndexCache) -> SinglePassOrder | WholeDocumentOrder:
    """Return an order whose first `epoch_length` samples cover the source once."""
    if rules.pack_impl == "packed":
        return SinglePassOrder(source, rules)
    return WholeDocumentOrder(source, rules, 0, cache)


def _held_out_fingerprint(source: Source, rules: OrderRules, cache: IndexCache) -> str:
    if source.version == 1:
        # A run that began under version 1 keeps that fingerprint, and with it its best checkpoint.
        return source.fingerprint_v1(cache)
    return digest(source.fingerprint, source.examples, rules)

"""The samples of a validation or a test: the same ones at every step, under every seed and layout, and each once."""

from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate

from megatron.data.index_cache import IndexCache, digest
from megatron.data.members import Members
from megatron.data.order import OrderRules, Row, SinglePass, WholeOrder
from megatron.data.preferences import build_any_sample
from megatron.data.samples import Sample, SampleRules


class HeldOutSet:
    """About `most_samples` samples, shared out by the sources' weights. Past its end lie samples of padding alone."""

    def __init__(
        self, members: Members, order_rules: OrderRules, rules: SampleRules, most_samples: int, cache: IndexCache
    ) -> None:
        self.sources, self.rules = members.sources, rules
        self.source_names = [source.name for source in self.sources]
        unseeded = replace(order_rules, seed=0)
        self._orders = [
            SinglePass(source, unseeded) if unseeded.pack_impl == "packed" else WholeOrder(source, unseeded, 0, cache)
            for source in self.sources
        ]
        counts = [
            min(order.epoch_length, max(round(weight * most_samples), 1)) if weight else 0
            for order, weight in zip(self._orders, members.weights, strict=True)
        ]
        self._starts = [0, *accumulate(counts)]
        self.sample_weights = [weight / max(count, 1) for weight, count in zip(members.weights, counts, strict=True)]
        """What one sample of each source counts for, so that a source with few samples keeps its weight."""
        contents = [source.fingerprint for source in self.sources]
        self.fingerprint = digest(
            contents, counts, members.weights, unseeded, rules.document_masking, rules.masked_input_id
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Sample:
        if position >= len(self):
            return build_any_sample(self.sources[0], Row([]), self.rules, position, 0)
        source_id = bisect_right(self._starts, position) - 1
        row = self._orders[source_id].row(position - self._starts[source_id])
        return build_any_sample(self.sources[source_id], row, self.rules, position, source_id)

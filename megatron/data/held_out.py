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
        self, members: Members, order_rules: list[OrderRules], rules: SampleRules, most_samples: int, cache: IndexCache
    ) -> None:
        """`order_rules` has an entry for each source."""
        self.sources, self.rules = members.sources, rules
        self.source_names = [source.name for source in self.sources]
        unseeded = [replace(own, seed=0) for own in order_rules]
        self._orders = [
            SinglePass(source, own) if own.pack_impl == "packed" else WholeOrder(source, own, 0, cache)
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

    def __getitem__(self, position: int) -> Sample:
        if position >= len(self):
            return build_any_sample(self.sources[0], Row([]), self.rules, position, 0)
        source_id = bisect_right(self._starts, position) - 1
        row = self._orders[source_id].row(position - self._starts[source_id])
        return build_any_sample(self.sources[source_id], row, self.rules, position, source_id)

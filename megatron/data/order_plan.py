"""Plans a split's sample order: how large each source's initial order is, and how the sources are blended.

A plan is a `DataPosition`. A new run gets GPT-NeoX's order, as far as its index is of a practical size. A resumed run
keeps its stored plan, and appends a mix to it if the config's sources or weights have changed.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from megatron.config.schema.data import DataConfig
from megatron.data.index_cache import IndexCache, digest
from megatron.data.order import Order, OrderRules, build_order
from megatron.data.position import DataPosition, Mix, SourceRecord
from megatron.data.sources import Source, SplitSources, normalise
from megatron.messages import UserError, notice

# GPT-NeoX's index grows with the number of epochs. If the sources of more than EXACT_EPOCHS epochs would need more than
# EXACT_ENTRIES index entries between them, they get fresh epochs from the start.
EXACT_EPOCHS = 16
EXACT_ENTRIES = 1 << 26
# Reaching a far draw of a blend means making all earlier ones, so a run of more draws than this repeats a pattern.
EXACT_DRAWS = 1 << 30
BLEND_PERIOD = 1 << 22
# GPT-NeoX asks each source of a blend for a little more than its share.
BLEND_MARGIN = 1.005


@dataclass(frozen=True)
class OrderPlanner:
    """Makes the plans for one split, and the orders that a plan describes."""

    split: SplitSources
    config: DataConfig
    seed: int
    cache: IndexCache

    @cached_property
    def rules(self) -> list[OrderRules]:
        """The rules of each source."""
        return [OrderRules.of(source, self.config, self.seed) for source in self.split.sources]

    @property
    def is_packed(self) -> bool:
        return all(rules.pack_impl == "packed" for rules in self.rules)

    def for_samples(self, num_samples: int) -> DataPosition:
        """Plan a new run of this many samples, as `train_iters` asks."""
        margin = 1 if self.config.data_path else BLEND_MARGIN  # a list of one path is a blend too
        requested = []
        for source, rules, weight in zip(self.split.sources, self.rules, self.split.weights, strict=True):
            if uses_neox_order(source, rules):
                requested.append(math.ceil(num_samples * weight * margin))
            else:
                requested.append(0)

        many_epochs = []
        num_entries = 0
        for source_id, order in enumerate(self._build_orders(requested)):
            cost = order.cost()
            if cost.epochs > EXACT_EPOCHS:
                many_epochs.append(source_id)
                num_entries += cost.entries
        if num_entries > EXACT_ENTRIES:
            for source_id in many_epochs:
                requested[source_id] = 0
        return self._new_plan(requested, self.split.weights, _blend_period(num_samples))

    def for_epochs(self, group_size: int) -> DataPosition:
        """Plan a new run of whole epochs, as `train_epochs` asks.

        Packed text replays one epoch, as in GPT-NeoX, which reads `group_size` samples at a time and drops an
        incomplete last group. Whole documents get fresh epochs.
        """
        if not self.is_packed:
            return self._new_plan([0] * len(self.split.sources), self.epoch_weights(), None)
        # An initial order that is built for one sample spans one epoch.
        seq_length = self.rules[0].seq_length
        requested = []
        for source in self.split.sources:
            requested.append(1 if source.token_count > seq_length else 0)
        length = 0
        for order, copies in zip(self._build_orders(requested), self.split.copies, strict=True):
            length += max(order.initial_length - 1, 1) * copies
        if length >= group_size:
            length -= length % group_size
        return self._new_plan(requested, self.split.weights, length, replay=True)

    def epoch_weights(self) -> list[float]:
        """Return the weights under `train_epochs`. By default, an epoch has each whole document once."""
        if self.is_packed or self.split.weights_given:
            return self.split.weights
        return normalise(self.epoch_lengths())

    def epoch_lengths(self) -> list[int]:
        """Return the number of samples that each source adds to a fresh epoch."""
        orders = self._build_orders([0] * len(self.split.sources))
        return [order.epoch_length * copies for order, copies in zip(orders, self.split.copies, strict=True)]

    def resumed(
        self, stored: DataPosition, weights: list[float], samples_left: int, allow_change: bool
    ) -> DataPosition:
        """Continue a stored plan under the present config. Every source goes on from where it stood."""
        records, members = self._match_records(stored)
        previous = stored.mixes[-1]
        if tuple(members) == previous.members and all(map(math.isclose, weights, previous.weights)):
            return replace(stored, sources=tuple(records))

        removed = []
        added = []
        for record_id in sorted(set(members) ^ set(previous.members)):
            if record_id in previous.members:
                removed.append(records[record_id].name)
            else:
                added.append(records[record_id].name)
        _check_change(removed, added, allow_change, self._changed_settings(stored))
        consumed = stored.consumed + (0,) * (len(records) - len(stored.sources))
        mix = Mix(stored.samples_consumed, tuple(members), tuple(weights), consumed, _blend_period(samples_left))
        # A stored mix that starts at this very sample has given nothing, so the new one replaces it.
        earlier_mixes = [earlier for earlier in stored.mixes if earlier.start < mix.start]
        return replace(stored, sources=tuple(records), consumed=consumed, mixes=(*earlier_mixes, mix))

    def orders(self, plan: DataPosition) -> list[Order]:
        """Return each source's order under a plan."""
        return self._build_orders(requested_samples(plan))

    def settings(self) -> dict[str, Any]:
        """Return the config keys that decide the samples, for `DataPosition.settings`."""
        settings = _order_settings(replace(self.rules[0], pack_impl=self.config.pack_impl))
        if self.config.pack_impl == "auto":
            settings["document_masking"] = self.config.document_masking
        return settings

    def _match_records(self, stored: DataPosition) -> tuple[list[SourceRecord], list[int]]:
        """Return the stored records with one appended for each new source, and the index of each source's record."""
        records = list(stored.sources)
        record_ids = {record.key: record_id for record_id, record in enumerate(records)}
        members = []
        # A source that joins a run has no initial order, and starts with fresh epochs.
        current = self._records([0] * len(self.split.sources))
        for record, key_v1 in zip(current, self._keys_v1(), strict=True):
            record_id = record_ids.get(record.key, record_ids.get(key_v1))
            if record_id is None:
                record_id = len(records)
                records.append(record)
            else:
                # Take the present name and key, but keep the size of the initial order, which decides the samples.
                records[record_id] = replace(record, requested=records[record_id].requested)
            members.append(record_id)
        return records, members

    def _changed_settings(self, stored: DataPosition) -> list[str]:
        changes = []
        for key, value in self.settings().items():
            old_value = stored.settings.get(key, value)
            if old_value != value:
                changes.append(f"{key} was {old_value} and is now {value}")
        return changes

    def _build_orders(self, requested: list[int]) -> list[Order]:
        orders = []
        for source, rules, count in zip(self.split.sources, self.rules, requested, strict=True):
            orders.append(build_order(source, rules, count, self.cache))
        return orders

    def _keys(self, fingerprints: list[str]) -> list[str]:
        """Return each source's `SourceRecord.key`. A dataset that is listed twice is two sources, with two keys."""
        occurrences: Counter[str] = Counter()
        keys = []
        for fingerprint, rules in zip(fingerprints, self.rules, strict=True):
            keys.append(digest(fingerprint, occurrences[fingerprint], *_order_settings(rules).values()))
            occurrences[fingerprint] += 1
        return keys

    def _keys_v1(self) -> list[str]:
        """Return the keys that a position of version 1 would have. Those of later sources match no record."""
        fingerprints = []
        for source in self.split.sources:
            if source.version == 1:
                fingerprints.append(source.fingerprint_v1(self.cache))
            else:
                fingerprints.append("")
        return self._keys(fingerprints)

    def _records(self, requested: list[int]) -> list[SourceRecord]:
        """Return each source's record, given the sizes of their initial orders."""
        sources = self.split.sources
        keys = self._keys([source.fingerprint for source in sources])
        records = []
        for source, key, count in zip(sources, keys, requested, strict=True):
            record = SourceRecord(
                key=key,
                name=source.name,
                requested=count,
                version=source.version,
                content=source.fingerprint,
                dataset=source.token_scan.digest,
                documents=(source.documents.start, source.documents.stop),
                examples=source.examples,
            )
            records.append(record)
        return records

    def _new_plan(
        self, requested: list[int], weights: list[float], period: int | None, replay: bool = False
    ) -> DataPosition:
        records = self._records(requested)
        mix = Mix(
            start=0,
            members=tuple(range(len(records))),
            weights=tuple(weights),
            consumed=(0,) * len(records),
            period=period,
            replay=replay,
        )
        return DataPosition(0, self.settings(), tuple(records), mixes=(mix,))


def uses_neox_order(source: Source, rules: OrderRules) -> bool:
    """Whether a source begins in GPT-NeoX's order. Under `unpacked`, that reads only the start of a long dataset."""
    if source.version == 1 or rules.pack_impl == "packed":
        return True
    if rules.pack_impl == "unpacked":
        return source.as_gpt_neox and source.labels is not None  # GPT-NeoX's `unpacked` needs labels
    return not source.examples


def requested_samples(plan: DataPosition) -> list[int]:
    """Return the `requested` size of the initial order of each source in a plan's last mix."""
    return [plan.sources[record_id].requested for record_id in plan.mixes[-1].members]


def _order_settings(rules: OrderRules) -> dict[str, Any]:
    return {
        "seq_length": rules.seq_length,
        "seed": rules.seed,
        "pack_impl": rules.pack_impl,
        "allow_chopped": rules.allow_chopped or rules.pack_impl == "packed",  # packed text is always cut
    }


def _blend_period(num_samples: int) -> int | None:
    return BLEND_PERIOD if num_samples > EXACT_DRAWS else None


def _check_change(removed: list[str], added: list[str], allow_change: bool, changed_settings: list[str]) -> None:
    """Announce a changed blend. Sources may be added, removed or reweighted, but replacing one needs `allow_change`."""
    if not (removed and added):
        details = ""
        if removed:
            details = f", without {_list_names(removed)}"
        elif added:
            details = f", with the new {_list_names(added)}"
        notice(f"the blend has changed{details}. Each source goes on where it stood.")
        return

    same_names = [name for name in added if name in removed]
    if changed_settings:
        cause = ", ".join(changed_settings)
    elif same_names:
        cause = f"the content of {_list_names(same_names)}, its labels or its split is different"
    else:
        cause = (
            f"it read {_list_names(removed)}, and the config has {_list_names(added)}, "
            "with other content or another split"
        )
    if not allow_change:
        raise UserError(
            f"The training data is not what the checkpoint was trained on: {cause}.\n"
            "Restore the data and its settings, or set allow_data_change: true to go on with it as it is now.\n"
            "To start a new run from these weights, use a new `save` folder with `load` and finetune: true."
        )
    notice(f"the training data has changed ({cause}). Data that is new to the run is read from its beginning.")


def _list_names(names: list[str]) -> str:
    text = ", ".join(names[:3])
    if len(names) > 3:
        text += f" and {len(names) - 3} more"
    return text

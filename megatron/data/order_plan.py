"""Decides a split's order: for a new run, and for one that resumes under a changed config."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from megatron.config.schema.data import DataConfig
from megatron.data.index_cache import IndexCache, digest
from megatron.data.order import Order, OrderRules, build_order
from megatron.data.position import DataPosition, Mix, SourceRecord
from megatron.data.sources import Source, SplitSources
from megatron.data.streams import normalise
from megatron.messages import UserError, notice

# GPT-NeoX's index grows with the number of epochs. It is built when either limit holds.
EXACT_EPOCHS = 16
EXACT_ENTRIES = 1 << 26
# A far draw of a blend is found by going through all before it, so a longer plan repeats a pattern.
EXACT_DRAWS = 1 << 30
BLEND_PERIOD = 1 << 22
# GPT-NeoX asks each member of a blend for a little more than its share.
BLEND_MARGIN = 1.005


@dataclass(frozen=True)
class OrderPlanner:
    members: SplitSources
    config: DataConfig
    seed: int
    cache: IndexCache

    @cached_property
    def rules(self) -> list[OrderRules]:
        """One for each source."""
        return [OrderRules.of(source, self.config, self.seed) for source in self.members.sources]

    @property
    def is_packed(self) -> bool:
        return all(rules.pack_impl == "packed" for rules in self.rules)

    def for_samples(self, samples: int) -> DataPosition:
        """GPT-NeoX's order for a run of this many samples, as far as its index is of a practical size."""
        margin = 1 if self.config.data_path else BLEND_MARGIN  # also for a list of one path
        requested = [
            math.ceil(samples * weight * margin) if uses_neox_order(source, rules) else 0
            for source, rules, weight in zip(self.members.sources, self.rules, self.members.weights, strict=True)
        ]
        costs = [order.cost() for order in self._orders(requested)]
        if sum(cost.entries for cost in costs if cost.epochs > EXACT_EPOCHS) > EXACT_ENTRIES:
            requested = [count * (cost.epochs <= EXACT_EPOCHS) for count, cost in zip(requested, costs, strict=True)]
        return self._new(requested, self.members.weights, _blend_period(samples))

    def for_epochs(self, group: int) -> DataPosition:
        """One epoch, over and over. GPT-NeoX reads `group` samples at a time, and drops an incomplete last group."""
        count = len(self.members.sources)
        if not self.is_packed:
            return self._new([0] * count, self.epoch_weights(), None)
        # An order for one sample spans one epoch.
        requested = [int(source.token_count > self.rules[0].seq_length) for source in self.members.sources]
        lengths = zip(self._orders(requested), self.members.copies, strict=True)
        length = sum(max(order.first_length - 1, 1) * copies for order, copies in lengths)
        return self._new(requested, self.members.weights, length // group * group or length, replay=True)

    def epoch_weights(self) -> list[float]:
        """Under `train_epochs`, whole documents are each seen once per epoch, unless the config weighs them."""
        if self.is_packed or self.members.weights_chosen:
            return self.members.weights
        return normalise(self.epoch_lengths())

    def epoch_lengths(self) -> list[int]:
        """The samples that each source adds to a fresh epoch."""
        orders = self._orders([0] * len(self.members.sources))
        return [order.epoch_length * copies for order, copies in zip(orders, self.members.copies, strict=True)]

    def resumed(self, stored: DataPosition, weights: list[float], samples: int, allow_change: bool) -> DataPosition:
        """Every source goes on from where it stood. `samples` is how many the run has left."""
        records = list(stored.sources)
        numbers = {record.key: number for number, record in enumerate(records)}
        places = []
        for record, key_v1 in zip(self._records(), self._keys_v1(), strict=True):
            number = numbers.get(record.key, numbers.get(key_v1, len(records)))
            if number == len(records):
                records.append(record)
            else:
                records[number] = replace(record, requested=records[number].requested)
            places.append(number)
        members = tuple(places)
        before = stored.mixes[-1]
        if members == before.members and all(map(math.isclose, weights, before.weights)):
            return replace(stored, sources=tuple(records))
        gone = [stored.sources[number].name for number in sorted(set(before.members) - set(members))]
        new = [records[number].name for number in sorted(set(members) - set(before.members))]
        _announce_change(gone, new, allow_change, self._changed_settings(stored))
        consumed = (*stored.consumed, *[0] * (len(records) - len(stored.sources)))
        mix = Mix(stored.samples_consumed, members, tuple(weights), consumed, _blend_period(samples))
        earlier = tuple(earlier for earlier in stored.mixes if earlier.start < mix.start)
        return replace(stored, sources=tuple(records), consumed=consumed, mixes=(*earlier, mix))

    def orders(self, plan: DataPosition) -> list[Order]:
        return self._orders([plan.sources[member].requested for member in plan.mixes[-1].members])

    def settings(self) -> dict[str, Any]:
        settings = _settings(replace(self.rules[0], pack_impl=self.config.pack_impl))
        if self.config.pack_impl == "auto":
            settings["document_masking"] = self.config.document_masking
        return settings

    def _changed_settings(self, stored: DataPosition) -> list[str]:
        pairs = ((key, stored.settings.get(key, value), value) for key, value in self.settings().items())
        return [f"{key} was {old} and is now {new}" for key, old, new in pairs if old != new]

    def _orders(self, requested: list[int]) -> list[Order]:
        each = zip(self.members.sources, self.rules, requested, strict=True)
        return [build_order(source, rules, count, self.cache) for source, rules, count in each]

    def _keys(self, fingerprints: list[str]) -> list[str]:
        # A dataset that is listed twice is two sources.
        seen: Counter[str] = Counter()
        keys = []
        for fingerprint, rules in zip(fingerprints, self.rules, strict=True):
            keys.append(digest(fingerprint, seen[fingerprint], *_settings(rules).values()))
            seen[fingerprint] += 1
        return keys

    def _keys_v1(self) -> list[str]:
        sources = self.members.sources
        return self._keys([source.fingerprint_v1(self.cache) if source.version == 1 else "" for source in sources])

    def _records(self) -> list[SourceRecord]:
        sources = self.members.sources
        return [
            SourceRecord(
                key=key,
                name=source.name,
                requested=0,
                version=source.version,
                content=source.fingerprint,
                dataset=source.token_survey.digest,
                documents=(source.documents.start, source.documents.stop),
                examples=source.examples,
            )
            for source, key in zip(sources, self._keys([source.fingerprint for source in sources]), strict=True)
        ]

    def _new(
        self, requested: list[int], weights: list[float], period: int | None, replay: bool = False
    ) -> DataPosition:
        pairs = zip(self._records(), requested, strict=True)
        records = tuple(replace(record, requested=count) for record, count in pairs)
        mix = Mix(0, tuple(range(len(records))), tuple(weights), (0,) * len(records), period, replay)
        return DataPosition(0, self.settings(), records, mixes=(mix,))


def uses_neox_order(source: Source, rules: OrderRules) -> bool:
    """Whether a source begins in GPT-NeoX's order. Under `unpacked`, that reads only the start of a long dataset."""
    if source.version == 1 or rules.pack_impl == "packed":
        return True
    if rules.pack_impl == "unpacked":
        return source.as_gpt_neox and source.labels is not None  # GPT-NeoX cannot read it without
    return not source.examples


def find_source_record(source: Source, position: DataPosition, cache: IndexCache) -> SourceRecord | None:
    """What a position says of the source with this content, if the run has met it."""
    if found := next((record for record in position.sources if record.content == source.fingerprint), None):
        return found
    if all(record.content for record in position.sources):
        return None
    settings = [position.settings.get(key) for key in ("seq_length", "seed", "pack_impl", "allow_chopped")]
    if position.settings.get("pack_impl") == "auto":
        settings[2:] = ["packed", True]
    key = digest(source.fingerprint_v1(cache), 0, *settings)
    return next((record for record in position.sources if record.key == key), None)


def _settings(rules: OrderRules) -> dict[str, Any]:
    chopped = rules.allow_chopped or rules.pack_impl == "packed"
    return {"seq_length": rules.seq_length, "seed": rules.seed, "pack_impl": rules.pack_impl, "allow_chopped": chopped}


def _blend_period(samples: int) -> int | None:
    return BLEND_PERIOD if samples > EXACT_DRAWS else None


def _announce_change(gone: list[str], new: list[str], allow_change: bool, changed_settings: list[str]) -> None:
    if not (gone and new):
        changes = [f"{label} {_some(names)}" for label, names in (("without", gone), ("with the new", new)) if names]
        notice(f"the blend has changed{''.join(f', {text}' for text in changes)}. Each source goes on where it stood.")
        return
    if changed_settings:
        cause = ", ".join(changed_settings)
    elif same_name := [name for name in new if name in gone]:
        cause = f"the content of {_some(same_name)}, its labels or its split is different"
    else:
        cause = f"it read {_some(gone)}, and the config has {_some(new)}, with other content or another split"
    if not allow_change:
        raise UserError(
            f"The training data is not what the checkpoint was trained on: {cause}.\n"
            "Restore the data and its settings, or set allow_data_change: true to go on with it as it is now.\n"
            "To start a new run from these weights, use a new `save` folder with `load` and finetune: true."
        )
    notice(f"the training data has changed ({cause}). Data that is new to the run is read from its beginning.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

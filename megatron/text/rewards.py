"""Fields that rate a response: a reward for KTO, or a label that marks the response as bad.

Some mistakes show only over the whole input, such as a `label` that is really a class, or rewards that are really
grades. So encoders add evidence to a `Counter`, which can be summed over workers and ranks, and `validate_label_counts`
checks the total.
"""

import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from megatron.messages import UserError
from megatron.text.records import Record, fold_case, parse_bool, to_json

LABEL_FIELDS = ("label", "kto_tag")
"""TRL's and LLaMA-Factory's names."""

# Keys of the counter. They are stored in the part manifests of a distributed job.
MARKED_BAD = "marked bad"
_MARKED_GOOD = "marked good"
_MARKED_OTHER = "marked otherwise"
_MARKED_BY_NUMBER = "marked by a number"
_GRADED_REWARDS = "graded rewards"
_NEGATIVE_REWARDS = "negative rewards"

_BOOLEAN_REWARDS = {"true": 1.0, "false": -1.0}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def read_reward(record: Record, field: str, binary: bool = False) -> float:
    """Read a reward: a number, true (+1) or false (-1). With `binary`, a number above 0 is +1 and any other is -1."""
    value = record.value(field)
    reward = np.nan
    if isinstance(value, bool | str) and fold_case(str(value)) in _BOOLEAN_REWARDS:
        reward = _BOOLEAN_REWARDS[fold_case(str(value))]
    elif isinstance(value, int | float | Decimal | str):
        with suppress(ValueError, OverflowError):
            reward = float(value)
    if not abs(reward) <= _FLOAT32_MAX:  # also true of NaN
        raise record.error(
            f"the field {field!r} holds {ascii(value)[:60]}. Give true, false, or a number such as -0.5."
        )
    if binary:
        return 1.0 if reward > 0 else -1.0
    return reward


def count_rewards(rewards: np.ndarray) -> dict[str, int]:
    """Return the counts from which `validate_label_counts` tells rewards from grades."""
    is_graded = (rewards > 0) & (rewards != 1)
    return {_GRADED_REWARDS: int(is_graded.sum()), _NEGATIVE_REWARDS: int((rewards < 0).sum())}


@dataclass(frozen=True)
class LabelFilter:
    """Finds the records whose label marks the response as bad, which fine-tuning leaves out.

    Many files keep a class in the same field, and must not lose the records of class 0. `count` gathers the evidence.
    """

    fields: tuple[str, ...]
    """The fields that can hold such a label."""
    response_fields: tuple[str, ...]
    """The first of these that a record has is its response, or ends with it."""
    is_kto_format: bool
    """Whether the records otherwise look like TRL's or LLaMA-Factory's KTO data, where 0 stands for false."""
    is_confirmed: bool
    """Whether the user has said that the labels are not classes."""

    def is_bad(self, record: Record) -> bool:
        return any(_classify_label(record.value(name)) == MARKED_BAD for name in filter(record.key, self.fields))

    def count(self, record: Record, counts: Counter[str]) -> None:
        """Add a record to the counts from which `validate_label_counts` tells good/bad labels from classes."""
        if self.is_bad(record):
            counts[MARKED_BAD] += 1
        if self.is_confirmed:
            return
        for name in filter(record.key, self.fields):
            value = record.value(name)
            label = _classify_label(value)
            if label == _MARKED_OTHER:
                counts[_MARKED_OTHER] += 1
            elif label and _num_distinct_responses(counts, label) < 2:  # two are enough to show that they vary
                # One key per distinct response, so that the set survives summing counters.
                counts[f"{label}: {self._hash_response(record)}"] = 1
            # Outside the KTO formats, a `label` of 0 or -1 may well be a class.
            if label == MARKED_BAD and name == "label" and not self.is_kto_format and fold_case(str(value)) != "false":
                counts[_MARKED_BY_NUMBER] += 1

    def _hash_response(self, record: Record) -> int:
        response = None
        for field in self.response_fields:
            if record.key(field):
                response = record.value(field)
                break
        if isinstance(response, list):
            response = response[-1:]
        return zlib.crc32(to_json(response).encode())


def validate_label_counts(counts: Counter[str]) -> None:
    """Raise UserError if the labels of the whole input look like classes, or its rewards look like grades."""
    evidence = _find_evidence_of_classes(counts)
    if counts[MARKED_BAD] and evidence:
        raise UserError(
            f"Nothing was written. The field 'label' or 'kto_tag' would mark {counts[MARKED_BAD]:,} responses as bad, "
            f"but it may be a class, since {evidence}.\n"
            "To learn every response, add --ignore-fields label kto_tag. To leave those out, add --filter-by-label."
        )
    if counts[_GRADED_REWARDS] and not counts[_NEGATIVE_REWARDS]:
        raise UserError(
            "Nothing was written, because the rewards look like grades: none is negative, and KTO takes even the "
            "lowest grade above 0 as good.\n"
            "Subtract the middle of their scale in the file. If all above 0 are good, add --binary-reward."
        )


def _classify_label(value: Any) -> str | None:
    """Return the counter's key for a label, or None if it is missing."""
    if value != value or value in (None, ""):  # the first test is for NaN
        return None
    boolean = parse_bool(value)
    if boolean is False or str(value).strip() in ("-1", "-1.0"):
        return MARKED_BAD
    return _MARKED_GOOD if boolean else _MARKED_OTHER


def _num_distinct_responses(counts: Mapping[str, int], label: str) -> int:
    return len([key for key in counts if key.startswith(f"{label}: ")])


def _find_evidence_of_classes(counts: Counter[str]) -> str | None:
    """Return why the labels look like classes, as a clause for a message, or None if they do not."""
    if counts[_MARKED_OTHER]:
        return f"{counts[_MARKED_OTHER]:,} records have other values there"
    if counts[_MARKED_BY_NUMBER]:
        return "it holds numbers"
    num_bad_responses = _num_distinct_responses(counts, MARKED_BAD)
    num_good_responses = _num_distinct_responses(counts, _MARKED_GOOD)
    if counts[MARKED_BAD] > 1 and num_bad_responses == num_good_responses == 1:
        return "each of its values always has the same response"
    return None

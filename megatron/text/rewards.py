"""What says how good a record's response is: a reward, or a label that marks it as bad."""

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

_WORDS = {"true": 1.0, "false": -1.0}
MARK_FIELDS = ("label", "kto_tag")  # TRL's and LLaMA-Factory's
# The names of counts
BAD = "marked bad"
_GOOD = "marked good"
_OTHER = "marked otherwise"
_NUMBERED = "marked by a number"
_GRADED = "graded rewards"
_NEGATIVE = "negative rewards"
_LARGEST = float(np.finfo(np.float32).max)


def read_reward(record: Record, field: str, binary: bool = False) -> float:
    """True is +1 and false is -1. With `binary`, so are a number above 0 and any other."""
    value = record.value(field)
    reward = np.nan
    if isinstance(value, bool | str) and fold_case(str(value)) in _WORDS:
        reward = _WORDS[fold_case(str(value))]
    elif isinstance(value, int | float | Decimal | str):
        with suppress(ValueError, OverflowError):
            reward = float(value)
    if not abs(reward) <= _LARGEST:
        raise record.error(
            f"the field {field!r} holds {ascii(value)[:60]}. Give true, false, or a number such as -0.5."
        )
    return (1.0 if reward > 0 else -1.0) if binary else reward


def count_rewards(rewards: np.ndarray) -> dict[str, int]:
    """What `validate_label_counts` needs to know of them."""
    return {_GRADED: int(((rewards > 0) & (rewards != 1)).sum()), _NEGATIVE: int((rewards < 0).sum())}


@dataclass(frozen=True)
class LabelFilter:
    """The fields that can mark a response as bad. Many files keep a class there, which must not lose its records."""

    fields: tuple[str, ...]
    response_fields: tuple[str, ...]
    """The first that a record has holds its response, or ends with it."""
    is_kto_format: bool
    """Whether the records are otherwise like TRL's or LLaMA-Factory's for KTO, where 0 stands for false."""
    are_meant: bool
    """Whether the user has said that they are no classes."""

    def is_bad(self, record: Record) -> bool:
        return any(_mark(record.value(name)) == BAD for name in filter(record.key, self.fields))

    def count(self, record: Record, counts: Counter[str]) -> None:
        """Adds what `validate_label_counts` needs to tell marks from classes."""
        if self.is_bad(record):
            counts[BAD] += 1
        if self.are_meant:
            return
        for name in filter(record.key, self.fields):
            value = record.value(name)
            mark = _mark(value)
            if mark == _OTHER:
                counts[_OTHER] += 1
            elif mark and len(_responses(counts, mark)) < 2:  # two show that they vary
                counts[f"{mark}: {self._response_digest(record)}"] = 1
            if mark == BAD and name == "label" and not self.is_kto_format and fold_case(str(value)) != "false":
                counts[_NUMBERED] += 1

    def _response_digest(self, record: Record) -> int:
        response = next(map(record.value, filter(record.key, self.response_fields)), None)
        if isinstance(response, list):
            response = response[-1:]
        return zlib.crc32(to_json(response).encode())


def _mark(value: Any) -> str | None:
    if value != value or value in (None, ""):
        return None
    if parse_bool(value) is False or str(value).strip() in ("-1", "-1.0"):
        return BAD
    return _GOOD if parse_bool(value) else _OTHER


def _responses(counts: Mapping[str, int], mark: str) -> list[str]:
    return [key for key in counts if key.startswith(f"{mark}: ")]


def _sign_of_classes(counts: Counter[str]) -> str | None:
    if counts[_OTHER]:
        return f"{counts[_OTHER]:,} records have other values there"
    if counts[_NUMBERED]:
        return "it holds numbers"
    if counts[BAD] > 1 and len(_responses(counts, BAD)) == len(_responses(counts, _GOOD)) == 1:
        return "each of its values always has the same response"
    return None


def validate_label_counts(counts: Counter[str]) -> None:
    """Refuses labels and rewards that only the whole input shows to be of another kind."""
    if counts[BAD] and (sign := _sign_of_classes(counts)):
        raise UserError(
            f"Nothing was written. The field 'label' or 'kto_tag' would mark {counts[BAD]:,} responses as bad, "
            f"but it may be a class, since {sign}.\n"
            "To learn every response, add --ignore-fields label kto_tag. To leave those out, add --filter-by-label."
        )
    if counts[_GRADED] and not counts[_NEGATIVE]:
        raise UserError(
            "Nothing was written, because the rewards look like grades: none is negative, and KTO takes even the "
            "lowest grade above 0 as good.\n"
            "Subtract the middle of their scale in the file. If all above 0 are good, add --binary-reward."
        )

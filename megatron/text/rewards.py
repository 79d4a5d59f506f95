"""What says how good a record's response is: a reward, or a label that marks it as bad."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from decimal import Decimal

import numpy as np

from megatron.messages import UserError
from megatron.text.records import Record, fold, truth

_WORDS = {"true": 1.0, "false": -1.0}
MARK_FIELDS = ("label", "kto_tag")  # TRL's and LLaMA-Factory's
BAD, OTHER = "marked bad", "marked otherwise"
_LARGEST = float(np.finfo(np.float32).max)


def read_reward(record: Record, field: str, binary: bool = False) -> float:
    """True is +1 and false is -1. With `binary`, so are a number above 0 and any other."""
    value = record.value(field)
    reward = np.nan
    if isinstance(value, bool | str) and fold(str(value)) in _WORDS:
        reward = _WORDS[fold(str(value))]
    elif isinstance(value, int | float | Decimal | str):
        with suppress(ValueError, OverflowError):
            reward = float(value)
    if not abs(reward) <= _LARGEST:
        raise record.bad(f"the field {field!r} holds {ascii(value)[:60]}. Give true, false, or a number such as -0.5.")
    return (1.0 if reward > 0 else -1.0) if binary else reward


def read_mark(record: Record, fields: Iterable[str]) -> str | None:
    """BAD for false, 0 or -1, and OTHER for what cannot mean good or bad. None for a good record or an unmarked one."""
    for name in filter(record.key, fields):
        value = record.value(name)
        if truth(value) is False or str(value).strip() in ("-1", "-1.0"):
            return BAD
        if truth(value) is None and value == value and value not in (None, ""):
            return OTHER
    return None


def check_marks(counts: Mapping[str, int]) -> None:
    """Labels 0, 1 and 2 are classes or grades, and leaving out every 0 would lose one of them."""
    if counts[BAD] and counts[OTHER]:
        raise UserError(
            f"Nothing was written, because the field 'label' or 'kto_tag' is false or 0 in {counts[BAD]:,} records, "
            f"which marks a bad response, and neither true nor false in {counts[OTHER]:,}.\n"
            "To learn every response, add --ignore-fields label kto_tag."
        )

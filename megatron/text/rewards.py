"""The number that says how good a record's response is."""

from contextlib import suppress
from decimal import Decimal

import numpy as np

from megatron.text.records import Record, fold

_WORDS = {"true": 1.0, "false": -1.0}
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

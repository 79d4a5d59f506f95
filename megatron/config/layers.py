"""What sets one block apart from another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from megatron.config.recurrent import RECURRENT_MIXERS

ATTENTION, MLP, NONE = "attention", "mlp", "none"
MIXER_KINDS = {"global": ATTENTION, "local": ATTENTION, **{mixer: mixer for mixer in RECURRENT_MIXERS}}
"""The words of `attention_config`, and the mixer that each stands for."""
FEED_FORWARD_KINDS = ("auto", MLP, "moe", "channel_mix", NONE)
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class LayerSpec:
    """Blocks with equal specs differ only in their weights."""

    mixer: str
    """A mixer of Deepy's, or an import string."""
    feed_forward: str
    window: int | None
    window_step: int = 1
    """The window moves on by this many tokens at a time."""
    rotary: Literal["usual", "sliding", "none"] = "usual"
    """Which table turns its queries and keys, if the model has rotary positions."""


def repeating(pattern: Sequence[_Item], number: int) -> _Item:
    return pattern[number % len(pattern)]


def shortest_pattern(kinds: Sequence[_Item]) -> list[_Item]:
    """What, repeated, gives `kinds`."""
    lengths = (length for length in range(1, len(kinds)) if len(kinds) % length == 0)
    return list(kinds[: next((length for length in lengths if kinds[length:] == kinds[:-length]), len(kinds))])

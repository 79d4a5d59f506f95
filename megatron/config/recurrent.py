"""The keys of the recurrent mixers."""

from typing import TYPE_CHECKING, Any

from megatron.config.section import Section

if TYPE_CHECKING:
    from megatron.config.model import ModelConfig

RECURRENT_MIXERS = {"mamba": "none", "gated_delta_net": "auto", "rwkv": "channel_mix"}
"""Each with the feed-forward that goes with it."""


class RecurrentKeys(Section):
    """A part of ModelConfig."""


def recurrent_meaning(model: "ModelConfig") -> tuple[dict[str, Any], dict[str, bool]]:
    """For `ModelConfig.meaning`: the keys to spell out, and whether keys are in use."""
    return {}, {}

"""What sets one block apart from another."""

from dataclasses import dataclass

ATTENTION, MLP = "attention", "mlp"
MIXER_KINDS = {"global": ATTENTION}
"""The words of `attention_config`, and the mixer that each stands for."""
FEED_FORWARD_KINDS = (MLP,)


@dataclass(frozen=True)
class LayerSpec:
    """Blocks with equal specs differ only in their weights."""

    mixer: str
    """A mixer of Deepy's, or an import string."""
    feed_forward: str
    window: int | None

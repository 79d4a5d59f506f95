"""Keeps stored weights from being run as a different model."""

from typing import Any

from megatron.config.model import ModelConfig
from megatron.messages import UserError

# Changing these on purpose is how a model's context is extended.
_CONTEXT_KEYS = ("rope_scaling", "rotary_emb_base", "sliding_window_width", "sliding_rotary_emb_base")


def inheritable_keys(stored: ModelConfig) -> dict[str, Any]:
    """The keys that a config need not repeat when it loads this model."""
    return stored.model_dump(mode="json", exclude=stored.training_only_keys())


def check_same_architecture(wanted: ModelConfig, stored: ModelConfig, source: str, resuming: bool) -> list[str]:
    """Refuse a difference, or return a notice for one that a new run may make."""
    wanted = wanted.model_copy(update={"padded_vocab_size": wanted.padded_vocab_size or stored.padded_vocab_size})
    changes = {key: f"{key} is {old} there and {new} here" for key, (old, new) in stored.differences(wanted).items()}
    refused = [text for key, text in changes.items() if resuming or key not in _CONTEXT_KEYS]
    if refused:
        remedy = "Restore the keys, or choose a new `save`." if resuming else "Leave those keys out to take its own."
        raise UserError(f"the config's architecture differs from that of {source}: {'; '.join(refused)}.\n{remedy}")
    return [f"the context settings differ from those of {source}: {'; '.join(changes.values())}."] if changes else []

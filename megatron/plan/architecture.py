"""Keeps stored weights from being run as a different model."""

from collections.abc import Sequence
from typing import Any

from megatron.config.custom import is_import_string
from megatron.config.model import ModelConfig
from megatron.config.tuning import TRAINING_ALL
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
    renamed = _renamed_classes(stored, wanted)
    allowed = {*renamed, *(() if resuming else _CONTEXT_KEYS)}
    if refused := [key for key in changes if key not in allowed]:
        remedy = "Restore the keys, or choose a new `save`." if resuming else "Leave those keys out to take its own."
        if not resuming and {*refused} <= {*TRAINING_ALL, "reward_head"}:
            remedy = "To start a new run from its weights, set `finetune: true`."
        differences = "; ".join(changes[key] for key in refused)
        raise UserError(f"the config's architecture differs from that of {source}: {differences}.\n{remedy}")
    notices = [f"the classes in `{key}` are taken for those of {source}: {changes.pop(key)}." for key in renamed]
    return notices + [f"the context settings differ from those of {source}: {'; '.join(changes.values())}."] * bool(
        changes
    )


def _renamed_classes(stored: ModelConfig, wanted: ModelConfig) -> list[str]:
    """The keys that differ only in the names of users' own classes. The weights' names and shapes must still fit."""

    def anonymous(kinds: Sequence[str]) -> list[str | None]:
        return [None if is_import_string(kind) else kind for kind in kinds]

    lists = {key: pair for key, pair in stored.differences(wanted).items() if key in ("attention_config", "mlp_config")}
    return [key for key, (old, new) in lists.items() if anonymous(old) == anonymous(new)]

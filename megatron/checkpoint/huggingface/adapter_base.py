"""Finds the Hugging Face model that a run's adapters belong on, if there is one."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.growing import BY_TOKEN
from megatron.checkpoint.huggingface.config_json import read_config
from megatron.checkpoint.huggingface.files import CONFIG
from megatron.checkpoint.huggingface.reader import HuggingFaceModel
from megatron.checkpoint.origin import Origin
from megatron.checkpoint.stored import StoredModel
from megatron.checkpoint.tensor_names import declared_tensors
from megatron.config.architecture import architecture_differences
from megatron.files import read_json
from megatron.messages import UserError
from megatron.tokenizer.additions import new_ids
from megatron.tokenizer.repository import Repository

# An adapter can hold these changes itself.
_CARRIED = {"reward_head", "padded_vocab_size"}


@dataclass(frozen=True)
class Base:
    name: str
    revision: str | None
    rows: int
    """Of its embedding."""
    added_ids: frozenset[int] = frozenset()
    """The run's tokens that it lacks."""
    sees_images: bool = False
    """Its language model is then one part of it, and has longer names."""


def base_of(stored: StoredModel, origin: Origin | None) -> Base | None:
    """The run's origin, unless training has changed that since in a way that the adapters do not hold."""
    if origin is None:
        return None
    config = read_config(origin.config, origin.name)[1]
    if architecture_differences(config, stored.config.without_adapters()).keys() - _CARRIED:
        return None
    load = stored.settings.get("load")
    loaded_directly = bool(load) and Path(origin.name) == Path(str(load))
    if load and not loaded_directly and stored.settings.get("finetune"):
        return None

    name = origin.name.partition("@")[0] if origin.commit else origin.name
    tokenizer = stored.tokenizer()
    ids_with_rows = min(tokenizer.vocab_size, stored.config.vocab_rows) if tokenizer else 0
    added = set(range(config.vocab_rows, ids_with_rows))
    # The balancer moves a router's bias, although that counts as frozen.
    surely_unchanged = loaded_directly and not stored.config.moe_bias_update_rate
    try:
        files = Repository(f"{name}@{origin.commit}", on_hub=True) if origin.commit else Repository(name)
        model = HuggingFaceModel(files)
        if tokenizer and (own := model.tokenizer()):
            added.update(new_ids(own, tokenizer))
        # A commit cannot have changed, and its weights need not be fetched. A folder can have.
        if not (surely_unchanged and origin.commit) and not _has_frozen_weights(model, stored, added):
            return None
        sees_images = "text_config" in read_json(files.require(CONFIG))
    except UserError:  # it is on another machine
        if not surely_unchanged:
            return None
        sees_images = not origin.config.get("architectures")  # only the outer config has them
    return Base(name, origin.commit, config.vocab_rows, frozenset(added), sees_images)


def _has_frozen_weights(model: HuggingFaceModel, stored: StoredModel, added: set[int]) -> bool:
    if architecture_differences(model.config, stored.config.without_adapters()).keys() - _CARRIED:
        return False
    for name, spec in declared_tensors(stored.config).items():
        if spec.trainable or ".adapter." in name or name == "score.weight":
            continue
        ours = stored.read(name)
        theirs = model.read(name)
        if name in BY_TOKEN:
            kept = [i for i in range(min(len(theirs), len(ours))) if i not in added]
            ours = ours[kept]
            theirs = theirs[kept]
        if not _is_rounding_of(ours, theirs):
            return False
    return True


def _is_rounding_of(ours: Tensor, theirs: Tensor) -> bool:
    """A run holds its frozen weights in the precision that it computes in."""
    return any(torch.equal(ours, theirs.to(dtype).float()) for dtype in (torch.bfloat16, torch.float16, torch.float32))

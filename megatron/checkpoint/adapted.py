"""Stored models seen with their adapters merged in, with the new weights that tuning adds, or as before tuning."""

import torch
from torch import Tensor

from megatron.checkpoint.reader import DeepyCheckpoint
from megatron.checkpoint.stored import REFERENCE, WEIGHTS, StoredModel, View
from megatron.config.schema.model import TOKEN_ROWS, ModelConfig
from megatron.model import LanguageModel
from megatron.model.lora import LoRAAdapter, find_adapters


class _Merged(View):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored, stored.config.without_adapters())
        self._adapters: dict[str, LoRAAdapter] | None = None

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if name in ("embed.weight", "head.weight") and kind == WEIGHTS:
            return with_token_rows(self.stored, name)
        if self._adapters is None:  # not at once, since building a user's own layers needs their leave
            self._adapters = find_adapters(LanguageModel(self.stored.config))
        if (adapter := self._adapters.get(name)) is None or kind != WEIGHTS:
            return self.stored.read(name, kind)
        a, b = read_factors(self.stored, adapter)
        return self.stored.read(name).addmm(b, a, alpha=adapter.scale)


class WithNewWeights(View):
    """Adapters and a reward model's score start as they would in a new model."""

    def __init__(self, stored: StoredModel, config: ModelConfig, seed: int) -> None:
        super().__init__(stored, config)
        model = LanguageModel(self.config)
        self._draw = model.initial_weights(seed)
        is_new = {"score.weight"} if not stored.config.reward_head else set()
        self._new = {name: spec for name, spec in model.shard_specs().items() if ".adapter." in name or name in is_new}

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS if name in self._new else self.stored.has(name, kind)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        return self._draw(name, self._new[name]) if name in self._new else self.stored.read(name, kind)


class WithMoreTokenRows(View):
    """A run that goes on with more `trainable_token_ids`. The new offsets, and their optimizer state, start at zero."""

    def __init__(self, stored: StoredModel, ids: tuple[int, ...]) -> None:
        super().__init__(stored, stored.config.model_copy(update={"trainable_token_ids": ids}))
        self._count = len(ids)
        self._earlier = torch.searchsorted(torch.tensor(ids), torch.tensor(stored.config.trainable_token_ids or []))

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind != REFERENCE if name.endswith(TOKEN_ROWS) else self.stored.has(name, kind)

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if not name.endswith(TOKEN_ROWS):
            return self.stored.read(name, kind)
        rows = torch.zeros(self._count, self.config.hidden_size)
        if self.stored.has(name, kind):
            rows[self._earlier] = self.stored.read(name, kind)
        return rows


class AsReference(View):
    """The model that a DPO or KTO run started as."""

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored, stored.config.without_adapters())

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        return self.stored.read(name, REFERENCE if self.stored.has(name, REFERENCE) else kind)


def has_lost_reference(stored: StoredModel) -> bool:
    """Whether it has been trained against a reference that it does not hold."""
    if stored.settings.get("train_impl") not in ("dpo", "kto") or stored.config.lora_rank:
        return False
    if not isinstance(stored, DeepyCheckpoint):
        return True
    trained = [name for name in stored.manifest.tensors if ".adapter." not in name and not stored.config.freezes(name)]
    return bool(trained) and not any(stored.has(name, REFERENCE) for name in stored.manifest.tensors)


def merged(stored: StoredModel) -> StoredModel:
    """The same function with no adapters."""
    return _Merged(stored) if stored.config.has_adapters else stored


def with_token_rows(stored: StoredModel, name: str) -> Tensor:
    """The embedding or the head, with the offsets of `trainable_token_ids` added."""
    matrix = stored.read(name)
    if not (ids := stored.config.trainable_token_ids):
        return matrix
    offsets = stored.read(name.removesuffix(".weight") + TOKEN_ROWS)
    return matrix.float().index_add(0, torch.tensor(ids), offsets)


def read_factors(stored: StoredModel, adapter: LoRAAdapter) -> tuple[Tensor, Tensor]:
    return adapter.factors({name: stored.read(f"{adapter.name}.adapter.{name}") for name in adapter.shard_specs})

"""Upcycling: a dense model read as a mixture of experts, each of which starts as the MLP that it replaces."""

import torch
from torch import Tensor

from megatron.checkpoint.stored import WEIGHTS, StoredModel, View
from megatron.checkpoint.tensor_names import declared_tensors
from megatron.config.architecture import expert_layers
from megatron.config.schema.model import ModelConfig
from megatron.model.init import initial_tensor


class Upcycled(View):
    """Routers and shared experts are new, and a shared expert adds nothing at first."""

    def __init__(self, dense: StoredModel, config: ModelConfig, seed: int) -> None:
        super().__init__(dense, config.model_copy(update={"padded_vocab_size": dense.config.vocab_rows}))
        self._seed = seed
        mixtures = tuple(f"blocks.{layer}.mlp." for layer in expert_layers(config))
        self._new = {name: spec for name, spec in declared_tensors(self.config).items() if name.startswith(mixtures)}

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and (name in self._new or self.stored.has(name))

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if (spec := self._new.get(name)) is None:
            return self.stored.read(name, kind)
        if self.stored.has(original := name.replace(".experts.", ".")):
            return self.stored.read(original).expand(spec.shape)
        if name.endswith(".shared.down.weight"):
            return torch.zeros(spec.shape)
        return initial_tensor(self.config, self._seed, name, spec)

"""Upcycling: a dense model read as a mixture of experts, each of which starts as the MLP that it replaces."""

import torch
from torch import Tensor

from megatron.checkpoint.stored import WEIGHTS, StoredModel
from megatron.checkpoint.tensor_names import declared_tensors
from megatron.config.experts import expert_layers
from megatron.config.model import ModelConfig
from megatron.model.init import initial_tensor
from megatron.tokenizer import Tokenizer


class Upcycled:
    """A StoredModel. Routers and shared experts are new, and a shared expert adds nothing at first."""

    def __init__(self, dense: StoredModel, config: ModelConfig, seed: int) -> None:
        self.config = config.model_copy(update={"padded_vocab_size": dense.config.vocab_rows})
        self.source, self.settings, self.progress = dense.source, dense.settings, dense.progress
        self._dense, self._seed = dense, seed
        mixtures = tuple(f"blocks.{layer}.mlp." for layer in expert_layers(config))
        self._new = {name: spec for name, spec in declared_tensors(self.config).items() if name.startswith(mixtures)}

    def has(self, name: str, kind: str = WEIGHTS) -> bool:
        return kind == WEIGHTS and (name in self._new or self._dense.has(name))

    def read(self, name: str, kind: str = WEIGHTS) -> Tensor:
        if (spec := self._new.get(name)) is None:
            return self._dense.read(name, kind)
        if self._dense.has(original := name.replace(".experts.", ".")):
            return self._dense.read(original).expand(spec.shape)
        if name.endswith(".shared.down.weight"):
            return torch.zeros(spec.shape)
        return initial_tensor(self.config, self._seed, name, spec)

    def tokenizer(self) -> Tokenizer | None:
        return self._dense.tokenizer()

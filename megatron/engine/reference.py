"""The model that DPO and KTO measure against: the one that the run started as. Every checkpoint holds it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.checkpoint.stored import REFERENCE, StoredModel, read_shard
from megatron.model import LanguageModel
from megatron.model.language_model import TensorSource
from megatron.parallel.shard import ShardSpec


@dataclass(frozen=True)
class Reference:
    start: TensorSource
    """The weights that this launch starts with."""
    continued: StoredModel | None = None
    """It holds the reference's value of every weight that has been trained since."""

    def build(self, model: LanguageModel, device: torch.device, dtype: torch.dtype) -> LanguageModel:
        """It shares the model's frozen weights, so under LoRA it takes no memory. ZeRO does not divide the others."""
        config = model.config.without_adapters().model_copy(update={"freeze": ("*",)})
        parameters = model.canonical_parameters()
        shared = {
            name: parameters[name]
            for name, spec in model.shard_specs().items()
            if not (spec.trainable or self._has_moved(name) or spec.keeps_fp32)  # a router's bias moves too
        }
        return (
            LanguageModel(config, model.compute, model.mesh)
            .materialize(self._read, device, dtype, shared=shared)
            .eval()
        )

    def _has_moved(self, name: str) -> bool:
        return self.continued is not None and self.continued.has(name, REFERENCE)

    def _read(self, name: str, spec: ShardSpec) -> Tensor:
        if self.continued is not None and self._has_moved(name):
            return read_shard(self.continued, name, spec, REFERENCE)
        return self.start(name, spec)

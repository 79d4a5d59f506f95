"""The reference model of DPO and KTO: a frozen copy of the model that the run started as. Every checkpoint holds it."""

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
        shared = {}
        for name, spec in model.shard_specs().items():
            # A router's bias, which keeps fp32, changes without being trainable.
            changes = spec.trainable or self._was_trained(name) or spec.keeps_fp32
            if not changes:
                shared[name] = parameters[name]
        reference = LanguageModel(config, model.compute, model.mesh)
        return reference.materialize(self._read, device, dtype, shared=shared).eval()

    def _was_trained(self, name: str) -> bool:
        return self.continued is not None and self.continued.has(name, REFERENCE)

    def _read(self, name: str, spec: ShardSpec) -> Tensor:
        if self.continued is not None and self._was_trained(name):
            return read_shard(self.continued, name, spec, REFERENCE)
        return self.start(name, spec)

"""The reference model: a frozen copy of the model that the run started from.

Every checkpoint stores the reference's value of each weight that has been trained, so a resumed run has the same one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.checkpoint.stored import REFERENCE, StoredModel, read_shard
from megatron.model import LanguageModel
from megatron.model.language_model import TensorSource
from megatron.parallel.layers import ShardSpec


@dataclass(frozen=True)
class Reference:
    """Where the reference model's weights come from."""

    initial_weights: TensorSource
    """The weights that the trained model has at this launch. They serve for whatever has never been trained."""
    checkpoint: StoredModel | None = None
    """The checkpoint that the run continues from, if any."""

    def build(self, model: LanguageModel, device: torch.device, dtype: torch.dtype) -> LanguageModel:
        """Build the reference for this rank's part of `model`.

        It shares the model's frozen weights, so under LoRA it takes no memory. ZeRO does not shard its other weights.
        """
        config = model.config.without_adapters().model_copy(update={"freeze": ("*",)})
        parameters = model.canonical_parameters()
        shared = {}
        for name, spec in model.shard_specs().items():
            # A router's bias, which keeps fp32, changes without being trainable.
            may_differ = spec.trainable or self._was_trained(name) or spec.keeps_fp32
            if not may_differ:
                shared[name] = parameters[name]
        reference = LanguageModel(config, model.compute, model.mesh)
        return reference.materialize(self._read, device, dtype, shared=shared).eval()

    def _was_trained(self, name: str) -> bool:
        return self.checkpoint is not None and self.checkpoint.has(name, REFERENCE)

    def _read(self, name: str, spec: ShardSpec) -> Tensor:
        if self.checkpoint is not None and self._was_trained(name):
            return read_shard(self.checkpoint, name, spec, REFERENCE)
        return self.initial_weights(name, spec)

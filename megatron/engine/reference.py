"""The model that DPO and KTO measure against: the one that the run started as. Every checkpoint holds it."""

import torch
from torch import Tensor

from megatron.checkpoint.stored import REFERENCE, WEIGHTS, StoredModel, read_shard
from megatron.model import LanguageModel
from megatron.model.language_model import TensorSource
from megatron.parallel.shard import ShardSpec


def build_reference(model: LanguageModel, start: TensorSource, device: torch.device, dtype: torch.dtype) -> LanguageModel:
    """It shares the model's frozen weights, so under LoRA it takes no memory. ZeRO does not divide the others."""
    config = model.config.without_adapters().model_copy(update={"freeze": ("*",)})
    reference = LanguageModel(config, model.compute.model_copy(update={"compile": False}), model.mesh)
    specs, parameters = model.shard_specs(), model.canonical_parameters()
    shared = {name: parameters[name] for name, spec in specs.items() if not spec.trainable}
    return reference.materialize(start, device, dtype, shared=shared).eval()


def stored_reference(stored: StoredModel, resuming: bool) -> TensorSource:
    def read(name: str, spec: ShardSpec) -> Tensor:
        return read_shard(stored, name, spec, REFERENCE if resuming else WEIGHTS)

    return read

"""Makes the tensors that a family needs and a model lacks."""

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.fitting import Fit
from megatron.checkpoint.stored import StoredModel, read_shard
from megatron.checkpoint.tensor_names import declared_tensors, group_qkv, split_qkv
from megatron.parallel.shard import ShardSpec


class FittedWeights:
    """The tensors of `fit.config`, made from those of the stored model."""

    def __init__(self, stored: StoredModel, fit: Fit) -> None:
        self.stored, self.config = stored, fit.config
        self.own = declared_tensors(stored.config)

    def read(self, name: str, spec: ShardSpec) -> Tensor:
        if name not in self.own:
            name = name.replace(".mlp_norm.", ".attention_norm.")
        if name not in self.own:
            return torch.full(spec.shape, float(spec.role == "gain"))
        tensor = read_shard(self.stored, name, self.own[name])
        source = self.stored.config
        if ".attention.qkv." not in name or self.config.kv_heads == source.kv_heads:
            return tensor
        query, *shared = split_qkv(tensor, source)
        copies = self.config.kv_heads // source.kv_heads
        key, value = (
            part.unflatten(0, (source.kv_heads, -1)).repeat_interleave(copies, 0).flatten(0, 1) for part in shared
        )
        return group_qkv(query, key, value, self.config.kv_heads)

"""Makes the tensors that a family needs and a model lacks."""

import torch
from torch import Tensor

from megatron.checkpoint.huggingface.fitting import SCALED_QUERIES, Fit
from megatron.checkpoint.stored import StoredModel, read_shard
from megatron.checkpoint.tensor_names import declared_tensors, group_qkv, parse_name, split_qkv
from megatron.config.schema.layers import ATTENTION
from megatron.parallel.shard import ShardSpec


class FittedWeights:
    """The tensors of `fit.config`, made from those of the stored model."""

    def __init__(self, stored: StoredModel, fit: Fit) -> None:
        self.stored, self.config = stored, fit.config
        self.own = declared_tensors(stored.config)
        self.query_factor = stored.config.query_scale / fit.config.query_scale if SCALED_QUERIES in fit.additions else 1

    def read(self, name: str, spec: ShardSpec) -> Tensor:
        if name not in self.own:
            name = name.replace(".mlp_norm.", ".attention_norm.")
        if name not in self.own:
            return torch.full(spec.shape, float(spec.role == "gain"))
        tensor = read_shard(self.stored, name, self.own[name])
        source = self.stored.config
        if ".attention.query_norm." in name and self.query_factor != 1:
            offset = source.zero_centered_gains and name.endswith(".weight")
            return (tensor.float() + int(offset)) * self.query_factor - int(offset)
        factor = 1 if source.use_qk_layernorm else self.query_factor
        attends = ".attention.qkv." in name and source.layer(parse_name(name)[0] or 0).mixer == ATTENTION
        if not attends or (self.config.kv_heads == source.kv_heads and factor == 1):
            return tensor
        query, *shared = split_qkv(tensor.float(), source)
        copies = self.config.kv_heads // source.kv_heads
        key, value = (
            part.unflatten(0, (source.kv_heads, -1)).repeat_interleave(copies, 0).flatten(0, 1) for part in shared
        )
        return group_qkv(query * factor, key, value, self.config.kv_heads)

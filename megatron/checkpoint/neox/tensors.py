"""Where each of Deepy's tensors lies in a GPT-NeoX checkpoint, and how its tensor-parallel shards are merged."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from megatron.checkpoint.tensor_names import group_qkv, parse_name
from megatron.config.schema.model import ModelConfig

# Today's name first, then those of earlier versions.
_MODULES = {
    "embed": ("word_embeddings",),
    "positions": ("position_embeddings",),
    "attention_norm": ("input_layernorm",),
    "attention.qkv": ("attention.query_key_value",),
    "attention.out": ("attention.dense",),
    "mlp_norm": ("post_attention_layernorm",),
    "mlp.gate": ("mlp.linear1", "mlp.dense_h_to_4h", "mlp.w1"),
    "mlp.up": ("mlp.linear1", "mlp.dense_h_to_4h", "mlp.w3"),
    "mlp.down": ("mlp.linear2", "mlp.dense_4h_to_h", "mlp.w2"),
    "final_norm": ("norm",),
    "head": ("final_linear",),
}
_GAINS = {"rmsnorm": "scale", "scalenorm": "g"}


def find_key(name: str, config: ModelConfig, keys: Collection[str]) -> str:
    """The spelling that is among `keys`, or else today's."""
    layer, module, kind = parse_name(name)
    outside = {"final_norm": config.num_layers + 3, "head": config.num_layers + 4}
    number = outside.get(module, 0) if layer is None else layer + 2
    kinds = [_GAINS.get(config.norm, kind), kind] if module.endswith("_norm") else [kind]
    spellings = [f"{number}.{theirs}.{attribute}" for theirs in _MODULES[module] for attribute in kinds]
    return next((key for key in spellings if key in keys), spellings[0])


def merge(name: str, key: str, shards: Sequence[Tensor], config: ModelConfig, weights: bool) -> Tensor:
    """`weights` is false for optimizer state."""
    _, module, kind = parse_name(name)
    if module == "positions" or module.endswith("_norm"):
        return shards[0]
    if module in ("attention.out", "mlp.down"):
        if kind == "weight":
            return _join(shards, 1)
        # With the parallel residual each rank adds its own bias before the reduction. All see one gradient.
        summed = config.gpt_j_residual and weights and len(shards) > 1
        return torch.stack(list(shards)).float().sum(0) if summed else shards[0]
    if module == "attention.qkv" and config.kv_heads < config.num_attention_heads:
        shards = [_group_by_kv_head(shard, config, len(shards)) for shard in shards]
    if module in ("mlp.up", "mlp.gate") and config.gated and ".mlp.w" not in key:
        shards = [shard.chunk(2)[module == "mlp.gate"] for shard in shards]
    return _join(shards, 0)


def _group_by_kv_head(shard: Tensor, config: ModelConfig, ranks: int) -> Tensor:
    """A shard with grouped-query attention holds its query heads, then its key heads, then its value heads."""
    heads, kv_heads = config.num_attention_heads // ranks, config.kv_heads // ranks
    query, key, value = shard.split([count * config.qk_head_dim for count in (heads, kv_heads, kv_heads)])
    return group_qkv(query, key, value, kv_heads)


def _join(shards: Sequence[Tensor], dim: int) -> Tensor:
    return shards[0] if len(shards) == 1 else torch.cat(list(shards), dim)

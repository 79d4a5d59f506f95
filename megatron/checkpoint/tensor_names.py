"""The names, shapes and row order of Deepy's tensors, as the readers and writers of other formats need them."""

import re

import torch
from torch import Tensor

from megatron.config.schema.model import ModelConfig
from megatron.model import LanguageModel
from megatron.parallel.shard import ShardSpec

_NAME = re.compile(r"(?:blocks\.(\d+)\.)?(.+)\.(\w+)")


def declared_tensors(config: ModelConfig) -> dict[str, ShardSpec]:
    return LanguageModel(config).shard_specs()


def parse_name(name: str) -> tuple[int | None, str, str]:
    """`blocks.3.mlp.up.bias` gives (3, `mlp.up`, `bias`). The layer is None outside the blocks."""
    match = _NAME.fullmatch(name)
    assert match is not None, name
    return None if match[1] is None else int(match[1]), match[2], match[3]


def group_qkv(query: Tensor, key: Tensor, value: Tensor, kv_heads: int) -> Tensor:
    """Three weights or biases as one, with each KV head's queries, key and value together."""
    return torch.cat([part.unflatten(0, (kv_heads, -1)) for part in (query, key, value)], 1).flatten(0, 1)


def split_qkv(grouped: Tensor, config: ModelConfig) -> list[Tensor]:
    width, group = config.qk_head_dim, config.num_attention_heads // config.kv_heads
    parts = grouped.unflatten(0, (config.kv_heads, -1)).split([group * width, width, width], 1)
    return [part.flatten(0, 1) for part in parts]

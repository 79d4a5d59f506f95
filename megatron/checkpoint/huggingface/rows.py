"""The orders in which families keep the rows of a matrix. Each function is the `arrange` of a Join."""

import numpy as np

from megatron.config.architecture import delta_sizes
from megatron.config.schema.model import ModelConfig

Rows = np.ndarray


def one_after_another(config: ModelConfig, *ours: Rows) -> list[Rows]:
    return [np.concatenate(ours)]


def separate_qkv(config: ModelConfig, qkv: Rows) -> list[Rows]:
    width = config.qk_head_dim
    return _ungrouped(qkv, config.kv_heads, config.num_attention_heads // config.kv_heads * width, width)


def stacked_qkv(config: ModelConfig, qkv: Rows) -> list[Rows]:
    """All queries, then all keys, then all values."""
    return one_after_another(config, *separate_qkv(config, qkv))


def qkv_in_adjacent_pairs(config: ModelConfig, qkv: Rows) -> list[Rows]:
    """Channel 2i turns with channel 2i + 1. Queries and keys are reordered alike, so the scores stay."""
    *turning, value = separate_qkv(config, qkv)
    heads = (np.split(part.reshape(-1, config.qk_head_dim), [config.rotary_dim], 1) for part in turning)
    return [*(np.hstack([_adjacent_pairs(turned), rest]).ravel() for turned, rest in heads), value]


def qkv_with_gates(config: ModelConfig, qkv: Rows, gate: Rows) -> list[Rows]:
    """Each head's gate follows its query."""
    query, key, value = separate_qkv(config, qkv)
    return [np.hstack([part.reshape(-1, config.qk_head_dim) for part in (query, gate)]).ravel(), key, value]


def latent_query(adjacent: bool, config: ModelConfig, query: Rows) -> list[Rows]:
    """The channels that turn come last in each head."""
    turned, rest = np.split(query.reshape(-1, config.qk_head_dim), [config.rotary_dim], 1)
    return [np.hstack([rest, _adjacent_pairs(turned) if adjacent else turned]).ravel()]


def latent_and_shared_key(adjacent: bool, config: ModelConfig, rows: Rows) -> list[Rows]:
    latent, turned = np.split(rows, [-config.rotary_dim])
    return [np.concatenate([latent, _adjacent_pairs(turned[None])[0] if adjacent else turned])]


def stacked_delta_qkv(config: ModelConfig, qkv: Rows) -> list[Rows]:
    sizes = delta_sizes(config)
    return one_after_another(config, *_ungrouped(qkv, sizes.key_heads, sizes.qk_head_dim, sizes.qk_head_dim))


def _ungrouped(qkv: Rows, groups: int, queries: int, keys: int) -> list[Rows]:
    return [part.ravel() for part in np.split(qkv.reshape(groups, -1), [queries, queries + keys], 1)]


def _adjacent_pairs(heads: Rows) -> Rows:
    return np.stack(np.split(heads, 2, 1), 2).reshape(heads.shape)

"""The terms in which an architecture of `transformers` is described. Like its tables, they need no torch.

The orders in which families keep the rows of a matrix. Each function is the `arrange` of a Join.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from megatron.config.architecture import delta_sizes
from megatron.config.errors import show
from megatron.config.schema.model import ModelConfig

Content = Mapping[str, Any]
"""Of a config.json."""


class Unsupported(Exception):
    def __init__(self, key: str, value: Any, detail: str = "") -> None:
        super().__init__(f"Deepy cannot compute a model with `{key}`: {show(value)}. {detail}".strip())


class Key(NamedTuple):
    """A key of config.json, and what `transformers` takes when it is absent."""

    name: str
    default: Any


class Rule(NamedTuple):
    """Settings that do not go over one to one."""

    read: Callable[[Content, ModelConfig], dict[str, Any]]
    """Gives Deepy's keys. The model is what the plain keys and the earlier rules have made of it."""
    write: Callable[[ModelConfig], dict[str, Any]]
    """Gives those of config.json. It may leave out what they cannot say, since an export reads them back."""


class Join(NamedTuple):
    """Modules that hold the same rows on both sides, in another order or another number of tensors."""

    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    arrange: Callable[..., Sequence[np.ndarray]]
    """From the model, and a number for each row of each of ours, gives the numbers of each of theirs."""


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    keys: Mapping[str, Key]
    """By the Deepy key that takes the same value."""
    fixed: Mapping[str, Any]
    """Deepy keys that have one value in this family, unless a rule finds another."""
    activation: Key | None
    tied_head: Key
    base: str
    """What precedes every tensor's name but the head's."""
    block: str
    modules: Mapping[str, str]
    """By Deepy's module or single parameter. A block's slot goes by its kind, as in `mamba.out` and `moe.router`.
    `{}` stands for an expert's number."""
    joins: tuple[Join, ...] = ()
    rules: tuple[Rule, ...] = ()
    gated: bool = False
    required: Mapping[str, Any] = field(default_factory=dict)
    """Keys of config.json that Deepy can compute with at one value only."""
    stated: Mapping[str, Any] = field(default_factory=dict)
    """Entries of every export's config.json, whatever its source said. llama.cpp and vLLM go by them."""
    transposed: bool = False
    """The blocks' matrices are [in, out]."""
    uneven_heads: bool = False
    """The number of heads need not divide the hidden size."""
    once_remote: bool = False
    """Its first models name code of their own in `auto_map`, which has since become part of `transformers`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Second names of keys in config.json, which win."""
    joins_of: Callable[[Content], tuple[Join, ...]] = lambda content: ()
    """The joins that depend on config.json."""
    respellings: Mapping[str, str] = field(default_factory=dict)
    """Parts of tensors' names that some files have, and the usual ones."""
    unused: Callable[[Content], str] | None = None
    """A pattern for how the names begin of tensors that `transformers` leaves out as well."""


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
